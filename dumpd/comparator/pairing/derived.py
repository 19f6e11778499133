"""Tensors that a capture does not hold as such, and that follow from those it does. They are computed when read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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


def concatenated(items: list[Stored]) -> Stored:
    shape = [sum(item.entry.shape[0] for item in items), *items[0].entry.shape[1:]]
    return derived(items, "cat", _concatenated, shape)


def derived(sources: list[Stored], how: str, compute: Callable[..., Array], shape: Sequence[int]) -> Stored:
    first = sources[0]
    if first.entry.key is None:
        return first
    # The checksum follows from the sources' checksums, so equal checksums still mean equal values.
    digest = checksum(" ".join([how, *(str(each.entry.checksum) for each in sources)]).encode())
    item = changed(first, shape=tuple(shape), key=digest, checksum=digest)
    return replace(item, file=_Derived(getattr(first.file, "path", Path()), sources, compute))


def _concatenated(*parts: Array) -> Array:
    return np.concatenate(parts)
