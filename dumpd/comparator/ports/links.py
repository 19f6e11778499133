"""Makes, in any step, the tensor of one side that is to be compared with a value of the frame."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dumpd.comparator.align.layouts.arrangement import shape_penalty
from dumpd.comparator.align.layouts.plans import Shape
from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.comparator.pairing.derived import derived
from dumpd.comparator.ports.arrangements import Arrangement
from dumpd.comparator.ports.calls import Key
from dumpd.comparator.ports.matches import Match
from dumpd.comparator.ports.samples import Sample, shards_in
from dumpd.comparator.ports.views import View, added, are_alike
from dumpd.store.format.dtypes import Array
from dumpd.store.readers.interface import Stored


@dataclass(frozen=True, eq=False)
class _Form:
    """How sources become a tensor with the frame's axes."""

    views: tuple[View, ...]
    arrangement: Arrangement
    view: View
    row_shape: Shape
    column_shape: Shape


@dataclass(frozen=True, eq=False)
class Recipe:
    """Which of a side's bundles make a tensor, and how. Each part is one bundle, or the sum of two."""

    parts: tuple[tuple[Key, ...], ...]
    form: _Form | None = None
    """None if it is compared as it is."""
    is_partial: bool = False
    """Whether the ranks hold parts of a sum."""

    @classmethod
    def of_sources(cls, match: Match) -> "Recipe":
        parts, own = tuple(each.keys for each, _ in match.sources), match.sample
        arrangement, first = match.arrangement, match.sources[0][1]
        is_whole = arrangement.width == own.width
        if arrangement.is_identity and is_whole and _has_the_same_axes(own, first):
            return cls(parts, is_partial=first.view.is_summed)
        views = tuple(each.view for _, each in match.sources)
        columns = own.column_shape if is_whole else (arrangement.width,)
        return cls(parts, _Form(views, arrangement, own.view, own.row_shape, columns), first.view.is_summed)

    @classmethod
    def of_the_frame(cls, match: Match) -> "Recipe":
        own, width = match.sample, match.arrangement.width
        if width == own.width:
            return cls((match.value.keys,))
        cut = Arrangement.of(np.arange(width), [own.width])
        return cls((match.value.keys,), _Form((own.view,), cut, own.view, own.row_shape, (width,)))

    @property
    def is_plain(self) -> bool:
        return self.form is None and len(self.parts[0]) == 1

    def shards(self, bundles: Mapping[Key, Bundle], batches: Sequence[Batch]) -> list[Stored]:
        """They are empty if the side lacks a part in these steps."""
        if not all(key in bundles for keys in self.parts for key in keys):
            return []
        parts = [_summed([bundles[key] for key in keys], is_partial=self.is_partial) for keys in self.parts]
        if self.form is None or not all(each.shards for each in parts):
            return parts[0].shards if self.form is None else []
        found: list[Stored] = []
        for step in parts[0].by_step:
            of_step: list[Batch | None] = [each for each in batches if each.place.step == step]
            for batch in of_step or [None]:
                held = [shards_in(each, batch) if batch else each.by_step.get(step, []) for each in parts]
                found += _rearranged(self.form, held, batch) if all(held) else ()
        return found


def _has_the_same_axes(own: Sample, theirs: Sample) -> bool:
    """Whether the layouts that any comparison tries line the two up."""
    if (own.view.rows, own.view.ndim, own.column_shape) == (theirs.view.rows, theirs.view.ndim, theirs.column_shape):
        return own.view.has_tokens or shape_penalty(own.row_shape, theirs.row_shape) is not None
    lead = all(each.view.rows == tuple(range(len(each.view.rows))) for each in (own, theirs))
    fit = [shape_penalty(own.column_shape, theirs.column_shape)]
    fit += [] if own.view.has_tokens else [shape_penalty(own.row_shape, theirs.row_shape)]
    return lead and None not in fit


def _summed(terms: Sequence[Bundle], *, is_partial: bool) -> Bundle:
    if len(terms) == 1:
        return terms[0]
    second = {(it.step, it.rank, it.entry.shape): it for it in terms[1].shards if it.entry.key}
    both = ((it, second.get((it.step, it.rank, it.entry.shape))) for it in terms[0].shards)
    # A residual that every rank holds goes to the first rank's part alone.
    by_step = terms[1].by_step.values() if is_partial else ()
    repeats = {(it.step, it.rank) for own in by_step if are_alike(own) for it in own[1:]}
    shards = [
        it if (it.step, it.rank) in repeats else derived([it, other], "+", _add, it.entry.shape)
        for it, other in both
        if other
    ]
    return replace(terms[0], shards=shards)


def _add(*arrays: Array) -> Array:
    return added(arrays)


