"""One side's values on a few tokens that both sides ran."""

import contextlib
import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from dumpd.comparator.align.layouts.plans import Shape
from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.model.names import LAYER_NUMBER
from dumpd.comparator.pairing.bundles import Bundle, Side
from dumpd.comparator.ports.calls import Key, key_of, results_around, results_of
from dumpd.comparator.ports.engines import is_short_of_the_head
from dumpd.comparator.ports.views import View, added, token_dims_in, views_of
from dumpd.core.errors import UnreadableError
from dumpd.store.format.dtypes import Array, epsilon
from dumpd.store.format.records import Entry
from dumpd.store.format.roles import is_a_setting
from dumpd.store.readers.interface import Stored

MOST_ROWS, _SKETCH_COLUMNS = 64, 64
_HUGE = 1e9
_NUMBER = re.compile(r"\d+")

Tokens = Sequence[tuple[Batch, Array]]
"""Batches, each with the indices of some of its tokens. It is empty for a run without token ids."""


@dataclass(frozen=True, eq=False)
class _Piece:
    """The rows that one step adds to a sample."""

    terms: Sequence[Sequence[Stored]]
    indices: tuple[Array, ...]
    places: Array


@dataclass(eq=False)
class Sample:
    """Some rows of a tensor under one view. Samples of one `family` have the same rows and width."""

    content: Hashable
    view: View
    row_shape: Shape
    column_shape: Shape
    pieces: Sequence[_Piece]
    present: Array
    """Which rows it has. A head may have been given the last token alone."""
    is_float: bool
    holders: list["Value"] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.width = math.prod(self.column_shape)
        self.row_kind = self.is_float, None if self.view.has_tokens else math.prod(self.row_shape)
        self.family = self.row_kind, self.width
        self.sketch = self.read(sketch_columns(self.width))

    def read(self, columns: Array | slice = slice(None)) -> Array:
        """Signed square roots, so that a huge channel does not drown the others. An absent row is zero."""
        parts = []
        for piece in self.pieces:
            wholes = (self.view.rows_first([shard.array() for shard in term]) for term in piece.terms)
            parts.append(added([each[piece.indices].reshape(len(piece.places), -1)[:, columns] for each in wholes]))
        values = np.zeros((len(self.present), parts[0].shape[1]), np.float32)
        with np.errstate(all="ignore"):
            values[np.concatenate([piece.places for piece in self.pieces])] = np.concatenate(parts)
        np.nan_to_num(values, copy=False).clip(-_HUGE, _HUGE, out=values)
        return np.asarray(np.copysign(np.sqrt(np.abs(values)), values))


@dataclass(eq=False)
class Value:
    """A tensor of the forward pass, or the sum of two that a call passes together, as a state and its residual."""

    terms: tuple[Bundle, ...]
    position: int
    content: Hashable
    samples: list[Sample]
    template: Hashable = None
    """Equal for the same tensor of each layer."""
    ordinal: int = 0
    """Its number among the values of its template."""
    fed: list["Value"] = field(default_factory=list)
    """The results of the first call that it goes into, and that does not only hand it on."""

    @property
    def entry(self) -> Entry:
        return self.terms[0].entry

    @property
    def keys(self) -> tuple[Key, ...]:
        return tuple(map(key_of, self.terms))

    @property
    def is_a_sum(self) -> bool:
        return len(self.terms) > 1

    def sample_under(self, view: View) -> Sample | None:
        return next((each for each in self.samples if each.view == view), None)


