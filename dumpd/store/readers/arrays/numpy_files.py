"""Lists the arrays of `.npy` and `.npz` files from their headers. Nothing is unpickled."""

import tokenize
import warnings
import zipfile
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from dumpd.store.format.dtypes import BFLOAT16_BITS
from dumpd.store.readers.arrays.saved import SavedArray, opened

_NEEDS_PICKLE = "holds Python objects, which dumpd does not unpickle. Save each array under a name of its own"


def read_npy(path: Path, name: str) -> SavedArray:
    with opened(path) as file:
        return _described(file, path.stat().st_size, path, name, None)


def read_npz(path: Path) -> list[SavedArray]:
    """In the order in which they were saved."""
    with opened(path) as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("it is cut short, or no .npz file")
        members = [each for each in zipfile.ZipFile(file).infolist() if not _is_desktop_metadata(each)]
    arrays = []
    for member in members:
        with opened(path, member) as file:
            arrays.append(_described(file, member.file_size, path, member.filename.removesuffix(".npy"), member))
    return arrays


def _is_desktop_metadata(member: zipfile.ZipInfo) -> bool:
    """What a desktop adds when it zips a folder of `.npy` files."""
    return member.is_dir() or PurePosixPath(member.filename).name.startswith(("._", ".DS_Store"))


def _described(file: IO[bytes], size: int, path: Path, name: str, member: zipfile.ZipInfo | None) -> SavedArray:
    shape, is_column_major, element = _header(file)
    array = SavedArray(path, name, _dtype_of(element), shape, element, file.tell(), member, is_column_major)
    if element.hasobject:
        array.obstacle = f"{name!r} in {path} {_NEEDS_PICKLE}"
    elif min(shape, default=0) < 0 or size < array.offset + array.nbytes:
        raise ValueError("it is cut short")
    elif size > array.offset + array.nbytes:
        raise ValueError("it goes on after its array, as if several were saved into one file")
    elif not array.dtype:
        array.obstacle = f"{name!r} in {path} has the dtype {element}, which dumpd cannot read. Save it as float32"
    return array


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    magic = file.read(npy.MAGIC_LEN)
    if len(magic) < npy.MAGIC_LEN or not magic.startswith(npy.MAGIC_PREFIX):
        raise ValueError("it is cut short, or numpy did not save it")
    # Version 3 differs from 2 only in how it encodes the names of fields.
    read = npy.read_array_header_1_0 if magic[len(npy.MAGIC_PREFIX)] == 1 else npy.read_array_header_2_0
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return read(file)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError):
        raise ValueError("its header is damaged, or names a dtype that numpy lacks") from None


def _dtype_of(element: np.dtype[Any]) -> str:
    """Empty for one that torch lacks. JAX and MLX save bfloat16 as two raw bytes, since the format has no such type."""
    if element == BFLOAT16_BITS:
        return "bfloat16"
    if element.kind == "U":
        return "str"
    return element.name if element.kind in "biufc" and element.name not in ("float128", "complex256") else ""