def _rearranged(form: _Form, parts: list[list[Stored]], batch: Batch | None) -> list[Stored]:
    """The ranks keep their own shards where they can, so that a fault is still traced to its rank."""
    ranks, views = [each.rank for each in parts[0]], form.views
    if all(view.joined is None for view in views) and all([it.rank for it in each] == ranks for each in parts):
        alone = replace(form, views=tuple(replace(view, is_summed=False) for view in views))
        found = [_one_shard(alone, [[each] for each in own], batch) for own in zip(*parts, strict=True)]
    elif by_rank := _by_rank(form, parts):
        found = [_one_shard(own, [[shard]], batch) for own, shard in zip(by_rank, parts[0], strict=True)]
    else:
        whole = _one_shard(form, parts, batch)
        found = [whole and replace(whole, rank=each.rank, parallel=each.parallel) for each in parts[0]]
    return [each for each in found if each] if all(found) else []


def _by_rank(form: _Form, parts: list[list[Stored]]) -> list[_Form] | None:
    """The form of each rank's share, if the columns come from one rank after the other."""
    view, shards = form.views[0], parts[0]
    if len(parts) > 1 or len(form.column_shape) > 1 or view.joined not in view.columns or view.shape_of(shards) is None:
        return None
    widths = [math.prod(view.split(each.entry.shape)[1]) for each in shards]
    if sum(widths) != form.arrangement.widths[0]:
        return None
    shares = list(Arrangement.of(form.arrangement.columns, widths).by_source())
    order = np.concatenate([places for places, _ in shares])
    if (np.diff(order) < 0).any() or not all(len(places) for places, _ in shares):
        return None
    views, scales = (replace(view, joined=None),), form.arrangement.scales
    return [
        replace(form, views=views, arrangement=Arrangement.of(own, [width], scales), column_shape=(len(own),))
        for (_, own), width in zip(shares, widths, strict=True)
    ]


def _one_shard(form: _Form, parts: list[list[Stored]], batch: Batch | None) -> Stored | None:
    shapes = [view.shape_of(shards) for view, shards in zip(form.views, parts, strict=True)]
    sizes = [view.split(shape) for view, shape in zip(form.views, shapes, strict=True) if shape is not None]
    if tuple(math.prod(columns) for _, columns in sizes) != form.arrangement.widths:
        return None
    if len({math.prod(rows) for rows, _ in sizes}) > 1:
        return None
    shape = *(rows := _row_shape(form, sizes[0][0], batch)), *form.column_shape
    has_its_axes = len(shape) == form.view.ndim and len(rows) == len(form.view.rows)
    order = np.argsort([*form.view.rows, *form.view.columns]).tolist() if has_its_axes else range(len(shape))
    needed = [view.needed(shards) for view, shards in zip(form.views, parts, strict=True)]
    compute = _Rearrangement(form, tuple(map(len, needed)), shape, tuple(order))
    how = f"{form.views} {form.arrangement.digest} {form.arrangement.scales} {shape} {compute.order}"
    return derived([it for each in needed for it in each], how, compute, [shape[axis] for axis in order])


def _row_shape(form: _Form, own: Shape, batch: Batch | None) -> Shape:
    """The source's rows, on as many axes as the frame has them."""
    count, wanted = math.prod(own), form.row_shape
    if not form.view.has_tokens:
        rest = math.prod(wanted[1:])
        return wanted if count == math.prod(wanted) else (count // rest, *wanted[1:]) if count % rest == 0 else own
    if len(own) == len(wanted):
        return own
    return (count,) if len(wanted) == 1 else batch.grid if batch and batch.size == count else (1, count)


@dataclass(frozen=True, eq=False)
class _Rearrangement:
    """Computes a derived tensor from its sources' arrays. It is a class so that it can be sent to a worker."""

    form: _Form
    counts: tuple[int, ...]
    """How many of the arrays are each part's."""
    shape: Shape
    order: Shape

    def __call__(self, *arrays: Array) -> Array:
        arrangement, matrices = self.form.arrangement, []
        ends = itertools.pairwise(itertools.accumulate(self.counts, initial=0))
        for view, (start, end), width, scale in zip(
            self.form.views, ends, arrangement.widths, arrangement.scales, strict=True
        ):
            matrix = view.rows_first(arrays[start:end]).reshape(-1, width)
            with np.errstate(all="ignore"):
                matrices.append((matrix if scale == 1 else matrix.astype(np.float64) * scale).astype(arrays[0].dtype))
        whole = np.concatenate(matrices, axis=1)
        whole = whole if arrangement.picked is None else whole.take(arrangement.picked, axis=1)
        return whole.reshape(self.shape).transpose(self.order)
