"""Links the runs of successive steps into sequences.

A token's place in its sequence follows from the order of the steps. The positions that the model was given only help
to tell which sequence a run belongs to, since they may be the very thing that is wrong.
"""

import copy
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.runs import Run
from dumpd.comparator.pairing.bundles import Place
from dumpd.store.completeness import Replica
from dumpd.store.format.dtypes import Array

UNKNOWN = -1
"""The id of a token that a lost step ran."""
_MOST_DRAFTS = 32


@dataclass(frozen=True, eq=False)
class SequenceChunk:
    """The tokens of a sequence that one batch ran. `start` is the position of the first."""

    batch: Batch
    tokens: Array
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(eq=False)
class Sequence:
    """One request's tokens over all steps: its prompt, and what was generated from it."""

    start: int
    """The position of its first captured token. It is past 0 after a cached prefix."""
    chunks: list[SequenceChunk] = field(default_factory=list)
    is_rejected: bool = False
    """Whether these are drafts that were cut off another sequence, which went on without them."""
    _ids: Array | None = None

    @property
    def end(self) -> int:
        return self.chunks[-1].end if self.chunks else self.start

    @property
    def replica(self) -> Replica:
        return self.chunks[0].batch.place.replica

    @property
    def ids(self) -> Array:
        """Empty where the capture has none."""
        if self._ids is None:
            held = [(each, ids) for each in self.chunks if (ids := each.batch.ids) is not None]
            self._ids = np.full(self.end - self.start if held else 0, UNKNOWN, np.int64)
            for each, ids in held:
                self._ids[each.start - self.start : each.end - self.start] = ids[each.tokens]
        return self._ids

    def is_continuation(self, position: int) -> bool:
        """Whether that token came after the first pass, as sampled ones do."""
        return len(self.chunks) > 1 and position >= self.chunks[1].start

    def between(self, start: int, end: int) -> Iterator[tuple[Batch, Array]]:
        """Its tokens from one position up to another, batch by batch."""
        for each in self.chunks:
            if each.start < end and start < each.end:
                yield each.batch, each.tokens[max(0, start - each.start) : end - each.start]

    def add(self, batch: Batch, tokens: Array, start: int | None = None) -> None:
        """`start` is given only after a lost step."""
        chunk = SequenceChunk(batch, tokens, self.end if start is None else start)
        batch.position[tokens] = chunk.start + np.arange(len(tokens))
        self.chunks.append(chunk)
        batch.request[tokens], self._ids = id(self), None

    def extend(self, chunks: Iterable[SequenceChunk]) -> None:
        for each in chunks:
            self.add(each.batch, each.tokens)

    def move_to(self, start: int) -> None:
        chunks, self.chunks, shift, self.start = self.chunks, [], start - self.start, start
        for each in chunks:
            self.add(each.batch, each.tokens, each.start + shift)

    def roll_back(self, position: int) -> "Sequence":
        """Cuts off the last chunk's tokens from that position on, and returns them."""
        last, drafts = self.chunks.pop(), Sequence(position, is_rejected=True)
        self.add(last.batch, last.tokens[: position - last.start], last.start)
        drafts.chunks.append(SequenceChunk(last.batch, last.tokens[position - last.start :], position))
        return drafts


