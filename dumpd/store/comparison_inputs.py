"""Refuses the captures of a comparison where they cannot be the ones that were meant."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from dumpd.core.errors import ConflictError, InvalidValueError
from dumpd.core.wording import listing
from dumpd.store.folders import captures_in
from dumpd.store.missed import missed_after
from dumpd.store.readers.registry import format_of


@dataclass(frozen=True)
class ComparisonInput:
    """A capture that was named for a comparison, with the facts that show whether it is the one that was meant."""

    folder: Path
    """For a capture that was fetched, its copy."""
    name: str
    job: str
    folder_id: str
    is_outdated: bool = False
    """It was taken as the newest of a job that has missed a command since."""
    successors: Sequence[str] = ()
    choices: Sequence[str] = ()
    """The job's captures, newest first."""
    is_newest_upload: bool = False
    """It was taken as the newest under a prefix in object storage."""

    @classmethod
    def of(cls, folder: Path, *, by_job: bool, root: Path | None = None) -> "ComparisonInput":
        """`by_job` says that only its job was named. With `root`, captures go by their ids."""

        def name(path: Path) -> str:
            return str(path.relative_to(root) if root else path)

        known = folder, name(folder), folder.resolve().parent.name, folder_id(folder)
        if not by_job or (missed := missed_after(folder)) is None:
            return cls(*known)
        return cls(*known, True, missed.successors, [name(each) for each in reversed(captures_in(folder.parent))])


def folder_id(folder: Path) -> str:
    """Identifies a folder under every path and mount. A copy of it gets another id."""
    status = folder.stat()
    return xxhash.xxh3_64_hexdigest(f"{status.st_ino} {status.st_ctime_ns}".encode())


def check_inputs(
    target: ComparisonInput, baseline: ComparisonInput | None = None, noise: ComparisonInput | None = None
) -> None:
    _refuse_outdated(target)
    for role, side in (("baseline", baseline), ("noise", noise)):
        if side is None:
            continue
        if side.folder_id == target.folder_id or _has_same_files(side.folder, target.folder):
            raise InvalidValueError(
                f"The {role} and the target are the same capture, {target.name}, so nothing could differ. "
                "Name two captures. A bare job stands for its newest."
            )
        if (side.is_newest_upload or target.is_newest_upload) and _is_same_recording(side.folder, target.folder):
            raise InvalidValueError(
                f"The {role}, {side.name}, is a copy of the target, so nothing could differ. "
                "Compare before you push, or name the earlier capture in full."
            )
        # One job that has taken another's place is rightly compared with the last capture of that one.
        if target.job not in side.successors:
            _refuse_outdated(side)


def _refuse_outdated(side: ComparisonInput) -> None:
    if side.is_outdated:
        raise ConflictError(
            f"The job {side.job!r} missed a command to capture, so its newest capture is from before that. "
            f"Capture again while it is up, or name a capture in full: {listing(side.choices)}."
        )


def _is_same_recording(*folders: Path) -> bool:
    first, second = (found.created(each) if (found := format_of(each)) else None for each in folders)
    return first is not None and first == second


def _has_same_files(first: Path, second: Path) -> bool:
    """Whether both are one folder, or one holds only links to the other's files."""
    try:
        if first.samefile(second):
            return True
        names, others = ({name for name in os.listdir(each) if name[0] != "."} for each in (first, second))  # noqa: PTH208
    except OSError:
        return False
    return bool(names) and names == others and all(_has_same_files(first / name, second / name) for name in names)
