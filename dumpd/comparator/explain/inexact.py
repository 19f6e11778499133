"""Lists, by class, the modules that turn equal inputs into other bits."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from dumpd.comparator.explain.results import Result
from dumpd.comparator.judges.bitwise import BitwiseJudge
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.model.records import Inexact, Unseen
from dumpd.core.wording import listing


class InexactModules:
    """Gathers the modules that make other bits, over the rounds of an exact comparison."""

    def __init__(self, judge: BitwiseJudge) -> None:
        self._judge = judge
        self._unseen: dict[str, Unseen] = {}
        """By module."""

    def add(self, results: Iterable[Result], flow: Dataflow) -> None:
        for result in (each for each in results if each.has_failed and each.decision.is_new):
            fused = flow.fused.around(result.measurement)
            if maker := fused or flow.maker_of(result.measurement):
                unseen: Unseen = "cache" if result.decision.has_unseen_cache else None
                unseen = "children" if fused or flow.unseen_children(maker) else unseen
                # One call with nothing unseen shows that the module itself is inexact.
                self._unseen[maker.module] = self._unseen.get(maker.module, unseen) and unseen

    @property
    def found(self) -> list[Inexact]:
        groups: dict[tuple[str, Unseen], list[str]] = defaultdict(list)
        for module, unseen in self._unseen.items():
            groups[self._class_of(module), unseen].append(module)
        return [Inexact(module_class, modules, unseen) for (module_class, unseen), modules in groups.items()]

    def notes(self) -> Iterator[str]:
        tried = set(map(self._class_of, self._judge.given_equal))
        if untried := sorted(set(map(self._class_of, self._judge.given_others)) - tried):
            advice = " dumpd replay --exact tries every module." * (not self._judge.context.is_replay)
            yield f"These were never given equal bits, so they may be inexact too: {listing(untried)}.{advice}"

    def _class_of(self, path: str) -> str:
        modules = (side.tree.modules.get(path) for side in reversed(self._judge.context.sides))
        return next((each.module_class for each in modules if each), path)
