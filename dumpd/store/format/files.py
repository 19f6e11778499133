"""Names a capture's folders, and writes its files atomically, for their owner and group alone."""

import contextlib
import os
import re
import stat
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash

from dumpd.core.errors import UnreadableError
from dumpd.store.format.records import FORMAT_VERSION, MANIFEST_FILE, CaptureManifest, Manifest

FOLDER_MODE = 0o770
FILE_MODE = 0o660
ZIP_MEMBER_HEADER = struct.Struct("<26x2H")
"""The header of a zip's member. It ends with the lengths of the two fields that lie between it and the data."""
_BUFFER_BYTES = 2**20

Versioned = TypeVar("Versioned", Manifest, CaptureManifest)


class _Version(msgspec.Struct):
    format: int


def rank_folder(capture: Path, replica: str, rank: int) -> Path:
    """A replica's name can be any text, so only its safe characters go into the folder's name."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", replica)[:80]
    if safe != replica:
        safe += "-" + xxhash.xxh3_128_hexdigest(replica.encode())[:8]
    return capture / f"{safe}.rank{rank}"


def rank_folders(capture: Path) -> list[Path]:
    return sorted(manifest.parent for manifest in capture.glob(f"*.rank*/{MANIFEST_FILE}"))


def private_opener(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, FILE_MODE)


def make_folder(path: Path, *, parents: bool = False, exist_ok: bool = False) -> None:
    if exist_ok and path.is_dir():
        return
    if parents:
        make_folder(path.parent, parents=True, exist_ok=True)
    path.mkdir(FOLDER_MODE, exist_ok=exist_ok)
    # The usual umask would keep a controller and ranks that share only a group out of each other's folders.
    with contextlib.suppress(OSError):
        path.chmod(FOLDER_MODE | path.stat().st_mode & stat.S_ISGID)


def file_checksum(path: Path, size: int, start: int = 0) -> str:
    """Of the file's bytes from `start` up to `size`."""
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        file.seek(start)
        for offset in range(start, size, _BUFFER_BYTES):
            digest.update(file.read(min(_BUFFER_BYTES, size - offset)))
    return digest.hexdigest()


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def write_atomically(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """The file appears whole under its name, or not at all."""
    partial = partial_path(path)
    try:
        with open(partial, "wb", buffering=0, opener=private_opener) as file:
            _write_all(file.fileno(), list(chunks))
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def _write_all(descriptor: int, chunks: list[bytes | memoryview]) -> None:
    """A buffered file would first copy the chunks while it holds the GIL, and so hold up the served model."""
    at, most = 0, os.sysconf("SC_IOV_MAX")
    while at < len(chunks):
        written = os.writev(descriptor, chunks[at : at + most])
        while at < len(chunks) and written >= (size := len(chunks[at])):
            at, written = at + 1, written - size
        if written:
            chunks[at] = memoryview(chunks[at])[written:]


def write_versioned(path: Path, record: Manifest | CaptureManifest) -> None:
    write_atomically(path, [msgspec.json.encode(record), b"\n"])


def read_versioned(path: Path, kind: type[Versioned]) -> Versioned:
    try:
        text = path.read_bytes()
        version = msgspec.json.decode(text, type=_Version).format
        if version > FORMAT_VERSION:
            raise UnreadableError(
                f"{path} has capture format {version}, and this dumpd reads up to {FORMAT_VERSION}. Upgrade dumpd."
            )
        return msgspec.json.decode(text, type=kind)
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(path, error) from None


def damaged(path: Path, cause: object) -> UnreadableError:
    reason = cause.strerror if isinstance(cause, OSError) else cause
    return UnreadableError(f"{path} cannot be read: {reason}. Copy the capture again, or record it again.")
