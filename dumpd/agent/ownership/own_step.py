"""A step that a server runs for one request alone. All of it is that request's, but for caches and old memory."""

from typing import Any

from torch import Tensor

from dumpd.agent.ownership.evidence import Evidence
from dumpd.agent.ownership.own_watch import OwnWatch
from dumpd.agent.ownership.rows import Rows
from dumpd.agent.ownership.tables import Tables, caches_among
from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime import torch_private_dispatch as dispatch
from dumpd.agent.runtime.packing import EngineStep
from dumpd.agent.runtime.torch_private_dispatch import has_plain_storage, pin_address, storage_address
from dumpd.agent.staging.snapshot import UncapturableError
from dumpd.store.format.records import Entry

IN_A_CACHE = "it lies in a cache, which may hold other requests. Leave it out with the filter"
_UNWRITTEN = "it may hold what other requests left in a buffer from torch.empty. Leave it out with the filter"


class OwnStep(Rows):
    """Keeps every tensor whole, unless it holds old memory or lies in a cache that the model has or is given."""

    def __init__(self, step: EngineStep, tables: Tables) -> None:
        super().__init__(step)
        self._tables = tables
        self._watch = OwnWatch()
        self._held = {storage_address(tensor): (name, pin_address(tensor)) for name, tensor in tables.possible_caches()}
        self._given: dict[int, object] | None = None
        self._early: list[tuple[Entry, int, object]] = []
        """What came before the root's arguments were known, each with its storage's address and pin."""
        self.from_a_cache: dict[int, object] = {}
        """The storages that operators have computed from a cache, with their pins."""
        self.has_lost_track = False
        """Whether an operator has put some of a cache into a tensor that cannot be followed."""

    @property
    def is_watching(self) -> bool:
        return dispatch.is_entered(self._watch)

    def begin_pass(self) -> None:
        if dispatch.MODES_SPARE_COMPILED_CODE or not torch_private.has_compiled_anything():
            dispatch.push_mode(self._watch)

    def end_pass(self) -> None:
        dispatch.remove_mode(self._watch)

    def read_packing(self, arguments: dict[str, Any]) -> None:
        self._given = {storage_address(tensor): pin_address(tensor) for tensor in caches_among(arguments)}

    def is_in_a_cache(self, tensor: Tensor) -> bool:
        held = self._held.get(address := storage_address(tensor))
        return address in (self._given or ()) or (held is not None and self._tables.is_cache(held[0], tensor))

    def cut(self, entry: Entry, tensor: Tensor) -> Tensor:
        """Raises for a cache, for any view of one, and for an operator's result that is computed from one."""
        address = storage_address(tensor)
        is_derived = entry.kind == "op" and (self.has_lost_track or address in self.from_a_cache)
        if is_derived or self.is_in_a_cache(tensor):
            raise UncapturableError(IN_A_CACHE)
        if self._watch.may_hold_old_memory(tensor, entry.kind):
            raise UncapturableError(_UNWRITTEN)
        self.from_a_cache.pop(address, None)  # What a module takes or returns is the request's.
        if self._given is None and has_plain_storage(tensor):
            self._early.append((entry, address, pin_address(tensor)))
        return tensor

    def cut_replayed(self, entry: Entry, tensor: Tensor, evidence: Evidence) -> Tensor:
        if evidence.may_be_a_cache:
            raise UncapturableError(IN_A_CACHE)
        return tensor

    @property
    def knows_arguments(self) -> bool:
        return self._given is not None

    def early_entries_in_caches(self) -> list[Entry]:
        """Gives the entries that `cut` let through, and whose tensors the root was later given as a cache."""
        return [entry for entry, address, _ in self._early if address in (self._given or ())]
