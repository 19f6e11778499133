"""Writes one rank's folder of a capture: its manifest, its segments and the journal that lists them."""

import contextlib
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec

from dumpd.core.errors import ConflictError, DumpdError
from dumpd.store.format.files import (
    FOLDER_MODE,
    make_folder,
    private_opener,
    rank_folder,
    write_atomically,
    write_versioned,
)
from dumpd.store.format.fingerprints import FINGERPRINTS_FILE
from dumpd.store.format.records import JOURNAL_FILE, MANIFEST_FILE, End, Manifest, Segment, SkippedSteps
from dumpd.store.format.segments import Item, Payload, checksum, write_segment
from dumpd.store.format.shared_files import SharedFile
from dumpd.store.format.tokenizer import TOKENIZER_FILE
from dumpd.store.space import spare_bytes


class RankWriter:
    """Appends one rank's steps to a capture.

    Once it is open, a failing disk raises nothing. What cannot be written is counted as dropped.
    """

    def __init__(self, capture: Path, manifest: Manifest, *, makes_capture: bool = True) -> None:
        """Pass `makes_capture=False` where the controller makes the folder, so that a late rank cannot revive it."""
        self.manifest = manifest
        self._folder = rank_folder(capture, manifest.replica, manifest.rank)
        self._parts: Counter[int] = Counter()
        self._shared = SharedFile() if manifest.settings.get("mode") == "stats" else None
        self._file_bytes = 0
        self._journal_bytes = 0
        self._unwritten_lines = bytearray()
        self.journal_error: str | None = None
        """Set while the journal on disk lacks lines."""
        try:
            if makes_capture:
                capture.mkdir(FOLDER_MODE, parents=True, exist_ok=True)
            try:
                make_folder(self._folder)
            except FileExistsError:
                raise ConflictError(
                    f"{capture} already holds a capture of rank {manifest.rank}, and dumpd never overwrites one. "
                    "Choose another path, or delete that folder."
                ) from None
            write_versioned(self._folder / MANIFEST_FILE, manifest)
        except OSError as error:
            raise DumpdError(
                f"Cannot write to {capture}: {error.strerror}. Make it a writable folder with free space."
            ) from None

    def spare_bytes(self, floor: int) -> float:
        try:
            return spare_bytes(self._folder, floor)
        except OSError:
            return math.inf  # The write will fail too, and say why.

    @property
    def bytes(self) -> int:
        """Stored so far, or about to be."""
        return self._file_bytes + (self._shared.bytes if self._shared else 0)

    @property
    def is_holding_back(self) -> bool:
        return bool(self._shared and self._shared.lines)

    def write(self, segment: Segment, items: Sequence[Item]) -> None:
        """Store the items, fill in `segment` with the result, and add it to the journal."""
        if items and self._shared:
            self._shared.add_items(segment, items)
        elif items and (refusal := self._write_file([segment], items)):
            for entry, _ in items:
                entry.dropped = entry.dropped or refusal
        dropped = dict(segment.dropped)
        segment.tensors, segment.selected, segment.token_ids = 0, sum(dropped.values()), []
        for entry, _ in items:
            segment.selected += entry.selected
            if entry.dropped:
                dropped[entry.dropped] = dropped.get(entry.dropped, 0) + 1
            elif entry.dtype is not None:
                segment.tensors += not entry.replaces
                if entry.role == "token_ids" and entry.checksum:
                    segment.token_ids.append(entry.checksum)
        segment.dropped = dropped
        self.append(segment)

    def with_fingerprints(self, end: End, data: Payload) -> End:
        """Stores them, and returns the `end` line that lists their file."""
        try:
            write_atomically(self._folder / FINGERPRINTS_FILE, [data])
        except OSError as error:
            return msgspec.structs.replace(end, no_fingerprints=f"the disk refused the write ({error.strerror})")
        return msgspec.structs.replace(end, file=FINGERPRINTS_FILE, checksum=checksum(data), file_bytes=len(data))

    def write_tokenizer(self, data: Payload) -> None:
        """No line lists it, since no verdict depends on it."""
        with contextlib.suppress(OSError):
            write_atomically(self._folder / TOKENIZER_FILE, [data])

    def append(self, line: Segment | SkippedSteps | End) -> None:
        if self._shared and not isinstance(line, End):
            self._shared.add_line(line)
            self.flush()
        else:
            self.flush(even_if_early=True)
            self._append([line])

    def flush(self, *, even_if_early: bool = False) -> None:
        """Write the file that steps share, if it is due."""
        if (shared := self._shared) is None or not (shared.is_due or (even_if_early and shared.lines)):
            return
        segments = [line for line in shared.lines if isinstance(line, Segment) and line.part is not None]
        if segments and (refusal := self._write_file(segments, shared.items)):
            for segment in segments:
                segment.dropped[refusal], segment.tensors = segment.tensors, 0
        self._append(shared.lines)
        shared.empty()

    def _write_file(self, segments: list[Segment], items: Sequence[Item]) -> str | None:
        """Writes the items as the file of these segments. Returns the reason if the disk refused it."""
        first = segments[0]
        name = f"step{first.step:06d}.{self._parts[first.step]}.safetensors"
        self._parts[first.step] += 1
        try:
            header_checksum, first.bytes = write_segment(self._folder / name, items)
        except OSError as error:
            return f"the disk refused the write ({error.strerror})"
        self._file_bytes += first.bytes
        for segment in segments:
            segment.file, segment.checksum = name, header_checksum
        return None

    def _append(self, lines: Sequence[Segment | SkippedSteps | End]) -> None:
        """Lines that the disk refuses are kept, and tried again with the next."""
        self._unwritten_lines += b"".join(msgspec.json.encode(line) + b"\n" for line in lines)
        try:
            with open(self._folder / JOURNAL_FILE, "ab", opener=private_opener) as journal:
                if self.journal_error:
                    with contextlib.suppress(OSError):
                        journal.truncate(self._journal_bytes)
                journal.write(self._unwritten_lines)
        except OSError as error:
            self.journal_error = f"Cannot write to {self._folder}: {error.strerror}."
        else:
            self._journal_bytes += len(self._unwritten_lines)
            self._unwritten_lines.clear()
            self.journal_error = None
