"""Lists the ways to find a batch's tokens among one side's shards, and chooses one for each batch of a round."""

import contextlib
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from dumpd.comparator.align.layouts.alignment import MAX_TRIED, Layout, layout_of, mesh_for
from dumpd.comparator.align.layouts.arrangement import squeezed
from dumpd.comparator.align.layouts.folds import Fold
from dumpd.comparator.align.layouts.inference import LayoutRecipe
from dumpd.comparator.align.layouts.meshes import Mesh, UnalignedError
from dumpd.comparator.align.layouts.padding import cut_to
from dumpd.comparator.align.layouts.plans import Shape
from dumpd.comparator.align.layouts.stacks import form_of
from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.token_dims import Mode, TokenDims, guesses_of, token_dims_of, with_keys
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.core.wording import numbered

Reach = Literal["usual", "gathered", "guessed"]
"""How far to look: at the usual shapes, also at tensors that hold several ranks' batches, or also at guesses."""

_MAX_RECIPES = 200

_Fit = tuple[Mode, Shape]


@dataclass(eq=False)
class RowSource:
    """One way to find a batch's tokens in a bundle: a recipe for its shards, and the dimensions that hold tokens."""

    bundle: Bundle
    mesh: Mesh
    recipe: LayoutRecipe
    view: TokenDims
    batch: Batch

    @property
    def penalty(self) -> float:
        return self.recipe.penalty + self.view.penalty + self.view.spans_step

    @property
    def rest(self) -> Shape:
        return self.view.rest(self.recipe.shape)

    @property
    def width(self) -> int:
        """Its size along the keys or the cache, and 0 if it has neither."""
        dim = self.view.dims[-1] if "cache" in self.view.mode else self.view.key_dim
        return 0 if dim is None else self.view.unmerged(self.recipe.shape)[dim]

    @property
    def is_batch_first(self) -> bool | None:
        """None unless its first two dimensions are the batch's rows and columns, and one of them is longer than 1."""
        start, grid = self.recipe.shape[:2], self.batch.grid
        if grid[0] == grid[1]:
            return self.view.dims == (0, 1) if grid[0] > 1 and sorted(self.view.dims) == [0, 1] else None
        return start == grid if start in (grid, grid[::-1]) else None

    @property
    def fit(self) -> _Fit:
        """A key that is equal for sources whose rows can be stacked on each other."""
        return self.view.mode, squeezed(self.rest)

    @functools.cached_property
    def layout(self) -> Layout:
        return layout_of(self.mesh, self.recipe, self.bundle)

    @functools.cached_property
    def folds(self) -> list[Fold]:
        """The recipe's folds, without what depends on the batch."""
        return [replace(f, sequences=(), length=None) if f.sequences or f.length else f for f in self.recipe.folds]

    def unlikeness(self, lead: "RowSource") -> tuple[bool, bool, bool, float]:
        return (
            self.folds != lead.folds,
            self.view.heads != lead.view.heads,
            self.view.dims != lead.view.dims,
            self.penalty,
        )


@dataclass(eq=False)
class SourceChoice:
    """A source for the largest batch, and the most similar source for each other form of batch.

    Those are chosen lazily, since few candidates are ever tried.
    """

    form: Hashable
    lead: RowSource
    options: dict[Hashable, dict[_Fit, list[RowSource]]]

    @functools.cached_property
    def sources(self) -> dict[Hashable, RowSource]:
        lead, fit = self.lead, self.lead.fit
        found = {form: min(own[fit], key=lambda each: each.unlikeness(lead)) for form, own in self.options.items()}
        return {**found, self.form: lead}


def forms_of(bundle: Bundle, batches: Sequence[Batch]) -> dict[Batch, Hashable]:
    """A key for each batch whose step has the tensor. Batches with equal keys share their sources."""
    found: dict[Batch, Hashable] = {}
    for batch in batches:
        if shards := bundle.by_step.get(batch.place.step):
            found[batch] = batch.form, form_of(shards), shards[0].entry.shape[-1:] == (batch.width,)
    return found


def check_ranks(bundle: Bundle, batches: Sequence[Batch]) -> None:
    """Raises `UnalignedError` for shards that belong to no batch."""
    if bundle.replica.size == 1:
        return
    ranks = {(batch.place.step, rank) for batch in batches for rank in batch.ranks}
    if strays := [it.rank for it in bundle.shards if (it.step, it.rank) not in ranks and all(it.entry.shape)]:
        raise UnalignedError(f"on {numbered('rank', sorted(set(strays)))}, whose token ids were not captured")


def choices_of(bundle: Bundle, forms: dict[Batch, Hashable], reach: Reach) -> list[SourceChoice]:
    """The ways to find the tokens of all these batches. The largest leads, since its shape is the least ambiguous."""
    examples = {form: batch for batch, form in reversed(forms.items())}
    largest = max(examples, key=lambda form: examples[form].size)
    leads = sorted(_sources(bundle, examples[largest], reach), key=lambda each: each.penalty)
    options: dict[Hashable, dict[_Fit, list[RowSource]]] = {}
    for form, batch in examples.items():
        options[form] = {}
        for each in leads if form == largest else _sources(bundle, batch, reach) if leads else ():
            options[form].setdefault(each.fit, []).append(each)
        leads = [each for each in leads if each.fit in options[form]] if form != largest else leads
    return [SourceChoice(largest, lead, options) for lead in leads[:MAX_TRIED]]


def _sources(bundle: Bundle, batch: Batch, reach: Reach) -> Iterator[RowSource]:
    step, is_one_of_several = batch.place.step, batch.size < batch.tokens_in_step
    for spans_step in (False, True)[: 1 + (reach == "gathered" and is_one_of_several)]:
        held = bundle.within(step, None if spans_step else batch.ranks)
        with contextlib.suppress(*[UnalignedError] * is_one_of_several):
            mesh = mesh_for(held, batch.hints) if held.shards else Mesh([], [], "")
            for recipe in _with_cuts(mesh, batch):
                views = token_dims_of(recipe.shape, held, batch, spans_step=spans_step)
                views += [each for view in views for each in with_keys(view, recipe.shape, batch)]
                if reach == "guessed":
                    views += guesses_of(recipe.shape, held, batch)
                yield from (
                    RowSource(held, mesh, recipe, it, batch) for it in views if reach == "guessed" or not it.is_guess
                )


def _with_cuts(mesh: Mesh, batch: Batch) -> Iterator[LayoutRecipe]:
    for recipe in mesh.recipes[:_MAX_RECIPES]:
        yield recipe
        for fold, length in itertools.product(recipe.folds, {batch.size, batch.grid[1]}):
            if fold.kind == "join" and fold.dim < 2 and 0 < recipe.shape[fold.dim] - length < 2 * fold.size:
                yield from cut_to(mesh, recipe, fold.dim, length)
