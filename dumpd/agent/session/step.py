"""One captured step: gathers snapshots into batches for the writer, within the byte budget."""

import functools
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from dumpd.agent.ownership.request_rows import NotShownError, RequestRows
from dumpd.agent.ownership.rows import Rows
from dumpd.agent.runtime import collectives, torch_private
from dumpd.agent.runtime.flatten import Lost, Opaque
from dumpd.agent.runtime.plain_data import plain_text
from dumpd.agent.session.passes import FirstPass
from dumpd.agent.staging import snapshot
from dumpd.agent.staging.budget import Budget
from dumpd.agent.staging.cuda import DeviceCopy
from dumpd.agent.staging.snapshot import Snapshot, UncapturableError
from dumpd.store.format.records import Entry, Role, Statistics

QUEUE_FULL = "the queue was full. Narrow the filter, or raise DUMPD_QUEUE_BYTES"

_BATCH_BYTES = 32 * 2**20
_SMALL_BYTES = 2**14
_CREDIT_BYTES = 2**17
_SHORT_QUEUE_BYTES = 8 * 2**20
"""Small values are cheapest on the heap. It does not shrink again, so a backlog of them goes to the arena."""
ENTRY_BYTES = 512
"""What an entry itself is charged, so that many tiny tensors are bounded too."""
_BACKLOG_ENTRY_BYTES = 8 * ENTRY_BYTES
"""Python keeps the memory that entries took, and the next backlog comes on top. So they get an eighth at most."""


@dataclass
class Batch:
    step: "Step"
    items: list[tuple[Entry, Snapshot | None]] = field(default_factory=list)
    cost: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    """Drops with no entry, since there was no room for one."""
    problems: list[str] = field(default_factory=list)
    finishes_step: bool = False
    by_address: dict[int, bytes | memoryview] = field(default_factory=dict)


