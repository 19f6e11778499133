"""Converts Python values to what strict JSON can hold."""

import enum
import math
from collections.abc import Iterator, Mapping
from typing import Any, Final

import numpy as np
import torch

NOT_PLAIN: Final = object()
_MAX_DEPTH = 8
_SCALARS = (enum.Enum, torch.dtype, complex, bytes, str, int, float)


def plain_text(text: str) -> str:
    """Escapes lone surrogates, which UTF-8 cannot encode."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def plain_data(value: Any, depth: int = 0) -> Any:
    """Copies a scalar, or nested lists of scalars. Anything else gives `NOT_PLAIN`."""
    if value is None or type(value) is bool:
        return value
    if issubclass(type(value), np.generic):
        value = value.item()
    if value is None or issubclass(type(value), _SCALARS):
        return _plain_scalar(value)
    if not issubclass(type(value), (list, tuple)) or depth == _MAX_DEPTH:
        return NOT_PLAIN
    items = []
    for item in stored_elements(value):
        if (converted := plain_data(item, depth + 1)) is NOT_PLAIN:
            return NOT_PLAIN
        items.append(converted)
    return items


def stored_elements(sequence: Any) -> Iterator[Any]:
    """Iterates over a list or a tuple without calling `__iter__`, which a subclass may have made lazy."""
    return list.__iter__(sequence) if issubclass(type(sequence), list) else tuple.__iter__(sequence)


def _plain_scalar(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, bytes):
        return repr(value)
    if isinstance(value, enum.Enum | torch.dtype | complex | str):
        return plain_text(str(value))
    if isinstance(value, int):
        return int(value) if value.bit_length() < 64 else hex(value)
    return float(value) if math.isfinite(value) else str(value)


def plain_tags(tags: Mapping[str, Any]) -> dict[str, Any]:
    """Converts tags to plain data.

    Any other object is named by its class, since printing a tensor would wait for its device.
    """
    converted = {plain_text(tag): (plain_data(value), value) for tag, value in tags.items()}
    return {tag: f"<{type(raw).__name__}>" if data is NOT_PLAIN else data for tag, (data, raw) in converted.items()}
