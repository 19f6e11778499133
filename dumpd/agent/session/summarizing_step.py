"""A step that takes each tensor's statistics: in place of its values, or beside them for a trigger."""

import functools

import torch
import xxhash
from torch import Tensor

from dumpd.agent.runtime import torch_private
from dumpd.agent.session.step import ENTRY_BYTES, QUEUE_FULL, Step, no_snapshot
from dumpd.agent.staging import snapshot, summary
from dumpd.store.format.records import Entry, Statistics

_MAX_KNOWN = 64


class SummarizingStep(Step):
    keeps_values = False

    @functools.cached_property
    def _known(self) -> dict[tuple[int, str | None], Statistics | None]:
        """By content, for what takes operators to summarize. Every layer gets the same positions and the same mask."""
        return {}

    def _add_host_memory(self, entry: Entry, tensor: Tensor, memory: memoryview, may_block: bool) -> None:
        entry.stats = summary.of_memory(memory, entry.dtype)
        if entry.stats is None:
            self._summarize_unless_known(entry, tensor, memory)
        if self.keeps_values or entry.role:
            super()._add_host_memory(entry, tensor, memory, may_block)
        elif not self._append_on_credit(entry, None, ENTRY_BYTES):
            self._append(entry, 0, no_snapshot, may_block)

    def _add_copy(self, entry: Entry, tensor: Tensor, may_block: bool) -> None:
        # A sparse tensor is summarized from a dense copy, which may be any number of times as large.
        is_live = self._make_room is None
        if tensor.layout is not torch.strided and is_live and snapshot.snapshot_size(tensor) > self._budget.limit:
            super()._count_drop(entry, 0)
            return
        self._summarize(entry, tensor)
        if self.keeps_values or entry.role:
            super()._add_copy(entry, tensor, may_block)
        else:
            self._append(entry, summary.pending_size(tensor), no_snapshot, may_block)

    def _summarize_unless_known(self, entry: Entry, tensor: Tensor, memory: memoryview) -> None:
        known, content = self._known, (xxhash.xxh3_128_intdigest(memory), entry.dtype)
        entry.stats = known.get(content)
        if entry.stats is None:
            with torch_private.unobserved():
                self._summarize(entry, tensor)
            if len(known) >= _MAX_KNOWN:
                known.clear()
            known[content] = entry.stats

    def _summarize(self, entry: Entry, tensor: Tensor) -> None:
        if isinstance(found := summary.summarize(tensor), summary.DeviceSummary):
            self.summaries[id(entry)] = found.wait
        else:
            entry.stats = found

    def _count_drop(self, entry: Entry, size: int) -> None:
        """A trigger can still examine a tensor whose values found no room."""
        if size and self.keeps_values:
            entry.dropped = QUEUE_FULL
            self._append(entry, 0, no_snapshot, may_block=False)
        else:
            self.summaries.pop(id(entry), None)
            super()._count_drop(entry, size)


class WatchedStep(SummarizingStep):
    keeps_values = True
