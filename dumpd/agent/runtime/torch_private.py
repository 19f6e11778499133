"""The private torch APIs that the agent uses. Those for autograd and for operators have files of their own."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
import torch._guards
from torch import Tensor, nn

# `Module.__call__` runs this attribute when it is set. Unlike a forward hook it costs one plain call, is left out
# of copies and pickles, and does not push nn.TransformerEncoderLayer off its fused path, which rounds differently.
CALL_ATTRIBUTE = "_compiled_call_impl"

# nn.DataParallel makes its copies with this method.
REPLICATE_METHOD = "_replicate_for_data_parallel"

# This maps a wrapper's class name to the attribute that holds the wrapped module.
_WRAPPERS = {
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "Float16Module": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "OptimizedModule": "_orig_mod",
}


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """Gives what `Module.__call__` runs when `CALL_ATTRIBUTE` is not set."""
    return module._call_impl


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, child) for name, child in list(module._modules.items()) if child is not None]


def own_tensors(module: nn.Module) -> list[list[tuple[str, Tensor]]]:
    """Lists the parameters, and then the buffers. It avoids the public methods, which a module may override."""
    kinds = (module._parameters, module._buffers)
    return [[(name, each) for name, each in list(kind.items()) if isinstance(each, Tensor)] for kind in kinds]


def inner_tensors(tensor: Any) -> dict[str, Tensor]:
    """What a subclass that wraps other tensors is made of."""
    names = tensor.__tensor_flatten__()[0] if hasattr(type(tensor), "__tensor_flatten__") else ()
    return {name: each for name in names if isinstance(each := getattr(tensor, name), Tensor)}


def own_parameter(module: nn.Module, name: str) -> Tensor | None:
    return module._parameters.get(name)


def hooks_of(module: nn.Module) -> tuple[list[object], list[object]]:
    """Those that run before its `forward`, and those that run after it."""
    return list(module._forward_pre_hooks.values()), list(module._forward_hooks.values())


def has_hooks(module: nn.Module) -> tuple[bool, bool]:
    """Whether a hook may change its input, and whether one may change its output."""
    return bool(module._forward_pre_hooks), bool(module._forward_hooks)


def is_call_skipped_by_dynamo(module: nn.Module) -> bool:
    """Whether Dynamo goes straight to its class's `forward`, and so has no guard on `CALL_ATTRIBUTE`."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    if any(getattr(module, kind) or getattr(nn.modules.module, f"_global{kind}") for kind in kinds):
        return False
    is_replaced = any(map(vars(module).get, ("forward", CALL_ATTRIBUTE)))
    return not is_replaced and type(module).__call__ is nn.Module.__call__


def is_its_call(module: nn.Module, function: object) -> bool:
    """Whether it is `module.__call__`, or what `module.compile()` compiles."""
    return type(function) is MethodType and function in (module._wrapped_call_impl, module._call_impl)


def is_left_out_of_checkpoints(module: nn.Module, buffer: str) -> bool:
    return buffer in vars(module).get("_non_persistent_buffers_set", ())


def version_of(tensor: Tensor) -> int | None:
    """Counts the tensor's changes in place. A tensor that was made in inference mode keeps no count."""
    with torch._C.DisableTorchFunction():
        return None if tensor.is_inference() else tensor._version


STORAGE_ADDRESS: Callable[[Any], int] = torch._C.StorageBase.data_ptr  # type: ignore[attr-defined]
STORAGE_SIZE: Callable[[Any], int] = torch._C.StorageBase.nbytes  # type: ignore[attr-defined]
"""These two are the C methods behind a storage's `data_ptr` and `nbytes`, so calling them runs no Python."""


def wrapped_module(module: nn.Module) -> nn.Module | None:
    for base in type(module).__mro__:
        if base.__name__ in _WRAPPERS:
            return module._modules.get(_WRAPPERS[base.__name__])
    return None


def unwrapped(module: nn.Module) -> nn.Module:
    return module if (wrapped := wrapped_module(module)) is None else unwrapped(wrapped)


def is_compiled(module: nn.Module) -> bool:
    """Whether the module's children run inside a compiled graph, where hooks are not called."""
    entries = (inspect.getattr_static(type(module), "forward"), *map(vars(module).get, ("forward", CALL_ATTRIBUTE)))
    is_wrapper = any(base.__name__ == "OptimizedModule" for base in type(module).__mro__)
    return is_wrapper or any(_is_compiled_function(function) for function in entries)