class Linker:
    """Links one capture's runs into sequences.

    Where the capture leaves open whether a run goes on from the step before, `continues` says so. None means to guess.
    """

    def __init__(self, continues: bool | None, lost: Container[Place] = ()) -> None:
        self._continues, self._lost = continues, lost
        self.has_guessed = False
        self._sequences: list[Sequence] = []

    def link(self, batches: Iterable[Batch]) -> list[Sequence]:
        groups: dict[Hashable, _RankGroup] = defaultdict(_RankGroup)
        for batch in batches:
            group = groups[batch.place.replica, min(batch.ranks)]
            found = group.ending_at_the_start_of(batch)
            taken = set(found)
            for row, run in enumerate(batch.runs):
                known = None if found[row] or run.start == 0 else group.known(batch, row)
                if known and known not in taken and self._goes_on(known, batch, run):
                    taken.add(known)
                    found[row] = known
                elif sequence := found[row]:
                    sequence.add(batch, run.tokens)
            if found == group.previous and group.batch and group.batch.encoder and not batch.is_encoding:
                batch.encoder = copy.copy(group.batch.encoder)
                batch.encoder.place = batch.place
            group.note(batch, [each or self._begin(batch, run) for each, run in zip(found, batch.runs, strict=True)])
        return self._sequences

    def _begin(self, batch: Batch, run: Run) -> Sequence:
        self._sequences.append(sequence := Sequence(run.start or 0))
        sequence.add(batch, run.tokens)
        return sequence

    def _goes_on(self, known: Sequence, batch: Batch, run: Run) -> bool:
        """Adds the run to the sequence that its row or its request had before, if it belongs there."""
        last, place, start = known.chunks[-1], batch.place, None
        lost = sum(Place(place.replica, step) in self._lost for step in range(last.batch.place.step + 1, place.step))
        is_one_token, has_skipped = len(run.tokens) == 1, place.step > last.batch.place.step + 1
        if run.start is None:
            if not self._guess((run.request is not None or batch.has_cache or is_one_token) and not batch.is_encoding):
                return False
            start = known.end + lost * len(run.tokens)
        elif run.start > known.end and has_skipped and (lost or run.is_counted):
            if not self._guess(run.start - known.end <= (place.step - last.batch.place.step) * _MOST_DRAFTS):
                return False
            start = run.start
        elif last.start < run.start < known.end <= run.start + _MOST_DRAFTS and self._rolls_back(known, run):
            self._sequences.append(known.roll_back(run.start))
        elif run.is_counted or not self._guess(abs(known.end - run.start) == 1 or (is_one_token and not has_skipped)):
            return False
        known.add(batch, run.tokens, start)
        return True

    def _rolls_back(self, known: Sequence, run: Run) -> bool:
        """After a prompt, going back may also be a wrong position, or the next request's cached prefix."""
        if len(known.chunks) > 1:
            return self._guess(len(known.chunks[-1].tokens) <= _MOST_DRAFTS)
        return self._guess(len(run.tokens) <= _MOST_DRAFTS and (run.is_counted or len(run.tokens) > 1))

    def _guess(self, guess: bool) -> bool:
        self.has_guessed = True
        return guess if self._continues is None else self._continues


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
        self.batch: Batch | None = None
        self.previous: list[Sequence] = []
        """Those of `batch`, row by row."""
        self._by_request: dict[Hashable, Sequence] = {}
        self._by_end: dict[int, list[Sequence]] = defaultdict(list)

    def known(self, batch: Batch, row: int) -> Sequence | None:
        """The sequence that had this run's request id, or else its row."""
        if (request := batch.runs[row].request) is not None:
            return self._by_request.get(request)
        return self.previous[row] if len(self.previous) == len(batch.runs) else None

    def ending_at_the_start_of(self, batch: Batch) -> list[Sequence | None]:
        known = (self.known(batch, row) for row in range(len(batch.runs)))
        found = [each if each and each.end == run.start else None for each, run in zip(known, batch.runs, strict=True)]
        found = [each if each not in found[:row] else None for row, each in enumerate(found)]
        for row, run in enumerate(batch.runs):
            waiting = self._by_end.get(run.start or 0, []) if run.request is None else []
            while waiting and found[row] is None:
                sequence = waiting.pop()
                found[row] = sequence if sequence.end == run.start and sequence not in found else None
        return found

    def note(self, batch: Batch, sequences: list[Sequence]) -> None:
        self.batch, self.previous = batch, sequences
        for run, sequence in zip(reversed(batch.runs), reversed(sequences), strict=True):
            self._by_request[run.request] = sequence
            self._by_end[sequence.end].append(sequence)
