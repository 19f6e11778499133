"""Works out which rows of each side's tensor belong to a block's tokens, under one view for each side."""

from dataclasses import dataclass

import numpy as np

from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.rounds import TokenBlock
from dumpd.comparator.align.tokens.token_dims import TokenDims
from dumpd.store.format.dtypes import Array

Views = tuple[TokenDims, TokenDims]
Widths = tuple[int, int]
"""Each side's size along its keys or its cache, and 0 where the view has neither."""


@dataclass(frozen=True, eq=False)
class Picks:
    """The rows to take from both sides, in one order."""

    tokens: Array
    """For each row, its token in the target's batch."""
    indices: tuple[list[Array], list[Array]]
    """For each side, the rows' indices along each of its view's `dims`."""
    keys: tuple[Array, Array] | None = None


def picks_of(block: TokenBlock, views: Views, widths: Widths, key_count: int) -> Picks | None:
    """Returns None if the sides have no row in common. Every row takes `key_count` keys, so that all stack."""
    mode, kept = views[0].mode, np.arange(len(block.target_tokens))
    if "cache" in mode:
        return _with_the_cache(block, views, widths)
    if mode == "request":
        kept = block.firsts
    elif "starts" in (views[0].kind, views[1].kind):
        extents = [_extents(batch)[batch.sequence[tokens[block.firsts]]] for batch, tokens in map(block.side, (0, 1))]
        kept = block.firsts[(extents[0] == extents[1]).all(axis=1)]
    indices = [view.indices(block.side(at)[0], block.side(at)[1][kept]) for at, view in enumerate(views)]
    if not (is_held := (indices[0][-1] >= 0) & (indices[1][-1] >= 0)).any():
        return None
    kept, keys = kept[is_held], None
    if mode == "keys":
        keys = _keys(block, kept, widths, key_count)
    elif mode == "source keys" and (keys := _source_keys(block, kept, key_count)) is None:
        return None
    left, right = ([index[is_held] for index in side] for side in indices)
    return Picks(block.target_tokens[kept], (left, right), keys)


def _extents(batch: Batch) -> Array:
    """The first and the last position of each run."""
    return np.asarray(batch.position[[[run.tokens[0], run.tokens[-1]] for run in batch.runs]])


def _columns(block: TokenBlock, rows: Array, back: Array | int, widths: Widths) -> list[Array]:
    """For each side, where the keys lie that are `back` positions from those of the block's tokens at `rows`.

    A cache with fewer keys than there were tokens has dropped the oldest, whose columns are then negative.
    """
    sides = zip(map(block.side, (0, 1)), widths, strict=True)
    return [
        batch.slots_before(own[rows], np.asarray(back)) - max(0, batch.width - width) for (batch, own), width in sides
    ]


def _keys(block: TokenBlock, kept: Array, widths: Widths, count: int) -> tuple[Array, Array]:
    """For each token, the columns of the keys that both sides had by then. The token's own key fills up its row."""
    ends = [_extents(batch)[batch.sequence[tokens[kept]], 1] for batch, tokens in map(block.side, (0, 1))]
    back = np.arange(count) - block.target.position[block.target_tokens[kept], None]
    is_held = np.minimum(*_columns(block, kept[:, None], back, widths)) >= 0
    is_shared = (np.arange(count) <= np.minimum(*ends)[:, None]) & is_held
    left, right = _columns(block, kept[:, None], back * is_shared, widths)
    return np.clip(left, 0, widths[0] - 1), np.clip(right, 0, widths[1] - 1)


def _source_keys(block: TokenBlock, kept: Array, count: int) -> tuple[Array, Array] | None:
    """For each token, the columns of its source text. The last of them fills up its row."""
    keys = []
    for batch, tokens in map(block.side, (0, 1)):
        if batch.encoder is None or block.encoded is None:
            return None
        columns = [run.tokens[np.minimum(np.arange(count), len(run.tokens) - 1)] for run in batch.encoder.runs]
        keys.append(np.array(columns)[batch.sequence[tokens[kept]]] % batch.encoder.grid[1])
    return keys[0], keys[1]


def _with_the_cache(block: TokenBlock, views: Views, widths: Widths) -> Picks | None:
    """The earlier rows that both sides hold go with each sequence's first token, which is the first to use them."""
    position = block.target.position[block.target_tokens]
    ahead = [max(0, width - block.side(at)[0].width) * (views[0].mode == "cache") for at, width in enumerate(widths)]
    counts = np.ones(len(position), np.int64)
    counts[block.firsts] += position[block.firsts] + min(ahead)
    owners = np.repeat(np.arange(len(counts)), counts)
    back = np.arange(len(owners)) - np.repeat(np.cumsum(counts) - 1, counts)
    columns = [own + more for own, more in zip(_columns(block, owners, back, widths), ahead, strict=True)]
    is_held = (np.minimum(*columns) >= 0) & (columns[0] < widths[0]) & (columns[1] < widths[1])
    if not is_held.any():
        return None
    left, right = (
        [(tokens[owners] // batch.grid[1])[is_held], own[is_held]][-len(view.dims) :]
        for (batch, tokens), own, view in zip(map(block.side, (0, 1)), columns, views, strict=True)
    )
    return Picks(block.target_tokens[owners[is_held]], (left, right))
