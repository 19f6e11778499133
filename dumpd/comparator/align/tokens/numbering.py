"""The tokens of one compared tensor. It imports little, since workers need it."""

from dataclasses import dataclass

import numpy as np

from dumpd.store.format.dtypes import Array


@dataclass(frozen=True, eq=False)
class Tokens:
    """Both arrays broadcast against the tensor."""

    numbers: Array
    """Indices among the target step's tokens."""
    padding: Array | None = None
    """A kernel may leave anything there."""
    columns: int | None = None
    """Where the capture has no batches and the tensor's shape was taken at its word: its tokens per sequence."""
    doubtful: Array | None = None
    """The numbers of the rows that are padding if its rows are tokens, which nothing shows."""

    def without_padding(self, array: Array) -> Array:
        return array if self.padding is None else np.where(self.padding, np.zeros((), array.dtype), array)
