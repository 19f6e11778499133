"""Copies captures from and to a controller, which a URL or `--url` names."""

import re
import tempfile
from pathlib import Path
from urllib.parse import unquote

from dumpd.core.errors import InvalidValueError
from dumpd.core.urls import is_url
from dumpd.protocol.names import check_name
from dumpd.store.archive import pack, refuse_existing, unpack
from dumpd.store.comparison_inputs import ComparisonInput
from dumpd.store.format.files import make_folder
from dumpd.store.space import spare_bytes
from dumpd_client import CaptureInfo, DumpClient

_CAPTURE_URL = re.compile(r"(?P<controller>https?://[^?#]+?)/captures/(?P<id>[^/?#]+(/[^/?#]+)?)(/archive)?/?")
_CONTROLLER_URL = re.compile(r"https?://[^/?#]+/?")


def download(reference: str, root: Path, folder: Path | None = None, url: str | None = None) -> ComparisonInput:
    """Into `folder`, or else into job/name under `root`."""
    url, reference = _locate(reference, url)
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


def upload(folder: Path, to: str | None, url: str | None) -> CaptureInfo:
    """`to` is the new id or its URL. With a controller's URL or nothing, the capture keeps the id that it has."""
    if to is not None and _CONTROLLER_URL.fullmatch(to):
        url, to = to, None
    url, capture_id = _locate(to or "/".join(folder.resolve().parts[-2:]), url)
    with tempfile.TemporaryFile() as file:
        file.writelines(pack(folder))
        file.seek(0)
        with DumpClient(url) as client:
            return client.upload_archive(capture_id, file)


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
