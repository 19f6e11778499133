"""Parses a rank's journal, which lists the files of each step in JSON Lines. It is the only parser of that file."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from dumpd.core.errors import UnreadableError
from dumpd.store.format.files import damaged
from dumpd.store.format.records import End, Segment, SkippedSteps

_MAX_MISSING_STEPS = 100_000
_LINE: msgspec.json.Decoder[Segment | SkippedSteps | End] = msgspec.json.Decoder(Segment | SkippedSteps | End)


class StepOutOfRangeError(UnreadableError):
    """A journal names a step so far beyond the others that going through all steps up to it would never end."""


@dataclass(frozen=True)
class DamagedLine:
    """Stands for a line that does not parse, so that each caller can decide whether to go on."""

    reason: str


Line = Segment | SkippedSteps | End | DamagedLine


@dataclass
class Journal:
    """A journal's lines by step, up to the first damaged one."""

    segments: dict[int, list[Segment]] = field(default_factory=dict)
    finished_steps: set[int] = field(default_factory=set)
    skipped: list[SkippedSteps] = field(default_factory=list)
    end: End | None = None
    """None until the rank has finished."""
    damage: UnreadableError | None = None


def read_lines(path: Path, offset: int = 0) -> Iterator[tuple[Line, int]]:
    """Yields each whole line from byte `offset` on, with the offset at which the next one starts.

    Bytes after the last newline are left out, because the writer is still writing them or was killed.
    A rank that has not made its journal yet has no lines.
    """
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return
    with file:
        file.seek(offset)
        for text in file:
            if not text.endswith(b"\n"):
                return
            offset += len(text)
            try:
                line: Line = _LINE.decode(text)
            except (ValueError, RecursionError) as error:
                line = DamagedLine(str(error))
            yield line, offset


def read_journal(path: Path) -> Journal:
    """Raises nothing for a damaged journal, since the steps before the damage can still be read."""
    journal = Journal()
    try:
        _add_lines(journal, path)
    except OSError as error:
        journal.damage = damaged(path, error)
    except UnreadableError as error:
        journal.damage = error
    return journal


def _add_lines(journal: Journal, path: Path) -> None:
    segments, previous = journal.segments, Segment(0)
    allowed_gap = _MAX_MISSING_STEPS
    for line, _ in read_lines(path):
        if isinstance(line, Segment):
            if not 0 <= line.step <= len(segments) + allowed_gap:
                raise _out_of_range(path)
            if line.bytes and not line.file:
                raise damaged(path, "a line has lost the name of its file")
            # Hundreds of lines can name one file. Sharing their strings saves memory in a long capture.
            if line.file == previous.file and line.checksum == previous.checksum:
                line.file, line.checksum = previous.file, previous.checksum
            segments.setdefault(line.step, []).append(previous := line)
            if line.finishes_step:
                journal.finished_steps.add(line.step)
        elif isinstance(line, SkippedSteps):
            if line.count < 1 or not 0 <= line.first <= len(segments) + allowed_gap:
                raise _out_of_range(path)
            journal.skipped.append(line)
            allowed_gap += line.count
        elif isinstance(line, End):
            if not 0 <= line.steps <= len(segments) + allowed_gap:
                raise _out_of_range(path)
            journal.end = line
        else:
            raise damaged(path, line.reason)


def _out_of_range(path: Path) -> StepOutOfRangeError:
    return StepOutOfRangeError(*damaged(path, "a line has a step number far beyond the others").args)
