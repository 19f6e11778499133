"""Says which token each element of a compared tensor belongs to, and which are padding."""

import functools
import math

import numpy as np

from dumpd.comparator.align.layouts.plans import Shape
from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.numbering import Tokens
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.align.tokens.token_dims import TokenDims, token_dims_of
from dumpd.comparator.model.dims import Dims
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.store.format.dtypes import Array, epsilon


def picked_rows(numbers: Array, shape: Shape) -> Tokens:
    return Tokens(numbers.reshape(-1, *[1] * (len(shape) - 1)))


def locate(round: Round, shape: Shape, bundle: Bundle, rank: int | None) -> Tokens | None:
    """Finds the tokens of a tensor that is compared whole, or of one rank's shard. Returns None if they are unknown."""
    dims = bundle.dims
    dims = dims if dims and len(dims.dims) == len(shape) else None
    batches = [batch for batch in round.target_batches if rank is None or rank in batch.ranks]
    if bundle.entry.is_per_weight:
        return None
    if not round.target_batches:
        return _by_shape(shape, dims)
    if len(batches) != 1 or not math.prod(shape):
        return None
    batch = batches[0]
    views = [view for view in token_dims_of(shape, bundle, batch) if view.kind in ("grid", "flat")]
    # Floats that have exactly the batch's shape may be features of each sequence, and no tokens.
    if dims is None and epsilon(bundle.entry.dtype or "") and not batch.is_real.all():
        views = [view for view in views if view.rest(shape) or view.kind == "flat"]
    if not views:
        return None
    numbers = [_numbers(view, shape, batch) for view in views]
    # A row counts as padding only if both runs call it that, under every possible choice of token dimensions.
    others = [other for other in round.baseline_batches if other.offset == batch.offset and other.is_like(batch)]
    if not others or batch.is_real.all():
        return Tokens(numbers[0] + batch.offset)
    if dims is None and (batch.has_other_rows or (views[0].kind == "flat" and _may_be_a_weight(bundle))):
        return Tokens(numbers[0] + batch.offset, doubtful=np.flatnonzero(~batch.is_real) + batch.offset)
    complete = [each for each, view in zip(numbers, views, strict=True) if view.is_complete]
    padding = functools.reduce(np.logical_and, (~batch.is_real[each] for each in complete)) if complete else None
    return Tokens(numbers[0] + batch.offset, padding)


def place_of(round: Round, tokens: Tokens, numbers: list[int]) -> tuple[list[int], list[int]]:
    """Returns each token's sequence, counted within its step, and its position in that sequence."""
    if tokens.columns is not None:
        return [number // tokens.columns for number in numbers], [number % tokens.columns for number in numbers]
    batches = round.target_batches
    earlier = np.cumsum([0, *(len(batch.runs) for batch in batches)])
    sequences = np.concatenate([batch.sequence + count for batch, count in zip(batches, earlier, strict=False)])
    return sequences[numbers].tolist(), np.concatenate([batch.position for batch in batches])[numbers].tolist()


def _may_be_a_weight(bundle: Bundle) -> bool:
    """Whether it may be a weight that happens to have as many rows as the batch has tokens."""
    entry = bundle.entry
    if len(entry.shape) < 2 or not bundle.format.records_modules:
        return False
    return entry.module is None or entry.shape in bundle.side.tree.weight_shapes


def _along(shape: Shape, dim: int) -> Array:
    return np.arange(shape[dim]).reshape([-1 if each == dim else 1 for each in range(len(shape))])


def _numbers(view: TokenDims, shape: Shape, batch: Batch) -> Array:
    if view.kind == "flat":
        return _along(shape, view.dims[0])
    return np.asarray(_along(shape, view.dims[0]) * batch.grid[1] + _along(shape, view.dims[1]) + view.skipped_columns)


@functools.lru_cache(maxsize=64)
def _by_shape(shape: Shape, dims: Dims | None) -> Tokens | None:
    """Guesses the tokens without ids, from the usual shapes [tokens, hidden] and [batch, tokens, hidden]."""
    if dims and dims.token_dim is not None:
        row, column = dims.index("b"), dims.token_dim
    elif 2 <= len(shape) <= 3:
        row, column = (None, 0) if len(shape) == 2 or shape[1] == 1 else (0, 1)
    else:
        return None
    rows = 0 if row is None or row == column else _along(shape, row)
    return Tokens(rows * shape[column] + _along(shape, column), None, shape[column]) if math.prod(shape) else None
