"""Finds the matrices of a product that Inductor has written itself, from a Triton template, as `max-autotune` may."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from dumpd.agent.sources.compiled.linear_calls import Operands
from dumpd.agent.sources.compiled.origins.kernels import is_a_product

_SIZE = re.compile(r"^ *([MNK]|stride_[ab][mnkq]) = (.*)$", re.MULTILINE)
_START = re.compile(r"^ *([AB]) = arg_\1(?: \+ (.*))?$", re.MULTILINE)
_EPILOGUE = "# inductor generates a suffix"
_TO_FLOAT = r"(?:\.to\(tl\.b?float(?:16|32)\))?"
_CAST = re.compile(rf"(\w+){_TO_FLOAT}")
_LOAD = re.compile(r"tl\.load\((in_ptr\d+) \+ \(tl\.broadcast_to\(idx_n, ")
_SUM = re.compile(r"(\w+) \+ (\w+)")
_STORE = re.compile(r"tl\.store\((\w*out_ptr\d+) \+ \((?:tl\.broadcast_to\()?xindex\b.*\), (\w+), mask\)")


class _Template(NamedTuple):
    sizes: dict[str, str]
    starts: dict[str, str]
    result: str = ""
    addend: str = ""


def matrices_of(code: str, arguments: Mapping[str, Any]) -> tuple[Operands, Tensor | None] | None:
    """Gives the operands, and the result unless the kernel goes on to compute more of it. None for any other kernel."""
    if (template := _read(code)) is None:
        return None
    sizes = {name: _number(text, arguments) for name, text in template.sizes.items()}

    sides = ["M", "K"]
    if "stride_aq" in sizes:  # Only the launch's grid says how large the batch is.
        stored = [each.numel() for name, each in arguments.items() if "out_ptr" in name]
        sizes["Q"], sides = max(stored) // ((sizes["M"] or 1) * (sizes["N"] or 1)), ["Q", *sides]

    def operand(name: str, axes: list[str]) -> Tensor | None:
        shape, strides = [sizes.get(it) for it in axes], [sizes.get(f"stride_{name}{it}".lower()) for it in axes]
        start = _number(template.starts[name] or "0", arguments) if name in template.starts else None
        if start is None or None in shape or None in strides:
            return None
        buffer = arguments[f"arg_{name}"]
        view: Tensor = buffer.as_strided(shape, strides, buffer.storage_offset() + start)
        return view

    if None in (shape := tuple(sizes.get(each) for each in (*sides[:-1], "N"))):
        return None
    if (result := arguments.get(template.result)) is not None and result.shape != shape:
        is_dense = result.is_contiguous() and result.numel() == math.prod(each or 0 for each in shape)
        result = result.view(shape) if is_dense else None
    addend = None if result is None else arguments.get(template.addend)
    is_batched = sizes.get("Q", 1) != 1 and sizes["stride_bq"] != 0
    return Operands(operand("A", sides), operand("B", ["K", "N"]), addend, is_batched=is_batched), result


@functools.lru_cache(maxsize=4096)
def _read(code: str) -> _Template | None:
    if not is_a_product(code):
        return None
    template = _Template(dict(_SIZE.findall(code)), dict(_START.findall(code)))
    terms = {"acc": ["acc"]}
    """The values that are the product, a row that the kernel loads, or a sum of those."""
    for line in map(str.strip, code.partition(_EPILOGUE)[2].splitlines()):
        name, _, value = line.partition(" = ")
        if (store := _STORE.fullmatch(line)) and (stored := sorted(terms.get(store[2], ())))[:1] == ["acc"]:
            if len(stored) <= 2 and stored[1:] != ["acc"]:
                return template._replace(result=store[1], addend="".join(stored[1:]))
        elif load := _LOAD.match(value):
            terms[name] = [load[1]]
        elif (parts := _SUM.fullmatch(value) or _CAST.fullmatch(value)) and terms.keys() >= set(parts.groups()):
            terms[name] = [term for each in parts.groups() for term in terms[each]]
    return template


def _number(text: str, arguments: Mapping[str, Any]) -> int | None:
    """Works out a sum of products of numbers and of the kernel's sizes. None for any other expression."""
    total = 0
    for term in text.split(" + "):
        factors = [int(each) if each.removeprefix("-").isdecimal() else arguments.get(each) for each in _factors(term)]
        if not all(isinstance(each, int) for each in factors):
            return None
        total += math.prod(each for each in factors if each is not None)
    return total


def _factors(term: str) -> list[str]:
    return [re.sub(r"^\((-\d+)\)$", r"\1", each) for each in term.split("*")]
