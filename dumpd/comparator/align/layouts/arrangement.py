"""Decides whether two shapes hold the same tensor, apart from the order and the grouping of their dimensions."""

import functools
import itertools
import math
import operator

from dumpd.comparator.align.layouts.plans import Shape
from dumpd.comparator.model.dims import Dims

_REGROUPING_PENALTY = 2


@functools.lru_cache(maxsize=1024)
def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


@functools.lru_cache(maxsize=1024)
def shape_penalty(left: Shape, right: Shape) -> int | None:
    """Returns 0 for the same shape, a penalty where one merges neighbouring dimensions of the other, and None for
    shapes that do not fit.
    """
    if squeezed(left) == squeezed(right):
        return 0
    coarse, fine = sorted(
        (set(itertools.accumulate(squeezed(shape), operator.mul)) for shape in (left, right)), key=len
    )
    return _REGROUPING_PENALTY if math.prod(left) == math.prod(right) and coarse <= fine else None


def transposed(shape: Shape, order: Shape | None) -> Shape:
    return shape if order is None else tuple(shape[dim] for dim in order)


def orders(left: Dims | None, right: Dims | None) -> tuple[Shape | None, Shape | None]:
    """How to transpose each side so that their names come in one order. The right side stays where it can."""
    if left and right:
        if (order := _order(_names(left, right), _names(right, left))) is not None:
            return _unless_unmoved(order, left), None
        if (order := _order(_names(right, left), _names(left, right))) is not None:
            return None, _unless_unmoved(order, right)
    return None, None


def _unless_unmoved(order: Shape, dims: Dims) -> Shape | None:
    named = [dim for dim in order if dims.dims[dim].names]
    return None if named == sorted(named) else order


def _names(dims: Dims, other: Dims) -> list[tuple[str, ...]]:
    """Gives each dimension's names in a form that both sides share.

    Tokens may be called `s` or `t`, and `t` includes the batch where only the other side has a `b`.
    """
    has_batch = dims.index("b") is None and other.index("b") is not None
    tokens = ("b", "s") if has_batch else ("s",)
    is_one_name = dims.index("s") is None or dims.index("t") is None
    return [
        tuple(word for name in dim.names for word in (tokens if is_one_name and name in ("s", "t") else (name,)))
        for dim in dims.dims
    ]


def _order(own: list[tuple[str, ...]], wanted: list[tuple[str, ...]]) -> Shape | None:
    flat = [name for names in wanted for name in names]
    if sorted(flat) != sorted(name for names in own for name in names):
        return None
    order = sorted(range(len(own)), key=lambda dim: flat.index(own[dim][0]) if own[dim] else -1)
    return tuple(order) if [name for dim in order for name in own[dim]] == flat else None
