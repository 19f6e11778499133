"""Every call that dumpd makes to CUDA's driver. All else goes through torch.

It uses the versioned entry points of CUDA 12.3, whose signatures later drivers keep.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

_CAPTURE_MODE_RELAXED = 2


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@contextlib.contextmanager
def beside_graph_capture() -> Iterator[None]:
    """By default, a thread that waits or allocates invalidates a graph capture that is under way in another."""
    mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
    _exchange_capture_mode(mode)
    try:
        yield
    finally:
        _exchange_capture_mode(mode)


def _exchange_capture_mode(mode: ctypes.c_int) -> None:
    with contextlib.suppress(OSError):  # ROCm has no such library.
        _library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
