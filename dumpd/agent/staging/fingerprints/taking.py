"""Takes one capture's fingerprints, and leaves out those of tensors that changed while they were read."""

import contextlib
import threading
import time
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.meshes import placements_of
from dumpd.agent.runtime.module_state import ModuleTensor, scale_of, stored_tensors_of
from dumpd.agent.runtime.sites import Site
from dumpd.agent.runtime.torch_private_dispatch import local_part
from dumpd.agent.runtime.warning_log import describe
from dumpd.agent.staging import devices, snapshot
from dumpd.agent.staging.cuda import gate
from dumpd.agent.staging.cuda.streams import beside_the_model
from dumpd.agent.staging.fingerprints.blocks import ends_of, in_memory_order
from dumpd.agent.staging.fingerprints.sums import figures_of
from dumpd.agent.staging.snapshot import UncapturableError
from dumpd.store.format.fingerprints import Fingerprint, Fingerprints

_TIMEOUT_SECONDS = 60.0
"""How long the end of a live capture waits for the weights that are still unread."""
_EXIT_TIMEOUT_SECONDS = 1.0
"""How long it waits in a process that is exiting."""
_POLL_SECONDS = 0.05
_END_ELEMENTS = 64
_CHANGED = "it changed during the capture"


class Fingerprinter:
    """Reads each weight once, on a thread of its own unless the model waits.

    Tensors are looked up each time and never held, so that a weight which the model replaces is freed.
    """

    def __init__(self, root: Site, sites: list[Site], *, model_waits: bool, keeps_buffers: bool) -> None:
        self._sites = sites
        self._root: Site | None = root
        self._model_waits, self._keeps_buffers = model_waits, keeps_buffers
        self._versions: dict[str, Hashable] = {}
        self._samples: dict[str, Hashable] = {}
        self._taken: dict[str, Fingerprint] = {}
        self._has_autograd = self._is_cancelled = False
        self._serving_thread: threading.Thread | None = None
        self._began = threading.Event()
        self._deadline: float | None = None
        """When the writer stops waiting for a CUDA graph's capture to end."""
        self._thread = None if model_waits else threading.Thread(target=self._run, name="dumpd-weights", daemon=True)
        if self._thread is not None:
            # The state is noted before any step is captured, since the reading may not begin until the last has run.
            self._mark(may_use_devices=False)
            self._thread.start()

    def begin(self) -> None:
        """Starts the reading. The serving thread calls it as each captured step begins."""
        if not self._began.is_set():
            self._has_autograd = torch.is_grad_enabled()
            self._began.set()
            if self._model_waits:
                self._serving_thread = threading.current_thread()
                self._take()

    def result(self, process_is_exiting: threading.Event) -> Fingerprints:
        """Waits for the reading, and gives its result. The writer's thread calls it once the capture is over."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self._thread and self._thread.is_alive() and self._began.is_set() and time.monotonic() < deadline:
            if process_is_exiting.is_set():
                deadline = min(deadline, time.monotonic() + _EXIT_TIMEOUT_SECONDS)
            self._thread.join(_POLL_SECONDS)
        # The thread that ends `record` may be the very one that captures the graph.
        self._deadline = 0.0 if self._model_waits or process_is_exiting.is_set() else deadline
        self._is_cancelled = True
        return self._settled()

    def close(self) -> None:
        """Lets go of the model."""
        self._is_cancelled = True
        self._began.set()
        if self._thread is not None:
            self._thread.join(_EXIT_TIMEOUT_SECONDS)
        self._sites, self._root, self._taken, self._samples, self._versions = [], None, {}, {}, {}

    def _run(self) -> None:
        # An idle engine may have unmapped its device's memory, so the reading waits until a step runs.
        self._began.wait()
        if not self._is_cancelled:
            self._take()

    def _take(self) -> None:
        self._mark(may_use_devices=True)
        shared: dict[Hashable, Fingerprint] = {}
        for site, held in self._tensors():
            if self._is_cancelled:
                return
            self._taken[site.prefix + held.key] = self._fingerprint(site, held, shared)

    def _settled(self) -> Fingerprints:
        weights, has_gradients = [], False
        for site, held in self._tensors():
            name = site.prefix + held.key
            with contextlib.suppress(Exception), torch_private.unobserved():
                has_gradients |= not held.is_buffer and held.tensor.is_leaf and held.tensor.grad is not None
            if (taken := self._taken.get(name)) is None:
                taken = replace(_outline(site, held), unread="the capture ended before it was read")
            weights.append(taken if taken.unread else self._checked(site, held, taken))
        is_training = self._has_autograd and (has_gradients or bool(self._root and self._root.module.training))
        return Fingerprints(weights, self._model_waits, is_training)

    def _checked(self, site: Site, held: ModuleTensor, taken: Fingerprint) -> Fingerprint:
        # A weight that was read while the model waited is what the first step used, even if it changed later. A buffer
        # that changes is state, and says nothing of the model.
        is_true = self._model_waits and not held.is_buffer
        try:
            if not self._has_changed(site.prefix + held.key, held):
                return taken
        except gate.GraphCaptureError as error:
            return taken if is_true else replace(_outline(site, held), unread=str(error))
        return replace(taken if is_true else replace(_outline(site, held), unread=_CHANGED), changed=True)

    def _tensors(self) -> Iterator[tuple[Site, ModuleTensor]]:
        return ((site, held) for site in self._sites for held in stored_tensors_of(site.module))

    def _fingerprint(self, site: Site, held: ModuleTensor, shared: dict[Hashable, Fingerprint]) -> Fingerprint:
        outline = _outline(site, held)
        try:
            with self._reading(held) as tensor:
                scale = scale_of(held, site.module)
                memory = tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()
                if scale is None and (tied := shared.get((id(held.tensor), memory))):
                    return replace(tied, module=outline.module, key=outline.key, is_buffer=outline.is_buffer)
                figures = figures_of(tensor, self._readable(scale.tensor) if scale else None)
                figures["scale"] = scale.key if scale and figures.get("scale") else None
                shared[id(held.tensor), memory] = found = replace(outline, shape=tuple(tensor.shape), **figures)
                return found
        except Exception as error:
            reason = str(error) if isinstance(error, UncapturableError) else f"reading it failed with {describe(error)}"
            return replace(outline, unread=reason)

    def _mark(self, *, may_use_devices: bool) -> None:
        """Notes each tensor's version and a sample of it, to detect a later change. The earliest note stands."""
        for site, held in self._tensors():
            name = site.prefix + held.key
            self._versions.setdefault(name, _version(held.tensor))
            if name not in self._samples and (may_use_devices or _is_quick_to_sample(held)):
                with contextlib.suppress(gate.GraphCaptureError):
                    self._samples[name] = self._sample(held)

    def _has_changed(self, name: str, held: ModuleTensor) -> bool:
        return self._versions.get(name) != _version(held.tensor) or self._samples.get(name) != self._sample(held)

    def _sample(self, held: ModuleTensor) -> Hashable:
        """Reads a few values, since writes through `data` and by custom kernels do not change the version."""
        try:
            with self._reading(held) as tensor:
                if held.is_buffer and not held.is_packed:
                    return hash(figures_of(tensor, None)["data"])
                return ends_of(in_memory_order(tensor)[0], _END_ELEMENTS)
        except gate.GraphCaptureError:
            raise
        except Exception:
            return None

    @contextlib.contextmanager
    def _reading(self, held: ModuleTensor) -> Iterator[Tensor]:
        if held.is_buffer and not self._keeps_buffers:
            raise UncapturableError("a buffer may hold something of another request")
        with torch_private.unobserved():
            if held.may_be_a_cache:
                raise UncapturableError("a buffer of this many dimensions may be a cache")
            local = local_part(held.tensor)
            is_beside = local.is_cuda and threading.current_thread() is not self._serving_thread
            with self._beside_the_model(local.device) if is_beside else contextlib.nullcontext():
                yield self._readable(local)

    @contextlib.contextmanager
    def _beside_the_model(self, device: torch.device) -> Iterator[None]:
        deadline = time.monotonic() + _TIMEOUT_SECONDS if self._deadline is None else self._deadline
        with gate.held(deadline), beside_the_model(device, "weights"):
            yield

    def _readable(self, tensor: Tensor) -> Tensor:
        tensor = local_part(tensor)
        if torch.nn.parameter.is_lazy(tensor):
            raise UncapturableError("it has no values yet")
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            raise UncapturableError("it is not a plain dense tensor")
        devices.check_capturable(tensor, may_wait=self._model_waits)
        # Detaching gives a view of our own, so that assigning to the weight's `data` cannot free the memory in use.
        return snapshot.as_real_numbers(snapshot.as_dense(tensor.detach()))


def _outline(site: Site, held: ModuleTensor) -> Fingerprint:
    fields: dict[str, Any] = {"dtype": "", "is_buffer": held.is_buffer, "is_computed": held.is_computed}
    with contextlib.suppress(Exception), torch_private.unobserved():
        fields["dtype"] = snapshot.dtype_name(held.tensor.dtype)
        if torch_private.is_dtensor(held.tensor):
            fields["placements"] = placements_of(held.tensor)
    return Fingerprint(site.info.path, held.key, shape=held.shape, **fields)


def _version(tensor: Tensor) -> Hashable:
    with contextlib.suppress(Exception):
        return id(tensor), torch_private.version_of(tensor), torch_private.version_of(local_part(tensor))
    return None


def _is_quick_to_sample(held: ModuleTensor) -> bool:
    """Whether sampling it is too quick to hold up the arming."""
    with contextlib.suppress(Exception), torch_private.unobserved():
        return held.tensor.is_cpu and (not held.is_buffer or held.tensor.numel() <= 2**20)
    return False
