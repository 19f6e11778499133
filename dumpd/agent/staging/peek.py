"""Reads a tensor's numbers on the model's thread, for decisions that cannot wait for the writer.

Each function gives None where that would make the model wait for a device.
"""

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dumpd.agent.runtime import torch_private
from dumpd.agent.staging import snapshot


def values(tensor: Tensor) -> Any:
    """A copy as an array. Floating-point numbers come as float32, since NumPy lacks most narrower dtypes."""
    if not can_read(tensor):
        return None
    with torch_private.unobserved():
        real = snapshot.as_real_numbers(snapshot.as_dense(tensor))
        dense = (real.float() if real.is_floating_point() else real).contiguous()
    return np.frombuffer(snapshot.memory_of(dense), snapshot.dtype_name(dense.dtype)).reshape(dense.shape).copy()


def checksum(tensor: Tensor) -> int | None:
    """Of its whole storage. Zeros have none."""
    if not can_read(tensor) or not tensor.untyped_storage().nbytes():
        return None
    with torch_private.unobserved():
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
    memory = snapshot.memory_of(whole)
    return zlib.crc32(memory) if np.frombuffer(memory, np.uint8).any() else None


def can_read(tensor: Tensor) -> bool:
    return tensor.is_cpu
