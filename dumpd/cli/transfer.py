"""Moves captures between this machine and controllers: `dumpd pull`, `dumpd push`, and URLs in place of folders."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import unquote

import typer

from dumpd.cli.flags import Url
from dumpd.core.environment import read_environment
from dumpd.core.errors import InvalidValueError, NotFoundError
from dumpd.core.wording import counted, printable, size_in_words
from dumpd.protocol.names import check_name
from dumpd_client import CaptureInfo, DumpClient

if TYPE_CHECKING:
    from dumpd.store.comparison_inputs import ComparisonInput

_CAPTURE_URL = re.compile(r"(?P<controller>https?://[^?#]+?)/captures/(?P<id>[^/?#]+(/[^/?#]+)?)(/archive)?/?")
_CONTROLLER_URL = re.compile(r"https?://[^/?#]+/?")


def pull(
    capture: Annotated[str, typer.Argument(help="Its URL, as in http://pod:7460/captures/canary/c1, or its id.")],
    folder: Annotated[Path | None, typer.Argument(help="A new folder. Default: job/name under DUMPD_DIR.")] = None,
    url: Url = None,
) -> None:
    """Copy a capture from a controller into a folder."""
    from dumpd.controller.captures.descriptions import describe_capture

    folder = _fetch(*_locate(capture, url), read_environment().dir, folder).folder
    _report(describe_capture(folder, str(folder)), "Pulled")


def push(
    capture: Annotated[str, typer.Argument(help="Its folder, or its URL on another controller.")],
    to: Annotated[
        str | None, typer.Argument(help="Its new id or URL, or a controller's URL. Default: the id that it has.")
    ] = None,
    url: Url = None,
) -> None:
    """Copy a capture to a controller. It never overwrites one."""
    from dumpd.store.archive import pack

    if to is not None and _CONTROLLER_URL.fullmatch(to):
        url, to = to, None
    with local_capture(capture) as folder, tempfile.TemporaryFile() as file:
        url, capture_id = _locate(to or "/".join(folder.resolve().parts[-2:]), url)
        file.writelines(pack(folder))
        file.seek(0)
        with DumpClient(url) as client:
            _report(client.upload_archive(capture_id, file), "Pushed")


@contextlib.contextmanager
def local_capture(reference: str) -> Iterator[Path]:
    """A folder, a job or a capture's URL, as a capture's folder that no controller deletes during the block."""
    with _local_input(reference) as side:
        yield side.folder


@contextlib.contextmanager
def captures_to_judge(target: str, baseline: str | None = None, noise: str | None = None) -> Iterator[list[Path]]:
    """As `local_capture`, for those given of the baseline, the target and the noise, in that order."""
    from dumpd.store.comparison_inputs import check_inputs

    given = {"baseline": baseline, "target": target, "noise": noise}
    with contextlib.ExitStack() as held:
        sides = {
            role: held.enter_context(_local_input(reference))
            for role, reference in given.items()
            if reference is not None
        }
        check_inputs(**sides)
        yield [side.folder for side in sides.values()]


@contextlib.contextmanager
def _local_input(reference: str) -> Iterator["ComparisonInput"]:
    from dumpd.store.comparison_inputs import ComparisonInput
    from dumpd.store.folders import find_capture, wait_while_finishing
    from dumpd.store.leases import Lease

    if is_url(reference):
        with tempfile.TemporaryDirectory(prefix="dumpd-") as scratch:
            yield _fetch(*_locate(reference, None), Path(scratch), None)
    else:
        root = read_environment().dir
        if not (Path(reference).exists() or (root / reference).exists()):
            raise NotFoundError(
                f"{reference} is not a folder or a file, here or in {root}. Give a capture's folder, such as "
                "dumps/canary/c1. If a controller keeps it elsewhere, give its URL, such as "
                "http://HOST:7460/captures/canary/c1."
            )
        with Lease(find_capture(reference, root)) as folder:
            wait_while_finishing(folder)
            yield ComparisonInput.of(folder, by_job=folder not in (Path(reference), root / reference))


def is_url(reference: str) -> bool:
    return reference.startswith(("http://", "https://"))


def _locate(reference: str, url: str | None) -> tuple[str | None, str]:
    """The controller and the capture's id."""
    if not is_url(reference):
        return url, reference
    if not (parts := _CAPTURE_URL.fullmatch(reference)):
        raise InvalidValueError(
            "That URL names no capture. Give one like http://HOST:7460/captures/canary/c1, "
            "or end it with the job for its newest."
        )
    return parts["controller"], unquote(parts["id"])


def _fetch(url: str | None, reference: str, root: Path, folder: Path | None) -> "ComparisonInput":
    from dumpd.store.archive import refuse_existing, unpack
    from dumpd.store.comparison_inputs import ComparisonInput
    from dumpd.store.format.files import make_folder
    from dumpd.store.space import spare_bytes

    with DumpClient(url) as client:
        capture = client.get_capture(reference).id
        job, _, name = capture.partition("/")
        # The id comes from another machine, so we check it before it becomes a path.
        folder = folder or root / check_name(job, "job") / check_name(name, "capture")
        refuse_existing(folder)
        make_folder(folder.parent, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder.parent) as file:
            client.download_archive(capture, file)
            file.seek(0)
            unpack(file.read, folder, spare_bytes(folder.parent, 0), folder.parent)
        # We ask again, because the folder may have changed while the download waited for its last files.
        info = client.get_capture(capture)
        is_outdated = info.outdated and "/" not in reference
        choices = [each.id for each in reversed(client.captures(job=job))] if is_outdated else []
    return ComparisonInput(folder, capture, job, info.folder_id or str(folder), is_outdated, info.successors, choices)


def _report(capture: CaptureInfo, verb: str) -> None:
    print(
        printable(
            f"{verb} {capture.id}: {capture.status}; {counted(capture.steps, 'step')}, {size_in_words(capture.bytes)}"
        )
    )
    for problem in capture.problems:
        print(f"  problem: {printable(problem)}")
