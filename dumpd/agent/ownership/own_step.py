"""A step that a server runs for one request alone. All of it is that request's, but for the caches that outlast it."""

from typing import Any

from torch import Tensor

from dumpd.agent.ownership.rows import Rows
from dumpd.agent.ownership.tables import Tables, caches_among
from dumpd.agent.runtime.packing import EngineStep
from dumpd.agent.runtime.torch_private_dispatch import pin_address, storage_address
from dumpd.agent.staging.snapshot import UncapturableError
from dumpd.store.format.records import Entry


class OwnStep(Rows):
    def __init__(self, step: EngineStep, tables: Tables) -> None:
        super().__init__(step)
        self._tables = tables
        self._held = {storage_address(tensor): (name, pin_address(tensor)) for name, tensor in tables.possible_caches()}
        self._given: dict[int, object] = {}

    def read_packing(self, arguments: dict[str, Any]) -> None:
        self._given = {storage_address(tensor): pin_address(tensor) for tensor in caches_among(arguments)}

    def cut(self, entry: Entry, tensor: Tensor) -> Tensor:
        """Raises for a cache, and for any view of one."""
        held = self._held.get(address := storage_address(tensor))
        if address in self._given or (held is not None and self._tables.is_cache(held[0], tensor)):
            raise UncapturableError("it lies in a cache, which may hold other requests. Leave it out with the filter")
        return tensor
