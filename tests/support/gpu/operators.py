"""Sends torch's operators to the simulated device. A tensor is on that device if its memory is."""

import contextlib

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dumpd.agent.runtime import torch_private_dispatch as dispatch
from tests.support.gpu.memory import NO_POOL, on_storage, span_of
from tests.support.gpu.timeline import Access

_without_modes = torch._C._DisableTorchDispatch
_aten = torch.ops.aten


class DeviceMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, timeline):
        super().__init__()
        self._timeline = timeline

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def is_on_device(self, tensor):
        with torch._C.DisableTorchFunction():
            if not dispatch.has_plain_storage(tensor) or tensor.is_meta:
                return False
            storage = tensor.untyped_storage()
            return not storage.nbytes() or self._timeline.memory.holds(storage.data_ptr())

    @contextlib.contextmanager
    def alone(self):
        """Hides operators from every mode but this one, since nothing can be hidden from a device."""
        hidden = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
        dispatch.push_mode(self)
        try:
            yield
        finally:
            dispatch.remove_mode(self)
            for mode in reversed(hidden):
                dispatch.push_mode(mode)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = _tensors((args, kwargs))
        if kwargs.get("pin_memory"):
            self._timeline.check_beside_capture("pinned memory")
            return func(*args, **kwargs | {"pin_memory": False})
        if types or dispatch.is_faking() or (given and not any(map(self.is_on_device, given))):
            return dispatch.run_as_called(func, args, kwargs)
        if func is _aten.copy_.default and not self.is_on_device(args[0]):
            return self._to_host(*args, **kwargs)
        named = dispatch.arguments_by_name(func, args, kwargs)
        written = _tensors([named.get(name) for name in dispatch.written_arguments(func)])
        if torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        return self.launch(
            str(func), lambda *args, **kwargs: dispatch.run_as_called(func, args, kwargs), args, kwargs, written
        )

    def launch(self, name, kernel, args, kwargs, written):
        """Runs a kernel that changes only `written`, and moves what it makes into the device's memory."""
        timeline, stream = self._timeline, self._timeline.stream
        with _without_modes():
            for tensor in written if stream.capture else ():
                self._undo_later(stream.capture, timeline.memory.alias(tensor), tensor.detach().clone())
        result = kernel(*args, **kwargs)
        with _without_modes(), timeline.lock:
            given = [each for each in _tensors((args, kwargs)) if each.numel()]
            old = {each.untyped_storage().data_ptr() for each in given}
            fresh = [each for each in _made(result) if each.untyped_storage().data_ptr() not in old]
            homes = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in fresh}
            homes = {address: self._move(storage, name) for address, storage in homes.items()}
            places = [homes.get(each.untyped_storage().data_ptr()) for each in _made(result)]
            spans = [place and (place.data_ptr(), place.nbytes()) for place in places]
            moved = {id(each): on_storage(homes[each.untyped_storage().data_ptr()], each) for each in fresh}
            accesses = [Access(*span_of(each), False) for each in given if self.is_on_device(each)]
            accesses += [Access(*span_of(each), True) for each in written if each.numel() and self.is_on_device(each)]
            accesses += [Access(start, start + size, True) for start, size in filter(None, spans)]
            is_work = (written or fresh) and "empty" not in name
            if is_work and stream.capture is not None:
                self._record(stream, name, kernel, (args, kwargs), spans, accesses)
                for each in moved.values():
                    if each.is_floating_point():
                        self._undo_later(stream.capture, timeline.memory.alias(each), torch.full_like(each, torch.nan))
            elif is_work:
                timeline.queue(name, accesses)
        if isinstance(result, bool | int | float) and accesses and "is_" not in name and "sym_" not in name:
            self.read(*given)
        return tree_map_only(Tensor, lambda each: moved.get(id(each), each), result) if moved else result

    def read(self, *tensors):
        """As the host does when it asks for a value."""
        if accesses := [Access(*span_of(each), False) for each in tensors if each.numel() and self.is_on_device(each)]:
            self._timeline.queue("a read by the host", accesses)
            self._timeline.stream.synchronize()

    def _move(self, storage, name):
        stream = self._timeline.stream
        home = self._timeline.memory.allocate(
            storage.nbytes(), stream, stream.capture.pool if stream.capture else NO_POOL
        )
        if "empty" not in name:
            _bytes_of(home).copy_(_bytes_of(storage))
        return home

    def _to_host(self, target, source, non_blocking=False):
        if not non_blocking:
            self.read(source)
            return target.copy_(source)
        if self._timeline.stream.capture is not None:
            self._timeline.faults.append("a transfer to the host went into a graph")
        destination, on_its_way = target.detach().numpy(), source.detach().clone().numpy()
        arrive = lambda: destination.__setitem__(..., on_its_way)  # noqa: E731
        self._timeline.queue("a transfer to the host", [Access(*span_of(source), False)], arrive)
        return target

    def _record(self, stream, name, kernel, arguments, spans, accesses):
        memory = self._timeline.memory
        is_aliased = lambda each: each.numel() and self.is_on_device(each)  # noqa: E731
        args, kwargs = tree_map_only(Tensor, lambda each: memory.alias(each) if is_aliased(each) else each, arguments)

        def run():
            with _without_modes(), torch.inference_mode():
                for made, span in zip(_made(kernel(*args, **kwargs)), spans, strict=True):
                    if span:
                        memory.bytes_at(*span)[:] = _bytes_of(made.untyped_storage()).numpy()

        stream.frontier = (stream.capture.add(name, run, accesses, stream.frontier),)

    @staticmethod
    def _undo_later(capture, alias, value):
        def undo():
            with _without_modes(), torch.inference_mode():
                alias.copy_(value)

        capture.undo.append(undo)


def _tensors(value):
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


def _made(result):
    return [each for each in _tensors(result) if dispatch.has_plain_storage(each) and each.numel() and not each.is_meta]


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)
