"""Where the memory that a step touches comes from, for the tensors whose rows are not known."""

from collections.abc import Container

from torch import Tensor

from dumpd.agent.ownership.tables import Tables, is_positional
from dumpd.agent.runtime import torch_private_dispatch as dispatch


class Origins:
    """Notes which storages the step made, which are the model's tables, and which came from outside.

    Each note pins its storage's address, so that the address cannot pass to another storage.
    """

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._inside: dict[int, object] = {}
        """The model's tables, and what the step has made of those and of its own tokens."""
        self._unordered: dict[int, object] = {}
        """The part of that which may hold the step's rows, in an order that is not known."""
        self._caches: dict[int, object] = {}
        """Older memory into which the step has put its tokens."""
        self._drawn: dict[int, object] = {}
        """What was picked from that, or joined from older memory and the step's tokens."""
        self._table_names: dict[int, str] = {}

    def begin(self) -> None:
        for name, tensor in self._tables.find():
            self._table_names[dispatch.storage_address(tensor)] = name
            self.note_inside(tensor)

    @property
    def made_or_tables(self) -> Container[int]:
        return self._inside

    def is_inside(self, tensor: Tensor) -> bool:
        return dispatch.storage_address(tensor) in self._inside

    def is_unordered(self, tensor: Tensor) -> bool:
        return dispatch.storage_address(tensor) in self._unordered

    def is_table(self, tensor: Tensor) -> bool:
        return dispatch.storage_address(tensor) in self._table_names

    def is_position_table(self, tensor: Tensor) -> bool:
        return is_positional(self._table_names.get(dispatch.storage_address(tensor), ""))

    def was_table(self, tensor: Tensor) -> bool:
        return self._tables.is_written(dispatch.storage_address(tensor))

    def is_cache(self, tensor: Tensor) -> bool:
        return dispatch.storage_address(tensor) in self._caches

    def is_from_a_cache(self, tensor: Tensor) -> bool:
        """Whether the model has chosen it from a key-value cache, as it does a request's own keys."""
        if dispatch.storage_address(tensor) in self._drawn:
            return True
        return self.is_cache(tensor) and tensor.nbytes < tensor.untyped_storage().nbytes()

    def note_inside(self, tensor: Tensor) -> None:
        _note(self._inside, tensor)

    def note_unordered(self, tensor: Tensor) -> None:
        _note(self._unordered, tensor)

    def note_outside(self, tensor: Tensor) -> None:
        self._inside.pop(dispatch.storage_address(tensor), None)

    def note_cache(self, tensor: Tensor) -> None:
        if dispatch.has_plain_storage(tensor):
            if self.is_table(tensor):
                self._tables.note_written(tensor)
            self.note_outside(tensor)
            _note(self._caches, tensor)

    def note_drawn(self, tensor: Tensor) -> None:
        _note(self._drawn, tensor)


def _note(notes: dict[int, object], tensor: Tensor) -> None:
    """A tensor without a storage goes by its id, and is held itself."""
    if (address := dispatch.storage_address(tensor)) not in notes:
        local = dispatch.local_part(tensor)
        notes[address] = dispatch.pin_address(local) if dispatch.has_plain_storage(local) else local
