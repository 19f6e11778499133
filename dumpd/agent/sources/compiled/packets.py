"""Packs a call's values into what an operator can take: a JSON outline, a list of tensors and a list of integers.

Dynamo traces the packing, so that code keeps to what Dynamo knows.
"""

import dataclasses
import json
from collections import UserDict
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from dumpd.agent.runtime.flatten import Lost, Members, Opaque, walk

_MAX_DEPTH = 8
"""Dynamo cannot tell whether two containers are the same object, so only this ends the walk round a cycle."""
_TENSOR, _NUMBER = '{"tensor":""}', '{"number":""}'


def pack(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, list[Tensor], list[int]]:
    tensors: list[Tensor] = []
    numbers: list[int] = []
    positional = [_outline(value, tensors, numbers) for value in args]
    named = [f"[{_as_json(key)},{_outline(value, tensors, numbers)}]" for key, value in kwargs.items()]
    return "[[" + ",".join(positional) + "],[" + ",".join(named) + "]]", tensors, numbers


def unpack(outline: str, tensors: list[Tensor], numbers: list[int]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Gives values that `flatten` names as it would have named the originals."""
    parts = {"tensor": iter(tensors), "number": iter(numbers)}

    def leaf_of(marker: dict[str, str]) -> object:
        ((kind, text),) = marker.items()
        return next(parts[kind]) if kind in parts else Opaque(text) if kind == "opaque" else Lost(text)

    positional, named = json.loads(outline, strict=False, object_hook=leaf_of)
    return tuple(map(_value_of, positional)), {key: _value_of(leaves) for key, leaves in named}


def _value_of(leaves: list[tuple[str, Any]]) -> Any:
    if len(leaves) == 1 and not leaves[0][0]:
        return leaves[0][1]
    return {name.removeprefix("."): leaf for name, leaf in leaves}


def _outline(value: Any, tensors: list[Tensor], numbers: list[int]) -> str:
    leaves: list[tuple[str, Any]] = []
    walk("", value, _look_into, leaves, ())
    return "[" + ",".join([f"[{_as_json(name)},{_packed(leaf, tensors, numbers)}]" for name, leaf in leaves]) + "]"


def _look_into(value: Any, ancestors: tuple[Any, ...]) -> tuple[Members | None, Any]:
    """Reads containers through their methods, since Dynamo cannot trace the way that `flatten` goes past those."""
    if isinstance(value, Tensor) or len(ancestors) == _MAX_DEPTH or _is_plain(value, _MAX_DEPTH):
        return None, value
    if isinstance(value, (list, tuple)):
        return list(enumerate(value)), None
    if isinstance(value, (dict, UserDict)):
        items = (value.data if isinstance(value, UserDict) else value).items()
        return [(str(key), member) for key, member in items], None
    if hasattr(type(value), "__dataclass_fields__") and not isinstance(value, Mapping):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)], None
    return None, value


def _is_plain(value: Any, depth_left: int) -> bool:
    if isinstance(value, (list, tuple)):
        return depth_left > 0 and all([_is_plain(each, depth_left - 1) for each in value])  # noqa: C419
    return value is None or isinstance(value, (bool, str, float, int, torch.dtype))


def _packed(leaf: Any, tensors: list[Tensor], numbers: list[int]) -> str:
    if isinstance(leaf, Tensor):
        from torch.distributed.tensor import DTensor  # It takes a second to import, which Dynamo has spent by now.

        local = leaf.to_local() if isinstance(leaf, DTensor) else leaf
        if local.is_nested or local.layout is not torch.strided:
            return _lost("a sparse or nested tensor")
        tensors.append(local.detach())
        return _TENSOR
    if leaf is None or isinstance(leaf, (bool, str, float)):
        return _as_json(leaf)
    if isinstance(leaf, torch.dtype):
        return _as_json(str(leaf))
    if isinstance(leaf, int):  # It may be a size that varies, which must not become a constant.
        numbers.append(leaf)
        return _NUMBER
    if _is_plain(leaf, _MAX_DEPTH):
        return "[" + ",".join([_packed(each, tensors, numbers) for each in leaf]) + "]"
    if isinstance(leaf, (list, tuple, dict, UserDict)) or hasattr(type(leaf), "__dataclass_fields__"):
        return _lost(f"a value that is nested more than {_MAX_DEPTH} deep")
    if isinstance(leaf, (Mapping, SimpleNamespace)):
        return _lost("a mapping or a namespace that is no dict")
    return '{"opaque":' + _as_json(type(leaf).__name__) + "}"


def _lost(what: str) -> str:
    return '{"lost":"' + what + ' cannot leave a compiled graph"}'


def _as_json(value: str | float | None) -> str:
    if isinstance(value, str):
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    if value is None or isinstance(value, bool):
        return "null" if value is None else "true" if value else "false"
    return f"{value}".replace("inf", "Infinity").replace("nan", "NaN")
