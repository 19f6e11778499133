"""Finds, for a tensor of the reference, the capture's value of it in the reference's own layout."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dumpd.comparator.align.layouts.meshes import UnalignedError
from dumpd.comparator.align.layouts.plans import assemble, flat_indices
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.align.tokens.rows import NoCommonRowsError
from dumpd.comparator.measure.metrics import widened
from dumpd.comparator.measure.pairs import PairMeasurer
from dumpd.comparator.measure.precision import Precision
from dumpd.comparator.pairing.bundles import Bundle, Side
from dumpd.comparator.pairing.matching import NAMINGS, Pair
from dumpd.comparator.ports.port import Port
from dumpd.core.errors import DumpdError
from dumpd.store.completeness import Replica
from dumpd.store.format.dtypes import Array, element_type
from dumpd.store.format.records import Entry
from dumpd.store.format.roles import is_an_address
from dumpd.store.readers.interface import Stored

_SAME_ROWS = 0.05


@dataclass
class _InMemory:
    values: Array
    path: Path = Path()

    def verify(self, entry: Entry) -> None:
        pass

    def payload(self, entry: Entry) -> memoryview:
        return self.values.astype(element_type(entry.dtype or ""), order="C").reshape(-1).view(np.uint8).data

    def array(self, entry: Entry) -> Array:
        return self.values


class CapturedValues:
    """The captured tensors of one forward pass, which take the place of those that the reference computes."""

    def __init__(self, captured: Side, reference: Side, replica: Replica, round: Round, port: Port | None) -> None:
        """`replica` is the reference's."""
        self._captured, self._reference, self._replica, self._round = captured, reference, replica, round
        self._precision = Precision(captured)
        bundles = [each for each in captured.bundles(round.baseline)[0] if each.entry.key and not each.is_handoff]
        self._namings: Sequence[Callable[[Bundle], str]] = [operator.attrgetter("entry.name")] if port else NAMINGS
        if port:
            bundles = [
                each for link, each in port.counterparts(bundles, round.baseline_batches).items() if link.own.is_plain
            ]
        self._by_name = [{(name(each), each.call): each for each in reversed(bundles)} for name in self._namings]
        self.sought = self.found = 0
        has_padding = not all(batch.is_real.all() for batch in round.target_batches)
        self._may_reorder = bool(round.blocks) or has_padding or round.place.replica.size > 1

    def in_place_of(self, entry: Entry, own: Tensor, *, unless_rank_local: bool = False) -> Tensor | None:
        """The captured value in the layout of `own`.

        It is None if the capture lacks the value or it does not line up, and the comparison that follows says which.
        With `unless_rank_local` it is also None for what may be a rank's own working, such as shifted token ids.
        """
        return found[0] if (found := self.with_mask(entry, own, unless_rank_local=unless_rank_local)) else None

    def with_mask(self, entry: Entry, own: Tensor, *, unless_rank_local: bool = False) -> tuple[Tensor, Tensor] | None:
        """Also marks the elements that the capture has. The others are as in `own`."""
        entry.dtype, entry.shape, entry.key = str(own.dtype).removeprefix("torch."), tuple(own.shape), entry.name
        memory = _InMemory(np.zeros(0))
        ours = Bundle(
            [Stored(entry, "", 0, self._round.place.step, memory, {})],
            self._reference,
            self._replica,
            {},
            entry.call,
            False,
            turn=entry.call,
        )
        partners = (
            index.get((name(ours), entry.call)) for name, index in zip(self._namings, self._by_name, strict=True)
        )
        if (theirs := next(filter(None, partners), None)) is None or is_an_address(entry) or theirs.entry.is_presumed:
            return None
        if own.is_complex() or own.layout is not torch.strided:
            return None
        self.sought += 1
        memory.values = (own.float() if own.is_floating_point() and own.element_size() < 4 else own).cpu().numpy()
        try:
            # Each lookup has a measurer of its own, since a measurer would reuse its result for an equal key.
            tensor = PairMeasurer(self._round, self._precision).find_now(Pair(theirs, ours), theirs, ours)
            trial = tensor.trials[0]
            values = assemble(trial.baseline)
        except (UnalignedError, NoCommonRowsError, DumpdError):
            return None
        self.found += 1
        if unless_rank_local and tensor.may_be_rank_local:
            return None
        # Rows that belong to no known token, as an expert's, may be in another order.
        if self._may_reorder and trial.tokens is None and trial.measure.worst_row > _SAME_ROWS:
            return None
        is_real = np.broadcast_to(
            True if trial.tokens is None or trial.tokens.padding is None else ~trial.tokens.padding, values.shape
        )
        forced = np.array(memory.values, order="C")
        places, mask = flat_indices(trial.target)[is_real], np.zeros(forced.shape, bool)
        forced.reshape(-1)[places] = (widened(values) if own.is_floating_point() else values)[is_real]
        mask.reshape(-1)[places] = True
        return torch.from_numpy(forced).to(own), torch.from_numpy(mask).to(own.device)
