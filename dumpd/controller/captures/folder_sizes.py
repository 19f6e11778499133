"""Measures the controller's folder for the quota."""

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

from dumpd.controller.captures.catalog import TRANSIENT_PREFIXES
from dumpd.controller.state.database import STATE_FOLDER

_SETTLED_SECONDS = 10.0


class _Listing(NamedTuple):
    changed: int
    """0 for a folder whose files may still be growing."""
    own_bytes: int
    folders: list[str]


class FolderSizes:
    """Adds up files' sizes. It remembers the folders that have stopped changing, so that measuring again is cheap."""

    def __init__(self) -> None:
        self._known: dict[str, _Listing] = {}

    def of_root(self, root: Path) -> int:
        """Without the database and the audit log, which have bounds of their own."""
        seen: dict[str, _Listing] = {}
        total = self._size(str(root), seen)
        self._known = seen
        return total - (state.own_bytes if (state := seen.get(str(root / STATE_FOLDER))) else 0)

    def of(self, folder: Path) -> int:
        return self._size(str(folder), {})

    def _size(self, folder: str, seen: dict[str, _Listing]) -> int:
        try:
            changed = Path(folder).stat().st_mtime_ns
            listing = self._known.get(folder)
            if listing is None or listing.changed != changed:
                is_settled = time.time() - changed / 1e9 > _SETTLED_SECONDS
                listing = _Listing(changed if is_settled else 0, *_list(folder))
        except OSError:
            return 0
        seen[folder] = listing
        return listing.own_bytes + sum(self._size(inner, seen) for inner in listing.folders)


def _list(folder: str) -> tuple[int, list[str]]:
    size, folders = 0, []
    with os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if entry.is_dir(follow_symlinks=False):
                    folders += [] if entry.name.startswith(TRANSIENT_PREFIXES) else [entry.path]
                else:
                    size += entry.stat(follow_symlinks=False).st_size
    return size, folders
