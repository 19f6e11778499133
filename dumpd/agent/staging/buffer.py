"""Gathers one step's values into batches for the writer, within the budget of bytes."""

import functools
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.flatten import Lost, Opaque
from dumpd.agent.staging import devices, snapshot
from dumpd.agent.staging.batch import ENTRY_BYTES, StagedBatch
from dumpd.agent.staging.budget import Budget
from dumpd.agent.staging.cuda.landing import LandedValues
from dumpd.agent.staging.cuda.stager import CudaStager
from dumpd.agent.staging.host import HostStager, is_unchanged
from dumpd.agent.staging.snapshot import NoRoomError, dtype_name
from dumpd.agent.staging.stager import Slot, Stager
from dumpd.core.phrases import RAISE_QUEUE
from dumpd.kernels import PlainMemory
from dumpd.store.format.records import Entry

QUEUE_FULL = f"the queue was full. Narrow the filter, or {RAISE_QUEUE}"

_BATCH_BYTES = 32 * 2**20
_SMALL_BYTES = 2**14
_CREDIT_BYTES = 2**17
_SHORT_QUEUE_BYTES = 8 * 2**20
"""Small values are cheapest to copy to the heap. But the heap does not shrink, so beyond this they go to the arena."""
_BACKLOG_ENTRY_BYTES = 8 * ENTRY_BYTES
"""Python does not return freed entries' memory. During a backlog, each entry is charged eight times its size, so that
entries fill at most an eighth of the budget."""


@dataclass(frozen=True)
class StagingOptions:
    """What is the same for every step of a capture."""

    budget: Budget
    keeps_values: bool
    """If false, only token metadata keeps its values."""
    keeps_statistics: bool
    make_room: Callable[[], None] | None
    """Flushes every open step. If it is given, the model waits for room and for devices, and nothing is dropped."""


