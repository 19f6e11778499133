"""Reads what a comparison's worker left on disk."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from dumpd.comparator.model.figures import Figures
from dumpd.core.errors import UnreadableError
from dumpd.report.html import HtmlReport
from dumpd_client import RecordPage


def read_page(path: Path, status: str | None, offset: int, limit: int) -> RecordPage:
    page, total = [], 0
    with _opened(path) as lines:
        for line in lines:
            if status is None or (f'"status":"{status}"'.encode() in line and json.loads(line).get("status") == status):
                if offset <= total < offset + limit:
                    page.append(json.loads(line))
                total += 1
    return RecordPage(total=total, offset=offset, records=page)


def read_report(records: Path, figures: Path, sides: tuple[str, str]) -> str:
    report = HtmlReport()
    with _opened(records) as lines:
        for line in lines:
            report.add(line)
    with _opened(figures) as file:
        return report.render(msgspec.json.decode(file.read(), type=Figures), sides)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise UnreadableError(f"{path} cannot be read: {reason}. Run the comparison again.") from None
