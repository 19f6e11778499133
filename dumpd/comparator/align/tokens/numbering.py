"""The tokens of one compared tensor. It imports little, since workers need it."""

from dataclasses import dataclass

import numpy as np

from dumpd.store.format.dtypes import Array


@dataclass(frozen=True, eq=False)
class Tokens:
    """Says which token each element of a tensor belongs to. `numbers` and `padding` broadcast against the tensor."""

    numbers: Array
    """Indices among the target step's tokens."""
    padding: Array | None = None
    """True for padding, where a kernel may leave any value."""
    columns: int | None = None
    """The number of tokens in each sequence, if the tokens were guessed from the tensor's shape alone."""
    doubtful: Array | None = None
    """The rows that would be padding, where nothing shows that the tensor's rows are tokens."""

    def without_padding(self, array: Array) -> Array:
        return array if self.padding is None else np.where(self.padding, np.zeros((), array.dtype), array)
