"""Plans for putting a tensor together from its shards, and their execution. A plan is made from metadata alone."""

import math
from collections.abc import Callable, Hashable, Mapping

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dumpd.store.format.dtypes import BFLOAT16_BITS, Array, is_exact
from dumpd.store.readers.interface import Stored

SHARED = -1
"""In `owners`: an element to which several ranks contribute."""

Shape = tuple[int, ...]
Slices = tuple[tuple[int, int, int], ...]
"""Runs of (part, start, stop), in the order in which they make the whole."""


class Join(Struct, frozen=True, eq=False, gc=False):
    """Concatenates its parts along one dimension."""

    parts: tuple["Plan", ...]
    dim: int
    slices: Slices | None = None
    """None for each part whole, in turn."""


class Sum(Struct, frozen=True, eq=False, gc=False):
    """Adds up partial sums."""

    parts: tuple["Plan", ...]


class Arrange(Struct, frozen=True, eq=False, gc=False):
    """Transposes its part, and then reshapes it."""

    part: "Plan"
    shape: Shape
    order: Shape | None = None


class PickRows(Struct, frozen=True, eq=False, gc=False):
    """Picks some tokens' rows from its part. They become the first dimension, in place of those that indexed them."""

    part: "Plan"
    picks: Mapping[int, Array]
    keys: Array | None = None
    """For a matrix of attention: what each token takes of the dimension `key_dim`, or one row for all tokens."""
    key_dim: int = 0

    @property
    def key_axis(self) -> int:
        """Where `key_dim` lies in the result."""
        return 1 + self.key_dim - sum(dim < self.key_dim for dim in self.picks)


class AsPositions(Struct, frozen=True, eq=False, gc=False):
    """Turns indices of keys in a padded row into positions in the sequence, and those out of sight into -1."""

    part: "Plan"
    origins: Array
    """For each row, the index of its sequence's first key."""
    positions: Array


Plan = Stored | Join | Sum | Arrange | PickRows | AsPositions
_Read = Callable[[Stored], Array]
_Add = Callable[[list[Array]], Array]


def shape_of(plan: Plan) -> Shape:
    if isinstance(plan, Stored):
        return plan.entry.shape
    if isinstance(plan, Arrange):
        return plan.shape
    if isinstance(plan, AsPositions):
        return shape_of(plan.part)
    if isinstance(plan, PickRows):
        rest = [size for dim, size in enumerate(shape_of(plan.part)) if dim not in plan.picks]
        if plan.keys is not None:
            rest[plan.key_axis - 1] = plan.keys.shape[1]
        return (len(next(iter(plan.picks.values()))), *rest)
    shape = list(shape_of(plan.parts[0]))
    if isinstance(plan, Join):
        widths = (shape_of(part)[plan.dim] for part in plan.parts)
        shape[plan.dim] = sum(widths if plan.slices is None else (stop - start for _, start, stop in plan.slices))
    return tuple(shape)


def shards_of(plan: Plan) -> list[Stored]:
    if isinstance(plan, Stored):
        return [plan]
    if not isinstance(plan, (Join, Sum)):
        return shards_of(plan.part)
    return _as_shards(plan.parts) or [shard for part in plan.parts for shard in shards_of(part)]


def _as_shards(parts: tuple[Plan, ...]) -> list[Stored]:
    """The parts if all are shards, as those of a long stack of steps are, and else nothing."""
    shards = [part for part in parts if type(part) is Stored]
    return shards if len(shards) == len(parts) else []


def first_shard(plan: Plan) -> Stored:
    while not isinstance(plan, Stored):
        plan = plan.parts[0] if isinstance(plan, (Join, Sum)) else plan.part
    return plan


def over_shards(plan: Plan, shards: Mapping[Stored, Stored]) -> Plan:
    """The same plan, with each shard replaced by the one that `shards` gives for it."""
    if isinstance(plan, Stored):
        return shards[plan]
    if isinstance(plan, (Join, Sum)):
        parts = [shards[it] if type(it) is Stored else over_shards(it, shards) for it in plan.parts]
        return replace(plan, parts=tuple(parts))
    return replace(plan, part=over_shards(plan.part, shards))


def content_of(plan: Plan) -> Hashable:
    """A key that is equal for two plans of one form whose shards are equal bit for bit."""
    if isinstance(plan, Stored):
        return plan.entry.checksum, plan.entry.dtype, plan.entry.shape
    if isinstance(plan, (Join, Sum)):
        return tuple(map(content_of, plan.parts)), plan.slices if isinstance(plan, Join) else None
    return content_of(plan.part)


def are_identical(left: Plan, right: Plan) -> bool:
    """Whether they do the same with shards of the same checksums, and so give the same bits."""
    if isinstance(left, Stored) and isinstance(right, Stored):
        return left.entry.checksum is not None and content_of(left) == content_of(right)
    if isinstance(left, Arrange) and isinstance(right, Arrange):
        return (left.shape, left.order) == (right.shape, right.order) and are_identical(left.part, right.part)
    if isinstance(left, Join) and isinstance(right, Join):
        is_same_form = (left.dim, left.slices, len(left.parts)) == (right.dim, right.slices, len(right.parts))
        return is_same_form and all(map(are_identical, left.parts, right.parts))
    return False


