"""Turns what a user calls a capture into its files on this machine: a path, a job, or a URL that is fetched."""

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from dumpd.core.environment import read_environment
from dumpd.core.errors import NotFoundError
from dumpd.core.urls import is_of_a_controller, is_url, shown
from dumpd.core.wording import without_token
from dumpd.store import capture
from dumpd.store.comparison_inputs import ComparisonInput, check_inputs
from dumpd.store.folders import find_capture, wait_while_finishing
from dumpd.store.leases import Lease


def load(path: str | os.PathLike[str]) -> capture.Capture:
    """Open a capture, another tool's dumps or saved arrays, by path or by URL.

    No controller deletes it until it is closed, or nothing refers to it any more. A URL's copy lasts as long.
    """
    if not is_url(reference := os.fspath(path)):
        return capture.load(path)
    lease = _TemporaryCopy()
    try:
        return capture.Capture(download(reference, lease.folder).folder, lease)
    except BaseException:
        lease.close()
        raise


class _TemporaryCopy(Lease):
    """A folder that goes when its lease ends."""

    def __init__(self) -> None:
        folder = tempfile.mkdtemp(prefix="dumpd-")
        self._remove = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        super().__init__(Path(folder))

    def close(self) -> None:
        super().close()
        self._remove()


def download(reference: str, root: Path, folder: Path | None = None, url: str | None = None) -> ComparisonInput:
    """`reference` is a URL, or an id on the controller at `url`."""
    # Each is slow to import, and a capture on this machine needs neither.
    if is_url(reference) and not is_of_a_controller(reference):
        from dumpd.library import object_storage

        return object_storage.download(reference, root, folder)
    from dumpd.library import controllers

    return controllers.download(reference, root, folder, url)


@contextlib.contextmanager
def local_capture(reference: str) -> Iterator[Path]:
    """A path, a job or a URL, as a capture's folder that no controller deletes during the block."""
    with _local_input(reference) as side:
        yield side.folder


class Folders(list[Path]):
    """The folders of a comparison's captures."""

    urls: dict[str, str]
    """Where those that are temporary copies came from, by their keys in a report's config."""


@contextlib.contextmanager
def captures_to_judge(target: str, baseline: str | None = None, noise: str | None = None) -> Iterator[Folders]:
    """As `local_capture`, for those given of the baseline, the target and the noise, in that order."""
    given = {"baseline": baseline, "target": target, "noise": noise}
    with contextlib.ExitStack() as held:
        sides = {
            role: held.enter_context(_local_input(reference))
            for role, reference in given.items()
            if reference is not None
        }
        check_inputs(**sides)
        folders = Folders(side.folder for side in sides.values())
        # A prefix in object storage has been resolved to one of its captures.
        urls = {role: side.name if is_url(side.name) else given[role] or "" for role, side in sides.items()}
        folders.urls = {f"{role}_path": shown(url) for role, url in urls.items() if is_url(url) and role != "noise"}
        yield folders


@contextlib.contextmanager
def _local_input(reference: str) -> Iterator[ComparisonInput]:
    if is_url(reference):
        with tempfile.TemporaryDirectory(prefix="dumpd-") as scratch:
            yield download(reference, Path(scratch))
        return
    root = read_environment().dir
    if not (Path(reference).exists() or (root / reference).exists()):
        raise NotFoundError(
            f"{without_token(reference)} is not a folder or a file, here or in {root}. Give a capture's folder, such "
            "as dumps/canary/c1. If a controller keeps it elsewhere, give its URL, such as "
            "http://HOST:7460/captures/canary/c1."
        )
    with Lease(find_capture(reference, root)) as folder:
        wait_while_finishing(folder)
        yield ComparisonInput.of(folder, by_job=folder not in (Path(reference), root / reference))
