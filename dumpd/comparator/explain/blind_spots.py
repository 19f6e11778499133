"""What another tool's dumps cannot show of the model's result. No value stands for that, and nothing can cover it."""

from collections.abc import Iterator

from dumpd.comparator.judges.context import Context
from dumpd.comparator.model.regexes import found_in

RESULT_NAME = "output"
"""The name by which a filter or `allow_skipped_pattern` refers to it."""
_NO_ORDER = (
    "msprobe's statistics are the same for any order of a tensor's values, so a permuted result would pass. "
    'Dump with the task "tensor".'
)
_NO_RESULT = (
    "msprobe did not dump the model's own result, so a fault after its last module would pass. "
    'Start it with debugger.start(torch.nn.ModuleDict({"module": model})).'
)


def blind_spots(context: Context) -> Iterator[str]:
    if any(side.capture.holds_only_brief_statistics for side in context.sides):
        yield _NO_ORDER
    pairs = zip(context.sides, reversed(context.sides), strict=True)
    ranks = ((rank, other) for side, other in pairs for replica in side.replicas for rank in replica.ranks)
    is_lacking = any(rank.lacks_result(other.format) for rank, other in ranks)
    if is_lacking and found_in(context.options.filter or "", RESULT_NAME):
        yield _NO_RESULT