class StagingBuffer:
    """Charges the budget for each value, has its device's stager copy it, and submits a batch when that is full.

    Any thread may add to it. A value that finds no room is counted as dropped.
    """

    def __init__(self, counter: int, options: StagingOptions, submit: Callable[[StagedBatch], None]) -> None:
        self._options = options
        self._budget = options.budget
        self._keeps_statistics = options.keeps_statistics
        self._submit = submit
        self._batch_bytes = min(_BATCH_BYTES, options.budget.limit // 4)
        self._lock = threading.RLock()
        self._batch = StagedBatch(counter)
        self._host = HostStager(options.budget)
        self._stagers: dict[type[Stager], Stager] = {HostStager: self._host}
        self._items: deque[tuple[Entry, Slot | None]] = deque()
        """What the batch will hold. `take` drains it and never replaces it, so appending needs no lock."""
        self._credit = 0
        """Bytes that the batch has taken from the budget ahead of need, so that a small value needs no lock."""

    def add_tensor(self, entry: Entry, tensor: Tensor, may_block: bool) -> None:
        """Stages a tensor of any device and layout, or raises `UncapturableError`."""
        if plain := snapshot.plain_memory(tensor):
            self.add_plain_memory(entry, tensor, plain, may_block)
            return
        with torch_private.unobserved():
            may_wait = self._options.make_room is not None
            devices.check_capturable(tensor, may_wait=may_wait)
            entry.dtype, entry.shape = dtype_name(snapshot.stored_dtype(tensor)), tuple(tensor.shape)
            stager = self._stager_for(tensor)
            # A sparse tensor is summarized from a dense copy, which may be any number of times as large.
            if tensor.layout is not torch.strided and not may_wait and stager.size_of(tensor) > self._budget.limit:
                self._count_drop()
            else:
                self._add_through(stager, entry, tensor, may_block)

    def add_plain_memory(self, entry: Entry, tensor: Tensor, plain: PlainMemory, may_block: bool) -> None:
        """Stages a tensor that is plain memory. On a CPU nearly every tensor comes this way, so it is kept short."""
        address, memory, entry.dtype, entry.shape = plain
        if self._keeps_statistics:
            self._host.summarize_memory(entry, tensor, memory)
            if not (self._options.keeps_values or entry.role):
                self.add_entry(entry, may_block)
                return
        # One module's output is usually the next one's input. Only equal bytes prove that it has not changed since.
        copies = self._host.copies
        if (copy := copies.get(address)) and not entry.role and is_unchanged(copy, memory, address):
            if not self._append_on_credit(entry, copy, ENTRY_BYTES):
                self._append(entry, 0, lambda: copy, may_block)
        elif (size := len(memory)) <= _SMALL_BYTES and self._append_on_credit(
            entry, small := memory.tobytes(), size + ENTRY_BYTES
        ):
            copies[address] = small
        else:
            stage = functools.partial(self._host.stage_memory, entry, memory, address)
            self._append(entry, size, stage, may_block, instead=_no_slot)

    def add_landed(self, entries: list[Entry], landed: LandedValues) -> bool:
        """Stages a replay's values together. Returns False if they must be tried one by one, for lack of room."""
        stager, keeps_values = self._stager_for(landed.region), self._options.keeps_values
        assert isinstance(stager, CudaStager)
        size = landed.region.nbytes if stager.sends_region(landed, keeps_values=keeps_values) else 0
        if not self._budget.take(cost := size + self._entry_bytes * len(entries)):
            return False
        try:
            with self._lock:
                options = {"keeps_values": keeps_values, "keeps_statistics": self._keeps_statistics}
                staged = zip(entries, stager.stage_landed(entries, landed, **options), strict=True)
                self._items.extend(item for item in staged if item[0].selected)
                self._batch.cost += cost
        except Exception:
            self._budget.give_back(cost)
            return False
        return True

    def add_value(self, entry: Entry, value: Any, may_block: bool) -> None:
        """Adds a leaf that is no tensor: plain data, `Opaque` or `Lost`."""
        if isinstance(value, Lost):
            entry.dropped = value.reason
        elif not isinstance(value, Opaque):
            entry.value = value
            if isinstance(value, (str, list)):
                self._append(entry, len(repr(value)) * 4, _no_slot, may_block, instead=None)
                return
        elif entry.kind == "manual":
            entry.dropped = f"a {value.class_name} is neither a tensor nor plain data"
        else:
            entry.opaque = value.class_name
        self.add_entry(entry, may_block)

    def add_entry(self, entry: Entry, may_block: bool) -> None:
        """Adds an entry that has no bytes beside it."""
        if not self._append_on_credit(entry, None, ENTRY_BYTES):
            self._append(entry, 0, _no_slot, may_block)

    def note_problem(self, problem: str, cause: Exception | None = None) -> None:
        with self._lock:
            if problem not in self._batch.problems:
                self._batch.problems.append(problem)
            if cause is not None:
                self._batch.error_types.add(type(cause))

    def flush(self, *, finishes_step: bool = False) -> None:
        """Submits what has been added since the last flush, if there is anything to say."""
        with self._lock:
            batch = self.take()
            batch.finishes_step = finishes_step
            if batch.items or batch.dropped or batch.problems or finishes_step:
                self._submit(batch)

    def take(self) -> StagedBatch:
        """Ends the current batch, and returns it without submitting it."""
        with self._lock:
            batch, self._batch = self._batch, StagedBatch(self._batch.counter)
            credit, self._credit = self._credit, 0
            if credit:
                batch.cost -= credit
                self._budget.give_back(credit)
            batch.items = [self._items.popleft() for _ in range(len(self._items))]
            batch.transfers += filter(None, [stager.commit() for stager in self._stagers.values()])
        return batch

    @property
    def _entry_bytes(self) -> int:
        return ENTRY_BYTES if self._budget.used < _SHORT_QUEUE_BYTES else _BACKLOG_ENTRY_BYTES

    def _stager_for(self, tensor: Tensor) -> Stager:
        kind = devices.stager_class_for(tensor)
        with self._lock:
            return self._stagers.get(kind) or self._stagers.setdefault(kind, kind(self._budget))

    def _add_through(self, stager: Stager, entry: Entry, tensor: Tensor, may_block: bool) -> None:
        def summarize() -> None:
            if self._keeps_statistics:
                stager.summarize(entry, tensor)

        def summarize_and_stage() -> Slot | None:
            summarize()
            try:
                return stager.stage(entry, tensor)
            except NoRoomError as error:
                if may_wait:
                    return self._host.stage(entry, tensor)
                if not self._keeps_statistics:
                    raise
                entry.dropped = str(error)
                return None

        may_wait = self._options.make_room is not None
        try:
            if self._options.keeps_values or entry.role:
                self._append(entry, stager.size_of(tensor), summarize_and_stage, may_block, instead=summarize)
            else:
                self._append(entry, 0, summarize, may_block)
        except NoRoomError:
            if not may_wait:
                raise
            self._add_through(self._host, entry, tensor, may_block)

    def _append_on_credit(self, entry: Entry, slot: Slot | None, cost: int) -> bool:
        """Returns False if the queue is too long for credit."""
        if self._credit < cost and not self._take_credit():
            return False
        self._credit -= cost
        self._items.append((entry, slot))
        return True

    def _take_credit(self) -> bool:
        budget = self._budget
        if budget.used + _CREDIT_BYTES > min(_SHORT_QUEUE_BYTES, self._batch_bytes) or not budget.take(_CREDIT_BYTES):
            return False
        with self._lock:
            self._credit += _CREDIT_BYTES
            self._batch.cost += _CREDIT_BYTES
        return True

    def _append(
        self,
        entry: Entry,
        size: int,
        stage: Callable[[], Slot | None],
        may_block: bool,
        instead: Callable[[], None] | None = None,
    ) -> None:
        """Charges the budget for the entry and `size` bytes, and only then calls `stage`.

        A trigger can still examine a tensor whose values found no room. `instead` stages its statistics alone.
        """
        cost = size + self._entry_bytes
        if not (self._budget.take(cost) or self._wait_for_room(cost, may_block)):
            if instead and self._keeps_statistics and self._options.keeps_values:
                entry.dropped = QUEUE_FULL
                self._append(entry, 0, instead, may_block=False)
            else:
                self._count_drop()
            return
        try:
            # The lock keeps a flush from putting the entry into a later batch than its transfer.
            with self._lock:
                self._items.append((entry, stage()))
                batch = self._batch
                batch.cost += cost
        except BaseException:
            self._budget.give_back(cost)
            raise
        # What follows an output often repeats it, and a repeat is stored once only within a batch.
        if batch.cost >= self._batch_bytes and (entry.kind != "output" or batch.cost >= 2 * self._batch_bytes):
            self.flush()

    def _count_drop(self) -> None:
        with self._lock:
            self._batch.dropped[QUEUE_FULL] += 1

    def _wait_for_room(self, cost: int, may_block: bool) -> bool:
        """Takes `cost` from the budget once the writer has freed it. A live capture never waits, and gets False."""
        if (make_room := self._options.make_room) is None:
            return False
        if not may_block:
            return self._budget.take(cost, overdraw=True)
        while True:
            # Each round flushes again, since another thread may have taken room and not flushed it yet.
            self.flush()
            make_room()
            if self._budget.wait_and_take(cost, timeout=0.1):
                return True


def _no_slot() -> None:
    return None
