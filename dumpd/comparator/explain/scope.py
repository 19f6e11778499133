"""What a verdict is about: the filters, steps, ranks and tokens that it covers."""

from collections.abc import Collection

from dumpd.comparator.judges.context import Context
from dumpd.comparator.model.records import Coverage, Scope


def scope_of(context: Context, steps: Collection[int], coverage: Coverage, tied: int, left_out: list[str]) -> Scope:
    """`tied` counts the target's tokens that a tie has excused."""
    filters, ranks, sizes = {}, {}, {}
    for side in context.sides[context.is_replay :]:
        readers = [rank for replica in side.capture.replicas for rank in replica.ranks]
        if text := next(filter(None, (each.manifest.settings.get("filter") for each in readers)), None):
            filters[str(side.label)] = text
        ranks[str(side.label)] = sorted({each.rank for each in readers})
        sizes[str(side.label)] = max((replica.size for replica in side.capture.replicas), default=0)
    if context.options.filter:
        filters["comparison"] = context.options.filter
    share = max(0, coverage.target_compared - tied) / coverage.target_total if coverage.target_total else None
    return Scope(filters, [min(steps), max(steps)] if steps else [], ranks, sizes, share, left_out)
