"""Reads in a compiled graph's listing whether it may move or mix the tokens' rows. Its fused code shows no operator."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

_SIGNATURE = re.compile(r"def forward\(self, (.*)\):")
_SHAPE = re.compile(r'(\w+): "\w+\[([^\]]*)\]')
_OPERATOR = re.compile(r"^ *(\w+)[^=\n]*= torch\.ops\.(\w+)\.(\w+)[.\w]*\(([^;\n]*)\)", re.MULTILINE)
_ITEM = re.compile(r"(?:\[[^\]]*\]|\((?:[^()]|\([^()]*\))*\)|[^,\[( ])(?:\((?:[^()]|\([^()]*\))*\)|[^,(])*")
_LOOKUPS = ("embedding", "index", "_unsafe_index", "index_select", "gather")
_MOVES_ROWS = re.compile(
    r"index|gather|^scatter|_scatter_|take|(?<!in)(?<!out)put|sort|roll|flip|^rev$|permute_|shuffle|all_to_all"
    r"|unfold|_pool|^convolution"
)
_ROUTES_ROWS = re.compile(r"permute|reorder|(?<!gemm_)dispatch")
"""Of an engine's operators. torch's own `permute` only turns axes, and a product's dispatch only chooses a kernel."""
_ALONG_AXES = re.compile(r"select|slice|split|unbind|(log)?cum|sum|mean|var|prod|(a|arg)?m(ax|in)$|any|topk|.*softmax")
"""These take their axes after their tensors."""


class Listing(NamedTuple):
    """What one graph does to rows."""

    looked_up: frozenset[int] | None
    """The places of the inputs whose rows it picks. None if it may move rows, however many tokens there are."""
    crossed: frozenset[str] = frozenset()
    """The sizes of the axes along which it shifts, joins or reduces values."""

    def inputs_looked_up(self, tokens: int) -> frozenset[int] | None:
        return None if str(tokens) in self.crossed else self.looked_up


@functools.lru_cache(maxsize=1024)
def read_listing(source: str) -> Listing:
    if len(signatures := _SIGNATURE.findall(source)) != 1:
        return Listing(None)
    inputs = [each.partition(":")[0] for each in re.sub(r'"[^"]*"', "", signatures[0]).split(", ")]
    shapes = {name: _items(sizes) for name, sizes in _SHAPE.findall(source)}
    places, crossed = set[int](), set[str]()
    for result, namespace, name, text in _OPERATOR.findall(source):
        arguments = _items(text)
        if namespace == "aten" and name in _LOOKUPS:
            if arguments[0] not in inputs:
                return Listing(None)
            places.add(inputs.index(arguments[0]))
        elif _moves_rows(namespace, name):
            return Listing(None)
        elif namespace in ("aten", "prims"):
            tensors = [shapes[each] for each in (result, *re.findall(r"\w+", text)) if shapes.get(each)]
            crossed.update(_sizes_crossed(name, arguments, tensors, shapes))
    if not all(map(str.isdecimal, crossed)):
        return Listing(None)
    # Where a size varies, it is the number of tokens, and a fixed one that happens to equal it is not.
    is_dynamic = not all(size.isdecimal() for each in inputs for size in shapes.get(each, ()))
    return Listing(frozenset(places), frozenset(() if is_dynamic else crossed))


def _moves_rows(namespace: str, name: str) -> bool:
    if namespace not in ("aten", "prims") and _ROUTES_ROWS.search(name):
        return True
    return bool(_MOVES_ROWS.search(name)) and "all_gather" not in name


def _sizes_crossed(
    name: str, arguments: list[str], tensors: list[list[str]], shapes: dict[str, list[str]]
) -> Iterator[str]:
    given = shapes.get(arguments[0], []) if arguments else []
    numbers = [each for each in arguments[1:] if each not in shapes]
    axes = [int(each) for each in re.findall(r"-?\d+", numbers[0])] if numbers and "torch." not in numbers[0] else []
    if name == "cat":
        axes, given = axes or [0], tensors[0] if tensors else []
    elif name == "constant_pad_nd":
        axes = [-1 - at // 2 for at, width in enumerate(_items(arguments[1].strip("[]"))) if width != "0"]
    elif not _ALONG_AXES.match(name) or (name.startswith("slice") and numbers[1:2] == ["0"] and len(numbers) < 4):
        return  # A slice from the start leaves each row at its place.
    elif name.startswith("split") or name == "topk":
        axes = [int(numbers[1]) if numbers[1:] else -1 if name == "topk" else 0]
    elif not axes:
        axes = list(range(len(given)))
    for shape in (each for each in tensors if len(each) == len(given)):
        yield from (shape[axis] for axis in axes if -len(shape) <= axis < len(shape))


def _items(text: str) -> list[str]:
    return [each.strip() for each in _ITEM.findall(text)]
