"""Checks the path of a file that is to be written, before the work that makes it."""

import os
from collections.abc import Sequence
from pathlib import Path

from dumpd.core.errors import InvalidValueError


def writable(name: str, captures: Sequence[Path], *, is_folder: bool = False) -> Path:
    """Makes the folders above it, and leaves the file as it is, or absent, in case the command fails."""
    path = Path(name)
    for capture in captures:
        if path.resolve().is_relative_to(capture.resolve()):
            raise InvalidValueError(
                f"{path} lies inside {capture}, and dumpd never writes into a capture. Choose another."
            )
    try:
        (path if is_folder else path.parent).mkdir(parents=True, exist_ok=True)
        if not is_folder:
            is_new = not os.path.lexists(path)
            path.open("ab").close()
            if is_new:
                path.unlink()
    except OSError as error:
        raise InvalidValueError(f"Cannot write {path}: {error.strerror}. Give a file in a writable folder.") from None
    return path
