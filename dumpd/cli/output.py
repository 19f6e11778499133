"""Plain tables, remarks, and the files that commands write."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import printable


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Cells are never cut or wrapped, so that names can be copied and lines can be piped."""
    lines = [list(header), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print(indent + "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def remark(text: str) -> None:
    print(printable(text), file=sys.stderr)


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
