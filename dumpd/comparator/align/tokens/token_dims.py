"""Finds the dimensions of a tensor that may run over its batch's tokens.

A shape that fits is only a possibility. The usual shapes are believed, and any other is a guess, which counts only
where the values bear it out.
"""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dumpd.comparator.align.layouts.plans import Shape
from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.store.format.dtypes import Array
from dumpd.store.format.roles import is_of_head, role_by_name

Mode = Literal["rows", "keys", "source keys", "cache", "static cache", "request"]
"""What is taken for each token. Both runs must use the same.

`rows` is its own row. `keys` is that row's entries for the tokens that it attends to, and `source keys` those for the
encoder's tokens. `request` is a row that holds for its whole sequence. `cache` has the step's tokens last, and adds the
rows before them, which may also be an image's or a soft prompt's. A `static cache` has room for more after them.
"""


OVER_TOKENS = ("keys", "cache", "static cache")
"""The modes that take only a part of a further dimension."""


@dataclass(frozen=True)
class TokenDims:
    """One way in which a tensor may hold the tokens. A higher penalty makes it less likely."""

    kind: Literal["grid", "flat", "columns", "ends", "starts"]
    """A `grid` has a dimension for rows and one for columns, and `flat` has one for all tokens.

    `columns` is shared by all rows. `ends` has only each sequence's last token. `starts` is a state that each sequence
    is given, which belongs to no token: it has a counterpart only where the other run goes over the same tokens.
    """
    dims: tuple[int, ...]
    skipped_columns: int = 0
    """How many leading columns of the batch the tensor lacks."""
    spans_step: bool = False
    """Whether it holds the tokens of all the step's batches, as after a gather over data-parallel ranks."""
    penalty: float = 0
    owners: tuple[int, ...] | None = None
    """The sequences whose last tokens it has, if not all. One that is listed n times has its last n."""
    mode: Mode = "rows"
    key_dim: int | None = None
    heads: int = 1
    """How many heads are merged into the first dimension. `dims` count them as the second."""
    is_guess: bool = False

    @property
    def is_complete(self) -> bool:
        return self.kind in ("grid", "flat", "columns") and not self.skipped_columns

    def unmerged(self, shape: Shape) -> Shape:
        return shape if self.heads == 1 else (shape[0] // self.heads, self.heads, *shape[1:])

    def rest(self, shape: Shape) -> Shape:
        return _without(self.unmerged(shape), (*self.dims, self.key_dim))

    def indices(self, batch: Batch, tokens: Array) -> list[Array]:
        """The tokens' indices along each of `dims`. The last array is negative for a token that the tensor lacks."""
        if self.mode == "request" or self.kind == "starts":
            return [batch.sequence[tokens].astype(np.int64)]
        tokens = tokens + batch.offset * self.spans_step
        rows, columns = np.divmod(tokens, batch.grid[1])
        if self.kind == "ends":
            numbers = np.full(batch.size, -1)
            owners = range(len(batch.runs)) if self.owners is None else self.owners
            rows_left = Counter(owners)
            for row, owner in enumerate(owners):
                own = batch.runs[owner].tokens
                if rows_left[owner] <= len(own):
                    numbers[own[-rows_left[owner]]] = row
                rows_left[owner] -= 1
            return [numbers[tokens]]
        return {"grid": [rows, columns - self.skipped_columns], "flat": [tokens], "columns": [columns]}[self.kind]


def token_dims_of(shape: Shape, bundle: Bundle, batch: Batch, *, spans_step: bool = False) -> list[TokenDims]:
    """Returns the usual ways that fit the shape, likeliest first."""
    dims, entry = bundle.dims, bundle.entry
    if _has_no_tokens(bundle, batch):
        return []
    if (owners := batch.logit_owners) is not None and is_of_head(entry) and shape[-2:-1] == (len(owners),):
        return [] if spans_step else [TokenDims("ends", (len(shape) - 2,), owners=tuple(owners.tolist()))]
    size = batch.tokens_in_step if spans_step else batch.size
    grid = (size // batch.grid[1], batch.grid[1]) if size % batch.grid[1] == 0 else None
    is_positions = role_by_name(entry.alias or entry.name) == "positions"
    found = list(_all_views(shape, grid, size, len(batch.runs), is_positions))
    if spans_step:
        found = [replace(view, spans_step=True) for view in found if view.kind in ("grid", "flat")]
    if entry.module is None and "logit" not in entry.name:
        found = [view for view in found if view.is_complete]
    elif entry.is_of_root("input") or entry.layer_id is not None:
        # Outside the layers, rows for the last tokens alone are a head's or a sampler's. Inside, they may be anything.
        kind: Literal["starts", "ends"] = "starts" if entry.kind == "input" else "ends"
        found = [replace(view, kind=kind) if view.kind == "ends" else view for view in found]
        found = [view if view.is_complete else replace(view, is_guess=True) for view in found]
    if dims and (token_dim := dims.token_dim) is not None and len(dims.dims) == len(shape):
        row_dim = dims.index("b")
        if row_dim is not None and (shape[row_dim], shape[token_dim]) == grid:
            return [TokenDims("grid", (row_dim, token_dim), 0, spans_step)]
        if shape[token_dim] == size:
            return [TokenDims("flat", (token_dim,), 0, spans_step)]
        return [replace(view, is_guess=False) for view in found if token_dim in view.dims]
    return found


def with_keys(view: TokenDims, shape: Shape, batch: Batch) -> Iterator[TokenDims]:
    """The same view of an attention matrix that has a key for every token so far."""
    if len(shape) == 4 and view.dims[-1] == 2 and shape[-1] == batch.width:
        yield replace(view, mode="keys", key_dim=3, penalty=view.penalty + 0.5)


def guesses_of(shape: Shape, bundle: Bundle, batch: Batch) -> list[TokenDims]:
    """Returns the unusual ways that fit the shape."""
    if _has_no_tokens(bundle, batch) or not all(shape):
        return []
    source_width = batch.encoder.grid[1] if batch.encoder else None
    return list(_all_guesses(shape, batch.grid, len(batch.runs), source_width, bundle.is_encoders))


def _has_no_tokens(bundle: Bundle, batch: Batch) -> bool:
    dims, entry = bundle.dims, bundle.entry
    # Without ids, `dims` only tell SGLang's comparator how to join shards, and it takes the first dimension for tokens.
    names_no_tokens = dims is not None and dims.token_dim is None and batch.ids is not None
    return entry.is_per_weight or (names_no_tokens and not (dims and dims.index("b") is not None and entry.role))


@functools.lru_cache(maxsize=1024)
def _without(shape: Shape, dims: tuple[int | None, ...]) -> Shape:
    return tuple(size for dim, size in enumerate(shape) if dim not in dims)


@functools.lru_cache(maxsize=1024)
def _all_views(
    shape: Shape, grid: tuple[int, int] | None, size: int, runs: int, has_axes: bool
) -> tuple[TokenDims, ...]:
    """This is cached, since every layer and every decoded token asks the same."""
    return tuple(_views(shape, grid, size, runs, has_axes))


def _views(shape: Shape, grid: tuple[int, int] | None, size: int, runs: int, has_axes: bool) -> Iterator[TokenDims]:
    ndim = len(shape)
    # The usual orders are batch first, tokens first, heads between the two, and a rotary axis ahead of both.
    for penalty, (row, column) in enumerate(((0, 1), (1, 0), (0, 2), (1, 2))):
        is_possible = ndim > 1 if column < 2 else ndim == 4 or (row == 1 and ndim == 3 and (has_axes or shape[0] == 3))
        if is_possible and (shape[row], shape[column]) == grid:
            yield TokenDims("grid", (row, column), penalty=penalty / 8)
    for dim in (dim for dim in range(min(ndim, 2)) if shape[dim] == size and (dim == 0 or ndim > 2 or has_axes)):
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
    if runs < size:
        for dim in (dim for dim in range(max(1, ndim - 1)) if shape[dim] == runs and set(shape[:dim]) <= {1}):
            yield TokenDims("ends", (dim,), penalty=2)


@functools.lru_cache(maxsize=1024)
def _all_guesses(
    shape: Shape, grid: tuple[int, int], runs: int, source_width: int | None, is_encoders: bool
) -> tuple[TokenDims, ...]:
    return tuple(replace(view, is_guess=True) for view in _guesses(shape, grid, runs, source_width, is_encoders))


def _guesses(
    shape: Shape, grid: tuple[int, int], runs: int, source_width: int | None, is_encoders: bool
) -> Iterator[TokenDims]:
    (rows, columns), ndim = grid, len(shape)
    if is_encoders and shape[:1] == (runs,):
        yield TokenDims("ends", (0,), mode="request")
    plain = []
    # The tokens may be any dimension after the batch's, which a table that all rows share has as 1, or not at all.
    for dim in (dim for dim in range(ndim) if shape[dim] == columns):
        if dim and shape[0] == rows:
            plain.append(TokenDims("grid", (0, dim), penalty=1 + dim / 8))
        elif shape[0] == 1 or not dim:
            plain.append(TokenDims("columns", (dim,), penalty=1.5 + dim / 8))
    if ndim > 1 and (heads := shape[0] // (rows * columns)) > 1 and shape[0] == heads * rows * columns:
        plain.append(TokenDims("flat", (0,), penalty=1, heads=heads))
    if ndim > 2 and (heads := shape[0] // rows) > 1 and shape[0] == heads * rows and shape[1] == columns:
        plain.append(TokenDims("grid", (0, 2), penalty=1, heads=heads))
    for view in plain:
        yield view
        whole = view.unmerged(shape)
        for dim in range(view.dims[-1] + 1, len(whole)) if view.kind != "flat" else ():
            keyed = replace(view, key_dim=dim, penalty=view.penalty + 0.5)
            yield from [replace(keyed, mode="keys")] * (whole[dim] >= columns)
            yield from [replace(keyed, mode="source keys")] * (whole[dim] == source_width)
    for dim in range(ndim - 1) if runs == rows else ():
        if (shape[0] if dim else 1) == rows:
            view = TokenDims("grid", (0, dim)) if dim else TokenDims("columns", (0,))
            yield replace(view, mode="cache", penalty=2 + dim / 8)
            yield from [replace(view, mode="static cache", penalty=3 + dim / 8)] * (shape[dim] >= columns)
