"""A sequence is one request's tokens over all steps."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from dumpd.comparator.align.tokens.batches import Batch
from dumpd.store.completeness import Replica
from dumpd.store.format.dtypes import Array

UNKNOWN = -1
"""The id of a token that a lost step ran."""
MOST_DRAFTS = 32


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
    cut_from: "Sequence | None" = None
    """For rejected drafts: the sequence that went on without them."""
    resumes: "Sequence | None" = None
    """For one that starts late: the last that had its request id, as before a preemption."""
    has_rolled_back: bool = False
    follows_a_loss: bool = False
    """Whether the step before its first cannot be read, so that it may have begun there."""
    _ids: Array | None = None

    @property
    def end(self) -> int:
        return self.chunks[-1].end if self.chunks else self.start

    @property
    def is_rejected(self) -> bool:
        return self.cut_from is not None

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

    @property
    def places_to_go_on(self) -> range:
        """The positions at which its next run may start: its end, or that of the drafts that it keeps."""
        return range(max(self.chunks[-1].start + 1, self.end - MOST_DRAFTS), self.end + 1)

    @property
    def decodes_from(self) -> int | None:
        """The position of the first token that a step ran alone, after the prompt."""
        return next((each.start for each in self.chunks[1:] if len(each.tokens) == 1), None)

    def id_at(self, position: int) -> int:
        return int(self.ids[position - self.start])

    def is_continuation(self, position: int) -> bool:
        """Whether that token came after the first pass, as sampled ones do."""
        return len(self.chunks) > 1 and position >= self.chunks[1].start

    def between(self, start: int, end: int) -> Iterator[tuple[Batch, Array]]:
        """Its tokens from one position up to another, batch by batch."""
        for each in self.chunks:
            if each.start < end and start < each.end:
                yield each.batch, each.tokens[max(0, start - each.start) : end - each.start]

    def add(self, batch: Batch, tokens: Array, start: int | None = None) -> None:
        """`start` lies past its end only after a lost step."""
        chunk = SequenceChunk(batch, tokens, self.end if start is None else start)
        batch.position[tokens] = chunk.start + np.arange(len(tokens))
        if self._ids is not None and batch.ids is not None:
            self._ids = np.concatenate([self._ids, np.full(chunk.start - self.end, UNKNOWN), batch.ids[tokens]])
        self.chunks.append(chunk)
        batch.sequence_ids[tokens] = id(self)

    def move_to(self, start: int) -> None:
        chunks, self.chunks, shift, self.start = self.chunks, [], start - self.start, start
        self._ids = None
        for each in chunks:
            self.add(each.batch, each.tokens, each.start + shift)

    def roll_back(self, position: int) -> "Sequence":
        """Cuts off the last chunk's tokens from that position on, and returns them."""
        last, drafts = self.chunks.pop(), Sequence(position, cut_from=self)
        self.has_rolled_back, self._ids = True, None
        self.add(last.batch, last.tokens[: position - last.start], last.start)
        drafts.chunks.append(SequenceChunk(last.batch, last.tokens[position - last.start :], position))
        return drafts
