"""Tensors that a capture does not hold as such, and that follow from those it does. They are computed when read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from dumpd.store.format.dtypes import Array
from dumpd.store.format.records import Entry
from dumpd.store.format.segments import checksum
from dumpd.store.readers.interface import Stored


@dataclass(eq=False)
class _Derived:
    """Stands in for a file. It computes its one tensor from stored ones."""

    path: Path
    sources: list[Stored]
    compute: Callable[..., Array]

    def verify(self, entry: Entry) -> None:
        for source in self.sources:
            source.file.verify(source.entry)

    def payload(self, entry: Entry) -> memoryview:
        return self.array(entry).reshape(-1).view(np.uint8).data

    def array(self, entry: Entry) -> Array:
        return np.ascontiguousarray(self.compute(*(source.array() for source in self.sources)))


def changed(item: Stored, **fields: Any) -> Stored:
    return replace(item, entry=msgspec.structs.replace(item.entry, **fields))


def lost(item: Stored, reason: str) -> Stored:
    """Marks a tensor as dropped, so that it counts as a gap."""
    return changed(item, dropped=item.entry.dropped or reason, key=None, checksum=None)


def part(item: Stored, axis: int, start: int, stop: int) -> Stored:
    shape = list(item.entry.shape)
    shape[axis] = stop - start
    return _derived([item], f"{axis}[{start}:{stop}]", partial(_part, axis % len(shape), start, stop), shape)


def transposed(item: Stored) -> Stored:
    return _derived([item], "T", np.transpose, list(item.entry.shape[::-1]))


def total(first: Stored, second: Stored) -> Stored:
    if second.entry.key is None or first.entry.shape != second.entry.shape:
        return lost(first, second.entry.dropped or "its residual has another shape")
    return _derived([first, second], "+", _total, list(first.entry.shape))


def concatenated(items: list[Stored]) -> Stored:
    shape = [sum(item.entry.shape[0] for item in items), *items[0].entry.shape[1:]]
    return _derived(items, "cat", _concatenated, shape)


def _derived(sources: list[Stored], how: str, compute: Callable[..., Array], shape: list[int]) -> Stored:
    first = sources[0]
    if first.entry.key is None:
        return first
    # The checksum follows from the sources' checksums, so equal checksums still mean equal values.
    digest = checksum(" ".join([how, *(str(each.entry.checksum) for each in sources)]).encode())
    item = changed(first, shape=tuple(shape), key=digest, checksum=digest)
    return replace(item, file=_Derived(getattr(first.file, "path", Path()), sources, compute))


def _part(axis: int, start: int, stop: int, values: Array) -> Array:
    return values[(slice(None),) * axis + (slice(start, stop),)]


def _concatenated(*parts: Array) -> Array:
    return np.concatenate(parts)


def _total(first: Array, second: Array) -> Array:
    """Adds in high precision and rounds once to the model's dtype, as both engines do."""
    wide = np.float64 if first.dtype == np.float64 else np.float32
    with np.errstate(all="ignore"):
        return np.asarray((first.astype(wide) + second.astype(wide)).astype(first.dtype))
