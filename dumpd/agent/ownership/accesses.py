"""Which of its arguments an operator reads, and which it writes over."""

import enum
import functools
from typing import Any, NamedTuple

from torch import Tensor

from dumpd.agent.ownership.call import tensors_in
from dumpd.agent.runtime import torch_private_dispatch as dispatch


class Kind(enum.Enum):
    """What an operator does with its first argument."""

    READS = enum.auto()
    IGNORES = enum.auto()
    """It takes only the shape, or replaces every value."""
    ALLOCATES = enum.auto()
    RESIZES = enum.auto()
    PUTS = enum.auto()
    """It replaces the values that an index or a mask names."""
    KERNEL = enum.auto()
    """It is not torch's own, so it may do anything with any argument."""


_NAMES = {
    Kind.ALLOCATES: "empty empty_like empty_strided empty_permuted new_empty new_empty_strided",
    Kind.RESIZES: "resize resize_as",
    Kind.PUTS: "index_put _index_put_impl index_copy index_fill scatter masked_fill masked_scatter",
    Kind.IGNORES: """copy fill zero _foreach_copy _foreach_zero new_zeros new_ones new_full zeros_like ones_like
        full_like rand_like randn_like randint_like""",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_DRAWS = ("uniform_", "normal_", "random_", "bernoulli_", "exponential_", "geometric_", "cauchy_", "log_normal_")
_RECEIVES = ("c10d::recv_", "c10d::recv_any_source_", "c10d::broadcast_")
_TOUCH_NO_VALUES = ("aten::set_", "aten::record_stream", "aten::is_pinned", "prim::", "profiler::")


class Access(NamedTuple):
    """What one call is about to do with memory."""

    name: str
    kind: Kind
    named: dict[str, Any]
    read: list[Tensor]
    replaced: list[Tensor]
    changed: list[Tensor]
    """All that it writes to, whether or not the old values count."""
    first: Tensor | None
    bytes_before: int
    """The size of the first argument's storage, if it is resized."""

    @property
    def is_padding(self) -> bool:
        """Whether it writes one number all over a view."""
        is_copy = self.name == "copy_" and not getattr(self.named.get("src"), "ndim", 0)
        return is_copy or self.name in ("fill_", "zero_")

    def reads(self, tensor: Tensor) -> bool:
        return any(tensor is each for each in self.read)


def access_of(func: Any, args: Any, kwargs: dict[str, Any]) -> Access | None:
    """None for an operator that touches no values."""
    if (known := _describe(func)) is None:
        return None
    (name, kind), named = known, dispatch.arguments_with_defaults(func, args, kwargs)
    if kind is Kind.PUTS and (named.get("accumulate") or named.get("reduce")):
        kind = Kind.READS
    elif kind is Kind.READS and named.get("beta") == 0 and ("mm" in name or "mv" in name):
        kind = Kind.IGNORES
    written = dispatch.written_arguments(func)
    changed = list(tensors_in([named.get(each) for each in written]))
    outs = list(tensors_in([kwargs.get(each) for each in written]))
    read = list(
        tensors_in([args[kind not in (Kind.READS, Kind.KERNEL) :], [kwargs[it] for it in kwargs.keys() - written]])
    )
    if kind is Kind.ALLOCATES or kind is Kind.RESIZES:
        read, outs = [], []
    elif dispatch.operator_name(func) in _RECEIVES:
        kind, read, changed = Kind.IGNORES, [], read
    elif dispatch.operator_name(func).startswith("c10d::"):  # A collective replaces all of its outputs.
        kind, read = Kind.IGNORES, [each for each in read if not any(each is output for output in changed)]
    first = args[0] if args and isinstance(args[0], Tensor) else None
    is_sized = kind is Kind.RESIZES and first is not None and dispatch.has_plain_storage(first)
    size = args[0].untyped_storage().nbytes() if is_sized else 0
    return Access(name, kind, named, read, changed if kind is Kind.IGNORES else outs, changed, first, size)


@functools.lru_cache(maxsize=4096)
def _describe(func: Any) -> tuple[str, Kind] | None:
    namespace, _, name = (whole := dispatch.operator_name(func)).rpartition("::")
    if dispatch.only_makes_a_view(func) or whole.startswith(_TOUCH_NO_VALUES):
        return None
    if namespace != "aten":
        return name, Kind.KERNEL
    return name, Kind.IGNORES if name in _DRAWS else _KINDS.get(name.removesuffix("_"), Kind.READS)
