"""Walks nested arguments and results down to their tensors and plain values.

It reads what a container holds, and calls none of its methods: a lazy one would run the user's code, which may draw
random numbers. Even `isinstance` can do that, through a proxy's `__class__`.
"""

import contextlib
import dataclasses
import gc
from collections import ChainMap, OrderedDict, UserDict
from collections.abc import Callable, Iterable, Mapping
from types import GetSetDescriptorType, MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from dumpd.agent.runtime.dlpack_arrays import as_tensor, is_dlpack_array
from dumpd.agent.runtime.plain_data import NOT_PLAIN, plain_data, plain_text, stored_elements
from dumpd.agent.runtime.warning_log import describe

_MAX_DEPTH = 16

Members = Iterable[tuple[object, Any]]
LookInto = Callable[[Any, tuple[Any, ...]], tuple[Members | None, Any]]
"""Is given a value and the containers around it. Returns its keys and members, or else None and the leaf that it is."""


@dataclasses.dataclass(frozen=True)
class Opaque:
    """An object that dumpd does not look into, such as a key-value cache."""

    class_name: str


@dataclasses.dataclass(frozen=True)
class Lost:
    """Stands for a value that cannot be had, and is counted as dropped."""

    reason: str


_LEAVES = (np.ndarray, Opaque, Lost)


def flatten(name: str, value: Any) -> list[tuple[str, Any]]:
    """Lists each leaf with its dotted name. A leaf is a tensor, an array, plain data, `Opaque` or `Lost`."""
    leaves: list[tuple[str, Any]] = []
    walk(name, value, _look_into, leaves, ())
    return leaves


def flatten_dumped(name: str, value: Any) -> list[tuple[str, Any]]:
    """As `flatten`, with any library's arrays as tensors. That runs their code, which only a `dump` has asked for."""
    leaves: list[tuple[str, Any]] = []
    walk(name, value, _look_into_dumped, leaves, ())
    return leaves


def walk(name: str, value: Any, look_into: LookInto, leaves: list[tuple[str, Any]], ancestors: tuple[Any, ...]) -> None:
    """Appends the leaves, with their names. Dynamo traces this too, so that compiled code names values alike."""
    members, leaf = look_into(value, ancestors)
    if members is None:
        leaves.append((name, leaf))
        return
    for place, (key, member) in enumerate(members):
        walk(f"{name}.{_spelled(key, place)}", member, look_into, leaves, (*ancestors, value))


def _look_into(value: Any, ancestors: tuple[Any, ...]) -> tuple[Members | None, Any]:
    held = type(value)
    if (issubclass(held, Tensor) and not value.is_nested) or value is None or issubclass(held, _LEAVES):
        return None, value
    if (data := plain_data(value)) is not NOT_PLAIN:
        return None, data
    if id(value) in map(id, ancestors) or (members := _members(value)) is None:
        return None, Opaque(held.__name__)
    if isinstance(members, Lost):
        return None, members
    if len(ancestors) == _MAX_DEPTH:
        return None, Lost(f"it is nested more than {_MAX_DEPTH} deep")
    return members, None


def _look_into_dumped(value: Any, ancestors: tuple[Any, ...]) -> tuple[Members | None, Any]:
    if not is_dlpack_array(value):
        return _look_into(value, ancestors)
    try:
        return None, as_tensor(value)
    except Exception as error:
        return None, Lost(f"copying failed with {describe(error)}")


def _members(value: Any) -> Members | Lost | None:
    if (held := type(value)) is tuple:
        return enumerate(value)
    # A ModelOutput is both a mapping and a dataclass. As a mapping it leaves out its unset fields.
    if issubclass(held, Mapping):
        items = stored_items(value)
        return Lost(f"a {held.__name__} gives its values only by running code") if items is None else items
    if issubclass(held, (list, tuple)):
        return enumerate(stored_elements(value))
    if issubclass(held, Tensor):
        return enumerate(value.detach().unbind())
    if issubclass(held, SimpleNamespace):
        return list(_attributes(value).items())
    if dataclasses.is_dataclass(held):
        attributes = _attributes(value)
        return [(field.name, attributes.get(field.name, _default(field))) for field in dataclasses.fields(held)]
    return None


def stored_items(mapping: Any) -> list[tuple[object, Any]] | None:
    """Lists a mapping's items, or returns None if it keeps no dict of finished values."""
    if (held := type(mapping)) is MappingProxyType:
        return stored_items(gc.get_referents(mapping)[0])
    if issubclass(held, ChainMap):
        layers = [stored_items(each) for each in reversed(_attributes(mapping)["maps"])]
        return None if None in layers else list({key: each for layer in layers for key, each in layer or ()}.items())
    if issubclass(held, dict):
        items = list(OrderedDict.items(mapping) if issubclass(held, OrderedDict) else dict.items(mapping))
        if held.__getitem__ is dict.__getitem__:
            return items
    else:
        dicts = [each for each in _attributes(mapping).values() if issubclass(type(each), dict)]
        items = list(dict.items(dicts[0])) if len(dicts) == 1 else []
        if not items and not (dicts and issubclass(held, UserDict)):
            return None
    return None if any(callable(each) for _, each in items) else items


def _attributes(value: Any) -> dict[str, Any]:
    """Reads the object's attributes without running a property or `__getattr__`."""
    attributes: dict[str, Any] = {}
    for base in type(value).__mro__:
        for name, slot in vars(base).items():
            if type(slot) in (MemberDescriptorType, GetSetDescriptorType) and name not in ("__class__", "__weakref__"):
                with contextlib.suppress(AttributeError):
                    found = slot.__get__(value)
                    attributes.update(found if name == "__dict__" else {name: found})
    return attributes


def _default(field: "dataclasses.Field[Any]") -> Any:
    return None if field.default is dataclasses.MISSING else field.default


def _spelled(key: object, place: int) -> str:
    if type(key) is int:
        return str(key)
    if type(key) is str:
        return plain_text(key)
    if (data := plain_data(key)) is NOT_PLAIN:
        return f"<{type(key).__name__} {place}>"
    return str(tuple(data) if type(data) is list else data)
