"""The captures under the controller's folder, known by their ids. Every method here waits for the disk."""

import contextlib
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from dumpd.core.errors import ConflictError, NotFoundError, UnreadableError
from dumpd.core.wording import listing, suggestion
from dumpd.protocol.names import check_name, is_name
from dumpd.store.archive import INCOMING_PREFIX
from dumpd.store.folders import captures_in, is_capture
from dumpd.store.format.files import FILE_MODE, make_folder, read_versioned, write_versioned
from dumpd.store.format.records import CAPTURE_MANIFEST_FILE, CaptureManifest
from dumpd.store.leases import Lease
from dumpd.store.missed import MISSED_FILE, MissedCommand, mark_missed

logger = logging.getLogger("dumpd")

PIN_FILE = ".pinned"
"""It lies in the capture's own folder, so that a pin survives the loss of the database."""
_DELETED_PREFIX = ".deleted-"
_ASIDE_PREFIX = ".replaced-"
TRANSIENT_PREFIXES = (INCOMING_PREFIX, _DELETED_PREFIX, _ASIDE_PREFIX)
"""These mark folders that are being uploaded or deleted. The quota ignores them, so they push no capture out."""


class Catalog:
    """Finds, creates, pins and deletes captures' folders, and never leaves the root to do so."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def id_of(self, folder: Path) -> str:
        return folder.relative_to(self.root).as_posix()

    def place(self, job: str, name: str) -> Path:
        """Where that capture is or would be. No symlink is followed, since one could lead out of the root."""
        folder = self.root / check_name(job, "job") / check_name(name, "capture")
        for path in (folder.parent, folder):
            if path.is_symlink():
                raise _symlink_error(path)
        return folder

    def folders(self, job: str | None = None) -> list[Path]:
        """Oldest first."""
        jobs = [self.root / check_name(job, "job")] if job is not None else list(self.root.glob("*"))
        found = captures_in(*(each for each in jobs if is_name(each.name) and not each.is_symlink()))
        return [folder for folder in found if is_name(folder.name) and not folder.is_symlink()]

    def resolve(self, reference: str) -> Path:
        """`job/name`, or `job` for its newest capture."""
        job, slash, name = reference.partition("/")
        if slash and (folder := self.place(job, name)).is_dir() and is_capture(folder):
            return folder
        if not slash and (own := self.folders(job)):
            return own[-1]
        known = [self.id_of(each) for each in reversed(self.folders())]
        choices = f"There is: {listing(known)}." if known else "There is none yet: make one with /configure or /step."
        raise NotFoundError(f"No capture fits {reference!r}.{suggestion(reference, known, 0.8)} {choices}")

    def borrow(self, reference: str) -> Lease:
        """Leases a capture for reading. It cannot be deleted until the lease is closed."""
        refuse_symlinks(folder := self.resolve(reference))
        with contextlib.suppress(FileNotFoundError):
            lease = Lease(folder)
            if folder.is_dir():
                return lease
        raise NotFoundError(f"{reference} has just been deleted.")

    def is_used(self, job: str, name: str) -> bool:
        return os.path.lexists(self.root / job / name)

    def manifest(self, job: str, name: str, token: str) -> CaptureManifest | None:
        """The manifest of the capture with this token. None if it is gone, or if another capture has its name."""
        path = self.place(job, name) / CAPTURE_MANIFEST_FILE
        if not path.exists():
            return None
        manifest = read_versioned(path, CaptureManifest)
        return manifest if manifest.token == token else None

    def create(self, job: str, name: str, manifest: CaptureManifest) -> None:
        folder = self.place(job, name)
        try:
            make_folder(folder.parent, parents=True, exist_ok=True)
            make_folder(folder)
        except OSError as error:
            raise ConflictError(f"Cannot make {folder}: {error.strerror}. Check the controller's --dir.") from None
        try:
            write_versioned(folder / CAPTURE_MANIFEST_FILE, manifest)
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise ConflictError(f"Cannot write to {folder}: {error.strerror}. Free some space there.") from None

    def update(self, job: str, name: str, manifest: CaptureManifest) -> None:
        """Does nothing if the capture has been deleted, or if another has taken its name."""
        if self.manifest(job, name, manifest.token):
            write_versioned(self.place(job, name) / CAPTURE_MANIFEST_FILE, manifest)

    def add_problem(self, job: str, name: str, token: str, problem: str) -> None:
        if (manifest := self.manifest(job, name, token)) and problem not in manifest.problems:
            manifest.problems.append(problem)
            write_versioned(self.place(job, name) / CAPTURE_MANIFEST_FILE, manifest)

    def abort(self, job: str, name: str, token: str) -> None:
        """Removes the folder of a capture that could not be started."""
        if self.manifest(job, name, token):
            _remove(self.place(job, name))

    def set_missed(self, job: str, missed: MissedCommand | None) -> None:
        if (folder := self.root / job).is_dir() and not folder.is_symlink():
            if missed is None:
                (folder / MISSED_FILE).unlink(missing_ok=True)
            elif any(folder.iterdir()):
                mark_missed(folder, missed)

    def set_pin(self, reference: str, pinned: bool) -> None:
        with self.borrow(reference) as folder:
            try:
                if pinned:
                    (folder / PIN_FILE).touch(FILE_MODE)
                else:
                    (folder / PIN_FILE).unlink(missing_ok=True)
            except OSError as error:
                raise ConflictError(f"Cannot write to {folder}: {error.strerror}. Check its disk.") from None

    @contextlib.contextmanager
    def claim(self, folder: Path) -> Iterator[Path]:
        """Leases a capture for deleting. Raises `ConflictError` if it is pinned or being read."""
        # The first check keeps this lease from ever blocking a pinned capture's readers. The second catches a pin
        # that was set in between.
        self._refuse_pinned(folder)
        with Lease(folder, alone=True):
            self._refuse_pinned(folder)
            yield folder

    def delete(self, folder: Path) -> None:
        with contextlib.suppress(FileNotFoundError), self.claim(folder):
            _remove(folder)

    def set_aside(self, folder: Path) -> None:
        """Renames a capture so that its name is free. The caller must call `settle` afterwards."""
        with contextlib.suppress(FileNotFoundError), self.claim(folder):
            folder.rename(_aside(folder))

    def settle(self, folder: Path, *, is_replaced: bool) -> None:
        """Deletes the capture that was set aside if a new one has replaced it, and otherwise puts it back."""
        if is_replaced:
            shutil.rmtree(_aside(folder), ignore_errors=True)
        elif _aside(folder).exists():
            _aside(folder).rename(folder)

    def clear_leftovers(self) -> None:
        """Cleans up after uploads, deletions and replacements that a killed controller did not finish."""
        for aside in self.root.glob(f"*/{_ASIDE_PREFIX}*"):
            if not aside.parent.is_symlink():
                folder = aside.with_name(aside.name.removeprefix(_ASIDE_PREFIX))
                self.settle(folder, is_replaced=folder.exists())
        for folder in (*self.root.glob(f"{INCOMING_PREFIX}*"), *self.root.glob(f"*/{_DELETED_PREFIX}*")):
            if not folder.parent.is_symlink() or folder.parent == self.root:
                shutil.rmtree(folder, ignore_errors=True)

    def _refuse_pinned(self, folder: Path) -> None:
        if (folder / PIN_FILE).exists():
            raise ConflictError(f"{self.id_of(folder)} is pinned. Unpin it first, with `dumpd unpin`.")


def refuse_symlinks(capture: Path) -> None:
    pending = [capture]
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_symlink():
                    raise _symlink_error(Path(entry.path))
                if entry.is_dir():
                    pending.append(Path(entry.path))


def _symlink_error(path: Path) -> UnreadableError:
    return UnreadableError(f"{path} is a symlink, and the controller follows none. Move the files there, or push them.")


def _aside(folder: Path) -> Path:
    return folder.with_name(_ASIDE_PREFIX + folder.name)


def _remove(folder: Path) -> None:
    """Renames the folder before deleting it, so that no reader finds half a capture."""
    # This is a str because Path interns its parts, and some releases of Python 3.12 never free an interned string.
    renamed = f"{folder.parent}/{_DELETED_PREFIX}{uuid.uuid4().hex}"
    try:
        os.rename(folder, renamed)  # noqa: PTH104
        shutil.rmtree(renamed)
    except OSError as error:
        raise ConflictError(f"Cannot delete {folder}: {error.strerror}. Check its owner and mode.") from None
