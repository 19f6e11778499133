"""Decides how each CUDA tensor, or its statistics, goes through the ring."""

import contextlib
import functools
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from dumpd.agent.runtime import torch_private
from dumpd.agent.staging import snapshot, summary
from dumpd.agent.staging.budget import Budget
from dumpd.agent.staging.cuda import gate
from dumpd.agent.staging.cuda.landing import LandedValues
from dumpd.agent.staging.cuda.memory import DeviceMemory, device_memory_of
from dumpd.agent.staging.cuda.ring import Ring
from dumpd.agent.staging.cuda.streams import beside_the_model
from dumpd.agent.staging.cuda.transfer import CudaTransfer, RingSlice
from dumpd.agent.staging.snapshot import NoRoomError, UncapturableError
from dumpd.agent.staging.stager import PendingSlot, Slot, Stager, Transfer
from dumpd.store.format.records import Entry, Statistics
from dumpd.store.format.statistics import ROW

if TYPE_CHECKING:
    from dumpd.agent.staging.cuda.fused import FusedStatistics

SMALL_BYTES = 2 * 2**20
"""A launch costs more than copying this much. So such values are copied, and summarized together later."""
_LARGE_SHARE = 4
"""Without the fused kernel, a batch's larger values are copied too, until they fill a quarter of the ring."""
_CHUNK = 2048 * ROW
"""torch's operators summarize this many elements at a time, since their temporaries come out of the model's memory."""


