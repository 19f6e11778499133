"""Plain tables and remarks."""

import sys
from collections.abc import Iterable, Sequence

from dumpd.core.wording import printable


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Cells are never cut or wrapped, so that names can be copied and lines can be piped."""
    lines = [list(header), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print(indent + "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def remark(text: str) -> None:
    print(printable(text), file=sys.stderr)
