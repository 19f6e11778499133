"""Finds the dimensions of a tensor that may run over its batch's tokens."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dumpd.comparator.align.layouts.plans import Shape
from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.store.format.dtypes import Array
from dumpd.store.format.roles import is_of_head


@dataclass(frozen=True)
class TokenDims:
    """One guess at which dimensions of a tensor hold the tokens. A higher penalty makes it less likely."""

    kind: Literal["grid", "flat", "columns", "ends"]
    """A `grid` has a dimension for rows and one for columns, and `flat` has one for all tokens.

    `columns` is shared by all rows, and `ends` has only each sequence's last token.
    """
    dims: tuple[int, ...]
    skipped_columns: int = 0
    """How many leading columns of the batch the tensor lacks."""
    spans_step: bool = False
    """Whether it holds the tokens of all the step's batches, as after a gather over data-parallel ranks."""
    penalty: float = 0
    owners: tuple[int, ...] | None = None
    """The sequences whose last tokens it has, if not all."""

    @property
    def is_complete(self) -> bool:
        return self.kind != "ends" and not self.skipped_columns

    def rest(self, shape: Shape) -> Shape:
        return _without(shape, self.dims)

    def indices(self, batch: Batch, tokens: Array) -> list[Array]:
        """The tokens' indices along each of `dims`. The last array is negative for a token that the tensor lacks."""
        tokens = tokens + batch.offset * self.spans_step
        rows, columns = np.divmod(tokens, batch.grid[1])
        if self.kind == "ends":
            numbers = np.full(batch.size, -1)
            runs = batch.runs if self.owners is None else [batch.runs[number] for number in self.owners]
            numbers[[run.tokens[-1] for run in runs]] = range(len(runs))
            return [numbers[tokens]]
        return {"grid": [rows, columns - self.skipped_columns], "flat": [tokens], "columns": [columns]}[self.kind]


def token_dims_of(shape: Shape, bundle: Bundle, batch: Batch, *, spans_step: bool = False) -> list[TokenDims]:
    """Returns the guesses that fit the shape, likeliest first."""
    dims, entry = bundle.dims, bundle.entry
    # Without ids, `dims` only tell SGLang's comparator how to join shards, and it takes the first dimension for tokens.
    names_no_tokens = dims is not None and dims.token_dim is None and batch.ids is not None
    if entry.is_per_weight or (names_no_tokens and not (dims and dims.index("b") is not None and entry.role)):
        return []
    if (owners := batch.logit_owners) is not None and is_of_head(entry) and shape[-2:-1] == (len(owners),):
        return [] if spans_step else [TokenDims("ends", (len(shape) - 2,), owners=tuple(owners.tolist()))]
    size = batch.tokens_in_step if spans_step else batch.size
    grid = (size // batch.grid[1], batch.grid[1]) if size % batch.grid[1] == 0 else None
    found = list(_all_views(shape, grid, size, len(batch.runs)))
    if spans_step:
        found = [replace(view, spans_step=True) for view in found if view.kind in ("grid", "flat")]
    if entry.module is None and "logit" not in entry.name:
        found = [view for view in found if view.is_complete]
    if dims and (token_dim := dims.token_dim) is not None and len(dims.dims) == len(shape):
        row_dim = dims.index("b")
        if row_dim is not None and (shape[row_dim], shape[token_dim]) == grid:
            return [TokenDims("grid", (row_dim, token_dim), 0, spans_step)]
        if shape[token_dim] == size:
            return [TokenDims("flat", (token_dim,), 0, spans_step)]
        return [view for view in found if token_dim in view.dims]
    return found


@functools.lru_cache(maxsize=1024)
def _without(shape: Shape, dims: tuple[int, ...]) -> Shape:
    return tuple(size for dim, size in enumerate(shape) if dim not in dims)


@functools.lru_cache(maxsize=1024)
def _all_views(shape: Shape, grid: tuple[int, int] | None, size: int, runs: int) -> tuple[TokenDims, ...]:
    """This is cached, since every layer and every decoded token asks the same."""
    return tuple(_views(shape, grid, size, runs))


def _views(shape: Shape, grid: tuple[int, int] | None, size: int, runs: int) -> Iterator[TokenDims]:
    ndim = len(shape)
    # The usual orders are batch first, tokens first, heads between the two, and a rotary axis ahead of both.
    for penalty, (row, column) in enumerate(((0, 1), (1, 0), (0, 2), (1, 2))):
        is_possible = ndim > 1 if column < 2 else ndim == 4 or (row == 1 and ndim == 3 and shape[0] == 3)
        if is_possible and (shape[row], shape[column]) == grid:
            yield TokenDims("grid", (row, column), penalty=penalty / 8)
    for dim in (dim for dim in range(min(ndim, 2)) if shape[dim] == size and (dim == 0 or ndim > 2)):
        yield TokenDims("flat", (dim,), penalty=0.5 + dim / 8)
    if grid is None or not ndim:
        return
    rows, columns = grid
    if rows > 1:
        for dim in (dim for dim in range(min(ndim, 3)) if shape[dim] == columns and set(shape[:dim]) <= {1}):
            yield TokenDims("columns", (dim,), penalty=1)
    # transformers keeps the last columns' logits, and an engine those of each sequence's last token.
    if ndim == 3 and shape[0] == rows and 0 < shape[1] < columns and (runs == rows or shape[1] != runs):
        yield TokenDims("grid", (0, 1), columns - shape[1], penalty=1.5)
    if runs < size and ndim > 1:
        for dim in (dim for dim in range(ndim - 1) if shape[dim] == runs and set(shape[:dim]) <= {1}):
            yield TokenDims("ends", (dim,), penalty=2)
