"""Lets dumpd work on a device beside the model, on streams of its own."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Literal

import torch


@functools.cache
def own_stream(device: torch.device, purpose: Literal["transfers", "weights"]) -> torch.cuda.Stream:
    """torch hands out each priority's 32 streams in turn, and a model that has made many has all the ordinary ones."""
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def beside_the_model(device: torch.device, purpose: Literal["transfers", "weights"]) -> Iterator[torch.cuda.Stream]:
    """Switches any thread to one of dumpd's streams, so that the model's kernels never queue behind its work."""
    # The device is chosen first. Otherwise leaving the stream would make a context on the thread's default device.
    with torch.cuda.device(device):
        stream = own_stream(device, purpose)
        with torch.cuda.stream(stream):
            yield stream
