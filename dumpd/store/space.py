"""How much a folder holds, and how much more its disk may take."""

import contextlib
import os
import shutil
from pathlib import Path

from dumpd.core.errors import NoDiskSpaceError
from dumpd.core.wording import size_in_words


def bytes_under(folder: Path) -> int:
    total = 0
    for parent, _, files in os.walk(folder):
        for file in files:
            with contextlib.suppress(OSError):  # It was renamed or deleted meanwhile.
                total += Path(parent, file).lstat().st_size
    return total


def spare_bytes(folder: Path, floor: int) -> int:
    """What may be written there before the disk is down to `floor`."""
    return shutil.disk_usage(folder).free - floor


def floor_reached(floor: int) -> str:
    return (
        f"the disk is down to its floor of {size_in_words(floor)} free. Free some space, or lower DUMPD_MIN_FREE_BYTES"
    )


def require_room(folder: Path, floor: int) -> int:
    """The spare bytes, if the folder can be written to at all."""
    try:
        spare = spare_bytes(folder, floor)
    except OSError as error:
        raise NoDiskSpaceError(f"Cannot write to {folder}: {error.strerror}. Make it a writable folder.") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise NoDiskSpaceError(f"Cannot write to {folder}: it is read-only. Check its mount, owner and group.")
    if spare <= 0:
        raise NoDiskSpaceError(f"Cannot write to {folder}: {floor_reached(floor)}.")
    return spare
