"""One safetensors file, with the entries in its metadata.

The container is a length, a JSON header and the bytes. It is written here because the safetensors library takes
torch tensors one by one, while the agent holds plain bytes and the comparator runs without torch.
"""

import bisect
import functools
import itertools
import mmap
import os
import re
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from dumpd.core.errors import UnreadableError
from dumpd.store.format.dtypes import Array, safetensors_layout, to_array
from dumpd.store.format.files import damaged, write_atomically
from dumpd.store.format.records import FORMAT_VERSION, Entry

Payload = bytes | memoryview
Item = tuple[Entry, Payload | None]

_LENGTH = struct.Struct("<Q")
_MAX_UNPACKED_BYTES = 2**28
_METADATA = "__metadata__"
_ENTRIES = msgspec.json.Decoder(list[Entry])
_UNPARSED_ENTRIES, _ENTRY = msgspec.json.Decoder(list[msgspec.Raw]), msgspec.json.Decoder(Entry)
_SMALL_FILE, _MANY_READS = 4 * 2**20, 8


class _Blob(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _HeaderItem(msgspec.Struct, gc=False):
    """What a reader needs of a tensor's description, or of the metadata beside them."""

    data_offsets: tuple[int, int] = (0, 0)
    entries: str = msgspec.field(default="", name="dumpd.entries")


_HEADER = msgspec.json.Decoder(dict[str, _HeaderItem])


def checksum(data: Payload) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def write_segment(path: Path, items: Sequence[Item]) -> tuple[str, int]:
    """Write the entries and their bytes, filling in keys and checksums. Returns the header's checksum and the size."""
    blobs = _distinct(items)
    entries = msgspec.json.encode([entry for entry, _ in items]).decode()
    header: dict[str, Any] = {_METADATA: {"dumpd.format": str(FORMAT_VERSION), "dumpd.entries": entries}}
    # The format allows no padding, so sizes that are multiples of 16 go first, then of 8, and so on: all stay aligned.
    ordered = [blob for blob in blobs if not blob[3] % 16]
    ordered += sorted((blob for blob in blobs if blob[3] % 16), key=lambda blob: -(blob[3] & -blob[3]))
    end = 0
    for key, entry, _, size in ordered:
        header[key] = _Blob(*safetensors_layout(entry.dtype or "", entry.shape, size), (end, end := end + size))
    text = msgspec.json.encode(header)
    text += b" " * (-(_LENGTH.size + len(text)) % 16)
    write_atomically(path, [_LENGTH.pack(len(text)), text, *[blob[2] for blob in ordered]])
    return checksum(text), _LENGTH.size + len(text) + end


def _distinct(items: Sequence[Item]) -> list[tuple[str, Entry, Payload, int]]:
    """Each content once, with its key, its first entry and its size."""
    blobs = []
    keys: dict[tuple[str, str | None, tuple[int, ...]], str] = {}
    taken = {_METADATA}
    checksums: dict[int, str] = {}
    for index, (entry, data) in enumerate(items):
        if data is None:
            continue
        if (digest := entry.checksum or checksums.get(id(data))) is None:
            digest = checksums[id(data)] = checksum(data)
        if (key := keys.get(content := (digest, entry.dtype, entry.shape))) is None:
            key = entry.name
            while key in taken:
                key = f"{key}#{index}"
            taken.add(key)
            keys[content] = key
            blobs.append((key, entry, data, len(data)))
        entry.checksum, entry.key = digest, key
    return blobs


class SegmentFile:
    """Reads a segment's file. It verifies the header at once, and each tensor when that is first asked for."""

    def __init__(self, path: Path, header_checksum: str | None) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
                text = file.read(min(length, path.stat().st_size))
            if checksum(text) != header_checksum:
                raise ValueError("its header fails its checksum")
            self._header = _HEADER.decode(text)
            self._unparsed = self._header.pop(_METADATA).entries
        except struct.error:
            raise damaged(path, "it is cut short") from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise damaged(path, error) from None
        self._data_start: int = _LENGTH.size + length
        self._verified: set[str | None] = set()
        self._data: memoryview | None = None

    @functools.cached_property
    def entries(self) -> list[Entry]:
        try:
            found, self._unparsed = _ENTRIES.decode(self._unparsed), ""
        except ValueError as error:
            raise damaged(self.path, error) from None
        return found

    def entries_with(self, words: Sequence[bytes], part: int | None) -> list[Entry]:
        """At least the inputs that the file begins with, and the entries whose JSON has one of these words.

        It is several times quicker than `entries_of`, which makes an object of each.
        """
        if part is not None or not self._unparsed:
            return self.entries_of(part)
        try:
            texts = _UNPARSED_ENTRIES.decode(whole := self._unparsed.encode())
            leading = list(itertools.takewhile(lambda entry: entry.kind == "input", map(_ENTRY.decode, texts)))
            # The entry after them shows where they end.
            found, ends = {len(leading)}, list(itertools.accumulate([len(text) + 1 for text in texts]))
            for word in words:
                found.update(bisect.bisect(ends, each.start()) for each in re.finditer(re.escape(word), whole))
            return leading + [_ENTRY.decode(texts[at]) for at in sorted(found) if len(leading) <= at < len(texts)]
        except ValueError as error:
            raise damaged(self.path, error) from None

    def entries_of(self, part: int | None) -> list[Entry]:
        """The entries of one journal line. `part` picks them out of a file that several steps share."""
        if part is None:
            return self.entries
        try:
            packed = self.payload(self.entries[part])
            return _ENTRIES.decode(zlib.decompressobj().decompress(packed, _MAX_UNPACKED_BYTES))
        except (IndexError, ValueError, zlib.error) as error:
            raise damaged(self.path, error) from None

    def payload(self, entry: Entry) -> Payload:
        if entry.is_statistics_only:
            raise UnreadableError(f'Only the statistics of {entry.name!r} were kept. Capture with "mode": "tensors".')
        try:
            start, end = self._header[entry.key or ""].data_offsets
            data = (
                self._read(self._data_start + start, self._data_start + end)
                if self._data is None
                else self._data[start:end]
            )
        except (OSError, ValueError, KeyError) as error:
            raise damaged(self.path, error) from None
        if entry.key not in self._verified and checksum(data) != entry.checksum:
            raise damaged(self.path, f"the bytes of {entry.key!r} fail their checksum")
        self._verified.add(entry.key)
        return data

    def verify(self, entry: Entry) -> None:
        if entry.key is not None and entry.key not in self._verified:
            self.payload(entry)

    def array(self, entry: Entry) -> Array:
        return to_array(self.payload(entry), entry.dtype or "", entry.shape)

    def _read(self, start: int, end: int) -> Payload:
        # A mapping per tensor, released with it, keeps memory and open files independent of the capture's size.
        file = os.open(self.path, os.O_RDONLY)
        try:
            # A step that decodes has hundreds of tiny tensors, and a system call costs more than any of them.
            if len(self._verified) == _MANY_READS and (size := os.fstat(file).st_size) <= _SMALL_FILE:
                self._data = memoryview(os.pread(file, size, self._data_start))
            if end - start < 16 * mmap.ALLOCATIONGRANULARITY:
                if len(data := os.pread(file, end - start, start)) < end - start:
                    raise ValueError("it is cut short")
                return data
            if end > os.fstat(file).st_size:
                raise ValueError("it is cut short")
            skipped = start % mmap.ALLOCATIONGRANULARITY
            mapped = mmap.mmap(file, end - start + skipped, offset=start - skipped, access=mmap.ACCESS_READ)
        finally:
            os.close(file)
        return memoryview(mapped)[skipped:]
