"""Goes through a tensor's elements in row-major order, without ever laying them all out."""

from collections.abc import Iterator

import torch
from torch import Tensor


def flat_chunks(tensor: Tensor, size: int) -> Iterator[Tensor]:
    """Gives flat chunks of `size` elements, and a shorter last one.

    Flattening a transposed or expanded tensor at once could exhaust the memory.
    """
    count = tensor.numel()
    return (_between(tensor, start, min(start + size, count)) for start in range(0, count, size))


def _between(tensor: Tensor, start: int, stop: int) -> Tensor:
    if stop - start == tensor.numel():
        return tensor.reshape(-1)
    width = tensor.numel() // len(tensor)
    first, last = start // width, -(-stop // width)
    if width <= stop - start or tensor.is_contiguous():
        return tensor[first:last].reshape(-1)[start - first * width : stop - first * width]
    return torch.cat(
        [_between(tensor[at], max(start - at * width, 0), min(stop - at * width, width)) for at in range(first, last)]
    )
