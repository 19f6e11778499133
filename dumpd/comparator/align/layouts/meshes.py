"""Turns a side's `dims` and DTensor placements into folds, and infers the folds that they leave open."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from dumpd.comparator.align.layouts.folds import Fold, folded_shapes, groups_of
from dumpd.comparator.align.layouts.inference import LayoutHints, LayoutRecipe, infer
from dumpd.comparator.align.layouts.plans import content_of
from dumpd.comparator.model.dims import Dims
from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import counted, listing, numbered
from dumpd.store.readers.interface import Stored

_RECOMPUTE = "recompute_pseudo"
_Index = Callable[[Stored], int]


class UnalignedError(Exception):
    """The message says why two tensors cannot be lined up."""


@dataclass(frozen=True)
class Mesh:
    """One side's shards of a tensor, with every recipe that may put them together.

    Two meshes with the same recipes are equal, whichever tensors they are of, so that they can be cache keys.
    """

    shards: list[Stored] = field(compare=False)
    """The shards are in the order in which the recipes fold them."""
    recipes: list[LayoutRecipe] = field(compare=False)
    source: str
    """`dims`, `placements`, or nothing where no fold was given."""
    dims: Dims | None = None
    form: Hashable = None


def mesh_of(shards: Sequence[Stored], dims: Dims | None, hints: LayoutHints, *, is_one_rank: bool = False) -> Mesh:
    """Raises `UnalignedError` for a missing shard, and `InvalidValueError` for dims that do not fit."""
    given, source = (_declared(shards, dims), "dims") if dims else ([], "")
    if not given:
        given, source = _placed(shards), "placements" if shards[0].entry.placements else "dims"
    given = [] if is_one_rank else given
    given += _replicated(shards, given, (*(dims.replicated if dims and not is_one_rank else ()), _RECOMPUTE))
    folds = tuple(fold for fold, _ in given)
    pieces = _pieces(shards, given)
    ordered = [shard for piece in pieces for shard in piece]
    labels: dict[object, int] = {}
    contents = tuple(labels.setdefault(tuple(map(content_of, piece)), len(labels)) for piece in pieces)
    recipes = []
    for penalty, inner in enumerate(_variants(folds, ordered, dims, hints)):
        if shapes := folded_shapes([shard.entry.shape for shard in ordered], inner):
            outer = infer(tuple(shapes), contents, hints)
            recipes += (
                [LayoutRecipe(inner + each.folds, each.shape, each.penalty + penalty) for each in outer]
                if inner
                else outer
            )
    if folds and not recipes:
        shapes_held = listing(dict.fromkeys(str(list(shard.entry.shape)) for shard in shards), 3)
        how = "; ".join(fold.describe() for fold in folds)
        raise UnalignedError(f"shards of {shapes_held} cannot be put together as {how}. Correct it with override_dims")
    form = folds, hints, contents, tuple(shard.entry.shape for shard in ordered), len(recipes)
    return Mesh(ordered, recipes, source if folds else "", dims, form)


def _declared(shards: Sequence[Stored], dims: Dims) -> list[tuple[Fold, _Index]]:
    for shard in shards:
        if len(shape := shard.entry.shape) != len(dims.dims) and all(shape):
            raise InvalidValueError(
                f"The dims {dims.text!r} name {counted(len(dims.dims), 'dimension')}, and the tensor has "
                f"{len(shape)}: {list(shape)}. Correct them with override_dims, which needs no new dump."
            )
        if wide := [
            dim for dim, (spec, size) in enumerate(zip(dims.dims, shape, strict=False)) if size > 1 and not spec.names
        ]:
            raise InvalidValueError(
                f"The dims {dims.text!r} have a 1 for dimension {wide[0]} of {list(shape)}. Give it a name instead."
            )
    listed = [(dim, each) for dim, spec in enumerate(dims.dims) for each in reversed(spec.shardings)]
    parallel = shards[0].parallel
    given: list[tuple[Fold, _Index]] = []
    for dim, sharding in listed:
        # If the capture names no axis and the dims name just one, that one can only mean all the ranks.
        axis = "world" if len(listed) == 1 and set(parallel) == {"world"} else sharding.axis
        if (size := parallel.get(axis, (0, 1))[1]) > 1:
            fold = Fold(size, "join", dim, sharding.axis, zigzag="zigzag" in sharding.qualifiers)
            is_partial = "partial" in sharding.qualifiers
            given.append((Fold(size, "sum", axis=sharding.axis) if is_partial else fold, _along(axis)))
    return given


def _placed(shards: Sequence[Stored]) -> list[tuple[Fold, _Index]]:
    placements = shards[0].entry.placements
    forms = {tuple((each.size, each.kind, each.dim) for each in shard.entry.placements) for shard in shards}
    if len(forms) > 1 or any(each.kind not in ("replicate", "shard", "partial") for each in placements):
        return []
    given: list[tuple[Fold, _Index]] = []
    for at, each in reversed(list(enumerate(placements))):

        def index(shard: Stored, at: int = at) -> int:
            return shard.entry.placements[at].index

        if each.kind != "replicate":
            given.append((Fold(each.size, "sum" if each.dim is None else "join", each.dim or 0, each.axis), index))
        elif len(set(map(index, shards))) == each.size:
            given.append((Fold(each.size, "replicate", axis=each.axis), index))
    return given


def _replicated(
    shards: Sequence[Stored], given: list[tuple[Fold, _Index]], axes: Sequence[str]
) -> Iterator[tuple[Fold, _Index]]:
    """Yields a replicating fold for each of these axes that has all its ranks, unless other axes determine it."""
    indices = [index for _, index in given]

    def places(*more: _Index) -> int:
        return len({tuple(index(shard) for index in (*indices, *more)) for shard in shards})

    for named in axes:
        axis = "world" if named != _RECOMPUTE and set(shards[0].parallel) == {"world"} else named
        size = shards[0].parallel.get(axis, (0, 1))[1]
        if named != _RECOMPUTE and len(set(map(_along(axis), shards))) < size:
            ranks = numbered("rank", sorted({shard.rank for shard in shards}))
            raise UnalignedError(f"replicated over {named}={size}, and only on {ranks}")
        if size > 1 and places(_along(axis)) == places() * size:
            indices.append(_along(axis))
            yield Fold(size, "replicate", axis=named), indices[-1]


def _along(axis: str) -> _Index:
    return lambda shard: shard.parallel.get(axis, (0, 1))[0]


def _pieces(shards: Sequence[Stored], given: list[tuple[Fold, _Index]]) -> list[Sequence[Stored]]:
    """Groups the shards into complete sets for the given folds.

    A set that holds nothing, such as an idle data-parallel rank's, is left out.
    """
    by_place: dict[tuple[int, ...], list[Stored]] = {}
    for shard in _in_axis_order(shards):
        by_place.setdefault(tuple(index(shard) for _, index in reversed(given)), []).append(shard)
    if len(by_place) != math.prod(fold.size for fold, _ in given) or len(set(map(len, by_place.values()))) > 1:
        axes = ", ".join(f"{fold.axis}={fold.size}" for fold, _ in given)
        ranks = numbered("rank", sorted({shard.rank for shard in shards}))
        raise UnalignedError(f"sharded over {axes}, and only the shards of {ranks} are there")
    pieces: list[Sequence[Stored]] = list(zip(*(by_place[place] for place in sorted(by_place)), strict=True))
    return [piece for piece in pieces if any(all(shard.entry.shape) for shard in piece)] or pieces[:1]


def _in_axis_order(shards: Sequence[Stored]) -> Sequence[Stored]:
    """Along one named axis, shards lie in its order, which need not be that of the ranks."""
    if len(shards) > 1 and len(axes := [axis for axis, (_, size) in shards[0].parallel.items() if size > 1]) == 1:
        return sorted(shards, key=_along(axes[0]))
    return shards


def _variants(
    folds: tuple[Fold, ...], shards: Sequence[Stored], dims: Dims | None, hints: LayoutHints
) -> Iterator[tuple[Fold, ...]]:
    """The folds that the same `dims` may mean.

    They also cover packed sequences that are sharded one by one, and shards that several ranks hold.
    """
    token_dim = dims.token_dim if dims else None
    packed = [at for at, fold in enumerate(folds) if fold.kind == "join" and fold.dim == token_dim]
    if packed and len(hints.sequences) > 1:
        fold = folds[at := packed[-1]]
        each = (*folds[:at], replace(fold, sequences=hints.sequences), *folds[at + 1 :])
        is_flat = dims is not None and dims.index("t") is not None
        yield from ((each,) if is_flat else (each, folds)) if fold.zigzag else (folds, each)
    else:
        yield folds
    if folds and folds[0].kind == "join" and folds[0].is_plain:
        first = folds[0]
        for repeats in (count for count in range(2, first.size + 1) if first.size % count == 0):
            if any(len(set(map(content_of, group))) == 1 for group in groups_of(shards, repeats)):
                yield (
                    Fold(repeats, "replicate", axis=first.axis),
                    replace(first, size=first.size // repeats),
                    *folds[1:],
                )
