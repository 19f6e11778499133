"""Reads the captures that dumpd's own agent writes: a folder for each rank, with a manifest, a journal and segments."""

import copy
import functools
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dumpd.core.errors import UnreadableError
from dumpd.core.wording import numbered
from dumpd.store.format.dtypes import Array
from dumpd.store.format.files import rank_folders, read_versioned
from dumpd.store.format.fingerprints import Fingerprints, read_fingerprints
from dumpd.store.format.journal import read_journal
from dumpd.store.format.manifests import read_manifest
from dumpd.store.format.records import (
    CAPTURE_MANIFEST_FILE,
    JOURNAL_FILE,
    MANIFEST_FILE,
    CaptureManifest,
    Entry,
    Manifest,
    Segment,
)
from dumpd.store.format.segments import Payload, SegmentFile
from dumpd.store.format.tokenizer import TOKENIZER_FILE, read_packed
from dumpd.store.readers.interface import CaptureContents, CaptureFormat, RankReader, Stored, token_metadata_in

_MAY_BE_METADATA = b'role"', b'module":""', b"position", b"put_ids"
"""One of these is in the JSON of every entry that reading the token metadata makes use of."""


class NativeFormat(CaptureFormat):
    """dumpd's own format, which docs/reference.md describes."""

    records_window = True
    records_modules = True
    records_every_call = True
    records_model_inputs = True

    def detect(self, path: Path) -> bool:
        return (path / CAPTURE_MANIFEST_FILE).is_file() or bool(rank_folders(path))

    def open(self, path: Path) -> CaptureContents:
        # Only the controller writes this file. A capture from `dumpd.record` has none.
        file = path / CAPTURE_MANIFEST_FILE
        manifest = read_versioned(file, CaptureManifest) if file.exists() else None
        contents = CaptureContents([])
        for folder in rank_folders(path):
            try:
                contents.ranks.append(NativeRank(self, folder))
            except UnreadableError as error:
                contents.unreadable_ranks.append(error)
        if contents.unreadable_ranks and not contents.ranks:
            raise contents.unreadable_ranks[0]
        if manifest:
            present = {rank.replica for rank in contents.ranks}
            contents.problems = manifest.problems + [
                f"replica {name}: {numbered('rank', ranks)} wrote nothing here."
                for name, ranks in manifest.members.items()
                if name not in present
            ]
        return contents

    def created(self, path: Path) -> float | None:
        try:
            if (path / CAPTURE_MANIFEST_FILE).is_file():
                return read_versioned(path / CAPTURE_MANIFEST_FILE, CaptureManifest).created
            return read_versioned(rank_folders(path)[0] / MANIFEST_FILE, Manifest).created
        except (UnreadableError, IndexError):
            return None


class NativeRank(RankReader):
    """Reads one rank's folder. It opens a segment's file only when that step is asked for."""

    def __init__(self, format: CaptureFormat, folder: Path) -> None:
        super().__init__(format, read_manifest(folder), read_journal(folder / JOURNAL_FILE))
        self._folder = folder
        self._shared: tuple[object, _PicklableSegmentFile] | None = None

    def read_step(self, step: int) -> tuple[list[Stored], list[UnreadableError]]:
        return self._read(step, SegmentFile.entries_of)

    def read_token_metadata(self, step: int) -> list[Stored]:
        return token_metadata_in(self._read(step, lambda file, part: file.entries_with(_MAY_BE_METADATA, part))[0])

    def _read(
        self, step: int, entries_of: Callable[[SegmentFile, int | None], list[Entry]]
    ) -> tuple[list[Stored], list[UnreadableError]]:
        stored: list[Stored] = []
        errors: list[UnreadableError] = []
        for segment in self.segments.get(step, ()):
            if segment.file is None:
                continue
            try:
                file = self._open(segment.file, segment)
                entries = entries_of(file, segment.part)
            except UnreadableError as error:
                errors.append(error)
            else:
                replica, rank, parallel = self.replica, self.rank, self.manifest.parallel
                stored += [Stored(entry, replica, rank, step, file, parallel) for entry in entries]
        if step == self.weights_only_step:
            stored = [item for item in stored if item.entry.kind == "param"]
        if replacing := {item.entry.name: item for item in stored if item.entry.replaces}:
            stored = [
                item for item in stored if not item.entry.is_per_weight or item is replacing.get(item.entry.name, item)
            ]
        return sorted(stored, key=operator.attrgetter("entry.order")), errors

    def read_fingerprints(self) -> Fingerprints | None:
        end = self.end
        return read_fingerprints(self._path_of(end.file), end.checksum) if end and end.file else None

    def read_tokenizer(self) -> bytes | None:
        return read_packed(self._folder / TOKENIZER_FILE)

    def missing_or_cut_files(self, steps: int) -> list[Path]:
        listed = (part for step, parts in self.segments.items() if step < steps for part in parts)
        sizes = {
            self._path_of(part.file): part.bytes for part in listed if part.file and (part.bytes or part.part is None)
        }
        if self.end and self.end.file:
            sizes[self._path_of(self.end.file)] = self.end.file_bytes
        return [path for path, size in sizes.items() if not path.is_file() or path.stat().st_size != size]

    def _path_of(self, file: str) -> Path:
        # The name comes from the journal, which must not lead out of the folder.
        return self._folder / Path(file).name

    def _open(self, name: str, segment: Segment) -> "_PicklableSegmentFile":
        """Hundreds of steps in a row may share one file, whose header is then read once."""
        if (shared := self._shared) is not None and shared[0] == (name, segment.checksum):
            return shared[1]
        file = _PicklableSegmentFile(self._path_of(name), segment.checksum)
        if segment.part is not None:
            self._shared = (name, segment.checksum), file
        return file


class _PicklableSegmentFile(SegmentFile):
    """Travels to a comparison's worker as its path alone, and is opened again there."""

    def __init__(self, path: Path, header_checksum: str | None) -> None:
        super().__init__(path, header_checksum)
        self._header_checksum = header_checksum

    def __reduce__(self) -> tuple[Any, ...]:
        return _LazySegmentFile, (str(self.path.absolute()), self._header_checksum)


class _LazySegmentFile:
    """Opens its file on first use, so that a file which a worker cannot read fails only its own tensors."""

    def __init__(self, path: str, header_checksum: str | None) -> None:
        self._identity = path, header_checksum

    def verify(self, entry: Entry) -> None:
        self._file.verify(entry)

    def payload(self, entry: Entry) -> Payload:
        return self._file.payload(entry)

    def array(self, entry: Entry) -> Array:
        return self._file.array(entry)

    @functools.cached_property
    def _file(self) -> SegmentFile:
        # A worker outlives a comparison, and a file can be damaged in between. So it reuses only the parsed header,
        # and verifies the tensors again.
        file = copy.copy(_header_of(*self._identity))
        file._verified = set()
        return file


@functools.lru_cache(maxsize=64)
def _header_of(path: str, header_checksum: str | None) -> SegmentFile:
    file = SegmentFile(Path(path), header_checksum)
    file._unparsed = "[]"
    return file