class CudaStager(Stager):
    """Copies each tensor into the ring on the model's stream. One transfer on a side stream then takes the batch."""

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget)
        self._transfer: CudaTransfer | None = None
        self._unsummarized: dict[Ring, list[tuple[Entry, Tensor, RingSlice]]] = {}
        """The copies that the fused kernel will summarize as the batch ends."""
        self._latest: tuple[Entry, RingSlice] | None = None
        """The copy that `summarize` made last, which `stage` can use too."""
        self._large_bytes = 0

    @staticmethod
    def check(tensor: Tensor, *, may_wait: bool) -> None:
        gate.check_outside_graph()
        if (tensor.layout is not torch.strided or tensor.is_quantized) and not may_wait:
            raise UncapturableError("making a sparse or quantized tensor dense would wait for the device")

    def size_of(self, tensor: Tensor) -> int:
        return snapshot.stored_size(tensor)

    def stage(self, entry: Entry, tensor: Tensor) -> Slot:
        if not tensor.numel():
            return b""
        if self._latest is not None and self._latest[0] is entry:
            place = self._latest[1]
        else:
            place = self._batch().copy(self._memory().ring_of(tensor.device), snapshot.as_dense(tensor))
        slot = PendingSlot()
        # Token metadata may outlive the step's other values in a trigger's ring, and would keep their memory alive.
        place.read_with(functools.partial(_fill, slot, bool(entry.role)), keeps=not entry.role)
        return slot

    def summarize(self, entry: Entry, tensor: Tensor) -> None:
        if not tensor.numel():
            entry.stats = summary.OF_NO_ELEMENTS
            return
        numbers, memory = snapshot.as_real_numbers(snapshot.as_dense(tensor)), self._memory()
        ring, kernel = memory.ring_of(tensor.device), memory.kernel_of(tensor.device)
        is_fused = kernel is not None and kernel.reads(numbers)
        large_bytes = self._large_bytes + numbers.nbytes
        is_small, fits = numbers.nbytes <= SMALL_BYTES, large_bytes <= ring.size // _LARGE_SHARE
        if is_small or (fits and not is_fused):
            # Without room for a copy, it is summarized where it lies. The figures alone nearly always find room.
            with contextlib.suppress(NoRoomError):
                self._copy_to_summarize(ring, entry, numbers, is_fused=is_fused)
                self._large_bytes += 0 if is_small else numbers.nbytes
                return
        if kernel is not None and is_fused:
            self._launch(kernel, ring, [entry], [numbers])
        else:
            self._batch().reserve(ring, 1)  # This raises before any operator runs, if the ring is full.
            figures = torch.cat(list(summary.figures_of(numbers, _CHUNK, ring.column_weights)))
            self._batch().copy(ring, figures).read_with(functools.partial(_from_figures, entry, numbers.numel()))

    def sends_region(self, landed: LandedValues, *, keeps_values: bool) -> bool:
        """Whether `stage_landed` takes the values to the host."""
        return keeps_values or self._memory().kernel_of(landed.ring.device) is None

    def stage_landed(
        self, entries: list[Entry], landed: LandedValues, *, keeps_values: bool, keeps_statistics: bool
    ) -> list[Slot | None]:
        """Stages all of a replay's values by one copy, and summarizes them by one launch."""
        ring, slots = landed.ring, [PendingSlot() if keeps_values else None for _ in entries]
        kernel = self._memory().kernel_of(ring.device) if keeps_statistics else None

        def read(region: memoryview) -> None:
            for entry, slot, view, data in zip(entries, slots, landed.views, landed.split(region), strict=True):
                if slot is not None:
                    slot.data = data
                if keeps_statistics and kernel is None:
                    _summarize_on_host(entry, view.dtype, data)

        if keeps_values or kernel is None:
            self._batch().copy(ring, landed.region, is_optional=not keeps_values).read_with(read, keeps=keeps_values)
        if kernel is not None:
            self._summarize_landed(kernel, entries, landed)
        return list(slots)

    def commit(self) -> Transfer | None:
        if (transfer := self._transfer) is None:
            return None
        try:
            with torch_private.unobserved():
                for ring, copies in self._unsummarized.items():
                    self._summarize_copies(ring, copies)
                transfer.send()
        except Exception as error:
            transfer.failure = error.with_traceback(None)
        self._transfer, self._latest, self._unsummarized, self._large_bytes = None, None, {}, 0
        return transfer

    def _batch(self) -> CudaTransfer:
        if self._transfer is None:
            self._transfer = CudaTransfer(self._budget.arena)
        return self._transfer

    def _memory(self) -> DeviceMemory:
        if (memory := device_memory_of(self._budget)) is None:
            raise UncapturableError("the capture had ended")
        return memory

    def _copy_to_summarize(self, ring: Ring, entry: Entry, numbers: Tensor, *, is_fused: bool) -> None:
        place = self._batch().copy(ring, numbers, goes_to_host=not is_fused, is_optional=True)
        if is_fused:
            copy = ring.view(place.start, numbers.dtype, (numbers.numel(),))
            self._unsummarized.setdefault(ring, []).append((entry, copy, place))
        else:
            place.read_with(functools.partial(_summarize_on_host, entry, numbers.dtype))
            self._latest = entry, place

    def _summarize_copies(self, ring: Ring, copies: list[tuple[Entry, Tensor, RingSlice]]) -> None:
        entries, lanes = [entry for entry, _, _ in copies], {place.lane for _, _, place in copies}
        with beside_the_model(ring.device, "transfers") as stream:
            for lane in lanes:
                stream.wait_event(lane.written)
            try:
                kernel = self._memory().kernel_of(ring.device)
                assert kernel is not None
                figures = self._launch(kernel, ring, entries, [copy for _, copy, _ in copies])
            except UncapturableError as error:
                for entry in entries:
                    entry.dropped = str(error)
                return
        for lane in lanes:
            lane.block.last_use = figures.lane.written

    def _summarize_landed(self, kernel: "FusedStatistics", entries: list[Entry], landed: LandedValues) -> None:
        if landed.fused is None:
            places = [at for at, view in enumerate(landed.views) if kernel.reads(view)]
            landed.fused = places, kernel.table_of([landed.views[at] for at in places]) if places else None
        places, table = landed.fused
        if table is not None:
            kernel.launch(self._batch(), landed.ring, table, functools.partial(_assign, [entries[at] for at in places]))
        for at in set(range(len(entries))).difference(places):
            self.summarize(entries[at], landed.views[at])

    def _launch(self, kernel: "FusedStatistics", ring: Ring, entries: list[Entry], tensors: list[Tensor]) -> RingSlice:
        return kernel.launch(self._batch(), ring, kernel.table_of(tensors), functools.partial(_assign, entries))


def _assign(entries: list[Entry], found: list[Statistics]) -> None:
    for entry, stats in zip(entries, found, strict=True):
        entry.stats = stats


def _fill(slot: PendingSlot, is_apart: bool, data: memoryview) -> None:
    slot.data = data.tobytes() if is_apart else data


def _summarize_on_host(entry: Entry, dtype: torch.dtype, data: memoryview) -> None:
    entry.stats = summary.of_bytes(data, dtype)


def _from_figures(entry: Entry, count: int, data: memoryview) -> None:
    entry.stats = summary.from_figures(np.frombuffer(data, np.float64), count, _CHUNK)
