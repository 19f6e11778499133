"""A rank's fingerprints of its weights and buffers, and the file that holds them. docs/reference.md describes both."""

from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from msgspec import Struct

from dumpd.store.format.dtypes import Array
from dumpd.store.format.files import damaged
from dumpd.store.format.records import Placement
from dumpd.store.format.segments import checksum

FINGERPRINTS_FILE = "fingerprints.msgpack"
EXTREME = 2.0**50
"""A larger value is a mask's stand-in for infinity. Its square would overflow the sums."""

_WIDE_DTYPES = ("float64", "int32", "uint32", "int64", "uint64")


class Fingerprint(Struct, frozen=True, omit_defaults=True, gc=False):
    """One weight or buffer, as one rank held it."""

    module: str
    key: str
    """Its name within the module."""
    dtype: str
    shape: tuple[int, ...]
    is_buffer: bool = False
    is_computed: bool = False
    """A buffer that checkpoints leave out, such as a rotary table."""
    placements: tuple[Placement, ...] = ()
    data: bytes = b""
    """A vector's values. Otherwise the sum at each index of each axis in turn, and then the norms likewise."""
    extremes: int = 0
    """How many elements the sums leave out, as NaN, infinite or beyond `EXTREME`."""
    peak: float = 0.0
    """The largest magnitude among the others."""
    fits: Literal["bfloat16", "float16"] | None = None
    """The coarser dtype whose significand holds every value."""
    repeats: float = 0.0
    """The chance that two neighbouring elements are equal. Quantizing raises it, and noise does not."""
    scale: str | None = None
    """The key of the tensor that 8-bit values were multiplied by, before they were summed."""
    changed: bool = False
    """It was written to later in the capture."""
    unread: str | None = None
    """Why it has no data."""

    @property
    def name(self) -> str:
        return f"{self.module}.{self.key}" if self.module else self.key

    @property
    def is_vector(self) -> bool:
        return len(self.shape) < 2

    def numbers(self) -> Array:
        """A vector's values, or one row of sums above one of norms."""
        if self.is_vector:
            return np.frombuffer(self.data, vector_type(self.dtype))
        return np.frombuffer(self.data, "<f4").reshape(2, -1)

    def is_whole(self) -> bool:
        if self.is_vector:
            return len(self.data) == (self.shape or (1,))[0] * np.dtype(vector_type(self.dtype)).itemsize
        return len(self.data) == 8 * sum(self.shape) and min(self.shape) >= 0


class Fingerprints(Struct, frozen=True, omit_defaults=True):
    """The fingerprints of all of one rank's weights and buffers, as its file holds them."""

    weights: list[Fingerprint]
    is_of_first_step: bool = False
    """The model waited while they were taken, before the capture's first step. Otherwise it ran on."""
    is_training: bool = False


def vector_type(dtype: str) -> str:
    return "<f8" if dtype in _WIDE_DTYPES else "<f4"


def encode_fingerprints(fingerprints: Fingerprints) -> bytes:
    return msgspec.msgpack.encode(fingerprints)


def read_fingerprints(path: Path, expected_checksum: str | None) -> Fingerprints:
    try:
        if checksum(data := path.read_bytes()) != expected_checksum:
            raise ValueError("it fails its checksum")
        found = msgspec.msgpack.decode(data, type=Fingerprints)
        if not all(each.unread or each.is_whole() for each in found.weights):
            raise ValueError("a fingerprint does not fit its shape")
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(path, error) from None
    return found