class SampledRun:
    """The values that one side computed for the sampled tokens, in execution order."""

    def __init__(self, side: Side, bundles: list[Bundle], tokens: Tokens) -> None:
        self.side, self.bundles, self._tokens = side, bundles, tokens
        self.values: list[Value] = []
        self.templates: dict[Hashable, list[Value]] = defaultdict(list)
        self._by_content: dict[Hashable, list[Sample]] = {}
        for _, group in itertools.groupby(filter(_is_computed, bundles), _passed_together):
            together = list(group)
            for bundle in together:
                self._add((bundle,))
            floats = [
                it
                for it in together
                if it.entry.module and epsilon(it.entry.dtype or "") and not is_a_setting(it.entry)
            ]
            alike = [each for each in floats if each.entry.shape == floats[0].entry.shape]
            contents = [[shard.entry.checksum for shard in each.shards] for each in alike]
            # A tensor that is passed twice, as vLLM's experts get theirs, is no state with its residual.
            if len(alike) == 2 and len(contents[0]) == len(contents[1]) and contents[0] != contents[1]:
                self._add(tuple(alike))
        self.by_keys = {value.keys: value for value in self.values}
        self.samples = [sample for samples in self._by_content.values() for sample in samples]
        results = itertools.filterfalse(is_short_of_the_head, results_of(bundles))
        self.results = [value for each in results if (value := self.by_keys.get((key_of(each),)))]
        for bundle, around in results_around(bundles, side.tree):
            if value := self.by_keys.get((key_of(bundle),)):
                fed = (self._with_their_sum(outputs) for outputs in around)
                value.fed = next((each for each in fed if any(it.content != value.content for it in each[:1])), [])

    def _with_their_sum(self, bundles: list[Bundle]) -> list[Value]:
        keys = tuple(map(key_of, bundles))
        return list(filter(None, map(self.by_keys.get, dict.fromkeys((*((key,) for key in keys), keys)))))

    def _add(self, terms: tuple[Bundle, ...]) -> None:
        content = tuple((it.entry.checksum, it.entry.shape) for term in terms for it in term.shards)
        if content not in self._by_content:
            # An integer that no module has returned describes the batch.
            if is_a_setting(terms[0].entry):
                return
            # The comparison reports a damaged file.
            with contextlib.suppress(UnreadableError):
                self._by_content[content] = self._samples(terms, content)
        if not (samples := self._by_content.get(content)):
            return
        value = Value(terms, len(self.values), content, samples, tuple(_template_of(it, samples[0]) for it in terms))
        value.ordinal = len(self.templates[value.template])
        self.templates[value.template].append(value)
        self.values.append(value)
        for sample in samples:
            sample.holders.append(value)

    def _samples(self, terms: tuple[Bundle, ...], content: Hashable) -> list[Sample]:
        first, is_float = terms[0], bool(epsilon(terms[0].entry.dtype or ""))
        batch = next((batch for batch, _ in self._tokens if shards_in(first, batch)), None)
        shards = [shards_in(term, batch) if batch else next(iter(term.by_step.values())) for term in terms]
        found = []
        for view in views_of(first, shards[0], batch):
            if (shape := view.shape_of(shards[0])) is None or view.shape_of(shards[-1]) != shape:
                continue
            row_shape, column_shape = view.split(shape)
            if view.has_tokens:
                pieces, count = self._by_tokens(terms, view, column_shape), sum(len(it) for _, it in self._tokens)
            else:
                rows = evenly(math.prod(row_shape), MOST_ROWS)
                indices, count = np.unravel_index(rows, row_shape) if row_shape else (), len(rows)
                pieces = [_Piece([view.needed(each) for each in shards], indices, np.arange(count))]
            if pieces:
                present = np.isin(np.arange(count), np.concatenate([piece.places for piece in pieces]))
                found.append(Sample(content, view, row_shape, column_shape, pieces, present, is_float))
        return found

    def _by_tokens(self, terms: tuple[Bundle, ...], view: View, column_shape: Shape) -> list[_Piece]:
        pieces, start = [], 0
        for batch, tokens in self._tokens:
            shards, places, start = (
                [shards_in(it, batch) for it in terms],
                start + np.arange(len(tokens)),
                start + len(tokens),
            )
            shapes = {view.shape_of(each) if each else None for each in shards}
            if len(shapes) > 1 or (shape := shapes.pop()) is None or view.split(shape)[1] != column_shape:
                continue
            if dims := token_dims_in(view, shape, terms[0], batch):
                indices = dims.indices(batch, tokens)
                if (is_held := indices[-1] >= 0).any():
                    held = tuple(each[is_held] for each in indices)
                    pieces.append(_Piece([view.needed(each) for each in shards], held, places[is_held]))
        return pieces


def shards_in(bundle: Bundle, batch: Batch) -> list[Stored]:
    shards = bundle.by_step.get(batch.place.step, [])
    return shards if batch.size == batch.tokens_in_step else [each for each in shards if each.rank in batch.ranks]


def evenly(count: int, most: int) -> Array:
    """At most so many indices, spread evenly from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


@functools.lru_cache(maxsize=256)
def sketch_columns(width: int) -> Array:
    """They are drawn at random, since a stride could meet the same column of every head."""
    return np.sort(np.random.default_rng(width).choice(width, min(width, _SKETCH_COLUMNS), replace=False))


def _is_computed(bundle: Bundle) -> bool:
    entry = bundle.entry
    if entry.kind not in ("input", "output", "manual") or entry.role or "complex" in (entry.dtype or ""):
        return False
    return all(each.entry.key for each in bundle.shards)


def _passed_together(bundle: Bundle) -> Hashable:
    return bundle.entry.module, bundle.entry.kind, bundle.call


def _template_of(bundle: Bundle, sample: Sample) -> Hashable:
    entry = bundle.entry
    if entry.module is None:
        return _NUMBER.sub(lambda it: "#" if it[0] == str(entry.layer_id) else it[0], entry.name, count=1), sample.width
    return LAYER_NUMBER.sub("#", entry.module), entry.name[len(entry.module) :], entry.module_class
