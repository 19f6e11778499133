"""Lists what another tool's dumps cannot show of the model's result. No compared value can cover such a gap."""

from dumpd.comparator.judges.context import Context
from dumpd.comparator.model.regexes import found_in

RESULT_NAME = "output"
"""The name by which a filter or `allow_skipped_pattern` refers to it."""


def blind_spots(context: Context) -> list[str]:
    gaps = [side.format.statistics_gap for side in context.sides if side.capture.holds_only_statistics]
    if found_in(context.options.filter or "", RESULT_NAME):
        for side, other in zip(context.sides, reversed(context.sides), strict=True):
            gaps += (rank.result_gap(other.format) for replica in side.replicas for rank in replica.ranks)
    return list(dict.fromkeys(filter(None, gaps)))
