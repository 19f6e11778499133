"""The store's uses of torch, kept apart so that reading a capture does not load it."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import torch

from dumpd.core.errors import UnreadableError
from dumpd.store.format.files import damaged


def to_tensor(data: bytes | memoryview, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    element = getattr(torch, dtype, None)
    if not isinstance(element, torch.dtype):
        raise UnreadableError(f"torch {torch.__version__} has no dtype {dtype!r}. Upgrade torch to load this tensor.")
    raw = torch.frombuffer(bytearray(data), dtype=torch.uint8) if len(data) else torch.empty(0, dtype=torch.uint8)
    return raw.view(element).reshape(shape)


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


def load_restricted(path: Path, *, is_archive: bool) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and is_archive:
            raise UnreadableError(
                f"{path} needs full pickle, which could run code, so dumpd does not load it. "
                "Dump tensors and plain data instead."
            ) from None
        raise damaged(path, error if isinstance(error, OSError) else "it is cut short, or no torch file") from None


def raw_tensor(tensor: torch.Tensor, path: Path) -> tuple[str, tuple[int, ...], memoryview]:
    """Its dtype, shape and bytes in row-major order."""
    try:
        dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        flat = dense.resolve_conj().resolve_neg().contiguous().as_strided((dense.numel(),), (1,))
        return str(dense.dtype).removeprefix("torch."), tuple(dense.shape), flat.view(torch.uint8).numpy().data
    except (RuntimeError, TypeError) as error:
        raise UnreadableError(f"{path} holds a tensor whose values cannot be read: {error}") from None
