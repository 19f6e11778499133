"""Reads a tensor, however it is sharded and whatever the order of its axes, as a matrix with a row for each token."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dumpd.comparator.align.layouts.plans import Shape
from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.token_dims import TokenDims, guesses_of, token_dims_of
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.store.format.dtypes import Array
from dumpd.store.readers.interface import Stored

_MOST_TOKEN_VIEWS = 3
_USUAL_ROWS: dict[int, list[Shape]] = {
    3: [(1, 0), (0, 2), (1,), (0,)],
    4: [(0, 2, 3), (0, 2), (0, 1), (1, 0)],
    5: [(0, 2, 3, 4), (0, 1)],
}
"""Beside columns last: tokens first, channels first, and heads on either side of the tokens."""


@dataclass(frozen=True)
class View:
    """One way to make a matrix of a tensor's shards. The axes that are no rows become its columns."""

    rows: Shape
    ndim: int
    has_tokens: bool
    joined: int | None = None
    """The axis along which the ranks' shards are joined."""
    is_summed: bool = False
    """Whether they are added. If they are neither joined nor added, the first stands for all."""

    @property
    def columns(self) -> Shape:
        return tuple(axis for axis in range(self.ndim) if axis not in self.rows)

    def needed(self, shards: Sequence[Stored]) -> Sequence[Stored]:
        if self.joined is None:
            # Beside the parts of a sum, a residual that every rank holds counts once.
            return shards if self.is_summed and not are_alike(shards) else shards[:1]
        # Where there are more ranks than key-value heads, neighbours hold the same shard.
        runs = [list(run) for _, run in itertools.groupby(shards, lambda each: each.entry.checksum)]
        return [run[0] for run in runs] if len(runs) > 1 and len(set(map(len, runs))) == 1 else shards

    def shape_of(self, shards: Sequence[Stored]) -> Shape | None:
        """The shape of the whole tensor. It is None if the shards do not fit this view."""
        shapes = [each.entry.shape for each in self.needed(shards)]
        if any(len(shape) != self.ndim for shape in shapes) or not all(each.entry.key for each in shards):
            return None
        if len({tuple(size for axis, size in enumerate(shape) if axis != self.joined) for shape in shapes}) > 1:
            return None
        return tuple(
            sum(sizes) if at == self.joined else sizes[0] for at, sizes in enumerate(zip(*shapes, strict=True))
        )

    def split(self, shape: Shape) -> tuple[Shape, Shape]:
        """The sizes of the rows' axes, and those of the columns'."""
        return tuple(shape[axis] for axis in self.rows), tuple(shape[axis] for axis in self.columns)

    def rows_first(self, arrays: Sequence[Array]) -> Array:
        """The whole tensor, with the rows' axes in front. `arrays` are those of the needed shards."""
        whole = added(arrays) if self.joined is None else np.concatenate(arrays, self.joined)
        return whole.transpose(*self.rows, *self.columns) if self.ndim else whole


def are_alike(shards: Sequence[Stored]) -> bool:
    return len({each.entry.checksum for each in shards}) == 1


def added(arrays: Sequence[Array]) -> Array:
    """Adds in high precision and rounds once, as a fused kernel does."""
    if len(arrays) == 1:
        return arrays[0]
    wide = np.float64 if arrays[0].dtype == np.float64 else np.float32
    with np.errstate(all="ignore"):
        return np.asarray(sum(each.astype(wide) for each in arrays)).astype(arrays[0].dtype)


def views_of(bundle: Bundle, shards: Sequence[Stored], batch: Batch | None) -> list[View]:
    """The views that fit one step's shards, likeliest first. Without a batch, they go by the shape alone."""
    ndim, forms = len(shards[0].entry.shape), list[tuple[int | None, bool]]()
    if not are_alike(shards):
        forms = [*((axis, False) for axis in reversed(range(ndim))), (None, True)]
    found: list[View] = []
    for has_tokens in (True, False) if batch and not bundle.is_encoders else (False,):
        for joined, is_summed in (*forms, (None, False)):
            if (shape := View((), ndim, False, joined, is_summed).shape_of(shards)) is None or not all(shape):
                continue
            options = (each.dims for each in _token_dims(shape, bundle, batch)) if batch and has_tokens else None
            for rows in _distinct(options or _rows_by_shape(ndim), shape)[: _MOST_TOKEN_VIEWS if has_tokens else None]:
                if _may_be_cut_so(view := View(rows, ndim, has_tokens, joined, is_summed), shape):
                    found.append(view)
        if found:
            break
    return found


def token_dims_in(view: View, shape: Shape, bundle: Bundle, batch: Batch) -> TokenDims | None:
    return next((each for each in _token_dims(shape, bundle, batch) if each.dims == view.rows), None)


def _token_dims(shape: Shape, bundle: Bundle, batch: Batch) -> Iterator[TokenDims]:
    usual = [each for each in token_dims_of(shape, bundle, batch) if not each.is_guess]
    found = usual if any(each.is_complete for each in usual) else [*guesses_of(shape, bundle, batch), *usual]
    return (each for each in found if each.mode == "rows" and each.heads == 1)


def _rows_by_shape(ndim: int) -> Iterator[Shape]:
    return iter([tuple(range(ndim - 1)), *_USUAL_ROWS.get(ndim, ())])


def _distinct(options: Iterator[Shape], shape: Shape) -> list[Shape]:
    """Two choices of rows that differ only in axes of size 1 give the same matrix."""
    found: dict[Shape, Shape] = {}
    for rows in options:
        found.setdefault(tuple(axis for axis in rows if shape[axis] > 1), rows)
    return [rows for at, (wide, rows) in enumerate(found.items()) if wide or not at]


def _may_be_cut_so(view: View, shape: Shape) -> bool:
    """Ranks cut a tensor along its tokens, or along the outermost of its features."""
    if view.joined is None or view.joined in view.rows:
        return view.joined is None or view.has_tokens
    return math.prod(shape[axis] for axis in view.columns if axis < view.joined) == 1
