"""What is learnt of a value's rows while a CUDA graph is captured, since a replay runs no operator to follow."""

from typing import NamedTuple

from torch import Tensor


class Evidence(NamedTuple):
    """What is known of one value's rows in a CUDA graph. The defaults mean that nothing is."""

    axis: int | None = None
    """The axis that runs over the graph's tokens in their order, if each row holds its own token's data alone."""
    rows_per_token: int = 1
    is_whole: bool = False
    """It holds nothing of any request but, where the graph has one token, that token's."""
    is_handed_out: bool = False
    """The engine itself assigns its rows to requests, as it does those of the logits."""
    may_be_a_cache: bool = True


class OrderedMemory(NamedTuple):
    """Memory in which a graph leaves one row for each of its tokens, in their order."""

    start: int
    row_bytes: int
    rows: int

    def holds_rows_of(self, tensor: Tensor, axis: int) -> bool:
        """Whether each of the tensor's rows lies within the row of the same number."""
        width, steps = tensor.element_size(), list(zip(tensor.shape, tensor.stride(), strict=True))
        count, stride = steps.pop(axis)
        reach = (1 + sum((size - 1) * step for size, step in steps)) * width
        is_in_step = count == 1 or stride * width == self.row_bytes
        return is_in_step and count <= self.rows and 0 <= tensor.data_ptr() - self.start <= self.row_bytes - reach
