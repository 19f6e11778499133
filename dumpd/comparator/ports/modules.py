"""The modules with weights that compute the same from the same, and whose weights should therefore be equal."""

from collections.abc import Iterator
from dataclasses import dataclass

from dumpd.comparator.ports.arrangements import Arrangement
from dumpd.comparator.ports.matches import Match
from dumpd.comparator.ports.nearest import best_plain
from dumpd.comparator.ports.samples import SampledRun, Value
from dumpd.comparator.ports.skeleton import Skeleton


@dataclass(frozen=True, eq=False)
class ModuleLink:
    """A module of the frame, and those of the other side whose results make up its own."""

    module: str
    sources: tuple[str, ...]
    arrangement: Arrangement
    width: int
    """Of its own result, which may be padded beyond the arrangement's columns."""


def module_links(frame: SampledRun, other: SampledRun, skeleton: Skeleton, floor: float) -> Iterator[ModuleLink]:
    for match in skeleton.matches:
        value, makers = match.value, [sample.holders[0] for _, sample in match.sources]
        if (
            value is not match.sample.holders[0]
            or value.entry.call  # A layer that is run twice by mistake still has the right weights.
            or value.entry.module in skeleton.inlined
            or match.arrangement.is_scaled
        ):
            continue
        if not (_has_weights(frame, value) and all(_has_weights(other, each) for each in makers)):
            continue
        if match.arrangement.width < match.sample.width or not _may_be_adapted(match, floor):
            yield ModuleLink(
                value.entry.module or "",
                tuple(it.entry.module or "" for it in makers),
                match.arrangement,
                match.sample.width,
            )


def _has_weights(run: SampledRun, value: Value) -> bool:
    return value.entry.is_main_output and not value.is_a_sum and bool(run.side.tree.weights_of(value.entry))


def _may_be_adapted(match: Match, floor: float) -> bool:
    """An adapter may change a result by less than rounding does, and the other side may have merged it."""
    own, theirs = match.value, match.sources[0][1].holders[0]
    wrapped = [*((each, theirs) for each in own.fed[:1]), *((own, each) for each in theirs.fed[:1])]
    rivals = filter(None, (best_plain(*each) for each in wrapped))
    return any(each.error < 1.5 * match.error + floor for each in rivals)
