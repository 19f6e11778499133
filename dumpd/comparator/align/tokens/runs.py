"""Splits a batch into runs: the tokens that one sequence has in it."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from dumpd.comparator.align.tokens.metadata import TokenMetadata
from dumpd.store.format.dtypes import Array, is_exact


@dataclass(frozen=True, eq=False)
class Run:
    """The tokens that one sequence has in one batch."""

    tokens: Array
    """Indices into the flattened batch."""
    start: int | None = None
    """The first one's position in its sequence, if the capture says."""
    request: Hashable = None
    is_counted: bool = False
    """Whether a mask gives `start`, as the number of tokens before it. The model's positions may be wrong."""
    is_inferred: bool = False
    """Whether only the positions of packed tokens show where it begins and ends."""


def find_runs(metadata: TokenMetadata) -> tuple[list[Run], Array | None]:
    """Returns the batch's runs, and the attention mask if there is one that can be trusted."""
    rows, columns = metadata.ids.shape
    stated, mask, lengths = stated_positions(metadata), _mask(metadata), _flat(metadata, "lengths")
    positions = None if stated is None else stated[0]
    is_real = np.ones((rows, columns), bool) if mask is None else mask[:, mask.shape[1] - columns :]
    if mask is None and lengths is not None and len(lengths) == rows > 1 and lengths.max() <= columns:
        is_real = np.arange(columns) < lengths[:, None]
    elif mask is None and positions is not None and rows > 1:
        is_real = ~_left_padding(metadata.ids, positions)
    requests, is_inferred = metadata.arrays.get("requests"), False
    if (ends := _ends(metadata, lengths, positions) if is_real.all() else None) is not None:
        groups = [np.arange(start, stop) for start, stop in itertools.pairwise([0, *ends])]
        # Megatron may pad each packed sequence, and then says where each begins.
        if (starts := _flat(metadata, "padded_ends")) is not None and len(starts) == len(groups) + 1:
            groups = [group - group[:1] + start for group, start in zip(groups, starts, strict=False)]
            groups = [group[group < metadata.ids.size] for group in groups]
    elif requests is not None and rows == 1 < columns == requests.size == len(np.unique(requests)):
        groups = list(np.arange(columns)[:, None])
    else:
        groups, is_inferred = [], rows == 1 and mask is None
        for row in range(rows):
            tokens = np.flatnonzero(is_real[row])
            steps = np.diff(positions[row, tokens]) if positions is not None else np.zeros(0)
            # In a padded row a jump is a mistake in the positions. Among packed tokens it is another request.
            breaks = steps != 1 if rows == 1 and mask is None else steps < 0
            if stated is not None and len(stated) > 1:  # An image's patches share positions, so only 0 begins anew.
                breaks = ~stated[:, row, tokens[1:]].any(axis=0) & stated[:, row, tokens[:-1]].any(axis=0)
            groups += np.split(tokens + row * columns, np.flatnonzero(breaks) + 1)
    names = requests.reshape(-1).tolist() if requests is not None and requests.size == len(groups) else None

    is_counted = mask is not None and len(groups) == rows

    def start(token: int) -> int | None:
        row, column = divmod(token, columns)
        if mask is not None and is_counted:
            return int(mask[row, : mask.shape[1] - columns + column].sum())
        return None if positions is None else int(positions[row, column])

    runs = [
        Run(it, start(it[0]), names[at] if names else None, is_counted, is_inferred)
        for at, it in enumerate(groups)
        if len(it)
    ]
    return runs, mask


def stated_positions(metadata: TokenMetadata) -> Array | None:
    """The positions that the model was given, as [rotary axes, rows, columns]. None if no captured ones fit."""
    positions, ids = metadata.arrays.get("positions"), metadata.ids
    if positions is None or not is_exact(positions) or not ids.size or not positions.size:
        return None
    has_axes = positions.ndim > 2 or (positions.ndim > 1 and positions.size > ids.size)
    positions = positions if has_axes else positions[None]
    if positions[0].size not in (ids.size, ids.shape[1]):
        return None
    by_axis = positions.reshape(len(positions), -1, ids.shape[1])
    return np.broadcast_to(by_axis, (len(positions), *ids.shape)).astype(np.int64)


def positions_of(metadata: TokenMetadata) -> Array | None:
    """The positions along the first rotary axis, which is time."""
    return None if (stated := stated_positions(metadata)) is None else stated[0]


def _flat(metadata: TokenMetadata, key: str) -> Array | None:
    values = metadata.arrays.get(key)
    return values.reshape(-1).astype(np.int64) if values is not None and values.size and is_exact(values) else None


def _ends(metadata: TokenMetadata, lengths: Array | None, positions: Array | None) -> list[int] | None:
    size = metadata.ids.size
    if (
        (ends := _flat(metadata, "ends")) is not None
        and ends[0] == 0
        and (np.diff(ends) >= 0).all()
        and 0 < ends[-1] <= size
    ):
        return list(ends[1:].tolist())
    if lengths is None or (lengths < 0).any():
        return None
    if lengths.sum() == size:
        return list(np.cumsum(lengths).tolist())
    if len(lengths) == size:
        return list(range(1, size + 1))
    # SGLang's lengths count cached tokens too, so each says at which position its run ends.
    stops = [0]
    for length in lengths.tolist() if positions is not None else ():
        if positions is None or stops[-1] >= size or length <= (first := int(positions.flat[stops[-1]])):
            return None
        stops.append(stops[-1] + length - first)
    return stops[1:] if stops[-1] == size else None


def _left_padding(ids: Array, positions: Array) -> Array:
    """Finds left padding without a mask: one id over and over, ahead of the row's position 0."""
    is_repeat = np.logical_and.accumulate((ids == ids[:, :1]) & (positions == positions[:, :1]), axis=1)
    return np.asarray(is_repeat & (np.cumsum((positions == 0)[:, ::-1], axis=1)[:, ::-1] > (positions == 0)))


def _mask(metadata: TokenMetadata) -> Array | None:
    """The attention mask as bools, if it is a plain one. With a cache, it also covers earlier steps' tokens."""
    mask, ids = metadata.arrays.get("mask"), metadata.ids
    if mask is None or mask.ndim != 2 or len(mask) != len(ids) or not 0 < ids.shape[1] <= mask.shape[1]:
        return None
    if mask.dtype.kind == "U" or not ((mask == 0) | (mask == 1)).all() or not mask.any():
        return None
    attends = np.asarray(mask == 1)
    # A mask of bools may mean the opposite, as torch's own do. Real padding is one token over and over.
    return attends if mask.dtype.kind != "b" or len(np.unique(ids[~attends[:, -ids.shape[1] :]])) <= 1 else None
