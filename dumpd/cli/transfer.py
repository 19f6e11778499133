"""`dumpd pull` and `dumpd push`, which move captures between this machine, controllers and object storage."""

from pathlib import Path
from typing import Annotated

import typer

from dumpd.cli.flags import Url
from dumpd.core.environment import read_environment
from dumpd.core.errors import InvalidValueError
from dumpd.core.urls import is_of_a_controller, is_url, shown
from dumpd.core.wording import counted, printable, size_in_words
from dumpd_client import CaptureInfo


def pull(
    capture: Annotated[
        str, typer.Argument(help="Its id, or a URL such as http://pod:7460/captures/canary/c1 or s3://bucket/nightly.")
    ],
    folder: Annotated[str | None, typer.Argument(help="A new folder. Default: job/name under DUMPD_DIR.")] = None,
    url: Url = None,
) -> None:
    """Copy a capture from a controller or from object storage into a folder."""
    from dumpd.controller.captures.descriptions import describe_capture
    from dumpd.library.references import download

    if folder and is_url(folder):
        raise InvalidValueError(f"{shown(folder)} is no folder on this machine. To copy a capture there, use push.")
    copy = download(capture, read_environment().dir, Path(folder) if folder else None, url).folder
    _report(describe_capture(copy, str(copy)), "Pulled")


def push(
    capture: Annotated[str, typer.Argument(help="Its folder or its URL.")],
    to: Annotated[
        str | None,
        typer.Argument(help="Its new id or URL, such as s3://bucket/nightly/monday, or a controller's URL."),
    ] = None,
    url: Url = None,
) -> None:
    """Copy a capture to a controller or to object storage. It never overwrites one."""
    from dumpd.controller.captures.descriptions import describe_capture
    from dumpd.library import controllers, object_storage
    from dumpd.library.references import local_capture

    with local_capture(capture) as folder:
        if to and is_url(to) and not is_of_a_controller(to):
            _report(describe_capture(folder, object_storage.upload(folder, to)), "Pushed")
        else:
            _report(controllers.upload(folder, to, url), "Pushed")


def _report(capture: CaptureInfo, verb: str) -> None:
    print(
        printable(
            f"{verb} {capture.id}: {capture.status}; {counted(capture.steps, 'step')}, {size_in_words(capture.bytes)}"
        )
    )
    for problem in capture.problems:
        print(f"  problem: {printable(problem)}")
