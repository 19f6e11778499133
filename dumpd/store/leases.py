"""Marks a folder as in use, in a way that other processes see and that ends with its holder."""

import fcntl
import os
import time
import weakref
from pathlib import Path
from typing import Any

from dumpd.core.errors import ConflictError

_READER_WAITS_SECONDS = 1.0
"""A reader waits this long, because the controller locks a capture for a moment to see whether it could delete it."""


class Lease:
    """A lock on a folder or a file. Readers share it. Whoever deletes or takes it over needs it alone, at once."""

    def __init__(self, folder: Path, *, alone: bool = False) -> None:
        self.folder = folder
        descriptor = os.open(folder, os.O_RDONLY | os.O_NONBLOCK)
        # A request that is cancelled may never reach its own `close`. The process's end releases the lock anyway.
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False
        deadline = time.monotonic() + (0 if alone else _READER_WAITS_SECONDS)
        while not _lock(descriptor, fcntl.LOCK_EX if alone else fcntl.LOCK_SH):
            if time.monotonic() >= deadline:
                self.close()
                raise ConflictError(
                    f"{folder} is being read, by a comparison, a download or dumpd.load. Try again once that has ended."
                    if alone
                    else f"{folder} is being deleted. Choose another capture."
                )
            time.sleep(0.01)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy takes a reader's lease of its own, since a descriptor must be closed only once."""
        return Lease, (self.folder.absolute(),)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Path:
        return self.folder

    def __exit__(self, *exception: object) -> None:
        self.close()


def _lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some filesystems have no locks, and their captures must still open.
    return True
