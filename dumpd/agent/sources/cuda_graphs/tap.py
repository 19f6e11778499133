"""One capture's copies in one graph, and the entries that each replay then gives."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from dumpd.agent.ownership.evidence import Evidence
from dumpd.agent.ownership.rows import Rows
from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.flatten import Lost
from dumpd.agent.runtime.tags import current_tags
from dumpd.agent.session.step import Step
from dumpd.agent.sources.cuda_graphs.notes import Computed, GraphNotes, Note
from dumpd.agent.staging.cuda.landing import SHARE, LandedValues, LandingArea
from dumpd.agent.staging.cuda.places import GraphPlace
from dumpd.agent.staging.cuda.ring import aligned
from dumpd.agent.staging.cuda.splice import Copy
from dumpd.agent.staging.snapshot import UncapturableError, dtype_name
from dumpd.core.phrases import RAISE_QUEUE
from dumpd.store.format.records import Entry

HOW_TO_MAKE_ROOM = (
    f"Narrow the filter, or {RAISE_QUEUE} to {SHARE} times what a replay needs, and leave twice that free on the device"
)
_FREED = "its memory has been freed since the CUDA graph was captured, so the graph does not use it"
_LAYOUTS_KEPT = 16


@dataclass
class _Layout:
    """What a replay gives, for one arrangement of the step's rows."""

    together: list[Note] = field(default_factory=list)
    """These are views that need no further work, and leave in one copy."""
    landed: LandedValues | None = None
    apart: list[Note] = field(default_factory=list)


def bytes_needed(notes: Iterable[Note]) -> int:
    return sum(aligned(size) for _, _, size in {_key(place) for note in notes for place in note.places})


class GraphTap:
    """Gives each selected value a place in the landing area."""

    def __init__(
        self, notes: GraphNotes, wanted: list[Note], area: LandingArea | None, is_in_pool: Callable[[GraphPlace], bool]
    ) -> None:
        """`area` is None only if no wanted value is a tensor."""
        self.notes, self.area = notes, area
        self.copies: list[Copy] = []
        self.is_closed = False
        self._offsets: dict[Hashable, int] = {}
        self._size = 0
        self._held: dict[int, tuple[torch.UntypedStorage, GraphPlace]] = {}
        """The storages outside the graph's pool that it reads. A copy from freed memory would end the process."""
        self._layouts: dict[Hashable, _Layout] = {}
        self._values = [self._placed(note, is_in_pool) for note in wanted]

    @property
    def is_valid(self) -> bool:
        """A storage that is held can still be resized."""
        return not self.is_closed and all(place.live_storage() is not None for _, place in self._held.values())

    def deliver(self, step: Step, selects: Callable[[Entry], bool] | None, *, trusts_rows: bool) -> None:
        """Stages the values of the replay that has just been queued. `selects` is given if steps or tags matter."""
        rows = step.rows and step.rows.for_graph(self.notes.token_count)
        key = trusts_rows, rows and rows.arrangement
        with torch_private.unobserved():
            if (layout := self._layouts.get(key)) is None:
                if len(self._layouts) == _LAYOUTS_KEPT:
                    del self._layouts[next(iter(self._layouts))]
                layout = self._layouts[key] = self._lay_out(rows, trusts_rows)
            first, calls, tags = step.reserve_order(len(self._values)), step.calls, current_tags()

            def entry_of(note: Note) -> Entry:
                noted = note.entry
                entry = replace(noted, order=first + noted.order, call=calls.get(note.series, 0) + noted.call)
                if tags:
                    entry.tags = {**tags, **(noted.tags or {})}
                if selects is not None:
                    entry.selected = selects(entry)
                return entry

            for note in layout.apart:
                if (entry := entry_of(note)).selected or entry.role:
                    self._deliver_one(step, rows, entry, note, trusts_rows)
            if layout.landed is not None:
                step.add_landed(list(map(entry_of, layout.together)), layout.landed)

    def _placed(self, note: Note, is_in_pool: Callable[[GraphPlace], bool]) -> Note:
        try:
            for place in note.places:
                if place.size and _key(place) not in self._offsets:
                    self._add_copy(place, is_in_pool(place))
        except UncapturableError as error:
            return note._replace(value=Lost(str(error)))
        return note

    def _add_copy(self, place: GraphPlace, is_in_pool: bool) -> None:
        area = self.area
        assert area is not None
        if place.device != area.ring.device:
            raise UncapturableError("it lies on another device than the rest of its CUDA graph")
        if self._size + place.size > area.size:
            room = f"the {area.size / 2**20:.3g} MiB that dumpd has for a CUDA graph's values"
            raise UncapturableError(f"{room} had no room for it. {HOW_TO_MAKE_ROOM}")
        if not is_in_pool:
            if (storage := place.live_storage()) is None:
                raise UncapturableError(_FREED)
            self._held[storage.data_ptr()] = storage, place
        self.copies.append(Copy(place.after, place.address, area.address + self._size, place.size))
        self._offsets[_key(place)], self._size = self._size, self._size + aligned(place.size)

    def _lay_out(self, rows: Rows | None, trusts_rows: bool) -> _Layout:
        layout, views = _Layout(), []
        for order, note in enumerate(self._values):
            note = note._replace(entry=replace(note.entry, order=order))
            if (view := self._plain_view(note, rows, trusts_rows)) is None:
                layout.apart.append(note)
            else:
                note.entry.dtype, note.entry.shape = dtype_name(view.dtype), tuple(view.shape)
                layout.together.append(note)
                views.append(view)
        if views and self.area is not None:
            layout.landed = LandedValues(self.area, self._size, views)
        return layout

    def _plain_view(self, note: Note, rows: Rows | None, trusts_rows: bool) -> Tensor | None:
        if self.area is None or not isinstance(note.value, GraphPlace) or note.entry.role:
            return None
        try:
            view = self._cut(rows, note.entry, self._view(note.value), note.evidence, trusts_rows)
        except UncapturableError:
            return None
        # Rows that lie apart are joined by an operator, which must run after each replay.
        return view if view.numel() and self.area.holds(view) else None

    def _deliver_one(self, step: Step, rows: Rows | None, entry: Entry, note: Note, trusts_rows: bool) -> None:
        step.roles.update(filter(None, [entry.role]))
        if isinstance(value := note.value, Computed):
            step.add_cut(entry, lambda: self._cut(rows, entry, self._compute(value), note.evidence, trusts_rows))
        elif isinstance(value, GraphPlace):
            step.add_cut(entry, lambda: self._cut(rows, entry, self._view(value), note.evidence, trusts_rows))
        elif isinstance(value, Lost):
            step.drop(entry, value.reason)
        else:
            step.add(entry, value)

    def _compute(self, value: Computed) -> Tensor:
        return value.function(*(self._view(it) if isinstance(it, GraphPlace) else it for it in value.arguments))

    def _view(self, place: GraphPlace) -> Tensor:
        if not place.size:
            return torch.empty(place.shape, dtype=place.dtype, device="cpu")
        assert self.area is not None
        return self.area.view(self._offsets[_key(place)], place)

    @staticmethod
    def _cut(rows: Rows | None, entry: Entry, tensor: Tensor, evidence: Evidence, trusts_rows: bool) -> Tensor:
        shown = evidence if trusts_rows else Evidence(may_be_a_cache=evidence.may_be_a_cache)
        return tensor if rows is None else rows.cut_replayed(entry, tensor, shown)


def _key(place: GraphPlace) -> tuple[Any, int, int]:
    """No kernel lies between two values with the same key, so they are the same bytes."""
    return place.after, place.address, place.size
