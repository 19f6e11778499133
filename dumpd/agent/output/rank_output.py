"""Writes batches into one rank's folder, within the capture's limits, and counts what was kept and what was not."""

import contextlib
import math
from collections.abc import Callable

import msgspec

from dumpd.agent.output.meter import Meter
from dumpd.agent.output.repeats import settle_repeats
from dumpd.agent.planning.plan import Plan
from dumpd.agent.runtime.source_lines import with_code
from dumpd.agent.runtime.warning_log import describe
from dumpd.agent.staging.batch import StagedBatch
from dumpd.core.errors import DumpdError
from dumpd.core.phrases import NO_ROOM_LEFT, REACHED_MAX_BYTES
from dumpd.store.format.records import End, Segment, StopReason
from dumpd.store.format.roles import is_of_head
from dumpd.store.format.segments import Item, Payload
from dumpd.store.format.tokenizer import packed, tokenizer_on_this_machine
from dumpd.store.rank_writer import RankWriter
from dumpd.store.space import floor_reached

Halt = Callable[[StopReason, int | None], None]
"""Ends the capture before the step with that counter, or before the next step if it is None."""


class RankOutput:
    """One rank's files of one capture. Only the writer's thread calls it, and any thread may read its counts."""

    def __init__(self, plan: Plan, meter: Meter, open_folder: Callable[[], RankWriter], halt: Halt) -> None:
        self.folder: RankWriter | None = None
        """It is None until `open`, and stays so if that fails."""
        self.selected = 0
        self.dropped = 0
        self.failure: str | None = None
        """Why the folder or its journal could not be written."""
        self._max_bytes = plan.limits.max_bytes or math.inf
        self._min_free_bytes = plan.min_free_bytes
        self._has_operators = plan.settings.ops
        self._keeps_tensors, self._has_logits = plan.settings.mode == "tensors", False
        self._meter = meter
        self._open_folder = open_folder
        self._halt = halt
        self._problems: list[str] = []

    def open(self) -> None:
        try:
            self.folder = self._open_folder()
        except Exception as error:
            self.failure = str(error) if isinstance(error, DumpdError) else describe(error)
            self._halt("failed", None)

    def write(self, batch: StagedBatch, number: int) -> None:
        """Stores the batch as a segment of the capture's step `number`."""
        folder, next_step = self.folder, batch.counter + 1
        assert folder is not None
        items, before = batch.wait(), folder.bytes
        if batch.backward is not None:
            items = settle_repeats(batch.backward, items, batch.problems)
        for entry, _ in items if self._has_operators else ():
            if entry.op is not None:
                entry.op = with_code(entry.op)
        if items:
            items = self._within_limits(items, folder, next_step)
        segment = Segment(number, dropped=batch.dropped, problems=batch.problems, finishes_step=batch.finishes_step)
        segment.gradients = batch.gradients
        folder.write(segment, items)
        if self._keeps_tensors and not self._has_logits:
            self._has_logits = any(is_of_head(entry) for entry, _ in items)
        self._meter.written_bytes += max(0, folder.bytes - before)
        self.selected += segment.selected
        self.count_drops(sum(segment.dropped.values()))
        if folder.bytes > self._max_bytes:
            self._halt("max_bytes", next_step)

    def write_fingerprints(self, end: End, data: Payload) -> End:
        """Returns the journal's last line, which lists their file or says why there is none."""
        assert self.folder is not None
        if len(data) > min(self._max_bytes, self.folder.spare_bytes(self._min_free_bytes)):
            return msgspec.structs.replace(end, no_fingerprints=f"{NO_ROOM_LEFT} for them")
        return self.folder.with_fingerprints(end, data)

    def close(self, end: End) -> None:
        assert self.folder is not None
        # Of the ranks that share one model's logits, one is enough.
        if self._has_logits and self.folder.manifest.parallel.get("tp", (0, 1))[0] == 0:
            self._copy_tokenizer(self.folder)
        self.folder.append(msgspec.structs.replace(end, problems=end.problems + self._problems))
        self.failure = self.folder.journal_error

    def count_drops(self, count: int) -> None:
        self.dropped += count
        self._meter.dropped_tensors += count

    def give_up(self, problem: str, before_step: int | None) -> None:
        if problem not in self._problems:
            self._problems.append(problem)
        self._halt("failed", before_step)

    def _copy_tokenizer(self, folder: RankWriter) -> None:
        """For a machine that compares and lacks the model. Parsing it here would hold the GIL, and copying does not."""
        with contextlib.suppress(Exception):  # Reports then show ids.
            room = min(self._max_bytes - folder.bytes, folder.spare_bytes(self._min_free_bytes))
            if (tokenizer := tokenizer_on_this_machine(folder.manifest)) and len(data := packed(tokenizer)) <= room:
                folder.write_tokenizer(data)

    def _within_limits(self, items: list[Item], folder: RankWriter, next_step: int) -> list[Item]:
        size = folder.bytes
        fits_disk = size + (folder.spare_bytes(self._min_free_bytes) if self._min_free_bytes else math.inf)
        if fits_disk <= size:
            self.give_up(f"stopped because {floor_reached(self._min_free_bytes)}.", next_step)
        if size + sum([len(data) for _, data in items if data]) <= min(fits_disk, self._max_bytes):
            return items
        kept: list[Item] = []
        counted: set[int] = set()
        for entry, data in items:
            if data is not None and id(data) not in counted:
                if size + len(data) > self._max_bytes:
                    entry.dropped, data = f"the capture {REACHED_MAX_BYTES}. Raise it, or narrow the filter", None
                    self._halt("max_bytes", next_step)
                elif size + len(data) > fits_disk:
                    entry.dropped, data = "the disk had no room for it", None
                    self.give_up(f"stopped because {floor_reached(self._min_free_bytes)}.", next_step)
                else:
                    size += len(data)
                    counted.add(id(data))
            kept.append((entry, data))
        return kept
