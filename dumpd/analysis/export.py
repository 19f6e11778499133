"""A capture's statistics as CSV or for TensorBoard. One step of one rank is in memory at a time."""

import csv
import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from dumpd.core.errors import DumpdError, UnreadableError
from dumpd.core.wording import printable
from dumpd.protocol.filters import Filter
from dumpd.store.capture import Capture
from dumpd.store.format.files import rank_folder
from dumpd.store.format.non_finite import statistics_of_number
from dumpd.store.format.records import Entry, Statistics
from dumpd.store.readers.interface import RankReader, Stored

_PLACE = ("step", "replica", "rank", "name", "call", "recompute", "kind", "module", "module_class", "layer_id", "tags")
_FIGURES = Statistics.__struct_fields__
_DRAWN = ("min", "max", "mean", "norm", "zeros", "nan", "inf")
_LARGEST_FLOAT32 = 3.4028234e38
_MONTHS = (
    "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?|"
    "(?:nov|dec)(?:ember)?"
)
_NOT_TEXT = re.compile(
    rf"""[\s=+\-@'"#\uff1d\uff0b\uff0d\uff20]|(?:[\d\s.,:/()%$+-]|(?<=[\d.])e)+(?:[ap]m)?$|(?:true|false)$"""
    rf"|[\d\s./-]*(?:{_MONTHS})[\s./-]*\d[\d\s,./-]*$|\d+[\s./-]*(?:{_MONTHS})$",
    re.IGNORECASE,
)
"""What a spreadsheet would take for a formula, a number, a date or a truth value."""

_Row = tuple[Stored, Statistics | None]


class Export:
    """Writes a capture's statistics out. Afterwards, `count` and `problems` say what it wrote and what it could not."""

    def __init__(self, capture: Capture, filter_text: str = "") -> None:
        self.count = 0
        self.problems = dict.fromkeys(capture.problems)
        if not capture.steps and any(replica.watched for replica in capture.replicas):
            self.problems["The capture has no steps, since its trigger never fired."] = None
        self._capture = capture
        self._filter = Filter(filter_text)

    def to_csv(self, file: IO[str]) -> None:
        """A row for each tensor, also for one that was dropped. On a terminal, control characters are escaped."""
        writer, self.count = csv.writer(file), 0
        writer.writerow([*_PLACE, "dtype", "shape", *_FIGURES, "dropped"])
        for replica in self._capture.replicas:
            for step in replica.step_numbers:
                rows = (_cells(*row) for rank in replica.ranks for row in self._rows(rank, step))
                writer.writerows(map(_escaped, rows) if file.isatty() else rows)

    def to_tensorboard(self, folder: Path) -> None:
        """A run for each rank, and a scalar for each tensor and statistic."""
        events, writer_class = tensorboard_parts()
        self.count = 0
        for replica in self._capture.replicas:
            for rank in replica.ranks:
                writer = writer_class(str(rank_folder(folder.absolute(), rank.replica, rank.rank)), max_queue_size=2)
                try:
                    for step in replica.step_numbers:
                        event = events.Event(step=step, wall_time=rank.manifest.created)
                        for stored, stats in self._rows(rank, step):
                            for tag, value in _scalars(stored.entry, stats) if stats else ():
                                event.summary.value.add(tag=tag, simple_value=value)
                        if event.HasField("summary"):
                            writer.add_event(event)
                finally:
                    writer.close()

    def _rows(self, rank: RankReader, step: int) -> Iterator[_Row]:
        found, errors = rank.read_step(step)
        self.problems.update(dict.fromkeys(map(str, errors)))
        known: dict[object, Statistics] = {}
        for stored in found:
            entry, stats = stored.entry, stored.entry.stats or statistics_of_number(stored.entry)
            is_listed = entry.selected and (entry.is_tensor or entry.dropped or stats)
            if not (is_listed and self._filter.evaluate(entry.filter_tags(step, rank.rank))):
                continue
            if stats is None and not entry.dropped:
                try:
                    place = stored.file.path, entry.key
                    stats = known[place] = known.get(place) or stored.statistics()
                except UnreadableError as error:
                    self.problems[str(error)], entry.dropped = None, "its file is damaged"
            self.count += 1
            yield stored, stats


def tensorboard_parts() -> tuple[Any, Any]:
    try:
        from tensorboard.compat.proto import event_pb2  # type: ignore[import-untyped]
        from tensorboard.summary.writer.event_file_writer import EventFileWriter  # type: ignore[import-untyped]
    except ImportError:
        raise DumpdError("This needs the tensorboard package. Run: pip install 'dumpd[tensorboard]'") from None
    return event_pb2, EventFileWriter


def _cells(stored: Stored, stats: Statistics | None) -> list[object]:
    entry = stored.entry
    tags = msgspec.json.encode(entry.tags).decode() if entry.tags else ""
    place = [stored.step, _as_text(stored.replica), stored.rank, _as_text(entry.name), entry.call, entry.recompute]
    place += [_as_text(entry.kind), _as_text(entry.module), _as_text(entry.module_class), entry.layer_id, tags]
    figures = msgspec.structs.astuple(stats) if stats else [None] * len(_FIGURES)
    return [*place, _as_text(entry.dtype), list(entry.shape), *figures, _as_text(entry.dropped)]


def _escaped(cells: list[object]) -> list[object]:
    return [printable(cell) if isinstance(cell, str) else cell for cell in cells]


@functools.lru_cache(maxsize=2**14)
def _as_text(text: str | None) -> str:
    """Adds a leading apostrophe where a spreadsheet would not take the cell for text.

    Taking it off gives the name back.
    """
    return f"'{text}" if text and _NOT_TEXT.match(text) else text or ""


def _scalars(entry: Entry, stats: Statistics) -> Iterator[tuple[str, float]]:
    marks = {"call": entry.call or None, "recompute": entry.recompute or None, **(entry.tags or {})}
    if entry.module is None:
        marks["layer_id"] = entry.layer_id
    telling = ",".join(f"{tag}={value}" for tag, value in marks.items() if value is not None)
    series = f"{entry.name}[{telling}]" if telling else entry.name
    for figure in _DRAWN:
        value = getattr(stats, figure)
        yield f"{series}/{figure}", math.nan if value is None else max(-_LARGEST_FLOAT32, min(value, _LARGEST_FLOAT32))
