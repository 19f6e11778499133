"""Reads one rank's folder of a capture."""

import copy
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import msgspec

from dumpd.core.errors import UnreadableError
from dumpd.store.format.dtypes import Array
from dumpd.store.format.files import damaged, read_versioned
from dumpd.store.format.fingerprints import Fingerprints, read_fingerprints
from dumpd.store.format.records import JOURNAL_FILE, MANIFEST_FILE, End, Entry, Manifest, Segment, Skip, Statistics
from dumpd.store.format.roles import role_by_name
from dumpd.store.format.segments import Payload, SegmentFile
from dumpd.store.format.statistics import statistics_of

_MAX_MISSING_STEPS = 100_000
WILD_STEP = "a line has a step number far beyond the others"
_LINE: msgspec.json.Decoder[Segment | Skip | End] = msgspec.json.Decoder(Segment | Skip | End)


class TensorFile(Protocol):
    """Each method raises `UnreadableError` for a damaged file."""

    path: Path

    def verify(self, entry: Entry) -> None: ...

    def payload(self, entry: Entry) -> Payload:
        """The bytes in the entry's own dtype, even where `array` is wider."""

    def array(self, entry: Entry) -> Array: ...


@dataclass(slots=True, eq=False)
class Stored:
    """An entry, with where and when it was captured."""

    entry: Entry
    replica: str
    rank: int
    step: int
    file: TensorFile
    parallel: Mapping[str, tuple[int, int]]

    def array(self) -> Array:
        return self.file.array(self.entry)

    def statistics(self) -> Statistics:
        return self.entry.stats or statistics_of(self.array())


class _Segment(SegmentFile):
    """It travels to a worker as its path, and is opened again there."""

    def __init__(self, path: Path, header_checksum: str | None) -> None:
        super().__init__(path, header_checksum)
        self._header_checksum = header_checksum

    def __reduce__(self) -> tuple[Any, ...]:
        return _Reopened, (str(self.path.absolute()), self._header_checksum)


class _Reopened:
    """On first use, so that a file which a worker cannot read fails only its own tensors."""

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
        # A worker outlives a comparison. It keeps headers, and never that bytes were once sound.
        file = copy.copy(_header_of(*self._identity))
        file._verified = set()
        return file


@functools.lru_cache(maxsize=64)
def _header_of(path: str, header_checksum: str | None) -> SegmentFile:
    file = SegmentFile(Path(path), header_checksum)
    file.entries = []
    return file


class RankReader:
    is_foreign = False
    """Whether another tool wrote it, which numbers steps from anywhere and may leave some out."""
    skips: Sequence[Skip] = ()
    weights_only_step: int | None = None
    """It lies after the capture's last. A rank that ran on holds more of it."""
    _shared: tuple[object, _Segment] | None = None

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_versioned(folder / MANIFEST_FILE, Manifest)
        self.replica = self.manifest.replica
        self.rank = self.manifest.rank
        self.segments: dict[int, list[Segment]] = defaultdict(list)
        self.finished_steps: set[int] = set()
        self.end: End | None = None
        self.damage: str | None = None
        self._read_journal(folder / JOURNAL_FILE)

    def read_step(self, step: int) -> tuple[list[Stored], list[UnreadableError]]:
        """The step's entries in call order, and an error for each of its files that cannot be read."""
        stored: list[Stored] = []
        errors: list[UnreadableError] = []
        for segment in self.segments.get(step, ()):
            if segment.file is None:
                continue
            try:
                file = self._open(segment.file, segment)
                entries = file.entries_of(segment.part)
            except UnreadableError as error:
                errors.append(error)
            else:
                place = self.replica, self.rank, step, file, self.manifest.parallel
                stored += [Stored(entry, *place) for entry in entries]
        if step == self.weights_only_step:
            stored = [item for item in stored if item.entry.kind == "param"]
        if replacing := {item.entry.name: item for item in stored if item.entry.replaces}:
            stored = [
                item for item in stored if not item.entry.is_per_weight or item is replacing.get(item.entry.name, item)
            ]
        return sorted(stored, key=lambda item: item.entry.order), errors

    def read_guides(self, step: int) -> list[Stored]:
        """The entries that may tell the step's tokens apart."""
        return [
            item
            for item in self.read_step(step)[0]
            if item.entry.role or item.entry.is_of_root("input") or role_by_name(item.entry.alias or item.entry.name)
        ]

    def read_fingerprints(self) -> Fingerprints | None:
        """Raises `UnreadableError` for a damaged file."""
        end = self.end
        return read_fingerprints(self.path_of(end.file), end.checksum) if end and end.file else None

    def has_all_of(self, step: int) -> bool:
        return step in self.finished_steps and not any(segment.dropped for segment in self.segments.get(step, ()))

    def missing_or_cut_files(self, steps: int) -> list[Path]:
        """By their sizes alone. Checksums are verified when a tensor is read."""
        listed = (part for step, parts in self.segments.items() if step < steps for part in parts)
        sizes = {
            self.path_of(part.file): part.bytes for part in listed if part.file and (part.bytes or part.part is None)
        }
        if self.end and self.end.file:
            sizes[self.path_of(self.end.file)] = self.end.file_bytes
        return [path for path, size in sizes.items() if not path.is_file() or path.stat().st_size != size]

    def path_of(self, file: str) -> Path:
        # The name comes from the journal, which must not lead out of the folder.
        return self.folder / Path(file).name

    def _open(self, name: str, segment: Segment) -> _Segment:
        """Hundreds of steps in a row may share one file, whose header is then read once."""
        if (shared := self._shared) is not None and shared[0] == (name, segment.checksum):
            return shared[1]
        file = _Segment(self.path_of(name), segment.checksum)
        if segment.part is not None:
            self._shared = (name, segment.checksum), file
        return file

    def _read_journal(self, path: Path) -> None:
        self.skips = skips = []
        skipped, last = 0, Segment(0)
        try:
            for line in _whole_lines(path):
                record = _LINE.decode(line)
                # Readers go through every step up to the last, which a wild number would make endless.
                step = (
                    record.steps
                    if isinstance(record, End)
                    else record.first
                    if isinstance(record, Skip)
                    else record.step
                )
                if not 0 <= step <= len(self.segments) + skipped + _MAX_MISSING_STEPS:
                    raise ValueError(WILD_STEP)
                if isinstance(record, Skip):
                    if record.count < 1:
                        raise ValueError(WILD_STEP)
                    skips.append(record)
                    skipped += record.count
                    continue
                if isinstance(record, End):
                    self.end = record
                    continue
                if record.bytes and not record.file:
                    raise ValueError("a line has lost the name of its file")
                if record.file == last.file and record.checksum == last.checksum:
                    record.file, record.checksum = last.file, last.checksum  # Held once, for all that share the file.
                self.segments[record.step].append(last := record)
                if record.finishes_step:
                    self.finished_steps.add(record.step)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, RecursionError) as error:
            self.damage = str(damaged(path, error))


def _whole_lines(path: Path) -> Iterator[bytes]:
    """What follows the last newline is a line still being written, or one cut off by a kill."""
    with path.open("rb") as file:
        yield from itertools.takewhile(lambda line: line.endswith(b"\n"), file)
