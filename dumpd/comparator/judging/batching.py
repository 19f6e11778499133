"""Finds failures that are no bug, because they only say how a run was batched."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.measure.selection import is_a_setting
from dumpd.comparator.results import Result
from dumpd.store.records import Entry
from dumpd.store.roles import last_word, role_by_name

_ADDRESSES = re.compile(r"mask|cache|slot|_loc|(read|write)_index|block_table|seq_idx|to_keep|return_dict")
_MAY_DEPEND_ON_THE_BATCH = (
    "different, but it may depend on how tokens are batched, and the runs batched them differently. "
    "Leave it out if it does"
)


def mark_settings(results: Sequence[Result], round: Round) -> None:
    """Arguments that differ, or do not line up, only because they describe the batch."""
    for result in results:
        entry, record = result.pair.entry, result.record
        if record.status in ("passed", "errored") or len(result.pair.bundles) < 2 or result.pair.was_dropped:
            continue
        name = entry.alias or entry.name
        if entry.role == "requests" or last_word(name) == "qkv_format":
            result.is_setup = True
        elif is_a_setting(entry) and entry.role != "token_ids" and not _is_positions(result):
            is_address = is_an_address(entry)
            is_reshaped = len({len(bundle.entry.shape) for bundle in result.pair.bundles}) > 1
            if round.blocks:
                result.is_setup = is_address or not _has_rows(result)
            else:
                result.is_setup = is_address and (is_reshaped or record.status == "skipped" or not entry.is_tensor)


def is_an_address(entry: Entry) -> bool:
    """An argument that says where in a batch or a cache its tokens lie."""
    return is_a_setting(entry) and _ADDRESSES.search((entry.alias or entry.name).rpartition("input")[2]) is not None


def settle_batching(results: Sequence[Result], round: Round) -> None:
    for result in results if round.blocks else ():
        if result.record.status == "failed" and not _has_rows(result) and result.pair.entry.kind != "param":
            result.revise("skipped", _MAY_DEPEND_ON_THE_BATCH)
    if round.blocks:
        _excuse_counted_padding(results, round)


def _has_rows(result: Result) -> bool:
    return result.finding is not None and result.finding.alignment.tokens is not None


def _is_positions(result: Result) -> bool:
    name = result.pair.entry.alias or result.pair.entry.name
    return role_by_name(name) == "positions" and last_word(name) != "cache_position" and _has_rows(result)


def _excuse_counted_padding(results: Sequence[Result], round: Round) -> None:
    """Positions that count left padding are shifted, and rotary models do not mind."""
    failed = [result for result in results if result.has_failed]
    shifted = {result for result in failed if _is_positions(result) and _counts_padding(result, round)}
    if not shifted:
        return
    parents = {result.pair.entry.parent for result in results}
    takers = {result.pair.entry.module for result in shifted} - parents
    made = {
        result.finding for result in failed if result.pair.entry.module in takers and result.pair.entry.kind == "output"
    }
    explained = [result for result in failed if result in shifted or result.finding in made]
    users = {each.pair.entry.module for each in explained if each.finding in made and each.pair.entry.kind == "input"}
    before_the_rest = itertools.takewhile(lambda result: not result.has_failed or result in explained, results)
    outputs = [result for result in before_the_rest if result.pair.entry.kind == "output" and not result.has_failed]
    # A module that was given the shifted values has to agree all the same, ahead of any other difference.
    if any(result.pair.entry.module in users or result.pair.entry.is_of_root("output") for result in outputs):
        for result in explained:
            result.is_setup = True


def _counts_padding(result: Result, round: Round) -> bool:
    assert result.finding is not None
    blocks = round.blocks
    sides = [(b.baseline, b.baseline_tokens) for b in blocks], [(b.target, b.target_tokens) for b in blocks]
    for values, side in zip(result.finding.worst.arrays(), sides, strict=True):
        expected = (
            np.concatenate([getattr(batch, key)[tokens] for batch, tokens in side]) for key in ("position", "slot")
        )
        if not any(np.array_equal(values.reshape(-1), each) for each in expected):
            return False
    return True
