"""Lists, from metadata alone, the ways in which two sides' shards can make the same tensor, likeliest first."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from msgspec import Struct, structs

from dumpd.comparator.align.layouts.arrangement import orders, shape_penalty, transposed
from dumpd.comparator.align.layouts.folds import apply_folds
from dumpd.comparator.align.layouts.inference import LayoutHints, LayoutRecipe
from dumpd.comparator.align.layouts.meshes import Mesh, UnalignedError, mesh_of
from dumpd.comparator.align.layouts.padding import cut_to, lengths_to_try, unequal_dims
from dumpd.comparator.align.layouts.plans import Arrange, Plan, Shape, shape_of
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.core.wording import listing, numbered
from dumpd.store.format.dtypes import Array

MAX_TRIED = 48
_LIKELY_PENALTY = 1.75

_Permutations = tuple[Shape | None, Shape | None]


class ShapeError(UnalignedError):
    """Both sides are there, and no layout gives them one shape."""


class Padding(Struct, frozen=True, eq=False, gc=False):
    """What a layout cuts off a side's shards, because it takes that for padding."""

    plan: Plan
    kept: tuple[int, bool]
    """The length that is left after the cut, and whether the cut is along the features."""
    is_declared: bool
    is_slight: bool
    """Whether it cuts off no more than it takes to make the shards even."""


class Layout(Struct, frozen=True, eq=False, gc=False):
    """One way to make the whole tensor from one side's shards."""

    copies: tuple[Plan, ...]
    """Each plan should give the whole tensor. There are several where ranks replicate it."""
    description: str
    source: str = "inferred"
    inferred_sum: bool = False
    inferred_join: bool = False
    declares_replicas: bool = False
    padding: tuple[Padding, ...] = ()


class Alignment(Struct, frozen=True, eq=False, gc=False):
    """A layout for each side, such that both give arrays of one shape."""

    baseline: Layout
    target: Layout
    rank_by_rank: bool = False
    """Each side's copies are its ranks' own shards, to be compared with the same rank's on the other side."""
    tokens: Array | None = None
    """Where rows were picked: the index of each among the target's tokens."""
    is_part: bool = False
    """Whether one side lacks rows for some of the paired tokens, as with logits for the last one only."""
    is_per_request: bool = False
    """Whether both sides have one row for each sequence of a step, and no more."""
    lacks_steps: bool = False
    """Whether some steps were left out, since only one side has the tensor there or no layout fits it."""
    mode: str | None = None
    """Where rows were picked: what was taken for each token."""
    axes: Hashable = None
    """Equal for two tensors whose rows were picked from dimensions of the same sizes."""
    is_guess: bool = False
    """Whether only its shape suggests those dimensions, so that the values have to bear them out."""
    steps: Array | None = None
    """Where whole steps were stacked: the step of each index of the first dimension."""


def mesh_for(bundle: Bundle, hints: LayoutHints) -> Mesh:
    hints = replace(hints, is_weight=True) if bundle.entry.is_per_weight else hints
    return mesh_of(bundle.shards, bundle.dims, hints, is_one_rank=bundle.side.is_rank_by_rank)


def layout_of(mesh: Mesh, recipe: LayoutRecipe, bundle: Bundle) -> Layout:
    copies, cut_off = apply_folds(mesh.shards, recipe.folds)
    inferred = [fold for fold in recipe.folds if not fold.axis]
    shown = [fold for fold in recipe.folds if fold.axis or fold.kind != "replicate"]
    words = "; ".join(fold.describe() for fold in shown) or ("replicated" if inferred else "whole")
    if shown and (times := [fold.size for fold in inferred if fold.kind == "replicate"]):
        words += f", held {' x '.join(map(str, times))} times"
    dims, padding = bundle.dims, []
    for plan, fold in itertools.product(cut_off, (fold for fold in recipe.folds if fold.length)):
        is_slight = shape_of(plan)[fold.dim] < fold.size * (1 + fold.zigzag)
        kept = fold.length or 0, 0 < fold.dim == len(recipe.shape) - 1 and bundle.entry.role is None
        padding.append(Padding(plan, kept, bool(dims and dims.is_padded(fold.dim)), is_slight))
    return Layout(
        copies,
        words,
        " and ".join(filter(None, (mesh.source, "inferred" * bool(inferred)))) or ("dims" if dims else "whole"),
        any(fold.kind == "sum" for fold in inferred),
        any(fold.kind == "join" for fold in inferred),
        any(fold.axis and fold.kind == "replicate" for fold in recipe.folds),
        tuple(padding),
    )


def alignments(baseline: Bundle, target: Bundle, hints: tuple[LayoutHints, LayoutHints]) -> Iterator[Alignment]:
    """Yields them likeliest first. Raises `UnalignedError` if there is none."""
    is_unsharded = len(baseline.shards) == len(target.shards) == 1 and not (
        baseline.entry.placements or target.entry.placements
    )
    if is_unsharded and baseline.entry.shape == target.entry.shape and not (baseline.dims or target.dims):
        left, right = (Layout((bundle.shards[0],), "whole", "whole") for bundle in (baseline, target))
        yield Alignment(left, right, rank_by_rank=_held_alike(baseline, target))
        return
    permutations = orders(baseline.dims, target.dims)
    is_plain = not any(permutations) and not any(dims and dims.axes for dims in (baseline.dims, target.dims))
    if goes_rank_by_rank := is_plain and hints[0].zigzag == hints[1].zigzag and _held_alike(baseline, target):
        left, right = (Layout(tuple(bundle.shards), "rank by rank") for bundle in (baseline, target))
        yield Alignment(left, right, rank_by_rank=True)
    try:
        meshes = mesh_for(baseline, hints[0]), mesh_for(target, hints[1])
    except UnalignedError:
        # A shard is not missing if the user left its rank out of both captures.
        if goes_rank_by_rank and len(target.ranks) == len(target.replica.ranks):
            return
        raise
    tried = _likeliest(meshes, permutations, goes_rank_by_rank, hints[1])
    for recipes in tried:
        shape = transposed(recipes[1].shape, permutations[1])
        layouts = map(layout_of, meshes, recipes, (baseline, target))
        left, right = (arranged(layout, shape, order) for layout, order in zip(layouts, permutations, strict=True))
        yield Alignment(left, right)
    if not (tried or goes_rank_by_rank):
        if baseline.lacks_ranks or target.lacks_ranks:
            raise UnalignedError("sharded over ranks of which some are missing")
        raise no_layout(baseline, target)


