"""Tells a thread that copies have reached the host. Waiting for an event would spoil a graph that is being captured."""

import contextlib
import threading
import time

import torch
from torch import Tensor

from dumpd.agent.staging.cuda import gate

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1e-4, 5e-3
_SECONDS_BETWEEN_CHECKS = 1.0
_FLAG_BYTES = 16
"""What follows the flag is aligned for any dtype."""


class Arrival:
    """A byte of pinned memory, which the current stream sets after all that has been queued on it."""

    def __init__(self, flag: Tensor, nonzero: Tensor) -> None:
        """Each is one byte: `flag` in pinned memory, and `nonzero` on the device."""
        self._flag, self._device = flag.numpy(), nonzero.device
        self._flag[0] = 0
        flag.copy_(nonzero, non_blocking=True)
        self.event = torch.cuda.Event()
        self.event.record(torch.cuda.current_stream(self._device))

    def wait(self) -> None:
        began = checked = time.monotonic()
        while not self._flag[0]:
            # Each look takes the GIL from the model, so a long wait looks less often.
            _pause(min(_SHORTEST_PAUSE + (time.monotonic() - began) / 4, _LONGEST_PAUSE))
            if time.monotonic() - checked >= _SECONDS_BETWEEN_CHECKS:
                checked = time.monotonic()
                # A device that has failed never sets the flag, and the query raises its error.
                with contextlib.suppress(gate.GraphCaptureError), gate.held(), torch.cuda.device(self._device):
                    self.event.query()


class _PerThread(threading.local):
    pinned: Tensor | None = None


_thread = _PerThread()


def to_host(tensor: Tensor) -> Tensor:
    """Does what `Tensor.cpu` does. A thread that holds the gate lets go of it while it waits."""
    if not (tensor.is_cuda and tensor.numel() and gate.is_held()):
        return tensor.cpu()
    data = tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    end = _FLAG_BYTES + len(data)
    # After a wait that failed, the flag may yet be set, and would pass for the next one. So that memory is not reused.
    pinned, _thread.pinned = _thread.pinned, None
    if pinned is None or len(pinned) < end:
        pinned = torch.empty(max(end, 2**20), dtype=torch.uint8, device="cpu", pin_memory=True)
    copy = pinned[_FLAG_BYTES:end].copy_(data, non_blocking=True)
    arrival = Arrival(pinned[:1], data.new_ones(1))
    with gate.let_go():
        arrival.wait()
    _thread.pinned = pinned
    return torch.from_numpy(copy.numpy().copy()).view(tensor.dtype).view(tensor.shape)


def _pause(seconds: float) -> None:
    time.sleep(seconds)
