"""Packs many steps of statistics into one file, since such steps are small and can go on for hours."""

import time
import zlib
from collections.abc import Sequence

import msgspec

from dumpd.store.format.records import Entry, Segment, SkippedSteps
from dumpd.store.format.segments import Item, checksum

_MAX_BYTES = 4 * 2**20
_MAX_LINES = 512
_SECONDS = (1.0, 60.0)
_SHARE_OF_AGE = 0.05
"""The time between files grows with the capture's age, so a new one is soon readable and a long one makes few files."""


class SharedFile:
    """Buffers compressed entries for the next file, and the journal's lines that must be written after it."""

    def __init__(self) -> None:
        self.lines: list[Segment | SkippedSteps] = []
        self.items: list[Item] = []
        self.bytes = 0
        self._began = self._emptied = time.monotonic()

    @property
    def is_due(self) -> bool:
        now = time.monotonic()
        interval = min(max(_SECONDS[0], _SHARE_OF_AGE * (now - self._began)), _SECONDS[1])
        is_full = self.bytes >= _MAX_BYTES or len(self.lines) >= _MAX_LINES
        return bool(self.lines) and (is_full or now - self._emptied >= interval)

    def add_items(self, segment: Segment, items: Sequence[Item]) -> None:
        for entry, data in items:
            if data is not None:
                entry.checksum = checksum(data)
                entry.key = f"{entry.checksum}.{entry.dtype}.{'x'.join(map(str, entry.shape))}"
                self._add(Entry(entry.key, "values", 0, dtype=entry.dtype, shape=entry.shape), bytes(data))
        packed = zlib.compress(msgspec.json.encode([entry for entry, _ in items]), 1)
        segment.part = len(self.items)
        self._add(Entry(f"entries.{segment.part}", "entries", 0, dtype="uint8", shape=(len(packed),)), packed)

    def add_line(self, line: Segment | SkippedSteps) -> None:
        last = self.lines[-1] if self.lines else None
        if isinstance(last, Segment) and line == Segment(last.step, finishes_step=True):
            last.finishes_step = True
        else:
            self.lines.append(line)

    def empty(self) -> None:
        self.lines, self.items, self.bytes, self._emptied = [], [], 0, time.monotonic()

    def _add(self, entry: Entry, data: bytes) -> None:
        self.items.append((entry, data))
        self.bytes += len(data)