def arranged(layout: Layout, shape: Shape, order: Shape | None = None) -> Layout:
    """The same layout, followed by a transposition to `order` and a reshape to `shape`."""
    if order is None and shape_of(layout.copies[0]) == shape:
        return layout
    words = layout.description + (f"; transposed to {list(order)}" if order else "")
    copies = tuple(Arrange(copy, shape, order) for copy in layout.copies)
    return structs.replace(layout, copies=copies, description=words)


def no_layout(baseline: Bundle, target: Bundle) -> ShapeError:
    return ShapeError(f"no layout joins the baseline's {_shapes(baseline)} with the target's {_shapes(target)}")


@functools.lru_cache(maxsize=256)
def _likeliest(
    meshes: tuple[Mesh, Mesh], permutations: _Permutations, went_rank_by_rank: bool, hints: LayoutHints
) -> list[tuple[LayoutRecipe, LayoutRecipe]]:
    """The pairs of recipes that give one shape, by rising penalty. It is cached, since every layer asks the same."""
    found = (each[1:] for each in sorted(_fitting(meshes, permutations), key=lambda each: each[0]))
    return [each for each in found if _tells_something(*each, went_rank_by_rank, hints)][:MAX_TRIED]


def _fitting(
    meshes: tuple[Mesh, Mesh], permutations: _Permutations
) -> Iterator[tuple[float, LayoutRecipe, LayoutRecipe]]:
    by_shape: list[dict[Shape, list[LayoutRecipe]]] = [defaultdict(list), defaultdict(list)]
    for mesh, order, recipes in zip(meshes, permutations, by_shape, strict=True):
        for recipe in mesh.recipes:
            recipes[transposed(recipe.shape, order)].append(recipe)
    dims = [mesh.dims for mesh in meshes]
    for (left_shape, lefts), (right_shape, rights) in itertools.product(*(each.items() for each in by_shape)):
        if (penalty := shape_penalty(left_shape, right_shape)) is not None:
            for left, right in itertools.product(lefts[:MAX_TRIED], rights[:MAX_TRIED]):
                yield left.penalty + right.penalty + (0 if all(dims) else penalty), left, right
        likely = ([recipe for recipe in recipes if recipe.penalty <= _LIKELY_PENALTY] for recipes in (lefts, rights))
        for pair, along in itertools.product(itertools.product(*likely), unequal_dims(left_shape, right_shape)):
            own = [dim if order is None else order[dim] for dim, order in zip(along, permutations, strict=True)]
            for length in lengths_to_try(pair[0], pair[1], own[0], own[1]):
                cuts = (list(cut_to(meshes[at], pair[at], own[at], length)) for at in (0, 1))
                for left, right in itertools.product(*cuts):
                    if (left, right) != pair:
                        yield left.penalty + right.penalty, left, right


def _tells_something(left: LayoutRecipe, right: LayoutRecipe, went_rank_by_rank: bool, hints: LayoutHints) -> bool:
    """Whether this pair of recipes can show anything that comparing rank by rank has not."""
    kinds = [{fold.kind for fold in recipe.folds if not fold.axis} - {"replicate"} for recipe in (left, right)]
    # Joining both sides' ranks alike says nothing that rank by rank did not, and summing them hides swapped shards.
    if went_rank_by_rank and kinds[0] & kinds[1]:
        # The exception is a padded batch, since only the joined tensor shows which tokens are padding.
        return hints.has_padding and left.folds == right.folds and kinds[0] == {"join"} and not _is_cut(left)
    if went_rank_by_rank and (_is_cut(left) or _is_cut(right)):
        return False
    return all(_inferred_blocks(right).get(dim, own) == own for dim, own in _inferred_blocks(left).items())


def _is_cut(recipe: LayoutRecipe) -> bool:
    return any(fold.length for fold in recipe.folds)


def _inferred_blocks(recipe: LayoutRecipe) -> dict[int, tuple[int, ...]]:
    joins = (fold for fold in recipe.folds if fold.kind == "join" and not fold.axis)
    return {fold.dim - len(recipe.shape): fold.blocks for fold in joins}


def _held_alike(baseline: Bundle, target: Bundle) -> bool:
    """Whether both runs hold shards of the same shapes on the same ranks, so that ranks can be compared one by one."""

    def held(bundle: Bundle) -> object:
        return bundle.replica.size, [(shard.rank, shard.entry.shape, shard.entry.placements) for shard in bundle.shards]

    if target.replica.size == 1 or len(target.ranks) < len(target.shards) or held(baseline) != held(target):
        return False
    axes = zip(*([shard.parallel for shard in bundle.shards] for bundle in (baseline, target)), strict=True)
    return all(left == right or len(left) < 2 or len(right) < 2 for left, right in axes)


def _shapes(bundle: Bundle) -> str:
    shapes = listing(dict.fromkeys(str(list(shard.entry.shape)) for shard in bundle.shards), 3)
    return shapes if bundle.replica.size == 1 else f"{shapes} on {numbered('rank', bundle.ranks)}"
