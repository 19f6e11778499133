"""Walks nested arguments and results down to their tensors and plain values."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from dumpd.agent.plain_data import NOT_PLAIN, plain_data, plain_text

_MAX_DEPTH = 16


@dataclasses.dataclass(frozen=True)
class Opaque:
    """An object that dumpd does not look into, such as a key-value cache."""

    class_name: str


@dataclasses.dataclass(frozen=True)
class Lost:
    reason: str


_LEAVES = (np.ndarray, Opaque, Lost)


def flatten(name: str, value: Any, ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each leaf with its dotted name: a tensor, an array, plain data, `Opaque` or `Lost`."""
    if isinstance(value, _LEAVES) or (isinstance(value, Tensor) and not value.is_nested):
        yield name, value
    elif (data := plain_data(value)) is not NOT_PLAIN:
        yield name, data
    elif id(value) in ancestors or (members := _members(value)) is None:
        yield name, Opaque(type(value).__name__)
    elif len(ancestors) == _MAX_DEPTH:
        yield name, Lost(f"it is nested more than {_MAX_DEPTH} deep")
    else:
        for key, member in members:
            member_name = f"{name}.{key if type(key) is int else plain_text(str(key))}"
            if member is None or (type(member) is Tensor and not member.is_nested):
                yield member_name, member
            else:
                yield from flatten(member_name, member, (*ancestors, id(value)))


def _members(value: Any) -> Iterable[tuple[object, Any]] | None:
    if type(value) is tuple:
        return enumerate(value)
    # A ModelOutput is both a mapping and a dataclass. As a mapping it leaves out its unset fields.
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    if isinstance(value, Tensor):
        return enumerate(value.detach().unbind())
    if isinstance(value, SimpleNamespace):
        return list(vars(value).items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None
