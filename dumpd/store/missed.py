"""Marks a job that was told to capture and did not. The mark lies in the job's folder, so it needs no controller."""

import math
from pathlib import Path

import msgspec

from dumpd.store.folders import created
from dumpd.store.format.files import write_atomically

MISSED_FILE = ".missed"


class MissedCommand(msgspec.Struct):
    """When a job missed a command to capture, and which jobs took its place."""

    since: float
    successors: list[str]
    """The jobs that did capture, and that came only after this one's last capture."""


def mark_missed(job_folder: Path, missed: MissedCommand) -> None:
    write_atomically(job_folder / MISSED_FILE, [msgspec.json.encode(missed), b"\n"])


def missed_after(capture: Path) -> MissedCommand | None:
    """None unless its job has missed a command since this capture began."""
    path = capture.absolute().parent / MISSED_FILE
    try:
        missed = msgspec.json.decode(path.read_bytes(), type=MissedCommand)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError):
        return MissedCommand(math.inf, [])  # Even a damaged mark shows that a command was missed.
    return missed if created(capture) < missed.since else None