class Step:
    def __init__(
        self, counter: int, budget: Budget, submit: Callable[[Batch], None], make_room: Callable[[], None] | None
    ) -> None:
        """With `make_room`, which flushes every open step, a full queue is waited for instead of dropping."""
        self.counter = counter
        self.order = itertools.count()
        self.calls: Counter[object] = Counter()
        self.running = 0
        self.last_active = time.monotonic()
        self.ended = False
        self.closed = False
        self.rows: Rows | None = None
        self.roles: set[Role] = set()
        """Those that the root's arguments have."""
        self.replayed_a_graph = False
        self.awaited: list[collectives.Awaited] = []
        self.first_pass: FirstPass | None = None
        """Set where a backward pass may follow."""
        self.gradients: Literal["applied", "unsynced"] | None = None
        self.summaries: dict[int, Callable[[], Statistics]] = {}
        """By the id of their entries, statistics that a device is still working out."""
        self.contents: dict[object, object] = {}
        """The writer's notes of what the step may read again."""
        self._budget = budget
        self._credit = 0
        """Taken from the budget ahead of need, so that a small value needs no lock but the step's."""
        self._batch_bytes = min(_BATCH_BYTES, budget.limit // 4)
        self._submit = submit
        self._make_room = make_room
        self._lock = threading.RLock()
        self._batch = Batch(self)

    def add(self, entry: Entry, value: Any, *, may_block: bool = True) -> None:
        """Store a leaf from `flatten`, or count it as dropped."""
        try:
            if torch_private.is_any_autocast_on() and (autocast := torch_private.autocast_dtype()) is not None:
                entry.autocast = snapshot.dtype_name(autocast)
            if self.rows is None and (memory := snapshot.host_memory(value)) is not None:
                entry.dtype = snapshot.dtype_name(value.dtype)
                entry.shape = tuple(value.shape)
                self._add_host_memory(entry, value, memory, may_block)
            elif isinstance(self.rows, RequestRows) and not self._screen(self.rows, entry, value):
                return
            elif isinstance(value, Tensor):
                self._add_tensor(entry, value, may_block)
            elif isinstance(value, np.ndarray):
                self._add_tensor(entry, torch.from_numpy(np.array(value, order="C")), may_block)
            else:
                self._add_plain(entry, value, may_block)
        except Exception as error:
            reason = str(error) if isinstance(error, UncapturableError) else f"copying failed with {describe(error)}"
            if isinstance(self.rows, RequestRows):
                self._withhold(self.rows, entry, reason, may_block)
            else:
                self._add_plain(entry, Lost(reason), may_block)

    def add_when_waited(self, entry: Entry, buffer: Tensor) -> None:
        """For a buffer that a functional collective is filling."""

        def read(filled: Tensor | None) -> None:
            lost = Lost("the model never waited for its collective, or the collective failed")
            # The writer may be the caller, or be waiting for the caller, so this must not wait for the writer.
            self.add(entry, lost if filled is None else filled, may_block=False)

        self.awaited.append(collectives.when_waited(buffer, read))

    def add_guides(self) -> None:
        """What the engine knows of the step's tokens, and the root's arguments did not say."""
        for name, role, value in self.rows.guides() if self.rows else ():
            if role not in self.roles:
                entry = Entry(name, "manual", next(self.order), role=role, selected=False)
                (self._add_plain if isinstance(value, list) else self.add)(entry, value, may_block=True)

    def note_problem(self, problem: str) -> None:
        with self._lock:
            if problem not in self._batch.problems:
                self._batch.problems.append(problem)

    def flush(self, *, close: bool = False) -> None:
        with self._lock:
            self._return_credit()
            batch = self._batch
            batch.finishes_step = close and not self.closed
            self.closed |= close
            if batch.items or batch.dropped or batch.problems or batch.finishes_step:
                self._batch = Batch(self)
                self._submit(batch)

    def take_rest(self) -> Batch:
        """What arrived since the last flush, for the writer to store before it marks the step finished."""
        with self._lock:
            self._return_credit()
            batch, self._batch = self._batch, Batch(self)
        return batch

    def _screen(self, rows: RequestRows, entry: Entry, value: Any) -> bool:
        """Whether there is anything to store. A tensor's rows are seen to later."""
        if entry.tags and rows.is_shared:
            tags, entry.tags = entry.tags, rows.screen.safe_tags(entry.tags) or None
            for tag in sorted(tags.keys() - {*(entry.tags or ()), "request_id"}):
                self.note_problem(f"the tag {tag!r} may be another request's. To keep a value, name it in the filter.")
        if rows.is_claimed:
            return True
        if entry.kind != "manual" and (value is None or isinstance(value, Opaque)):
            return rows.screen.safe_name(entry) == entry.name
        if not (isinstance(value, Tensor | np.ndarray) or rows.screen.passes(entry, value)):
            raise NotShownError
        return True

    def _withhold(self, rows: RequestRows, entry: Entry, reason: str, may_block: bool) -> None:
        if entry.role:  # The engine's own account takes its place.
            self.roles.discard(entry.role)
        if not entry.selected:
            return
        entry.role = None
        if (name := rows.screen.safe_name(entry)) != entry.name:
            entry.name, entry.alias, entry.call = name, None, self.calls["withheld", name]
            self.calls["withheld", name] += 1
        self._add_plain(entry, Lost(reason), may_block)

    def _add_plain(self, entry: Entry, value: Any, may_block: bool) -> None:
        size = 0
        if isinstance(value, Lost):
            entry.dropped = value.reason
        elif not isinstance(value, Opaque):
            entry.value = value
            size = len(repr(value)) * 4 if isinstance(value, (str, list)) else 0
        elif entry.kind == "manual":
            entry.dropped = f"a {value.class_name} is neither a tensor nor plain data"
        else:
            entry.opaque = value.class_name
        if size or not self._append_on_credit(entry, None, ENTRY_BYTES):
            self._append(entry, size, no_snapshot, may_block)

    def _add_tensor(self, entry: Entry, tensor: Tensor, may_block: bool) -> None:
        if self.rows is not None and not torch_private.has_own_dispatch(tensor):
            with torch_private.unobserved():
                tensor = self.rows.cut(entry, tensor)
        if (memory := snapshot.host_memory(tensor)) is not None:
            entry.dtype, entry.shape = snapshot.dtype_name(tensor.dtype), tuple(tensor.shape)
            self._add_host_memory(entry, tensor, memory, may_block)
        elif torch_private.is_dtensor(tensor):
            entry.placements = snapshot.placements_of(tensor)
            self._add_tensor(entry, torch_private.local_tensor(tensor), may_block)
        elif isinstance(tensor, torch_private.collective_class()):
            self._add_collective(entry, tensor, may_block)
        else:
            with torch_private.unobserved():
                snapshot.check_capturable(tensor, may_wait=self._make_room is not None)
                entry.dtype, entry.shape = snapshot.dtype_name(snapshot.stored_dtype(tensor)), tuple(tensor.shape)
                self._add_copy(entry, tensor, may_block)

    def _add_copy(self, entry: Entry, tensor: Tensor, may_block: bool) -> None:
        self._append(
            entry, snapshot.snapshot_size(tensor), lambda: snapshot.take(tensor, self._copier(entry)), may_block
        )

    def _add_host_memory(self, entry: Entry, tensor: Tensor, memory: memoryview, may_block: bool) -> None:
        # One module's output is usually the next one's input. Only equal bytes prove that it has not changed since.
        earlier = self._batch.by_address.get(address := tensor.data_ptr())
        if earlier is not None and not entry.role and snapshot.holds(earlier, memory, address):
            if not self._append_on_credit(entry, earlier, ENTRY_BYTES):
                self._append(entry, 0, _giving(earlier), may_block)
        elif (size := len(memory)) > _SMALL_BYTES or not self._append_on_credit(
            entry, memory.tobytes(), size + ENTRY_BYTES, address
        ):
            self._append(entry, size, functools.partial(self._copier(entry), memory), may_block, address)

    def _copier(self, entry: Entry) -> Callable[[memoryview], Snapshot]:
        """A value with a role may outlive the step's others, and would keep their slab alive."""
        return memoryview.tobytes if entry.role else self._budget.arena.copy

    def _append_on_credit(self, entry: Entry, data: bytes | memoryview | None, cost: int, address: int = 0) -> bool:
        with self._lock:
            if self._credit < cost and not self._take_credit():
                return False
            self._credit -= cost
            batch = self._batch
            batch.items.append((entry, data))
            batch.cost += cost
            if address and data:
                batch.by_address[address] = data
        return True

    def _take_credit(self) -> bool:
        budget = self._budget
        if budget.used + _CREDIT_BYTES > min(_SHORT_QUEUE_BYTES, self._batch_bytes) or not budget.take(_CREDIT_BYTES):
            return False
        self._credit += _CREDIT_BYTES
        return True

    def _return_credit(self) -> None:
        if credit := self._credit:
            self._credit = 0
            self._budget.give_back(credit)

    def _add_collective(self, entry: Entry, collective: Tensor, may_block: bool) -> None:
        buffer, is_filled = torch_private.collective_state(collective)
        if is_filled or not buffer.numel():
            self._add_tensor(entry, buffer, may_block)
        else:
            self.add_when_waited(entry, buffer)

    def _append(
        self, entry: Entry, size: int, copy: Callable[[], Snapshot | None], may_block: bool, address: int = 0
    ) -> None:
        cost = size + (ENTRY_BYTES if self._budget.used < _SHORT_QUEUE_BYTES else _BACKLOG_ENTRY_BYTES)
        if not (self._budget.take(cost) or self._insist(cost, may_block)):
            self._count_drop(entry, size)
            return
        try:
            data = copy()
        except BaseException:
            self._budget.give_back(cost)
            raise
        with self._lock:
            batch = self._batch
            batch.items.append((entry, data))
            batch.cost += cost
            if address and data and not isinstance(data, DeviceCopy):
                batch.by_address[address] = data
        # What follows an output often repeats it, and a repeat is stored once only within a batch.
        if batch.cost >= self._batch_bytes and (entry.kind != "output" or batch.cost >= 2 * self._batch_bytes):
            self.flush()

    def _count_drop(self, entry: Entry, size: int) -> None:
        with self._lock:
            self._batch.dropped[QUEUE_FULL] += 1

    def _insist(self, cost: int, may_block: bool) -> bool:
        if self._make_room is None:
            return False
        if not may_block:
            return self._budget.take(cost, overdraw=True)
        while True:
            # Again on each round, since another thread may have taken room and not flushed it yet.
            self.flush()
            self._make_room()
            if self._budget.wait_and_take(cost, timeout=0.1):
                return True


def _giving(data: Snapshot) -> Callable[[], Snapshot]:
    return lambda: data


def no_snapshot() -> None:
    return None


def describe(error: BaseException) -> str:
    first_line = plain_text(str(error).partition("\n")[0][:200])
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
