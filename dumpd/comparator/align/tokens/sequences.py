"""Links the runs of successive steps into sequences."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np

from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.runs import Run
from dumpd.store.completeness import Replica
from dumpd.store.format.dtypes import Array


@dataclass(frozen=True, eq=False)
class SequenceChunk:
    """The tokens of a sequence that one batch ran. `start` is the position of the first."""

    batch: Batch
    tokens: Array
    start: int


@dataclass(eq=False)
class Sequence:
    """One request's tokens over all steps: its prompt, and what was generated from it."""

    start: int
    """The position of its first captured token. It is past 0 after a cached prefix."""
    chunks: list[SequenceChunk] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.chunks[-1].start + len(self.chunks[-1].tokens) if self.chunks else self.start

    @property
    def replica(self) -> Replica:
        return self.chunks[0].batch.place.replica

    @functools.cached_property
    def ids(self) -> Array:
        """Empty where the capture has none."""
        held = [each.batch.ids[each.tokens] for each in self.chunks if each.batch.ids is not None]
        return np.concatenate(held) if held else np.zeros(0, np.int64)

    def is_continuation(self, position: int) -> bool:
        """Whether that token came after the first pass, as sampled ones do."""
        return len(self.chunks) > 1 and position >= self.chunks[1].start

    def add(self, batch: Batch, tokens: Array) -> None:
        batch.position[tokens] = self.end + np.arange(len(tokens))
        self.chunks.append(SequenceChunk(batch, tokens, self.end))


def link(batches: Iterable[Batch], continues: bool | None) -> list[Sequence]:
    """Links runs into sequences.

    `continues` says whether a run without positions goes on from the step before, and None means to guess that for each
    run.
    """
    sequences: list[Sequence] = []
    groups: dict[Hashable, _RankGroup] = defaultdict(_RankGroup)
    for batch in batches:
        group = groups[batch.place.replica, min(batch.ranks)]
        found = [group.find(batch, row, run, continues) for row, run in enumerate(batch.runs)]
        group.previous = []
        for run, sequence in zip(batch.runs, found, strict=True):
            if sequence is None or sequence.chunks[-1].batch is batch:
                sequences.append(sequence := Sequence(run.start or 0))
            sequence.add(batch, run.tokens)
            group.previous.append(sequence)
            group.by_request[run.request] = sequence
        for sequence in reversed(group.previous):
            group.waiting[sequence.end].append(sequence)
    return sequences


def link_in_turn(batches: Iterable[Batch], *, by_row: bool) -> list[Sequence]:
    """Links with no regard to positions: each step goes on from the one before, row by row or as one sequence."""
    sequences: dict[Hashable, Sequence] = defaultdict(lambda: Sequence(0))
    for batch in batches:
        tokens = np.flatnonzero(batch.is_real)
        rows = tokens // batch.grid[1] * by_row
        for row in np.unique(rows).tolist():
            sequences[batch.place.replica, row].add(batch, tokens[rows == row])
    return list(sequences.values())


class _RankGroup:
    """The sequences that one group of ranks has seen."""

    def __init__(self) -> None:
        self.previous: list[Sequence] = []
        self.by_request: dict[Hashable, Sequence] = {}
        self.waiting: dict[int, list[Sequence]] = defaultdict(list)

    def find(self, batch: Batch, row: int, run: Run, continues: bool | None) -> Sequence | None:
        if run.start == 0:
            return None
        same_row = self.previous[row] if len(self.previous) == len(batch.runs) else None
        known = same_row if run.request is None else self.by_request.get(run.request)
        if run.start is None:
            guess = run.request is not None or batch.has_cache or len(run.tokens) == 1
            return known if (guess if continues is None else continues) else None
        if run.request is None and not (known and known.end == run.start):
            while waiting := self.waiting.get(run.start):
                if (sequence := waiting.pop()).end == run.start:
                    return sequence
        # Positions that are off by one are a finding, and no reason to lose track of the sequence.
        return known if known and abs(known.end - run.start) <= 1 else None
