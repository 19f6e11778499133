"""Takes apart what msprobe notes of a call's arguments and results."""

import math
from collections.abc import Iterator
from typing import Any

from dumpd.store.format.records import Statistics

_FIGURES = ("Min", "Max", "Mean", "Norm")
_NO_DATA = ("slice", "torch.device", "torch.memory_format", "torch.ProcessGroup", "torch.distributed.ReduceOp")
"""dumpd's agent does not look into these either."""

Leaf = tuple[str, Any]


def is_tensor(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("dtype"), str) and "shape" in value


def leaves(name: str, value: Any) -> Iterator[Leaf]:
    """Each tensor's description and each plain value, named as dumpd's agent names them."""
    if is_tensor(value):
        yield name, value
    elif _is_plain(value):
        yield name, _plain(value)
    else:
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(f"{name}.{key}", member)


def results(name: str, noted: Any) -> Iterator[Leaf]:
    """msprobe wraps a lone result in a tuple, and notes a named tuple by its fields."""
    members = list(noted.values()) if isinstance(noted, dict) else noted
    return leaves(name, members[0] if len(members) == 1 else members)


def statistics_in(tensor: dict[str, Any]) -> Statistics | None:
    """None if msprobe noted none that dumpd's can be held against. It does not count NaNs or infinities: 1 is any."""
    if not math.prod(tensor["shape"]):
        return Statistics(None, None, None, None, None, None)
    if tensor.get("Max") is None or "complex" in tensor["dtype"]:
        return None
    low, high, mean, norm = (None if tensor.get(key) is None else float(tensor[key]) for key in _FIGURES)
    if norm is not None and not tensor["shape"]:  # A scalar's is noted with its sign.
        norm = abs(norm)
    nan, inf, negative = int(math.isnan(high or 0)), int(high == math.inf), int(low == -math.inf)
    low, high, mean, norm = (each if math.isfinite(each or 0) else None for each in (low, high, mean, norm))
    return Statistics(low, high, mean, norm, None, None, nan, inf + negative, negative)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return not (isinstance(value, dict) and value) or (isinstance(value.get("type"), str) and not is_tensor(value))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(member) for member in value]
    if isinstance(value, dict):
        return None if value.get("type") in _NO_DATA else _plain(value.get("value"))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
