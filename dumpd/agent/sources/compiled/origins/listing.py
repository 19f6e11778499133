"""Reads in a graph's listing, its operators before any are fused, what is done to each product's operands first."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

Sources = frozenset[str]
"""The graph's inputs from which a value is computed."""

_MAX_SOURCES = 16
_TOO_MANY = frozenset({""})
_INPUT = re.compile(r'(\w+): "\w+\[([^\]]*)\]')
_NODE = re.compile(r'^ +(\w+)(?:: "(\w+)(?:\[([^\]]*)\])?[^"]*")? = ([\w.]+)([^;\n]*)', re.MULTILINE)
WORD = re.compile(r"\b[a-z_]\w*")
WEIGHT_PLACES = {"mm": 1, "addmm": 2, "bmm": 1, "_int_mm": 1, "convolution": 1}
_REPEATS = ("convert_element_type", "clone", "alias", "expand", "view", "reshape", "unsqueeze")
_QUANTIZES = re.compile(r", torch\.(?:u?int|float[48])")
_TRANSPOSES = ("[1, 0])", "[0, 2, 1])")
_OWN_PADDING = re.compile(r"constant_pad_nd_default\w*: [^=]*= [\w.]+\(\w+, \[0, (\d+), 0, (\d+)[, 0]*\]\)")
"""Inductor pads a matrix's ends to suit the hardware. Only the nodes that it adds are named after their overload."""
_GRAPH = re.compile(r"^( *)class (\S+)\(.*\n *def forward\((.*)", re.MULTILINE)


class Padding(NamedTuple):
    """What Inductor has added to the two sides of a matrix."""

    rows: int = 0
    columns: int = 0


class ListedProduct(NamedTuple):
    """One product, and the ways of its operands."""

    given: Sources
    weight: Sources
    is_a_convolution: bool
    is_a_copy: bool
    """Whether the weight is one input that is at most cast, padded, transposed and repeated for a batch."""
    is_transposed: bool
    given_padding: Padding
    weight_padding: Padding


class _Value(NamedTuple):
    sources: Sources
    sides: list[str]
    """The sizes of its last two dimensions."""
    is_a_copy: bool = False
    is_transposed: bool = False
    padding: Padding = Padding()


def joined(parts: Iterable[Sources]) -> Sources:
    """An activation comes from every earlier weight, and listing those would take long in a deep model."""
    sources = frozenset[str]().union(*parts)
    return _TOO_MANY if len(sources) > _MAX_SOURCES or sources >= _TOO_MANY else sources


@functools.lru_cache(maxsize=1024)
def has_padding(listing: str) -> bool:
    return _OWN_PADDING.search(listing) is not None


def listed_products(listing: str) -> Iterator[ListedProduct]:
    """An input of a graph inside this one, such as a branch of `torch.cond`, is named as in the wrapper."""
    parts, around = _GRAPH.split(listing), list[str]()
    for at in range(1, len(parts), 4):
        indent, name, signature, body = parts[at : at + 4]
        around[len(indent) // 4 :] = [name]
        yield from _products_in(signature, body, "".join(f"{each}_" for each in around[1:]))


def _products_in(signature: str, body: str, prefix: str) -> Iterator[ListedProduct]:
    inputs = _INPUT.findall(signature)
    values = {name: _Value(frozenset({prefix + name}), _sides(sizes), True) for name, sizes in inputs}
    for node in _NODE.finditer(body):
        name, dtype, sizes, callee, rest = node.groups("")
        given = [values[each] for each in (callee, *WORD.findall(rest)) if each in values]
        operator = callee.split(".")[3] if callee.startswith(("torch.ops.aten.", "torch.ops.prims.")) else ""
        if len(given) > (place := WEIGHT_PLACES.get(operator, len(given))):
            first, weight = given[place - 1 : place + 1]
            how = weight.is_a_copy, weight.is_transposed, first.padding, weight.padding
            yield ListedProduct(first.sources, weight.sources, operator == "convolution", *how)
        if dtype != "Sym":  # A size is no value.
            values[name] = _result_of(operator, node[0], given, _sides(sizes))


def _result_of(operator: str, text: str, given: list[_Value], sides: list[str]) -> _Value:
    if given and operator in _REPEATS and given[0].sides == sides and not _QUANTIZES.search(text):
        return given[0]
    if given and operator == "permute" and text.endswith(_TRANSPOSES):
        return _Value(given[0].sources, sides, given[0].is_a_copy, not given[0].is_transposed)
    if given and (padded := _OWN_PADDING.search(text)):
        return given[0]._replace(sides=sides, padding=Padding(int(padded[2]), int(padded[1])))
    return _Value(joined(each.sources for each in given), sides)


def _sides(sizes: str) -> list[str]:
    return sizes.split(", ")[-2:]