def addends(plan: Plan) -> list[Plan]:
    """Splits a plan that has a sum into one plan for each of the sum's parts."""
    if isinstance(plan, Stored | Sum):
        return [plan] if isinstance(plan, Stored) else list(plan.parts)
    if isinstance(plan, Join):
        options = [addends(part) for part in plan.parts]
        count = max(map(len, options))
        return [replace(plan, parts=tuple(each[at % len(each)] for each in options)) for at in range(count)]
    return [replace(plan, part=part) for part in addends(plan.part)]


def assemble(plan: Plan) -> Array:
    """Reads the plan's shards, and returns the whole tensor."""
    return plan.array() if isinstance(plan, Stored) else _run(plan, Stored.array, _add_wide)


def assemble_to_measure(plan: Plan) -> Array:
    """Like `assemble`, but a plan that only moves bfloat16 values gives `BFLOAT16_BITS`, which needs no ml_dtypes."""
    return _run(plan, _bits, _add_wide).view(BFLOAT16_BITS) if _only_moves_bfloat16(plan) else assemble(plan)


def _only_moves_bfloat16(plan: Plan) -> bool:
    if isinstance(plan, Stored):
        return plan.entry.dtype == "bfloat16"
    if isinstance(plan, Join):
        if shards := _as_shards(plan.parts):
            return {shard.entry.dtype for shard in shards} == {"bfloat16"}
        return all(map(_only_moves_bfloat16, plan.parts))
    return not isinstance(plan, Sum) and _only_moves_bfloat16(plan.part)


def _bits(shard: Stored) -> Array:
    return np.frombuffer(shard.file.payload(shard.entry), np.uint16).reshape(shard.entry.shape)


def owners(plan: Plan) -> Array:
    """The rank that held each element of the assembled tensor."""
    return _run(
        plan,
        lambda shard: np.broadcast_to(np.int32(shard.rank), shard.entry.shape),
        lambda parts: np.broadcast_to(np.int32(SHARED), parts[0].shape),
    )


def flat_indices(plan: Plan) -> Array:
    """Where each element of a plan over one shard lies in that shard."""
    return _run(plan, lambda shard: np.arange(math.prod(shard.entry.shape)).reshape(shard.entry.shape), _add_wide)


def joined(parts: list[Array], dim: int, slices: Slices | None) -> Array:
    if slices is not None:
        parts = [parts[part][(slice(None),) * dim + (slice(start, stop),)] for part, start, stop in slices]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, dim)


def _run(plan: Plan, read: _Read, add: _Add) -> Array:
    if isinstance(plan, Stored):
        return read(plan)
    if isinstance(plan, Arrange):
        array = _run(plan.part, read, add)
        return (array if plan.order is None else array.transpose(plan.order)).reshape(plan.shape)
    if isinstance(plan, AsPositions):
        indices = _run(plan.part, read, add)
        moved = indices.T - plan.origins
        return np.where((moved >= 0) & (moved <= plan.positions), moved, -1).T if read is Stored.array else indices
    if isinstance(plan, PickRows):
        rows = _picked(plan.part, plan.picks, read, add)
        if plan.keys is None:
            return rows
        shape = [len(plan.keys), *[1] * (rows.ndim - 1)]
        shape[plan.key_axis] = -1
        return np.take_along_axis(rows, plan.keys.reshape(shape), plan.key_axis)
    if (
        read is _bits
        and isinstance(plan, Join)
        and not (plan.dim or plan.slices)
        and (shards := _as_shards(plan.parts))
    ):
        data = b"".join([shard.file.payload(shard.entry) for shard in shards])
        return np.frombuffer(data, np.uint16).reshape(
            sum([it.entry.shape[0] for it in shards]), *shards[0].entry.shape[1:]
        )
    parts = [_run(part, read, add) for part in plan.parts]
    return joined(parts, plan.dim, plan.slices) if isinstance(plan, Join) else add(parts)


def _picked(plan: Plan, picks: Mapping[int, Array], read: _Read, add: _Add) -> Array:
    """Picks the rows from each shard, so that a long prefill is not assembled again for every decoded token."""
    if isinstance(plan, Sum):
        return add([_picked(part, picks, read, add) for part in plan.parts])
    if isinstance(plan, Join) and plan.dim not in picks:
        dim = 1 + plan.dim - sum(other < plan.dim for other in picks)
        return joined([_picked(part, picks, read, add) for part in plan.parts], dim, plan.slices)
    array = _run(plan, read, add)
    return array.transpose(*picks, *[dim for dim in range(array.ndim) if dim not in picks])[tuple(picks.values())]


def _add_wide(parts: list[Array]) -> Array:
    """Adds in 64 bits, so that the partial sums cannot overflow or round where the true sum does not."""
    total = parts[0].astype(np.int64 if is_exact(parts[0]) else complex if parts[0].dtype.kind == "c" else float)
    with np.errstate(all="ignore"):
        for part in parts[1:]:
            total += part.astype(total.dtype)
    return total
