"""Links the runs of successive steps into sequences.

A token's place in its sequence follows from the order of the steps. The positions that the model was given only help
to tell which sequence a run belongs to, since they may be the very thing that is wrong. Where a capture leaves that
open, the other run's sequences can settle it: a run goes where the other run has the same tokens.
"""

import copy
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.runs import Run
from dumpd.comparator.align.tokens.sequences import MOST_DRAFTS, Sequence
from dumpd.comparator.align.tokens.token_index import TokenIndex
from dumpd.comparator.pairing.bundles import Place


class _Link(NamedTuple):
    """Where a run goes on. A start before the sequence's end rolls drafts back, and one past it skips lost steps."""

    sequence: Sequence
    start: int


class Linker:
    """Links one capture's runs.

    `continues` says whether a run goes on from the step before, where nothing shows it. None means to guess each time.
    """

    def __init__(self, continues: bool | None, lost: Container[Place], others: list[Sequence] | None = None) -> None:
        self._continues, self._lost = continues, lost
        self._others = TokenIndex([each for each in others if not each.is_rejected]) if others else None
        self.has_guessed = False
        self.is_certain = True
        """Whether request ids or masks have shown where every run belongs."""
        self._sequences: list[Sequence] = []

    def link(self, batches: Iterable[Batch]) -> list[Sequence]:
        groups: dict[Hashable, _RankGroup] = defaultdict(_RankGroup)
        for batch in batches:
            group = groups[batch.place.replica, min(batch.ranks)]
            batch.split_runs(group.are_all_ends)
            found: list[Sequence] = []
            for run, link in zip(batch.runs, self._links_of(batch, group), strict=True):
                self.is_certain &= _is_certain(run, link, is_first=group.batch is None)
                found.append(self._add(batch, run, link or self._after_a_jump(batch, run, found)))
                if link is None and run.start and run.request is not None:
                    found[-1].resumes = group.known(batch, len(found) - 1)
            if len(found) == len(group.previous) and group.batch and group.batch.encoder and not batch.is_encoding:
                batch.encoder = copy.copy(group.batch.encoder)
                batch.encoder.place = batch.place
            group.note(batch, found)
        return self._sequences

    def _links_of(self, batch: Batch, group: "_RankGroup") -> list[_Link | None]:
        """The rules go from the strongest evidence to the weakest, and a sequence takes one run."""
        links: list[_Link | None] = [None] * len(batch.runs)
        taken: set[Sequence] = set()
        rules = [self._as_stated_and_shown, self._as_stated_if_alone, self._as_shown] if self._others else []
        for rule in (*rules, self._as_stated, self._as_guessed):
            for row in (row for row, link in enumerate(links) if link is None):
                links[row] = link = next((it for it in rule(batch, row, group) if it.sequence not in taken), None)
                taken.update([link.sequence] if link else [])
        return links

    def _add(self, batch: Batch, run: Run, link: _Link | None) -> Sequence:
        sequence, start = link or (Sequence(run.start or 0), run.start or 0)
        if link is None:
            sequence.follows_a_loss = Place(batch.place.replica, batch.place.step - 1) in self._lost
            self._sequences.append(sequence)
        elif start < sequence.end:
            self._sequences.append(sequence.roll_back(start))
        sequence.add(batch, run.tokens, start)
        return sequence

    def _as_stated(self, batch: Batch, row: int, group: "_RankGroup") -> Iterator[_Link]:
        return (_Link(it, it.end) for it in group.reaching(batch, row) if it.end == batch.runs[row].start)

    def _as_stated_and_shown(self, batch: Batch, row: int, group: "_RankGroup") -> Iterator[_Link]:
        run = batch.runs[row]
        links = (_Link(each, run.start or 0) for each in group.reaching(batch, row))
        return (each for each in links if self._is_shown(each, batch, run))

    def _as_stated_if_alone(self, batch: Batch, row: int, group: "_RankGroup") -> Iterator[_Link]:
        """The other run knows nothing of other traffic, nor of a sequence that has parted from its own."""
        return (
            it
            for it in self._as_stated(batch, row, group)
            if not self._goes_on_from(it.sequence, it.sequence.chunks[-1].start)
        )

    def _as_shown(self, batch: Batch, row: int, group: "_RankGroup") -> Iterator[_Link]:
        """The run's positions are wrong, or it has none."""
        run = batch.runs[row]
        for sequence in () if run.is_counted or batch.is_encoding else group.last_seen(batch, row):
            for link in (_Link(sequence, start) for start in reversed(sequence.places_to_go_on)):
                # A new request may begin with the token that an old one lacks, but hardly with all of them.
                if self._is_shown(link, batch, run, is_whole=not run.start):
                    yield link

    def _after_a_jump(self, batch: Batch, run: Run, before: list[Sequence]) -> _Link | None:
        """Without bounds, a jump in one prompt's positions looks like the next request."""
        link = _Link(before[-1], before[-1].end) if before and run.is_inferred and self._others else None
        return link if link and self._is_shown(link, batch, run, is_whole=True) else None

    def _is_shown(self, link: _Link, batch: Batch, run: Run, *, is_whole: bool = False) -> bool:
        """Whether the other run goes on with this run's first token, or with all. Only what it lacks is rolled back."""
        if self._others is None or batch.ids is None:
            return False
        (sequence, start), ids = link, batch.ids[run.tokens]
        if start < sequence.end and self._goes_on_from(sequence, start):
            return False
        found = (
            it.ids[start - it.start :] for it in self._others.going_on(sequence, start, ids[0]) if it.start < start
        )
        return any(not is_whole or np.array_equal(rest[: len(ids)], ids[: len(rest)]) for rest in found)

    def _goes_on_from(self, sequence: Sequence, position: int) -> bool:
        """Whether the other run has the sequence's token at that position."""
        return bool(self._others and any(self._others.going_on(sequence, position, sequence.id_at(position))))

    def _as_guessed(self, batch: Batch, row: int, group: "_RankGroup") -> Iterator[_Link]:
        run, known = batch.runs[row], group.known(batch, row)
        if known and run.start != 0 and (start := self._guessed_start(known, batch, run)) is not None:
            yield _Link(known, start)

    def _guessed_start(self, known: Sequence, batch: Batch, run: Run) -> int | None:
        """Where the run goes on from the sequence that its row or its request had before, if it does."""
        last, place = known.chunks[-1], batch.place
        skipped = range(last.batch.place.step + 1, place.step)
        lost, count = sum(Place(place.replica, step) in self._lost for step in skipped), len(run.tokens)
        if run.start is None:
            if batch.is_decoders and known.chunks[0].batch.is_encoding and not batch.is_encoding and count == 1:
                return known.end + lost
            goes_on = (run.request is not None or batch.has_cache or count == 1) and not batch.is_encoding
            return known.end + lost * count if self._guess(goes_on) else None
        if run.start > known.end and skipped and (lost or run.is_counted):
            return run.start if self._guess(run.start - known.end <= len(skipped) * MOST_DRAFTS) else None
        if run.start in known.places_to_go_on[:-1]:
            if self._goes_on_from(known, run.start) and (count > 1 or run.is_counted):
                return None
            # After a prompt, going back may also be a wrong position, or the next request's cached prefix.
            is_short = (
                len(last.tokens) <= MOST_DRAFTS
                if known.chunks[1:]
                else count <= MOST_DRAFTS and (run.is_counted or count > 1)
            )
            if self._guess(is_short):
                return run.start
        is_near = abs(known.end - run.start) == 1 or (count == 1 and not skipped)
        return known.end if not (run.is_counted or self._others) and self._guess(is_near) else None

    def _guess(self, guess: bool) -> bool:
        self.has_guessed = True
        return guess if self._continues is None else self._continues


