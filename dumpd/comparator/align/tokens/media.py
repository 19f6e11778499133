"""Finds the images or recordings of one run among the other's, by their values.

The runs may hold them in different dtypes, so each row is reduced to a sketch that rounding hardly moves.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dumpd.comparator.pairing.encoders import word_of
from dumpd.store.format.dtypes import Array, as_numbers
from dumpd.store.readers.interface import Stored

_SKETCH_WIDTH = 16
_NEAR = 0.02
"""Several times the error of bfloat16."""
_MAX_STARTS = 64


@dataclass(frozen=True, eq=False)
class Media:
    """An encoder's input in one step. A row is an index of its first axis: an image, a recording, or one patch."""

    name: str
    shape: tuple[int, ...]
    sketches: Array

    @classmethod
    def of(cls, item: Stored) -> "Media":
        rows = item.array().reshape(item.entry.shape[0], -1)
        sketches = np.nan_to_num(as_numbers(rows).astype(np.float32)) @ _signs(rows.shape[1])
        return cls(word_of(item.entry), item.entry.shape, sketches)

    def is_like(self, other: "Media") -> bool:
        return (self.name, self.shape[1:]) == (other.name, other.shape[1:])


@dataclass(frozen=True)
class Stretch:
    """Rows that both runs gave to an encoder. `input` is the index of the baseline's input that has them."""

    input: int
    baseline_start: int
    target_start: int
    length: int


def common_stretches(baselines: Sequence[Media], target: Media) -> Iterator[Stretch]:
    """Goes through the target's rows, and takes the longest stretch each time, since single patches recur."""
    alike = {at: each.sketches for at, each in enumerate(baselines) if each.is_like(target)}
    at = 0
    while alike and at < len(target.sketches):
        rest = target.sketches[at:]
        found = (
            Stretch(source, start, at, _common_length(sketches[start:], rest))
            for source, sketches in alike.items()
            for start in np.flatnonzero(are_near(sketches, rest[0]))[:_MAX_STARTS].tolist()
        )
        if longest := max(found, key=lambda each: (each.length, -_distance(each, alike, target)), default=None):
            yield longest
        at += longest.length if longest else 1


def _distance(stretch: Stretch, baselines: dict[int, Array], target: Media) -> float:
    return float(
        np.linalg.norm(baselines[stretch.input][stretch.baseline_start] - target.sketches[stretch.target_start])
    )


def are_near(left: Array, right: Array) -> Array:
    """Compares sketches along their last axis."""
    return np.asarray(np.linalg.norm(left - right, axis=-1) <= _NEAR * np.linalg.norm(right, axis=-1))


def _common_length(left: Array, right: Array) -> int:
    count = min(len(left), len(right))
    apart = np.flatnonzero(~are_near(left[:count], right[:count]))
    return int(apart[0]) if len(apart) else count


@functools.lru_cache(maxsize=2)
def _signs(width: int) -> Array:
    return np.random.default_rng(0).integers(0, 2, (width, _SKETCH_WIDTH), np.int8).astype(np.float32) * 2 - 1
