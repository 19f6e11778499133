"""Reads saved arrays as a capture of one rank and one step, in which each array is a dumped value."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dumpd.core.errors import UnreadableError
from dumpd.store.format.files import rank_folders
from dumpd.store.format.journal import Journal
from dumpd.store.format.records import FORMAT_VERSION, End, Entry, Manifest, Segment
from dumpd.store.format.roles import role_by_name
from dumpd.store.format.segments import checksum
from dumpd.store.readers.arrays.numpy_files import read_npy, read_npz
from dumpd.store.readers.arrays.order import guessed_place, layer_of, shows_an_order
from dumpd.store.readers.arrays.safetensors_files import read_safetensors
from dumpd.store.readers.arrays.saved import SavedArray, unreadable
from dumpd.store.readers.arrays.widening import computed_in, dtype_shown
from dumpd.store.readers.interface import CaptureContents, CaptureFormat, Order, RankReader, Stored

_REPLICA = "arrays"
_SUFFIXES = (".npy", ".npz", ".safetensors")


class ArraysFormat(CaptureFormat):
    """Named arrays, with no modules, ranks or steps."""

    has_layers_in_names = True

    def detect(self, path: Path) -> bool:
        if _only_file(path):
            return True
        # A stray file must not turn a job's folder into a capture.
        return any(path.glob("[!.]*.npy")) and not any(map(rank_folders, path.iterdir()))

    def open(self, path: Path) -> CaptureContents:
        arrays, order = _arrays_in(path), Order.GUESSED
        if not arrays:
            raise unreadable(path, "it holds no array")
        if all(each.member for each in arrays) and shows_an_order([each.name for each in arrays]):
            order = Order.SAVED
        else:
            arrays.sort(key=lambda each: guessed_place(each.name))
        return CaptureContents([ArraysRank(self, arrays, order)])

    def why_not_recorded(self, entry: Entry) -> str | None:
        is_an_argument = entry.module is not None and not (entry.is_tensor or entry.dropped)
        return "Saved arrays hold no plain value, such as" if is_an_argument else None


class ArraysRank(RankReader):
    """The one rank of saved arrays."""

    def __init__(self, format: CaptureFormat, arrays: list[SavedArray], order: Order) -> None:
        self._shown = list(map(dtype_shown, arrays))
        setup = {"dtypes": [dtype]} if (dtype := computed_in(self._shown)) else {}
        manifest = Manifest(FORMAT_VERSION, 0.0, _REPLICA, _REPLICA, 0, 1, {}, "", 0, {}, setup, [])
        tensors = [each for each in arrays if each.dtype not in ("", "str")]
        segment = Segment(0, bytes=sum(each.nbytes for each in tensors), tensors=len(tensors), selected=len(arrays))
        super().__init__(format, manifest, Journal({0: [segment]}, {0}, end=End(1, "closed")))
        self.order, self._arrays = order, arrays

    def read_step(self, step: int) -> tuple[list[Stored], list[UnreadableError]]:
        return (list(self._read[0]), list(self._read[1])) if step == 0 else ([], [])

    def setup_beside(self, others: Sequence[RankReader]) -> Mapping[str, Any]:
        """Takes the run for float32 if the other run has the same bits in every array that fits 16 bits.

        Such arrays are a 16-bit checkpoint's weights and embeddings, and were not rounded by the run.
        """
        if (dtype := computed_in(self._shown)) not in ("bfloat16", "float16") or not others:
            return self.manifest.setup
        theirs = {each.entry.checksum for each in others[0].read_step(min(others[0].segments, default=0))[0]}
        narrow = (each.entry for each in self._read[0] if self._shown[each.entry.order] == dtype)
        is_founded = any(each.dtype == dtype or each.checksum not in theirs for each in narrow)
        return self.manifest.setup if is_founded else {"dtypes": ["float32"]}

    @functools.cached_property
    def _read(self) -> tuple[list[Stored], list[UnreadableError]]:
        stored, errors, calls = [], [], Counter[str]()
        for at, array in enumerate(self._arrays):
            # A zip file may hold one name twice.
            entry = Entry(array.name, "manual", at, layer_id=layer_of(array.name), call=calls[array.name])
            calls[array.name] += 1
            try:
                _fill(entry, array)
            except UnreadableError as error:
                errors.append(error)
            else:
                stored.append(Stored(entry, _REPLICA, 0, 0, array, {}))
        return stored, errors


def _fill(entry: Entry, array: SavedArray) -> None:
    if array.obstacle:
        entry.dropped = array.obstacle
    elif array.dtype == "str":
        entry.value = np.ndarray(array.shape, array.element.newbyteorder("="), array.row_major_bytes()).tolist()
    else:
        entry.dtype, entry.shape, entry.checksum = array.dtype, array.shape, checksum(array.row_major_bytes())
        entry.key, entry.role = f"{entry.order}", role_by_name(array.name)
        if entry.role == "bounds" and len(array.shape) > 2:  # A mask of scores, and not of padding.
            entry.role = None


def _only_file(path: Path) -> Path | None:
    """The file itself, or the folder's one file, which is how a controller keeps a file that was pushed."""
    files = list(path.glob("[!.]*")) if path.is_dir() else [path]
    is_of_arrays = len(files) == 1 and files[0].suffix.lower() in _SUFFIXES
    return files[0] if is_of_arrays and files[0].is_file() else None


def _arrays_in(path: Path) -> list[SavedArray]:
    if file := _only_file(path):
        return _arrays_of(file, file.stem, "")
    files = (each.relative_to(path) for each in path.rglob("*") if each.suffix.lower() in _SUFFIXES)
    stems = {each: each.with_suffix("").as_posix() for each in files if "/." not in f"/{each.as_posix()}"}
    return [array for file, stem in stems.items() for array in _arrays_of(path / file, stem, f"{stem}/")]


def _arrays_of(file: Path, stem: str, prefix: str) -> list[SavedArray]:
    """A `.npy` file's one array is called `stem`. In any other file, `prefix` goes before each key."""
    if (suffix := file.suffix.lower()) == ".npy":
        return [read_npy(file, stem)]
    arrays = read_npz(file) if suffix == ".npz" else read_safetensors(file)
    return [replace(each, name=prefix + each.name) for each in arrays]
