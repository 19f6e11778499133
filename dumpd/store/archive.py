"""A capture as one plain tar stream, which ends with a checksum for each file."""

import contextlib
import io
import json
import os
import shutil
import stat
import tarfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, cast

import xxhash

from dumpd.core.errors import ConflictError, InvalidValueError, TooLargeError, UnreadableError
from dumpd.core.wording import listing, shortened, size_in_words
from dumpd.store.capture import Capture
from dumpd.store.folders import is_capture
from dumpd.store.format.files import FILE_MODE, damaged, make_folder, private_opener
from dumpd.store.format.journal import StepOutOfRangeError

CHECKSUMS_FILE = ".checksums.json"
INCOMING_PREFIX = ".incoming-"
START_BYTES = 2 * tarfile.BLOCKSIZE

_CHECKSUMS_FOLLOW = "dumpd: checksums follow"
"""A zeroed header looks like the end of an archive. This comment at its start tells the reader to expect checksums."""
_BLOCK_BYTES = 2**16
_COPY_BYTES = 2**20
_MAX_FILES = 1_000_000
_MAX_DEPTH = 8
_MAX_NAME_BYTES = 255
_MAX_JSON_BYTES = 128 * 2**20
_HOW_TO_MAKE = "Make one with `dumpd push`, or with `tar -C CAPTURE -cf FILE .`."


def pack(capture: Path) -> Iterator[bytes]:
    checksums: dict[str, str] = {}
    yield tarfile.TarInfo.create_pax_global_header({"comment": _CHECKSUMS_FOLLOW})
    files = {path.relative_to(capture).as_posix(): path for path in sorted(capture.rglob("*"))}
    for name, path in files.items() if capture.is_dir() else [(capture.name, capture.resolve())]:
        if _is_hidden(name.split("/")):
            continue
        if not _is_allowed(name.split("/")):
            raise UnreadableError(f"An archive cannot hold the path {shortened(name)} of {capture}. Rename or move it.")
        try:
            if stat.S_ISREG(path.lstat().st_mode):
                with path.open("rb") as file:
                    yield from _member(name, file, os.fstat(file.fileno()).st_size, checksums)
            elif path.is_symlink():
                raise UnreadableError(f"{path} is a symlink, which an archive cannot hold. Put the file itself there.")
        except OSError as error:
            raise damaged(path, error) from None
    listed = json.dumps(checksums).encode()
    yield from _member(CHECKSUMS_FILE, io.BytesIO(listed), len(listed), {})
    yield bytes(2 * tarfile.BLOCKSIZE)


def is_start_of_archive(data: bytes) -> bool:
    """Whether a file's first `START_BYTES` are those that `pack` begins with."""
    return _CHECKSUMS_FOLLOW.encode() in data


def is_plain_path(parts: list[str]) -> bool:
    """Whether a path from elsewhere may be a file of a capture: it is not hidden, and stays within its folder."""
    return _is_allowed(parts) and not _is_hidden(parts)


def unpack(read: Callable[[int], bytes], capture: Path, max_bytes: int, staging: Path) -> None:
    """The capture appears whole and verified, or not at all. It is built under `staging`, on the same disk."""
    refuse_existing(capture)
    with staged(read, capture, max_bytes, staging) as incoming:
        check_capture(incoming)
        publish(incoming, capture)


@contextlib.contextmanager
def staged(read: Callable[[int], bytes], capture: Path, max_bytes: int, staging: Path) -> Iterator[Path]:
    """The archive's files, in a hidden folder that goes unless it is published during the block."""
    incoming = staging / f"{INCOMING_PREFIX}{uuid.uuid4().hex}"
    try:
        make_folder(incoming)
        _extract(_LimitedStream(read), incoming, max_bytes)
        yield incoming
    except (FileExistsError, IsADirectoryError, NotADirectoryError):
        raise InvalidValueError(f"The archive names one path twice. {_HOW_TO_MAKE}") from None
    except OSError as error:
        raise ConflictError(f"Cannot write {capture}: {error.strerror}. Check its disk.") from None
    finally:
        shutil.rmtree(incoming, ignore_errors=True)


def publish(incoming: Path, capture: Path) -> None:
    make_folder(capture.parent, exist_ok=True)
    refuse_existing(capture)
    incoming.rename(capture)


def refuse_existing(capture: Path) -> None:
    if os.path.lexists(capture):
        raise ConflictError(f"{capture} exists, and dumpd never overwrites a capture. Choose another name.")


def too_large(max_bytes: int) -> TooLargeError:
    return TooLargeError(
        f"The archive holds more than the {size_in_words(max_bytes)} that there is room for. Free some."
    )


def _not_a_tar(cause: Exception) -> InvalidValueError:
    return InvalidValueError(f"This is not a whole, uncompressed tar archive ({cause}). {_HOW_TO_MAKE}")


def _member(name: str, file: IO[bytes], size: int, checksums: dict[str, str]) -> Iterator[bytes]:
    member, digest = tarfile.TarInfo(name), xxhash.xxh3_128()
    member.size, member.mode = size, FILE_MODE
    yield member.tobuf(tarfile.PAX_FORMAT)
    for offset in range(0, size, _COPY_BYTES):
        digest.update(block := file.read(min(_COPY_BYTES, size - offset)))
        yield block
    yield bytes(-size % tarfile.BLOCKSIZE)
    checksums[name] = digest.hexdigest()


