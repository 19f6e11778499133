"""Finds failures that may be no bug, because a rank's own value has no counterpart in the other run.

They become gaps, and never pass.
"""

import itertools
from collections.abc import Sequence

from dumpd.comparator.results import Result

_MAYBE_A_PART = "different, but perhaps one part of a tensor whose other ranks were not captured. Capture every rank"
_RANK_LOCAL = (
    "different, but the enclosing module's output agrees, so it seems to be each rank's own working. "
    "Leave it out with a filter if it is"
)
_GROSS_ERROR = 0.01
_VANISHES = 10
"""How many times smaller a difference must have become in the enclosing output, for it not to have been a bug."""


def settle_local_values(results: Sequence[Result]) -> None:
    for index, result in enumerate(results):
        if result.record.status != "failed" or result.record.reason or result.pair.entry.is_of_root("output"):
            continue
        if _may_be_a_part(results, index):
            result.revise("skipped", _MAYBE_A_PART)
        elif result.pair.entry.module != "" and _is_rank_local(results, index):
            result.revise("skipped", _RANK_LOCAL)


def _may_be_a_part(results: Sequence[Result], index: int) -> bool:
    result = results[index]
    if result.finding is None or result.finding.alignment.rank_by_rank:
        return False
    # Ranks that all hold the very same bytes hold the whole.
    lacking = [bundle.shards for bundle in result.pair.bundles if bundle.lacks_ranks]
    if all(len(shards) > 1 and len({shard.entry.checksum for shard in shards}) == 1 for shards in lacking):
        return False
    enclosing = [other.finding for other in results[index + 1 :] if other.finding and result.is_within(other)]
    return not enclosing or any(finding.passed for finding in enclosing)


def _is_rank_local(results: Sequence[Result], index: int) -> bool:
    """Such as token ids shifted into a rank's part of the vocabulary, its number of heads, or a bias added later."""
    result = results[index]
    if len({bundle.topology for bundle in result.pair.bundles}) == 1 or not _could_be_local(result):
        return False
    # Where some rank has the other run's very floats, the rest are wrong, unless they were given their own inputs.
    finding, module = result.finding, result.pair.entry.module
    had_local_input = any(
        each.record.reason == _RANK_LOCAL and each.pair.entry.module == module for each in results[:index]
    )
    if finding and not (finding.worst.measure.exact or had_local_input) and any(map(finding.accepts, finding.trials)):
        return False
    for position, later in enumerate(results[index + 1 :], index + 1):
        if later.record.status == "failed" and not _could_be_local(later):
            return False
        # An input's own module may be as local as it is.
        if result.is_within(later) and not (later.record.status == "failed" and later.pair.entry.module == module):
            return _has_vanished(result, results[position:])
    return False


def _has_vanished(result: Result, rest: Sequence[Result]) -> bool:
    """`rest` begins with the enclosing module's outputs."""
    main, place = rest[0].finding, (rest[0].pair.entry.module, "output")
    outputs = itertools.takewhile(lambda each: (each.pair.entry.module, each.pair.entry.kind) == place, rest)
    if main is None or any(each.record.status != "passed" for each in outputs):
        return False
    found = result.finding and result.finding.worst.measure
    return not found or found.exact or main.worst.measure.mean_abs < found.mean_abs / _VANISHES


def _could_be_local(result: Result) -> bool:
    if (finding := result.finding) is None:
        return result.pair.entry.kind == "input"
    # What every rank holds alike, or what joins up into one tensor, has a counterpart.
    if not (finding.has_unequal_replicas or finding.summed_sides):
        return False
    found = finding.worst.measure
    return found.exact or (max(found.rel_l2, found.worst_row) > _GROSS_ERROR and not found.mismatches)
