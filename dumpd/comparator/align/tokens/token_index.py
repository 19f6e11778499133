"""Looks up which of a run's sequences have a given token at a given position."""

import functools
from collections import defaultdict
from collections.abc import Iterator

from dumpd.comparator.align.tokens.sequences import UNKNOWN, Sequence


class TokenIndex:
    """An index of sequences that no longer change."""

    def __init__(self, sequences: list[Sequence]) -> None:
        self._sequences = [each for each in sequences if len(each.ids)]
        self.starts = {each.start for each in self._sequences}
        self._at = functools.cache(self._by_id)

    def going_on(self, sequence: Sequence, position: int, token: int) -> Iterator[Sequence]:
        """Those that have the token at that position, and that agree with `sequence` before it."""
        for other in self._at(position).get(token, ()):
            start = min(position, max(other.start, sequence.start))
            ours, theirs = (
                each.ids[max(0, start - each.start) : max(0, position - each.start)] for each in (sequence, other)
            )
            if ((ours == theirs) | (ours == UNKNOWN) | (theirs == UNKNOWN)).all():
                yield other

    def _by_id(self, position: int) -> dict[int, list[Sequence]]:
        found = defaultdict(list)
        for each in (each for each in self._sequences if each.start <= position < each.end):
            found[each.id_at(position)].append(each)
        return found
