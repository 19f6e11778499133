"""One saved array: where its bytes lie, and how they are read."""

import contextlib
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from dumpd.core.errors import UnreadableError
from dumpd.store.format.dtypes import Array, to_array
from dumpd.store.format.files import ZIP_MEMBER_HEADER
from dumpd.store.format.records import Entry
from dumpd.store.format.segments import Payload, checksum

_FAULTS = (OSError, ValueError, EOFError, RecursionError, RuntimeError, struct.error, zlib.error, zipfile.BadZipFile)


@dataclass
class SavedArray:
    """Keeps no values in memory, and travels to a comparison's worker as it is."""

    path: Path
    name: str
    dtype: str
    """As torch names it, or `str` for text."""
    shape: tuple[int, ...]
    element: np.dtype[Any]
    """Gives the size and the byte order of an element in the file."""
    offset: int
    member: zipfile.ZipInfo | None = None
    """In a `.npz` file, the member within which `offset` counts."""
    is_column_major: bool = False
    obstacle: str | None = None
    """Why its values cannot be used, although its file is sound."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element.itemsize

    def __getstate__(self) -> dict[str, Any]:
        """A worker has another working folder."""
        return vars(replace(self, path=self.path.absolute()))

    def first_bytes(self, count: int) -> bytes:
        with opened(self.path, self.member) as file:
            file.seek(self.offset)
            if len(data := file.read(count)) < count:
                raise ValueError("it is cut short")
        return data

    def row_major_bytes(self) -> bytes:
        """In this machine's byte order, as the agent would have stored them."""
        data = self.first_bytes(self.nbytes)
        if not data or (self.element.isnative and not self.is_column_major):
            return data
        values = np.frombuffer(data, self.element).reshape(self.shape, order="F" if self.is_column_major else "C")
        return values.astype(self.element.newbyteorder("=")).tobytes()

    def verify(self, entry: Entry) -> None:
        """Its entry was made from all its bytes, and `payload` sees whether they have changed."""

    def payload(self, entry: Entry) -> Payload:
        if checksum(data := self.row_major_bytes()) != entry.checksum:
            raise unreadable(self.path, "it changed while it was being read")
        return data

    def array(self, entry: Entry) -> Array:
        return to_array(self.payload(entry), self.dtype, self.shape)


@contextlib.contextmanager
def opened(path: Path, member: zipfile.ZipInfo | None = None) -> Iterator[IO[bytes]]:
    """Whatever goes wrong in reading or parsing it during the block becomes an error that names the file."""
    try:
        with path.open("rb") as file:
            if member is None:
                yield file
                return
            # `ZipFile.open` would read the list of all members again for each of them.
            file.seek(member.header_offset)
            file.seek(sum(ZIP_MEMBER_HEADER.unpack(file.read(ZIP_MEMBER_HEADER.size))), 1)
            yield cast(IO[bytes], _Member(file, "r", member))
    except _FAULTS as error:
        reason = error.strerror if isinstance(error, OSError) else str(error).partition("\n")[0][:200].rstrip(".")
        where = f"in {member.filename!r}, " if member else ""
        raise unreadable(path, where + (reason or "it is cut short")) from None


class _Member(zipfile.ZipExtFile):
    def seek(self, offset: int, whence: int = 0) -> int:
        """Reads up to there, since Python 3.12's own `seek` turns the check of the member's CRC off."""
        self.read(offset - self.tell())
        return offset


def unreadable(path: Path, reason: str) -> UnreadableError:
    return UnreadableError(f"{path} cannot be read: {reason}. Copy it again, or save the arrays again.")
