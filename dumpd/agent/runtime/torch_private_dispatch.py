"""The private torch APIs that following operators needs."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.torch_private_frames import never_compiled

_Key = torch._C.DispatchKey
_keys_of_the_call = torch._C._RestorePythonTLSSnapshot  # type: ignore[attr-defined]
_OWN_KERNELS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_CHANGED_BY_MODES = ("linalg_svdvals", "linalg_eigvalsh", "linalg_eigvals", "pinverse")
"""These operators give other results under any dispatch mode. The first three then expect a backward pass and also
compute vectors, which rounds differently. The last turns autocast off for its parts, which a mode cannot see."""

_registering = threading.Lock()

MODES_SPARE_COMPILED_CODE = hasattr(TorchDispatchMode, "ignore_compile_internals")
"""In earlier releases, code that meets a mode is compiled again."""


class QuietMode(TorchDispatchMode):
    """A dispatch mode that changes no result. Compiled code still runs compiled under it, and so rounds as before."""

    supports_higher_order_operators = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()  # type: ignore[no-untyped-call]
        cls.__torch_dispatch__ = never_compiled(cls.__torch_dispatch__)  # type: ignore[method-assign]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch's own way to keep a mode from being compiled imports Dynamo, which takes seconds."""
        return False

    def note_result(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Is told the result of an operator that had to run with the mode off. It must not raise."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def run_as_called(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator that has come to a mode, just as it would have run without."""
    with _as_at_the_call(func):
        return func(*args, **kwargs)


def run_in_parts(mode: TorchDispatchMode, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a composite operator so that `mode` sees the operators that it is made of."""
    push_mode(mode)
    try:
        # The first guard makes torch treat each part as a call of its own.
        as_called = _as_at_the_call(func)
        with _keys_of_the_call(), as_called:
            return func._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
    finally:
        remove_mode(mode)


@functools.lru_cache(maxsize=4096)
def has_parts(func: Any) -> bool:
    """Whether `run_in_parts` gives its usual result."""
    return _is_composite(func) and func.namespace == "aten" and func.__name__.partition(".")[0] not in _CHANGED_BY_MODES


def _is_composite(func: Any) -> bool:
    return _has_kernel(func, "CompositeImplicitAutograd") and not any(_has_kernel(func, key) for key in _OWN_KERNELS)


def _has_kernel(func: Any, key: str) -> bool:
    is_registered = hasattr(func, "_schema") and torch._C._dispatch_has_kernel(func.name())
    return is_registered and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), getattr(_Key, key))


@functools.lru_cache(maxsize=4096)
def _keys_for_its_parts(func: Any) -> Any:
    """Gives the dispatch keys that must be turned on again while a mode runs this operator.

    torch turns autocast, the bookkeeping of views and conjugation off around a mode, as if they had been applied. An
    operator that calls others still needs them. For example, a linear reaches the mode whole in inference mode, and
    picks another kernel if its transposed weight does not require a gradient.
    """
    undone = [key for key in ("AutocastCPU", "AutocastCUDA") if not _has_kernel(func, key)]
    if (func.namespace != "aten" or _is_composite(func)) and not _has_kernel(func, "ADInplaceOrView"):
        undone.append("ADInplaceOrView")
    if has_parts(func):  # Each part must reach the mode with a snapshot of its own call's keys.
        undone.append("PythonTLSSnapshot")
    keys = (torch._C.DispatchKeySet(getattr(_Key, key)) for key in (*undone, "Conjugate", "Negative", "ZeroTensor"))
    return functools.reduce(operator.or_, keys)


def _as_at_the_call(func: Any) -> Any:
    if not hasattr(func, "_schema"):
        return contextlib.nullcontext()
    try:
        with _keys_of_the_call():
            were_on = _keys_for_its_parts(func) - torch._C._dispatch_tls_local_exclude_set()
    except RuntimeError:  # The call came straight from Python, so the dispatcher has turned nothing off.
        return contextlib.nullcontext()
    excluded = torch._C._dispatch_tls_local_exclude_set() - were_on
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def prepare_modes() -> None:
    """Registers the kernels that hide some operators from modes."""
    # The agents of several models may be armed at the same moment, and torch warns of a second registration.
    with _registering:
        _register_kernels()


@functools.cache
def _register_kernels() -> object:
    """The cache keeps the library, which unregisters the kernels if it is freed."""
    library = torch.library.Library("aten", "IMPL")
    for name in _CHANGED_BY_MODES:
        for key in ("AutogradCPU", "AutogradCUDA"):
            library.impl(name, functools.partial(_hidden_from_modes, getattr(torch.ops.aten, name).default), key)
    return library


def _hidden_from_modes(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the operator with dumpd's modes off, and then tells them its result. Other modes are left as they are."""
    hidden: list[QuietMode] = []
    while (count := torch._C._len_torch_dispatch_stack()) and isinstance(
        top := torch._C._get_dispatch_stack_at(count - 1), QuietMode
    ):
        hidden.append(top)
        torch._C._pop_torch_dispatch_stack(None)
    try:
        result = func._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
        for mode in hidden:
            mode.note_result(func, args, kwargs, result)
        return result
    finally:
        for mode in reversed(hidden):
            push_mode(mode)


def push_mode(mode: TorchDispatchMode) -> None:
    """Enters a mode on this thread alone. `with mode` also sets process-wide flags, which two threads could leave
    set."""
    torch._C._push_on_torch_dispatch_stack(mode)


def remove_mode(mode: TorchDispatchMode) -> None:
    """Leaves a mode, and keeps any that the model has entered since."""
    later = []
    while torch._C._len_torch_dispatch_stack() and (top := torch._C._pop_torch_dispatch_stack(None)) is not mode:
        later.append(top)
    for other in reversed(later):
        push_mode(other)


@contextlib.contextmanager
def without_mode(mode: TorchDispatchMode) -> Iterator[None]:
    """Puts it back at its own depth. Whoever entered a mode after it will pop the top one, and must get their own."""
    stack = [torch._C._get_dispatch_stack_at(at) for at in range(torch._C._len_torch_dispatch_stack())]
    depth = next((at for at, each in enumerate(stack) if each is mode), None)
    if depth is not None:
        remove_mode(mode)
    try:
        yield
    finally:
        if depth is not None:
            later = [torch._C._pop_torch_dispatch_stack(None) for _ in stack[depth + 1 :]]
            for each in (mode, *reversed(later)):
                push_mode(each)


def is_entered(mode: TorchDispatchMode) -> bool:
    """A mode is off while an operator that has come to it runs."""
    return any(torch._C._get_dispatch_stack_at(at) is mode for at in range(torch._C._len_torch_dispatch_stack()))


def is_faking() -> bool:
    """Whether a fake-tensor mode is on, as when DTensor works out shapes."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@functools.lru_cache(maxsize=64)
def runs_local_operators(tensor_class: type) -> bool:
    return any(base.__name__ in ("DTensor", "AsyncCollectiveTensor") for base in tensor_class.__mro__)


def operator_name(func: Any) -> str:
    return str(func._schema.name if hasattr(func, "_schema") else f"higher_order::{func.name()}")


def arguments_by_name(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {each.name: value for each, value in zip(func._schema.arguments, args, strict=False)} | kwargs


def arguments_with_defaults(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return _defaults(func) | arguments_by_name(func, args, kwargs) if hasattr(func, "_schema") else {}


@functools.lru_cache(maxsize=4096)
def _defaults(func: Any) -> dict[str, Any]:
    return {each.name: each.default_value for each in func._schema.arguments if each.has_default_value()}


def argument_names(func: Any) -> set[str]:
    return {each.name for each in func._schema.arguments} if hasattr(func, "_schema") else set()


@functools.lru_cache(maxsize=4096)
def written_arguments(func: Any) -> tuple[str, ...]:
    """Names the arguments that the operator changes. c10d's operators do not declare theirs, so their names decide."""
    arguments = func._schema.arguments if hasattr(func, "_schema") else ()
    return tuple(
        each.name
        for each in arguments
        if (each.alias_info and each.alias_info.is_write) or (func.namespace == "c10d" and each.name.startswith("out"))
    )


def is_pointwise(func: Any) -> bool:
    """Whether this overload, or one with the same arguments, is tagged as pointwise.

    Only some overloads carry the tag, and `max` has both a pointwise overload and a reduction.
    """
    if not hasattr(func, "_schema"):
        return False
    packet = getattr(torch.ops.aten, func.overloadpacket.__name__.removesuffix("_"), func.overloadpacket)
    overloads = (getattr(packet, name) for name in packet.overloads())
    alike = (each for each in overloads if argument_names(each) - {"out"} == argument_names(func) - {"out"})
    return any(torch.Tag.pointwise in each.tags for each in (func, *alike))


@functools.lru_cache(maxsize=4096)
def only_makes_a_view(func: Any) -> bool:
    if not hasattr(func, "_schema"):
        return False
    changes_strides = torch.Tag.inplace_view in func.tags and not func.__name__.startswith(("set_", "resize"))
    return changes_strides or (func.is_view and not _is_composite(func))


def process_group_of(arguments: dict[str, Any]) -> tuple[str, tuple[int, ...]]:
    """Gives the name and the ranks of a collective's process group."""
    group = arguments.get("process_group", arguments.get("group_name"))
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type,attr-defined]
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    return str(group.group_name), tuple(dist.distributed_c10d._world.pg_group_ranks.get(group, ()))  # type: ignore[union-attr,arg-type]


def completion_of(result: Any) -> Callable[[], bool]:
    """Gives a function that tells whether a c10d operator is done.

    A back end that ran it on the model's own stream returns no work, and it then counts as done.
    """
    boxed = result[-1] if isinstance(result, tuple) else result
    work = dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None
    return (lambda: True) if work is None else work.is_completed


def local_part(tensor: Tensor) -> Tensor:
    return torch_private.local_tensor(tensor) if torch_private.is_dtensor(tensor) else tensor


def storage_address(tensor: Tensor) -> int:
    local = local_part(tensor)
    return int(local.untyped_storage()._cdata) if has_plain_storage(local) else id(local)


def has_plain_storage(tensor: Tensor) -> bool:
    is_wrapped = torch_private.has_own_dispatch(tensor) or not torch._C._has_storage(tensor)
    return tensor.layout is torch.strided and not (is_wrapped or tensor.is_nested)


def are_plain(types: Any, args: Any) -> bool:
    """Whether all arguments are ordinary tensors. Others may have kernels of their own for a composite operator."""
    return not types and all(has_plain_storage(each) and not each.is_quantized for each in args if type(each) is Tensor)


def pin_address(tensor: Tensor) -> StorageWeakRef:
    """Gives an object that keeps any other storage from getting this one's `storage_address`.

    The memory itself is freed as usual.
    """
    return StorageWeakRef(tensor.untyped_storage())


def memory_behind(pin: Any) -> int | None:
    """Gives the address of a pinned storage's bytes, unless it has been freed."""
    storage = torch.UntypedStorage._new_with_weak_ptr(pin.cdata)
    return None if storage is None else int(storage.data_ptr())


def is_freed(pin: Any) -> bool:
    return bool(pin.expired())