class _LimitedStream:
    """Lets tarfile read only what one member needs, since it would hold any amount of extended headers in memory."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self.allow(0)

    def allow(self, size: int) -> None:
        self._allowance = size + 3 * _BLOCK_BYTES

    def read(self, size: int) -> bytes:
        self._allowance -= len(block := self._read(size))
        if self._allowance < 0:
            raise tarfile.ReadError("a header is too long")
        return block


class _StrictHeader(tarfile.TarInfo):
    """Raises for a missing or damaged header, which tarfile would silently take for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_StrictHeader":
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(str(error)) from None


def _extract(stream: _LimitedStream, folder: Path, max_bytes: int) -> None:
    checksums: dict[str, str] = {}
    total = 0
    try:
        with tarfile.open(
            mode="r|", fileobj=cast(IO[bytes], stream), bufsize=_BLOCK_BYTES, tarinfo=_StrictHeader
        ) as archive:
            for count, member in enumerate(archive):
                parts = _checked_path(member)
                total += member.size + tarfile.BLOCKSIZE
                if total > max_bytes:
                    raise too_large(max_bytes)
                if count >= _MAX_FILES:
                    raise TooLargeError(f"The archive holds more than {_MAX_FILES:,} files. Capture fewer steps.")
                stream.allow(member.size)
                if member.isfile() and (parts == [CHECKSUMS_FILE] or not _is_hidden(parts)):
                    checksums["/".join(parts)] = _store(archive, member, folder.joinpath(*parts))
            if archive.pax_headers.get("comment") == _CHECKSUMS_FOLLOW and CHECKSUMS_FILE not in checksums:
                raise tarfile.ReadError("it ends before its checksums")
    except (tarfile.TarError, RecursionError, OverflowError, ValueError, IndexError) as error:
        if isinstance(error, InvalidValueError):
            raise
        raise _not_a_tar(error) from None
    if checksums.pop(CHECKSUMS_FILE, None):
        _verify(checksums, folder / CHECKSUMS_FILE)


def _checked_path(member: tarfile.TarInfo) -> list[str]:
    parts = [part for part in member.name.split("/") if part != "."]
    is_plain = member.isdir() or (member.isfile() and not member.issparse() and bool(parts))
    if not (is_plain and member.size >= 0 and _is_allowed(parts)):
        raise InvalidValueError(
            f"The archive holds {shortened(member.name)}, which is not a plain file within a capture. {_HOW_TO_MAKE}"
        )
    if member.size > _MAX_JSON_BYTES and member.name.endswith((".json", ".jsonl")):
        raise TooLargeError(
            f"{shortened(member.name)} is larger than {size_in_words(_MAX_JSON_BYTES)}. Capture fewer steps."
        )
    return parts


def _is_allowed(parts: list[str]) -> bool:
    # SGLang's dumper names a file by its tags, which can be long and hold anything, even a slash.
    return len(parts) <= _MAX_DEPTH and all(
        part not in ("", "..") and part.isprintable() and len(part.encode()) <= _MAX_NAME_BYTES for part in parts
    )


def _is_hidden(parts: list[str]) -> bool:
    """Hidden files are one controller's own marks, or pieces that were never finished."""
    return any(part.startswith(".") for part in parts)


def _store(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> str:
    make_folder(path.parent, parents=True, exist_ok=True)
    source, digest = cast(IO[bytes], archive.extractfile(member)), xxhash.xxh3_128()
    with open(path, "xb", opener=private_opener) as file:
        while block := source.read(_COPY_BYTES):
            digest.update(block)
            file.write(block)
    return digest.hexdigest()


def _verify(found: dict[str, str], listed: Path) -> None:
    try:
        differing = sorted({name for name, _ in json.loads(listed.read_bytes()).items() ^ found.items()})
    except (ValueError, TypeError, AttributeError, RecursionError):
        differing = [CHECKSUMS_FILE]
    if differing:
        names = listing(map(shortened, differing), 3)
        raise InvalidValueError(f"The archive was damaged on its way: {names} failed the checksum. Send it again.")
    listed.unlink()


def check_capture(folder: Path) -> None:
    """Refuses an upload that does not open, or would open slowly, since every later listing will open it."""
    if not is_capture(folder):
        raise InvalidValueError(f"The archive holds no capture at its top. {_HOW_TO_MAKE}")
    try:
        capture = Capture(folder)
        if capture.unreadable_ranks:
            raise capture.unreadable_ranks[0]
        for rank in (rank for replica in capture.replicas for rank in replica.ranks):
            if isinstance(rank.journal.damage, StepOutOfRangeError):
                raise ValueError(f"rank {rank.rank} claims far more steps than it holds")
        _ = capture.problems
    except Exception as error:  # Uploaded JSON can fit its schema and still be nonsense.
        reason = str(error).replace(f"{folder}/", "").rstrip(".")
        raise InvalidValueError(f"The archive's capture does not open: {reason[:500]}.") from None