def _is_certain(run: Run, link: _Link | None, *, is_first: bool) -> bool:
    if link is None:
        return run.start == 0 and (run.is_counted or (is_first and not run.is_inferred))
    is_plain = link.start == link.sequence.end == run.start
    return is_plain and (run.is_counted or (run.request is not None and len(link.sequence.chunks[-1].tokens) == 1))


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
        self._by_place: dict[int, list[Sequence]] = defaultdict(list)

    def known(self, batch: Batch, row: int) -> Sequence | None:
        """The sequence that had this run's request id, or else its row."""
        if (request := batch.runs[row].request) is not None:
            return self._by_request.get(request)
        return self.previous[row] if len(self.previous) == len(batch.runs) else None

    def last_seen(self, batch: Batch, row: int) -> list[Sequence]:
        """Those that the run may belong to whatever its positions, the likeliest first."""
        return [*filter(None, [self.known(batch, row)]), *(self.previous if batch.runs[row].request is None else ())]

    def reaching(self, batch: Batch, row: int) -> Iterator[Sequence]:
        """Those that can go on at the run's stated start, the likeliest first."""
        run = batch.runs[row]
        if not run.start:
            return
        if (known := self.known(batch, row)) and run.start in known.places_to_go_on:
            yield known
        if run.request is None:
            waiting = self._by_place[run.start] = [
                it for it in self._by_place[run.start] if run.start in it.places_to_go_on
            ]
            yield from reversed(waiting)

    def are_all_ends(self, positions: range) -> bool:
        """Whether the last step has left a sequence at each of these positions."""
        return len(positions) <= len(self.previous) and {each.end for each in self.previous}.issuperset(positions)

    def note(self, batch: Batch, sequences: list[Sequence]) -> None:
        self.batch, self.previous = batch, sequences
        for run, sequence in zip(reversed(batch.runs), reversed(sequences), strict=True):
            self._by_request[run.request] = sequence
            for position in sequence.places_to_go_on if run.request is None else ():
                self._by_place[position].append(sequence)
