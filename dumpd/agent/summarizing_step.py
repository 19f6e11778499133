"""A step that takes each tensor's statistics: in place of its values, or beside them for a trigger."""

import functools

import xxhash
from torch import Tensor

from dumpd.agent import summary, torch_private
from dumpd.agent.step import QUEUE_FULL, Step
from dumpd.store.records import Entry, Statistics

_MAX_KNOWN = 64


class SummarizingStep(Step):
    keeps_values = False

    @functools.cached_property
    def _known(self) -> dict[tuple[int, str | None], Statistics | None]:
        """By content. One module's output is usually the next one's input, and a hash costs a tenth of statistics."""
        return {}

    def _add_host_memory(self, entry: Entry, tensor: Tensor, memory: memoryview, may_block: bool) -> None:
        known, content = self._known, (xxhash.xxh3_128_intdigest(memory), entry.dtype)
        entry.stats = known.get(content) or (summary.of_float32(memory) if entry.dtype == "float32" else None)
        if entry.stats is None:
            with torch_private.unobserved():
                self._summarize(entry, tensor)
        if len(known) >= _MAX_KNOWN:
            known.clear()
        known[content] = entry.stats
        if self.keeps_values or entry.role:
            super()._add_host_memory(entry, tensor, memory, may_block)
        else:
            self._append(entry, 0, _nothing, may_block)

    def _add_copy(self, entry: Entry, tensor: Tensor, may_block: bool) -> None:
        self._summarize(entry, tensor)
        if self.keeps_values or entry.role:
            super()._add_copy(entry, tensor, may_block)
        else:
            self._append(entry, summary.pending_size(tensor), _nothing, may_block)

    def _summarize(self, entry: Entry, tensor: Tensor) -> None:
        if isinstance(found := summary.summarize(tensor), summary.DeviceSummary):
            self.summaries[id(entry)] = found.wait
        else:
            entry.stats = found

    def _count_drop(self, entry: Entry, size: int) -> None:
        """A trigger can still examine a tensor whose values found no room."""
        if size and self.keeps_values:
            entry.dropped = QUEUE_FULL
            self._append(entry, 0, _nothing, may_block=False)
        else:
            self.summaries.pop(id(entry), None)
            super()._count_drop(entry, size)


class WatchedStep(SummarizingStep):
    keeps_values = True


def _nothing() -> None:
    return None
