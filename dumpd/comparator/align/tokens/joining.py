"""Joins the rounds of a long decode, so that each name is measured and judged once for many steps.

A step that decodes has few tokens, and nearly all the cost of comparing it is per tensor. A round's metadata stays in
memory, so its size is bounded.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.pairing.bundles import Place

FEWEST_STEPS = 8
"""Fewer steps than this are quick enough one by one, and then each has records of its own."""
_MOST_TOKENS_A_RUN = 8
_MOST_ENTRIES, _MOST_BYTES = 120_000, 2**28
"""For each side's small steps in one round."""
_FEWEST_ENTRIES = 200
"""A step counts for this many, since its token metadata is in memory too, and some formats give no count."""


def in_bulk(rounds: Iterable[Round]) -> list[Round]:
    """Returns the rounds in the order of their first steps."""
    by_replicas: dict[Hashable, list[Round]] = defaultdict(list)
    for each in rounds:
        by_replicas[tuple(side[0].replica for side in (each.baseline, each.target) if side)].append(each)
    size_of = functools.cache(_size_of)
    found: list[Round] = []
    for own in by_replicas.values():
        for kind, group in itertools.groupby(own, _kind_of):
            alike = [part for each in group for part in _within_bounds(each, size_of)]
            is_worth_it = kind is not None and len(alike) >= FEWEST_STEPS
            found += map(_joined, _windows(alike, size_of)) if is_worth_it else alike
    return sorted(found, key=lambda each: each.place.step)


def _kind_of(round: Round) -> Hashable:
    """Equal for rounds that may be joined, and None for one that stays apart."""
    runs = [(batch, run) for batch in round.target_batches for run in batch.runs]
    goes_on = any(batch.ids is not None and batch.position[run.tokens[0]] for batch, run in runs)
    if not (goes_on and round.baseline) or sum(len(run.tokens) for _, run in runs) > _MOST_TOKENS_A_RUN * len(runs):
        return None
    for place in (*round.baseline, *round.target):
        ranks = place.replica.ranks
        if len(ranks) < place.replica.size or not all(rank.has_all_of(place.step) for rank in ranks):
            return None
        settings = ranks[0].manifest.settings
        if any(map(settings.get, ("grads", "params", "ops"))) or settings.get("mode") == "stats":
            return None
    return bool(round.blocks), round.is_evenly_shifted


_Size = tuple[int, int]


def _size_of(place: Place) -> _Size:
    """The step's entries and bytes."""
    segments = [segment for rank in place.replica.ranks for segment in rank.segments.get(place.step, ())]
    return max(_FEWEST_ENTRIES, sum(each.tensors for each in segments)), sum(each.bytes for each in segments)


class _Load:
    """What one side has in a round. Its first step is free, since a round cannot do with less."""

    def __init__(self, size_of: Callable[[Place], _Size]) -> None:
        self._size_of, self._places, self._entries, self._bytes = size_of, set[Place](), 0, 0

    def has_room_after(self, places: Iterable[Place]) -> bool:
        for place in (place for place in places if place not in self._places):
            entries, size = self._size_of(place) if self._places else (0, 0)
            self._places.add(place)
            self._entries, self._bytes = self._entries + entries, self._bytes + size
        return self._entries <= _MOST_ENTRIES and self._bytes <= _MOST_BYTES


def _within_bounds(round: Round, size_of: Callable[[Place], _Size]) -> Iterator[Round]:
    """Cuts up a round that has too many of the baseline's steps, as one pass against a rollout has."""
    parts, load = [round.baseline[:0]], _Load(size_of)
    for place in round.baseline:
        if not load.has_room_after([place]):
            parts.append([])
            (load := _Load(size_of)).has_room_after([place])
        parts[-1].append(place)
    for places, held in ((places, set(places)) for places in parts if len(parts) > 1):
        batches = [each for each in round.baseline_batches if each.place in held]
        blocks = [each for each in round.blocks if each.baseline.place in held]
        yield replace(round, baseline=places, baseline_batches=batches, blocks=blocks)
    yield from [round] * (len(parts) == 1)


def _windows(rounds: list[Round], size_of: Callable[[Place], _Size]) -> Iterator[list[Round]]:
    window: list[Round] = []
    loads = _Load(size_of), _Load(size_of)
    for each in rounds:
        has_room = loads[0].has_room_after(each.baseline) and loads[1].has_room_after(each.target)
        if window and not (has_room and each.place.step > window[-1].place.step):
            yield window
            window, loads = [], (_Load(size_of), _Load(size_of))
            loads[0].has_room_after(each.baseline)
            loads[1].has_room_after(each.target)
        window.append(each)
    yield window


def _joined(rounds: list[Round]) -> Round:
    if len(rounds) == 1:
        return rounds[0]
    # Blocks of one pair of ranks follow each other, so that their steps can be stacked.
    blocks = sorted((it for each in rounds for it in each.blocks), key=lambda it: min(it.target.ranks))
    return replace(
        rounds[0],
        baseline=list(dict.fromkeys(place for each in rounds for place in each.baseline)),
        target=[each.place for each in rounds],
        baseline_batches=list(dict.fromkeys(batch for each in rounds for batch in each.baseline_batches)),
        target_batches=[batch for each in rounds for batch in each.target_batches],
        blocks=blocks,
        steps=[] if blocks else rounds,
    )
