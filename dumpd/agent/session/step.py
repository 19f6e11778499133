"""One captured step, to which the sources give their values."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from torch import Tensor

from dumpd.agent.ownership.request_rows import NotShownError, RequestRows
from dumpd.agent.ownership.rows import Rows
from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.dlpack_arrays import as_tensor
from dumpd.agent.runtime.flatten import Lost, Opaque
from dumpd.agent.runtime.meshes import placements_of
from dumpd.agent.runtime.torch_private import is_any_autocast_on
from dumpd.agent.runtime.warning_log import describe
from dumpd.agent.session.passes import FirstPass
from dumpd.agent.staging import async_collectives, devices
from dumpd.agent.staging.batch import BackwardNotes, StagedBatch
from dumpd.agent.staging.buffer import StagingBuffer, StagingOptions
from dumpd.agent.staging.cuda.landing import LandedValues
from dumpd.agent.staging.snapshot import PLAIN_TYPES, UncapturableError, dtype_name, usual_plain_memory
from dumpd.store.format.records import Entry, Role


class _CallCounts(dict[object, int]):
    """Counts from zero. Setting an item of a `Counter` costs several times as much, on every module call."""

    def __missing__(self, series: object) -> int:
        return 0


class Step:
    """Unwraps each value, cuts it down to the rows that may be kept, and passes it on to staging.

    It raises nothing into a source. A value that cannot be stored is counted as dropped, with the reason.
    """

    def __init__(self, counter: int, options: StagingOptions, submit: Callable[[StagedBatch], None]) -> None:
        self.counter = counter
        """Its number on the rank's step counter."""
        self.order = itertools.count()
        """Numbers the entries in the order of execution."""
        self.calls = _CallCounts()
        """How often each module's path, or each other series of values, has come up in this step."""
        self.holds = 0
        """How many threads are working in it. It stays open until they have all left."""
        self.last_active = time.monotonic()
        self.ended = False
        """Whether it is to be closed as soon as nothing holds it or is awaited."""
        self.closed = False
        self.is_kept_open = False
        """Whether the engine runs the rest of its forward pass, such as the head, in a later call."""
        self.rows: Rows | None = None
        """Set where an engine packs requests or padding into the step."""
        self.roles: set[Role] = set()
        """The kinds of token metadata that the root's arguments have supplied."""
        self.replayed_a_graph = False
        self.ran_inductor = False
        """Whether a graph that Inductor compiled has been watched in it."""
        self.compiled_within: set[str] = set()
        """The paths of the hooked modules during whose calls such a graph has run another's code."""
        self.first_pass: FirstPass | None = None
        """Set where a backward pass may follow."""
        self.gradients: Literal["applied", "unsynced"] | None = None
        self._submit = submit
        self._buffer = StagingBuffer(counter, options, self._hand_over)
        self._backward = BackwardNotes()
        self._collectives: list[async_collectives.PendingCollective] = []

    def add(self, entry: Entry, value: Any, may_block: bool = True) -> None:
        """Stores a leaf from `flatten`. Without `may_block`, not even `record` waits for the writer."""
        try:
            if is_any_autocast_on() and (autocast := torch_private.autocast_dtype()) is not None:
                entry.autocast = dtype_name(autocast)
            if self.rows is None and type(value) in PLAIN_TYPES and (plain := usual_plain_memory(value)):
                self._buffer.add_plain_memory(entry, value, plain, may_block)
            elif self.rows is not None and not self._screen(entry, value):
                return
            elif value is None:
                self._buffer.add_entry(entry, may_block)
            elif isinstance(value, Tensor):
                self._add_tensor(entry, value, may_block)
            elif isinstance(value, np.ndarray):
                self._add_tensor(entry, as_tensor(value), may_block)
            else:
                self._buffer.add_value(entry, value, may_block)
        except Exception as error:
            self.drop(entry, _why_lost(value, error), may_block)

    def drop(self, entry: Entry, reason: str, may_block: bool = True) -> None:
        if isinstance(self.rows, RequestRows):
            self._withhold(self.rows, entry, reason, may_block)
        else:
            self._buffer.add_value(entry, Lost(reason), may_block)

    def add_computed(self, entry: Entry, compute: Callable[[], Tensor]) -> None:
        """Stores a value that compiled code does not hold by itself."""
        try:
            devices.check_outside_graph()
            value = compute()
        except UncapturableError as error:
            self.drop(entry, str(error))
        except Exception as error:  # The device may have no memory left for it.
            self.drop(entry, f"working it out failed with {describe(error)}")
        else:
            self.add(entry, value)

    def add_cut(self, entry: Entry, cut: Callable[[], Tensor]) -> None:
        """Stores a value from a CUDA graph. `cut` gives the rows that may be kept, or raises."""
        try:
            tensor = cut()
            self._screen_tags(entry)
            self._buffer.add_tensor(entry, tensor, True)
        except Exception as error:
            self.drop(entry, _why_lost(None, error))

    def add_landed(self, entries: list[Entry], landed: LandedValues) -> None:
        """Stores many values from a CUDA graph at once. Their rows have been cut already."""
        for entry in entries if isinstance(self.rows, RequestRows) else ():
            self._screen_tags(entry)
        if not self._buffer.add_landed(entries, landed):
            for entry, view in zip(entries, landed.views, strict=True):
                if entry.selected:
                    self.add_cut(entry, view.detach)

    def read_packing(self, arguments: dict[str, Any]) -> None:
        """As the root starts, with its arguments by name."""
        try:
            if self.rows is not None:
                self.rows.read_packing(arguments)
        except Exception as error:
            # An adapter words its own refusals as ValueErrors. Any other error's message may quote a request.
            why = describe(error) if type(error) is ValueError else type(error).__name__
            self.note_problem(f"the engine's adapter could not describe the batch ({why}).")

    def add_when_waited(self, entry: Entry, buffer: Tensor) -> None:
        """Stores a buffer that a functional collective is filling, once the model has waited for it."""

        def read(filled: Tensor | None) -> None:
            lost = Lost("the model never waited for its collective, or the collective failed")
            # The writer may be the caller, or be waiting for the caller, so this must not wait for the writer.
            self.add(entry, lost if filled is None else filled, may_block=False)

        self._collectives.append(async_collectives.when_waited(buffer, read))

    def add_token_metadata(self) -> None:
        """Stores what the engine knows of the step's tokens, unless the root's arguments have said it."""
        for name, role, value in self.rows.token_metadata() if self.rows else ():
            if role not in self.roles:
                entry = Entry(name, "manual", next(self.order), role=role, selected=False)
                (self._buffer.add_value if isinstance(value, list) else self.add)(entry, value, True)

    def count_call(self, series: object) -> int:
        """Returns how often the series has come up before in this step."""
        index = self.calls[series]
        self.calls[series] = index + 1
        return index

    def add_calls(self, counts: Mapping[object, int]) -> None:
        """Counts the calls that a CUDA graph has replayed."""
        again = {series: self.calls[series] + counts[series] for series in self.calls.keys() & counts.keys()}
        self.calls.update({**counts, **again})

    def reserve_order(self, count: int) -> int:
        """Gives the first of `count` numbers in the order of execution."""
        first = next(self.order)
        deque(itertools.islice(self.order, max(0, count - 1)), 0)
        return first

    def note_problem(self, problem: str) -> None:
        self._buffer.note_problem(problem)

    def note_failure(self, action: str, error: Exception) -> None:
        self._buffer.note_problem(f"{action} failed with {describe(error)}.", error)

    def flush(self) -> None:
        self._buffer.flush()

    def close(self) -> None:
        was_closed, self.closed = self.closed, True
        self._buffer.flush(finishes_step=not was_closed)

    def _add_tensor(self, entry: Entry, tensor: Tensor, may_block: bool) -> None:
        if torch_private.is_dtensor(tensor):
            entry.placements = placements_of(tensor)
            self._add_tensor(entry, torch_private.local_tensor(tensor), may_block)
        elif isinstance(tensor, torch_private.collective_class()):
            buffer, is_filled = torch_private.collective_state(tensor)
            if is_filled or not buffer.numel():
                self._add_tensor(entry, buffer, may_block)
            else:
                self.add_when_waited(entry, buffer)
        else:
            if self.rows is not None and not torch_private.has_own_dispatch(tensor):
                with torch_private.unobserved():
                    tensor = self.rows.cut(entry, tensor)
            self._buffer.add_tensor(entry, tensor, may_block)

    def _screen_tags(self, entry: Entry) -> None:
        """Removes the tags that may be another request's."""
        if entry.tags and isinstance(rows := self.rows, RequestRows):
            tags, entry.tags = entry.tags, rows.screen.safe_tags(entry.tags) or None
            for tag in sorted(tags.keys() - {*(entry.tags or ()), "request_id"}):
                self.note_problem(f"the tag {tag!r} may be another request's. To keep a value, name it in the filter.")

    def _screen(self, entry: Entry, value: Any) -> bool:
        """Returns whether the entry is to be stored."""
        if not isinstance(rows := self.rows, RequestRows):
            return True
        self._screen_tags(entry)
        if rows.is_claimed:
            return True
        if entry.kind != "manual" and (value is None or isinstance(value, Opaque)):
            return rows.screen.safe_name(entry) == entry.name
        if not (isinstance(value, Tensor | np.ndarray) or rows.screen.passes(entry, value)):
            raise NotShownError
        return True

    def _withhold(self, rows: RequestRows, entry: Entry, reason: str, may_block: bool) -> None:
        """Counts a drop, under a name that says nothing of another request."""
        if entry.role:  # `add_token_metadata` will store the engine's own version in its place.
            self.roles.discard(entry.role)
        if not entry.selected:
            return
        entry.role = None
        if (name := rows.screen.safe_name(entry)) != entry.name:
            entry.name, entry.alias, entry.call = name, None, self.count_call(("withheld", name))
        self._buffer.add_value(entry, Lost(reason), may_block)

    def _hand_over(self, batch: StagedBatch) -> None:
        if self.first_pass is not None:
            batch.backward, self._backward.has_checkpoints = self._backward, self.first_pass.has_checkpoints
        if batch.finishes_step:
            batch.gradients, batch.take_rest = self.gradients, self._take_rest
        self._submit(batch)

    def _take_rest(self) -> StagedBatch:
        while self._collectives:
            self._collectives.pop().settle()
        return self._buffer.take()


def _why_lost(value: Any, error: Exception) -> str:
    if torch_private.is_in_a_transform(value):
        return "it is inside a transform of torch.func, such as vmap. Capture the module that applies the transform"
    return str(error) if isinstance(error, UncapturableError) else f"copying failed with {describe(error)}"
