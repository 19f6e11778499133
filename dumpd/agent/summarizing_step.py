"""A step that takes each tensor's statistics: in place of its values, or beside them for a trigger."""

import torch
from torch import Tensor

from dumpd.agent import summary, torch_private
from dumpd.agent.step import ENTRY_BYTES, QUEUE_FULL, Batch, Step, no_snapshot
from dumpd.store.records import Entry, Statistics


class SummarizingStep(Step):
    keeps_values = False

    def complete(self, batch: Batch) -> None:
        """Works out the statistics that were left to the writer: once, where a tensor is repeated."""
        known: dict[tuple[int, str], Statistics] = {}
        items = list(batch.items)  # It keeps each id taken.
        sizes: dict[int, int] = {}
        for at, (entry, data) in enumerate(items):
            if entry.stats is None and isinstance(data, bytes | memoryview):
                if (content := (id(data), entry.dtype or "")) not in known:
                    known[content], sizes[id(data)] = _statistics_of_copy(data, content[1]), len(data)
                entry.stats = known[content]
                batch.items[at] = entry, data if self.keeps_values else None
        if sizes and not self.keeps_values:
            freed = min(sum(sizes.values()), batch.cost - ENTRY_BYTES * len(items))
            batch.cost -= freed
            self._budget.give_back(freed)

    def _add_host_memory(self, entry: Entry, tensor: Tensor, memory: memoryview, may_block: bool) -> None:
        # A copy takes a third of the time of statistics, so the writer does those, for as long as it keeps up.
        has_room = self._budget.used + len(memory) <= self._budget.limit // 2
        is_left = has_room and memory and entry.dtype in summary.READ_IN_PLACE and not entry.role
        if not is_left:
            entry.stats = summary.of_memory(memory, entry.dtype or "")
            if entry.stats is None:
                with torch_private.unobserved():
                    self._summarize(entry, tensor)
        if is_left or self.keeps_values or entry.role:
            super()._add_host_memory(entry, tensor, memory, may_block)
        else:
            self._append(entry, 0, no_snapshot, may_block)

    def _add_copy(self, entry: Entry, tensor: Tensor, may_block: bool) -> None:
        self._summarize(entry, tensor)
        if self.keeps_values or entry.role:
            super()._add_copy(entry, tensor, may_block)
        else:
            self._append(entry, summary.pending_size(tensor), no_snapshot, may_block)

    def _summarize(self, entry: Entry, tensor: Tensor) -> None:
        if isinstance(found := summary.summarize(tensor), summary.DeviceSummary):
            self.summaries[id(entry)] = found.wait
        else:
            entry.stats = found

    def _count_drop(self, entry: Entry, size: int) -> None:
        """A trigger can still examine a tensor whose values found no room."""
        if size and self.keeps_values and (entry.stats or id(entry) in self.summaries):
            entry.dropped = QUEUE_FULL
            self._append(entry, 0, no_snapshot, may_block=False)
        else:
            self.summaries.pop(id(entry), None)
            super()._count_drop(entry, size)


class WatchedStep(SummarizingStep):
    keeps_values = True


def _statistics_of_copy(data: bytes | memoryview, dtype: str) -> Statistics:
    if (found := summary.of_memory(data, dtype)) is not None:
        return found
    # torch warns of a buffer that it may not write to.
    flat = torch.frombuffer(bytearray(data) if isinstance(data, bytes) else data, dtype=getattr(torch, dtype))
    return summary.from_figures(summary.figures_of(flat).numpy(), len(flat))
