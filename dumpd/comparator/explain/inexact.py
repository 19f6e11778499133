"""Lists, by class, the modules that turn equal inputs into other bits."""

from collections.abc import Iterable, Iterator

from dumpd.comparator.explain.results import Result
from dumpd.comparator.judges.bitwise import BitwiseJudge
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.model.records import Inexact
from dumpd.core.wording import listing


class InexactModules:
    """Gathers them from the rounds of an exact comparison."""

    def __init__(self, judge: BitwiseJudge) -> None:
        self._judge = judge
        self._modules: dict[str, dict[str, None]] = {}

    def add(self, results: Iterable[Result], flow: Dataflow) -> None:
        for result in results:
            if result.has_failed and result.decision.is_new and (maker := flow.maker_of(result.measurement)):
                self._modules.setdefault(self._class_of(maker.module), {})[maker.module] = None

    @property
    def found(self) -> list[Inexact]:
        return [Inexact(module_class, list(modules)) for module_class, modules in self._modules.items()]

    def notes(self) -> Iterator[str]:
        tried = set(map(self._class_of, self._judge.given_equal))
        if untried := sorted(set(map(self._class_of, self._judge.given_others)) - tried):
            advice = " dumpd replay --exact tries every module." * (not self._judge.context.is_replay)
            yield f"These were never given equal bits, so they may be inexact too: {listing(untried)}.{advice}"

    def _class_of(self, path: str) -> str:
        modules = (side.tree.modules.get(path) for side in reversed(self._judge.context.sides))
        return next((each.module_class for each in modules if each), path)
