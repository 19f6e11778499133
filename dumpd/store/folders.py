"""Finds captures on disk."""

import time
from pathlib import Path

from dumpd.core.errors import NotFoundError, UnreadableError
from dumpd.core.wording import listing
from dumpd.store.format.files import read_versioned
from dumpd.store.format.records import CHARTER_FILE, MANIFEST_FILE, Charter, Manifest
from dumpd.store.readers.native import RankReader
from dumpd.store.readers.sglang.rank import holds_dumps

_FINISHING_SECONDS = 2.0


def rank_folders(capture: Path) -> list[Path]:
    return sorted(manifest.parent for manifest in capture.glob(f"*.rank*/{MANIFEST_FILE}"))


def is_capture(path: Path) -> bool:
    return (path / CHARTER_FILE).is_file() or holds_dumps(path) or bool(rank_folders(path))


def is_foreign(capture: Path) -> bool:
    """Whether another tool wrote it, so that opening it loads torch."""
    return holds_dumps(capture) and not rank_folders(capture)


def created(capture: Path) -> float:
    """When the capture began. File times would not survive a copy, so they are the last resort."""
    try:
        if (capture / CHARTER_FILE).is_file():
            return read_versioned(capture / CHARTER_FILE, Charter).created
        return read_versioned(rank_folders(capture)[0] / MANIFEST_FILE, Manifest).created
    except (UnreadableError, IndexError):
        return capture.stat().st_mtime if capture.exists() else 0.0


def captures_in(*folders: Path) -> list[Path]:
    """The captures directly inside these folders, oldest first."""
    return sorted((path for folder in folders for path in folder.glob("[!.]*") if is_capture(path)), key=created)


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
        return is_recent and RankReader(rank).end is None
    except UnreadableError:
        return False  # Loading it says what is wrong.
    except FileNotFoundError:
        return True  # A file has just been renamed into place.


def require_capture(path: Path) -> Path:
    if is_capture(path):
        return path
    if not path.is_dir():
        raise NotFoundError(f"{path} is not a folder. Give a capture's folder, such as dumps/canary/c1.")
    if len(inside := captures_in(path)) == 1 and holds_dumps(inside[0]):
        return inside[0]
    if inside:
        raise NotFoundError(f"{path} is not a capture, but holds some. Choose one of: {listing(inside)}.")
    raise NotFoundError(f"{path} holds no capture. Give a folder that dumpd or SGLang's dumper wrote.")


def find_capture(reference: str, root: Path) -> Path:
    """A capture's folder, or a job's for its newest capture; as a path, or else under `root`."""
    for path in (Path(reference), root / reference):
        if is_capture(path):
            return path
        if inside := captures_in(path):
            # SGLang's folders do not say when they were made, so none of several is the newest.
            return require_capture(path) if holds_dumps(inside[-1]) else inside[-1]
    return require_capture(Path(reference))
