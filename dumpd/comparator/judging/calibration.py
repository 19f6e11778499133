"""The noise that each tensor had in a run known to be clean."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass

from dumpd.comparator.judging.lineage import maker_of
from dumpd.comparator.results import Result

_MOST_NOISE, _MOST_EXCESS = 0.2, 50


@dataclass(frozen=True)
class Seen:
    """The worst over all steps."""

    module: str | None
    typical: float
    gain: float
    """That error over what its inputs and its own rounding brought."""
    token_excess: float
    """How many times its default limit the worst token's error was."""
    scale: float
    """How far it leaned one way."""


class Calibration:
    def __init__(self) -> None:
        self._seen: dict[str, Seen] = {}

    @property
    def names(self) -> list[str]:
        return list(self._seen)

    @property
    def has_noise(self) -> bool:
        return any(each.typical or each.token_excess for each in self._seen.values())

    def add(self, results: Iterable[Result]) -> None:
        """From the baseline against the clean run, once judged."""
        for result in results:
            finding, name = result.finding, _name(result)
            if finding is None or not result.inherited or finding.worst.measure.mismatches:
                continue
            found = finding.worst.measure
            scale = (
                max(abs(each.scale) for each in finding.leanings)
                if found.rel_l2 and result.origin and result.origin.is_plain
                else 0.0
            )
            figures = [found.typical, found.typical / result.inherited, result.token_excess, scale]
            if earlier := self._seen.get(name):
                figures = list(map(max, figures, astuple(earlier)[1:]))
            self._seen[name] = Seen(maker_of(result.pair.entry), *figures)

    def of(self, result: Result) -> Seen | None:
        return self._seen.get(_name(result))

    def items(self) -> Iterable[tuple[str, Seen]]:
        return self._seen.items()


def is_no_noise(result: Result) -> bool:
    if not (result.has_failed and result.finding):
        return False
    found = result.finding.worst.measure
    return (
        bool(found.mismatches) or found.typical > _MOST_NOISE or result.finding.tolerance.excess(found) > _MOST_EXCESS
    )


def _name(result: Result) -> str:
    return result.pair.bundles[-1].entry.name
