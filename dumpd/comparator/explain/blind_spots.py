"""Lists what another tool's dumps, or too short a prompt, cannot show. No compared value can cover such a gap."""

from dumpd.comparator.judges.context import Context
from dumpd.comparator.measure.precision import is_coarse
from dumpd.comparator.model.regexes import found_in
from dumpd.comparator.ports.finding import ENOUGH_TOKENS
from dumpd.core.wording import counted

RESULT_NAME = "output"
"""The name by which a filter or `allow_skipped_pattern` refers to the model's result."""
_FEWEST_TOKENS, _FEWEST_IN_16_BITS = 2, 4
"""A lone token's attention ignores its query and key. Over 2 or 3, a wrong rotation can be as small as rounding."""


def blind_spots(context: Context) -> list[str]:
    gaps = [side.format.statistics_gap for side in context.sides if side.capture.holds_only_statistics]
    if found_in(context.options.filter or "", RESULT_NAME):
        for side, other in zip(context.sides, reversed(context.sides), strict=True):
            gaps += (rank.result_gap(other.format) for replica in side.replicas for rank in replica.ranks)
    return list(dict.fromkeys(filter(None, [*gaps, _too_few_tokens(context)])))


def _too_few_tokens(context: Context) -> str | None:
    fewest = _FEWEST_IN_16_BITS if is_coarse(context.precision.working) else _FEWEST_TOKENS
    if not (context.port and 0 < (longest := context.port.longest_sequence) < fewest):
        return None
    return (
        f"The longest sequence has {counted(longest, 'token')}, which is too few to be sure that two implementations "
        f"attend and encode positions alike. Send a prompt of at least {ENOUGH_TOKENS} tokens."
    )
