"""Fingerprints that follow from those that a capture holds. Sums that do not follow are NaN."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from dumpd.store.format.fingerprints import Fingerprint


def rows_of(weight: Fingerprint, start: int, stop: int) -> Fingerprint:
    """The fingerprint of some rows of a vector or a matrix. A column's sum cannot be split, so it becomes unknown."""
    shape = (stop - start, *weight.shape[1:])
    if weight.unread:
        return replace(weight, shape=shape)
    kept = weight.numbers()[..., start:stop]
    unknown = [] if weight.is_vector else [np.full((2, shape[1]), np.nan, "<f4")]
    return replace(weight, shape=shape, data=np.hstack([kept, *unknown]).tobytes())


def columns_of(parts: Sequence[Fingerprint], module: str, key: str) -> Fingerprint:
    """The fingerprint of matrices stacked on each other, with only the columns' sums, which `rows_of` loses."""
    columns = np.array([part.numbers()[:, part.shape[0] :] for part in parts], np.float64)
    height, sums, norms = sum(part.shape[0] for part in parts), columns[:, 0].sum(0), np.hypot.reduce(columns[:, 1])
    data = np.hstack([np.full((2, height), np.nan), [sums, norms]]).astype("<f4").tobytes()
    fits = parts[0].fits if len({part.fits for part in parts}) == 1 else None
    return replace(parts[0], module=module, key=key, shape=(height, len(sums)), data=data, fits=fits)


def transposed_matrix(weight: Fingerprint) -> Fingerprint:
    data = b"" if weight.unread else np.roll(weight.numbers(), weight.shape[1], 1).tobytes()
    return replace(weight, shape=weight.shape[::-1], data=data)
