"""Keeps listings fast for captures of hours, whose journals are too long to read again for each request."""

import contextlib
import functools
import threading
from dataclasses import dataclass, field
from pathlib import Path

from dumpd.store.format.files import rank_folders
from dumpd.store.format.journal import DamagedLine, read_lines
from dumpd.store.format.records import CAPTURE_MANIFEST_FILE, JOURNAL_FILE, Segment

LONG_JOURNAL_BYTES = 2**20


@dataclass
class Totals:
    """The running totals of one journal. Each update reads only the lines that are new."""

    steps: int = 0
    tensors: int = 0
    bytes: int = 0
    dropped: int = 0
    _offset: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def read_on(self, journal: Path) -> "Totals":
        with self._lock, contextlib.suppress(OSError):
            for line, line_end in read_lines(journal, self._offset):
                if isinstance(line, Segment):
                    self.steps = max(self.steps, line.step + 1)
                    self.tensors += line.tensors
                    self.bytes += line.bytes
                    self.dropped += sum(line.dropped.values()) if line.dropped else 0
                elif isinstance(line, DamagedLine):
                    break
                self._offset = line_end
        return self


def state_if_long(folder: Path) -> tuple[tuple[int, int], ...] | None:
    """A cache key that changes when a journal grows or a file comes or goes. None if the journals are short."""
    try:
        ranks = rank_folders(folder)
        journals = [path.stat() for rank in ranks if (path := rank / JOURNAL_FILE).exists()]
        if max((each.st_size for each in journals), default=0) < LONG_JOURNAL_BYTES:
            return None
        others = [path.stat() for path in (folder / CAPTURE_MANIFEST_FILE, *ranks) if path.exists()]
    except OSError:
        return None
    return tuple((each.st_size, each.st_mtime_ns) for each in (*journals, *others))


def totals_so_far(folder: Path, created: float) -> list[Totals]:
    """The totals of each rank of a capture that is recording. `created` tells it from an earlier one of its name."""
    known = _totals(folder, created)
    return [known.setdefault(rank.name, Totals()).read_on(rank / JOURNAL_FILE) for rank in rank_folders(folder)]


@functools.lru_cache(maxsize=64)
def _totals(folder: Path, created: float) -> dict[str, Totals]:
    return {}
