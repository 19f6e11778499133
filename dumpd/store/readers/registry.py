"""Lists the capture formats, and finds the one that a folder has."""

from pathlib import Path

from dumpd.store.readers.arrays.reader import ArraysFormat
from dumpd.store.readers.interface import CaptureFormat
from dumpd.store.readers.msprobe.reader import MsprobeFormat
from dumpd.store.readers.native import NativeFormat
from dumpd.store.readers.sglang.reader import SglangFormat

FORMATS: list[CaptureFormat] = [
    NativeFormat(),
    SglangFormat(),
    MsprobeFormat(),
    ArraysFormat(),
]
"""The first one that recognizes a folder reads it."""


def format_of(path: Path) -> CaptureFormat | None:
    """None if `path` is no capture."""
    return next((each for each in FORMATS if each.detect(path)), None)


def needs_torch(path: Path) -> bool:
    """Whether opening the capture at `path` imports torch."""
    format = format_of(path)
    return format is not None and format.needs_torch
