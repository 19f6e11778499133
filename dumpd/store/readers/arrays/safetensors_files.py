"""Lists the arrays of a `.safetensors` file from its header."""

import math
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from dumpd.store.format.dtypes import SAFETENSORS_CODES
from dumpd.store.readers.arrays.saved import SavedArray, opened

_LENGTH_BYTES, _MAX_HEADER_BYTES = 8, 100_000_000
_DTYPES = {code: dtype for dtype, code in SAFETENSORS_CODES.items()} | {
    "C64": "complex64",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}

_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Described(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


def read_safetensors(path: Path) -> list[SavedArray]:
    with opened(path) as file:
        length, size = int.from_bytes(file.read(_LENGTH_BYTES), "little"), path.stat().st_size
        start = _LENGTH_BYTES + length
        if start > size or length > _MAX_HEADER_BYTES:
            raise ValueError("it is cut short, or no .safetensors file")
        try:
            header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
            header.pop("__metadata__", None)
            described = {name: msgspec.json.decode(text, type=_Described) for name, text in header.items()}
        except ValueError:
            raise ValueError("its header is damaged") from None
        if any(start + each.data_offsets[1] > size for each in described.values()):
            raise ValueError("it is cut short")
        return [_array(path, name, each, start) for name, each in described.items()]


def _array(path: Path, name: str, described: _Described, start: int) -> SavedArray:
    code, (begin, end) = described.dtype, described.data_offsets
    dtype = _DTYPES.get(code, "")
    # A code begins with its number of bits, as in BF16 and F8_E5M2.
    size = int(code.partition("_")[0].lstrip("BFIUC")) // 8 if dtype not in ("", "bool") else 1
    array = SavedArray(path, name, dtype, described.shape, np.dtype(f"V{size}"), start + begin)
    if not dtype:
        array.obstacle = f"{name!r} in {path} has the dtype {code[:20]}, which dumpd cannot read. Save it as float32"
    elif end - begin != size * math.prod(described.shape):
        raise ValueError(f"the bytes of {name!r} do not fit its shape")
    return array
