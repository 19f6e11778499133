"""Finds captures on disk."""

import time
from pathlib import Path

from dumpd.core.errors import NotFoundError
from dumpd.core.wording import listing, without_token
from dumpd.store.format.files import rank_folders
from dumpd.store.format.journal import read_journal
from dumpd.store.format.records import JOURNAL_FILE
from dumpd.store.readers.registry import format_of

_FINISHING_SECONDS = 2.0
_WHAT_IS_READ = (
    "Give a folder that dumpd, SGLang or msprobe wrote, a .npz or .safetensors file, or a folder of .npy files."
)


def is_capture(path: Path) -> bool:
    return format_of(path) is not None


def created(capture: Path) -> float:
    """When the capture began. File times would not survive a copy, so they are the last resort."""
    if (format := format_of(capture)) and (recorded := format.created(capture)) is not None:
        return recorded
    return capture.stat().st_mtime if capture.exists() else 0.0


def captures_in(*folders: Path) -> list[Path]:
    """The captures directly inside these folders, oldest first. A file is a capture only where a user names it."""
    inside = (path for folder in folders for path in folder.glob("[!.]*") if path.is_dir())
    return sorted(filter(is_capture, inside), key=created)


def captures_under(root: Path) -> list[Path]:
    """Those that `record` wrote directly inside `root`, and each job's, oldest first."""
    return captures_in(root, *root.glob("[!.]*"))


def wait_while_finishing(capture: Path) -> None:
    """A live capture's last step closes a moment after its request has been answered."""
    deadline = time.monotonic() + _FINISHING_SECONDS
    while time.monotonic() < deadline and any(map(_is_being_written, rank_folders(capture))):
        time.sleep(0.05)


def _is_being_written(rank: Path) -> bool:
    try:
        is_recent = time.time() - max(path.stat().st_mtime for path in rank.iterdir()) < _FINISHING_SECONDS
        return is_recent and read_journal(rank / JOURNAL_FILE).end is None
    except FileNotFoundError:
        return True  # A file has just been renamed into place.


def _is_undated(capture: Path) -> bool:
    """Among such captures none is the newest, so their parent folder stands for one only if it is alone."""
    format = format_of(capture)
    return format is not None and not format.records_window


def require_capture(path: Path) -> Path:
    """The capture that `path` stands for. Raises `NotFoundError` if there is none."""
    if is_capture(path):
        return path
    if path.is_file():
        raise NotFoundError(f"{path} is no kind of file that dumpd reads. {_WHAT_IS_READ}")
    if not path.is_dir():
        name = without_token(str(path))  # A URL that was made a `Path` ends up here.
        raise NotFoundError(f"{name} is not a folder or a file. Give a capture's folder, such as dumps/canary/c1.")
    if len(inside := captures_in(path)) == 1 and _is_undated(inside[0]):
        return inside[0]
    if inside:
        raise NotFoundError(f"{path} is not a capture, but holds some. Choose one of: {listing(inside)}.")
    raise NotFoundError(f"{path} holds no capture. {_WHAT_IS_READ}")


def find_capture(reference: str, root: Path) -> Path:
    """A capture's folder, or a job's for its newest capture; as a path, or else under `root`."""
    for path in (Path(reference), root / reference):
        if format := format_of(path):
            return format.whole_of(path)
        if inside := captures_in(path):
            return require_capture(path) if _is_undated(inside[-1]) else inside[-1]
    return require_capture(root / reference if (root / reference).is_file() else Path(reference))
