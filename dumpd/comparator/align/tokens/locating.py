"""Says which token each element of a compared tensor belongs to, and which are padding."""

import functools
import math
from collections.abc import Sequence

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
    own, others = batches[0], [it for it in round.baseline_batches if it.offset == batches[0].offset]
    is_shared = any(other.is_like(own) for other in others)
    has_sources = is_shared and all(other.encoder for other in others)
    source = _in_batch(shape, bundle, own.encoder, round, has_sources) if own.encoder else None
    if bundle.is_encoders and not dims:
        return source
    found = _in_batch(shape, bundle, own, round, is_shared)
    if not (found and source) or found.padding is None:
        return found or source
    # Where the rows may as well be the source's, the padding of one says nothing.
    return Tokens(found.numbers, None if source.padding is None else found.padding & source.padding)


def batches_of_tokens(round: Round, numbers: Sequence[int]) -> list[tuple[Batch, int]]:
    """Each token's batch, and its index there."""
    batches, offsets = list(round.offsets), list(round.offsets.values())
    places = np.searchsorted(offsets, numbers, "right") - 1
    return [(batches[at], number - offsets[at]) for at, number in zip(places.tolist(), numbers, strict=True)]


def place_of(round: Round, tokens: Tokens | None, numbers: list[int]) -> tuple[list[int], list[int]]:
    """Returns each token's sequence, counted within its step, and its position in that sequence."""
    if tokens and tokens.columns is not None:
        return [number // tokens.columns for number in numbers], [number % tokens.columns for number in numbers]
    earlier, counts = dict[Batch | None, int](), dict[int, int]()
    for batch in round.target_batches:
        earlier[batch] = earlier[batch.encoder] = counts.get(batch.place.step, 0)
        counts[batch.place.step] = earlier[batch] + len(batch.runs)
    found = batches_of_tokens(round, numbers)
    return [int(it.sequence[at]) + earlier[it] for it, at in found], [int(it.position[at]) for it, at in found]


def steps_of(round: Round, numbers: list[int]) -> list[int]:
    if len(round.target) < 2:
        return [round.place.step] * len(numbers)
    return [batch.place.step for batch, _ in batches_of_tokens(round, numbers)]


def _in_batch(shape: Shape, bundle: Bundle, batch: Batch, round: Round, is_shared: bool) -> Tokens | None:
    """`is_shared` says that the baseline has the same padding."""
    has_dims, offset = bundle.dims is not None and len(bundle.dims.dims) == len(shape), round.offsets[batch]
    views = [view for view in token_dims_of(shape, bundle, batch) if view.kind in ("grid", "flat")]
    # Floats that have exactly the batch's shape may be features of each sequence, and no tokens.
    if not has_dims and epsilon(bundle.entry.dtype or "") and not batch.is_real.all():
        views = [view for view in views if view.rest(shape) or view.kind == "flat"]
    if not views:
        return None
    numbers = [_numbers(view, shape, batch) for view in views]
    # A row counts as padding only if both runs call it that, under every possible choice of token dimensions.
    if not is_shared or batch.is_real.all():
        return Tokens(numbers[0] + offset)
    if not has_dims and (batch.has_other_rows or (views[0].kind == "flat" and _may_be_a_weight(bundle))):
        return Tokens(numbers[0] + offset, doubtful=np.flatnonzero(~batch.is_real) + offset)
    complete = [each for each, view in zip(numbers, views, strict=True) if view.is_complete]
    padding = functools.reduce(np.logical_and, (~batch.is_real[each] for each in complete)) if complete else None
    return Tokens(numbers[0] + offset, padding)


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
