"""One file of SGLang's dumper or of msprobe, opened through torch's restricted loader and nothing else."""

import math
import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dumpd.core.errors import UnreadableError
from dumpd.store.format.dtypes import Array, to_array
from dumpd.store.format.files import ZIP_MEMBER_HEADER, damaged
from dumpd.store.format.records import Entry
from dumpd.store.format.segments import Payload, checksum

Leaf = tuple[str, dict[str, Any]]
"""What a part of the value adds to the name, and its entry's fields."""

_KEY = "value"
"""A lone tensor has no suffix, and an empty key would say that it has no bytes."""


class DumpFile:
    """Reads one dump, and keeps no tensor in memory.

    The first read notes which tensors lie in the zip archive as plain contiguous bytes. Later reads map those directly,
    and need no torch.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._fault: UnreadableError | None = None
        self._spans: dict[str, tuple[int, int]] = {}
        """By key: where its bytes start and end."""

    def __getstate__(self) -> dict[str, Any]:
        """A worker has another working folder."""
        return {**vars(self), "path": self.path.absolute()}

    def read_entries(self) -> tuple[list[Leaf], dict[str, Any]]:
        """The value's leaves and the metadata. A file that cannot be read still gives one leaf, under its name."""
        from dumpd.store.format.as_torch import is_tensor, raw_tensor

        try:
            members = self._checked_members()
            value, meta = self._load(is_archive=members is not None)
            leaves: list[Leaf] = []
            for suffix, leaf in _leaves(value):
                if is_tensor(leaf):
                    dtype, shape, data = raw_tensor(leaf, self.path)
                    digest, key = checksum(data), _KEY + suffix
                    leaves.append((suffix, {"dtype": dtype, "shape": shape, "key": key, "checksum": digest}))
                    if members and digest in members:
                        self._spans[key] = members[digest]
                else:
                    leaves.append((suffix, {"value": _plain(leaf)}))
            return leaves, _plain(meta)
        except (UnreadableError, RecursionError) as error:
            self._fault = error if isinstance(error, UnreadableError) else damaged(self.path, "it is nested too deep")
            return [("", {"dropped": str(self._fault)})], {}

    def read_metadata(self) -> dict[str, Any]:
        """Without reading the value. A file that cannot be read has none, and says why when its entries are read."""
        try:
            return dict(_plain(self._load(is_archive=zipfile.is_zipfile(self.path))[1]))
        except (UnreadableError, RecursionError):
            return {}

    def verify(self, entry: Entry) -> None:
        if self._fault:
            raise UnreadableError(*self._fault.args)

    def payload(self, entry: Entry) -> Payload:
        if span := self._spans.get(entry.key or ""):
            try:
                data = _mapped(self.path)[span[0] : span[1]]
            except (OSError, ValueError) as error:
                raise damaged(self.path, error) from None
            if checksum(data) != entry.checksum:
                raise damaged(self.path, "it changed while it was being read")
            return data
        from dumpd.store.format.as_torch import raw_tensor

        value = self._load(is_archive=zipfile.is_zipfile(self.path))[0]
        return raw_tensor(dict(_leaves(value))[(entry.key or "").removeprefix(_KEY)], self.path)[2]

    def array(self, entry: Entry) -> Array:
        return to_array(self.payload(entry), entry.dtype or "", entry.shape)

    def _load(self, *, is_archive: bool) -> tuple[Any, dict[str, Any]]:
        from dumpd.store.format.as_torch import load_restricted

        loaded = load_restricted(self.path, is_archive=is_archive)
        if isinstance(loaded, dict) and "value" in loaded and isinstance(loaded.get("meta"), dict):
            return loaded["value"], loaded["meta"]
        return loaded, {}

    def _checked_members(self) -> dict[str, tuple[int, int]] | None:
        """The spans of the uncompressed members, by their checksums. None if it is no archive.

        torch writes a CRC for each member, and does not check it when it loads.
        """
        try:
            with self.path.open("rb") as file:
                if not zipfile.is_zipfile(file):
                    return None
                archive = zipfile.ZipFile(file)
                data, spans = _mapped(self.path), {}
                has_crcs = any(member.CRC for member in archive.infolist())
                for member in archive.infolist():
                    if member.compress_type == zipfile.ZIP_STORED:
                        start = member.header_offset + ZIP_MEMBER_HEADER.size
                        start += sum(ZIP_MEMBER_HEADER.unpack_from(data, member.header_offset))
                        content = data[start : start + member.file_size]
                        spans[checksum(content)] = start, start + len(content)
                    else:
                        content = memoryview(archive.read(member) if has_crcs else b"")
                    if has_crcs and zlib.crc32(content) != member.CRC:
                        raise damaged(self.path, "its bytes fail their checksum")
                return spans
        except (OSError, ValueError, NotImplementedError, struct.error, zlib.error, zipfile.BadZipFile) as error:
            raise damaged(self.path, error) from None


def _mapped(path: Path) -> memoryview:
    with path.open("rb", buffering=0) as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _leaves(value: Any, suffix: str = "") -> Iterator[tuple[str, Any]]:
    """A container is taken apart only where it holds tensors."""
    from dumpd.store.format.as_torch import is_tensor

    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    inner = [leaf for key, member in members for leaf in _leaves(member, f"{suffix}.{key}")]
    yield from inner if any(is_tensor(leaf) for _, leaf in inner) else [(suffix, value)]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(member) for member in value]
    if isinstance(value, set):
        return sorted(map(repr, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, int | str) else str(value)