def _is_compiled_function(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(function, "_torchdynamo_disable", False)


def has_compiled_anything() -> bool:
    """Whether `torch.compile` has been called in this process, even if its result has not run yet."""
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    return any(backends.values()) or bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


def is_dynamo_at_work() -> bool:
    """Whether Dynamo is compiling on this thread. Unlike `is_dynamo_compiling`, it works in code that is not traced."""
    return torch._guards.CompileContext.try_get() is not None


def force_eager() -> Callable[[], None] | None:
    """Makes compiled functions run eagerly, and returns a function that undoes this, or None if Dynamo is not loaded.

    The stance "force_eager" does the same, but a function with fullgraph=True raises if the stance ends while it runs.
    """
    frames: Any = sys.modules.get("torch._dynamo.eval_frame")
    if (choose := getattr(frames, "_callback_from_stance", None)) is None:
        return None
    count = getattr(frames, "set_fullgraph_compiled_frame_count", None)

    def choose_none(callback: object) -> None:
        if callback and count is not None and count(-1) >= 0:
            count(1)  # Otherwise a function with fullgraph=True would raise that it found nothing to compile.

    vars(choose_none)["forces_eager"] = True
    frames._callback_from_stance = choose_none
    return lambda: setattr(frames, "_callback_from_stance", choose)


def is_in_compiled_region() -> bool:
    """Whether this thread is between two graphs of a compiled function, where Dynamo compiles whatever is called."""
    return bool(getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", bool)())


def define_ordered_operator(namespace: str, schema: str, run: Callable[..., None]) -> torch.library.Library:
    """Defines an operator with no result. It is declared to have an effect, or a compiler would move or remove it."""
    from torch._higher_order_ops import effects

    library, name = torch.library.Library(namespace, "FRAGMENT"), schema.partition("(")[0]
    library.define(schema, tags=[tag] if (tag := getattr(torch.Tag, "cudagraph_unsafe", None)) else [])
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{namespace}::{name}", lambda *_: None, lib=library)
    effects._register_effectful_op(getattr(getattr(torch.ops, namespace), name).default, effects._EffectType.ORDERED)
    return library


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides the agent's own operators from autograd and from the model's modes, which may count or replay them."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def _is_exporting_in_torch_2_6() -> bool:
    """torch 2.6 has no `is_exporting`. In that release, only an export sets this flag."""
    return torch.compiler._is_compiling_flag


without_overrides = torch._C.DisableTorchFunction
"""This part of `unobserved` is enough for code that only asks for shapes."""
is_any_autocast_on: Callable[[], bool] = torch._C._is_any_autocast_enabled
is_function_mode_on: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
is_tracing: Callable[[], bool] = torch._C._is_tracing
"""This is what `torch.jit.is_tracing` asks, without its two Python calls."""
is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", _is_exporting_in_torch_2_6)


def autocast_dtype() -> torch.dtype | None:
    if not is_any_autocast_on():
        return None
    return next((torch.get_autocast_dtype(each) for each in ("cuda", "cpu") if torch.is_autocast_enabled(each)), None)


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether the tensor is of a subclass with its own `__torch_dispatch__`, which may hold no memory of its own."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_in_a_transform(value: object) -> bool:
    """Whether it is a tensor that torch.func has wrapped, for `vmap` or `grad`. The wrapper has no memory."""
    functorch: Any = torch._C._functorch
    is_tensor = issubclass(type(value), Tensor)
    return is_tensor and (functorch.is_functorch_wrapped_tensor(value) or functorch.is_legacy_batchedtensor(value))


def _loaded_class(module: str, name: str) -> Any:
    # A model that has not imported the class has no instance of it, and importing it costs a second.
    return getattr(sys.modules.get(module), name, ())


def is_dtensor(tensor: object) -> bool:
    return isinstance(tensor, _loaded_class("torch.distributed.tensor", "DTensor"))


def local_tensor(dtensor: Any) -> Tensor:
    """Gives this rank's part of a DTensor. Unlike `to_local`, it adds nothing to the autograd graph."""
    local: Tensor = dtensor._local_tensor
    return local


def collective_class() -> Any:
    return _loaded_class("torch.distributed._functional_collectives", "AsyncCollectiveTensor")


# Every use of an AsyncCollectiveTensor's value goes through one of these methods.
COLLECTIVE_WAIT_METHODS = ("trigger_wait", "wait")

# Earlier releases keep pending collectives per thread, so a wait elsewhere may return before the data is there.
ANY_THREAD_CAN_WAIT = torch.__version__ >= "2.13"


def collective_state(collective: Any) -> tuple[Tensor, bool]:
    """Gives the buffer that the collective fills, and whether it is known to be filled."""
    return collective.elem, collective.completed


def wait_for_collective(buffer: Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor(buffer)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
