"""What pictures need beyond the records: each tensor's worst elements, and each layer's error by token.

It costs another pass over a tensor, so it is gathered only on request and within a budget.
"""

import contextlib
import math

import numpy as np
from msgspec import Struct

from dumpd.comparator.align.tokens.locating import batches_of_tokens, place_of, steps_of
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.explain.inventory import Decode
from dumpd.comparator.explain.results import Result
from dumpd.comparator.measure.metrics import widened
from dumpd.comparator.model.records import TokenOutput
from dumpd.core.errors import DumpdError
from dumpd.store.format.dtypes import Array

DECADES = range(-9, 2)
"""A histogram has a bin for equal elements, one that ends at each of these powers of ten, and one for the rest."""
LOCAL_ELEMENT_BUDGET = 2**29
"""How many elements are read again for figures, where no controller has other comparisons waiting."""
MAX_THUMBNAILS = 100
"""The most thumbnails of tensors that fail. As many are kept of tensors that pass."""

_WORST = 5
_MAX_TENSORS = 10_000
_THUMBNAIL_SIDE = 128
_MAX_COLUMNS = 1024
_MAX_ROWS = 300


class Elements(Struct, omit_defaults=True):
    """The spread of one tensor's errors over its elements, and its worst elements."""

    name: str
    step: int
    replica: str
    call: int
    has_failed: bool
    histogram: list[int]
    """Counts the elements by their error, as a share of the baseline's root mean square."""
    worst: list[tuple[list[int], str, str]]
    """The index, and both values as text, since they may be NaN."""
    thumbnails: list[list[list[float]]] = []
    """Small pictures of the baseline, the target and their difference."""


class Token(Struct, array_like=True):
    """One column of the picture of errors by layer and token."""

    step: int
    sequence: int
    position: int
    text: str


class Figures(Struct):
    """The data behind a report's pictures."""

    elements: list[Elements] = []
    tokens: list[Token] = []
    errors: dict[str, dict[int, float]] = {}
    """For each layer, the largest relative error of its results, by index into `tokens`."""
    tokens_left_out: int = 0
    outputs: list[TokenOutput] = []
    """The worst tokens of each stretch of positions, by their log-prob and by KL."""


class FigureCollector:
    """Gathers `Figures` from each judged round.

    It reads at most about `element_budget` elements of the tensors that pass, and as many of those that fail.
    """

    def __init__(self, decode: Decode | None, element_budget: int, *, with_thumbnails: bool = False) -> None:
        self.figures = Figures()
        self._decode = decode
        self._with_thumbnails = with_thumbnails
        # Failing tensors have a budget of their own, so that those which pass cannot use up what the cause needs.
        self._budgets = {has_failed: [element_budget, _MAX_TENSORS] for has_failed in (False, True)}
        self._has_shown_failure = False

    def add(self, judged: list[Result], round: Round) -> None:
        results = [result for result in judged if result.tensor]
        for result in results:
            with contextlib.suppress(DumpdError):  # The file was sound a moment ago, and its record stands.
                self._add_elements(result)
        self._add_tokens([each for each in results if each.entry.kind in ("output", "manual")], round)

    def _add_elements(self, result: Result) -> None:
        assert result.tensor is not None
        trial, budget = result.tensor.worst, self._budgets[result.has_failed]
        is_drawn = self._with_thumbnails and _MAX_TENSORS - budget[1] < MAX_THUMBNAILS
        if min(budget) <= 0 or not (trial.measure.max_abs or trial.measure.mismatches or is_drawn):
            return
        baseline, target = trial.arrays()
        budget[:] = budget[0] - target.size, budget[1] - 1
        if not target.size:
            return
        with np.errstate(all="ignore"):
            errors = _errors(baseline, target)
            bounds = (trial.measure.size or 1.0) * np.array([0.0, *(10.0**power for power in DECADES)])
            histogram = np.bincount(np.searchsorted(bounds, errors.reshape(-1)), minlength=len(bounds) + 1)
            pictures = [_thumbnail(widened(each)) for each in (baseline, target, errors)] if is_drawn else []
        place, worst = result.record.location, _worst(errors, baseline, target)
        self.figures.elements.append(
            Elements(
                result.record.name,
                place.step,
                place.replica,
                place.call,
                result.has_failed,
                histogram.tolist(),
                worst,
                pictures,
            )
        )

    def _add_tokens(self, results: list[Result], round: Round) -> None:
        measures = [(_row_of(each), each.tensor.worst) for each in results if each.tensor]
        measures = [(row, trial) for row, trial in measures if trial.tokens and len(trial.measure.tokens)]
        if not measures:
            return
        numbers = np.unique(np.concatenate([trial.measure.tokens for _, trial in measures]))
        is_first_failure = not self._has_shown_failure and any(each.has_failed for each in results)
        if len(self.figures.tokens) >= _MAX_COLUMNS and not is_first_failure:
            self.figures.tokens_left_out += len(numbers)
            return
        self._has_shown_failure |= is_first_failure
        rows = {row: np.full(len(numbers), -1.0) for row, _ in measures}
        for row, trial in measures:
            at = np.searchsorted(numbers, trial.measure.tokens)
            rows[row][at] = np.maximum(rows[row][at], np.nan_to_num(trial.measure.token_errors, nan=1e9, posinf=1e9))
        # A long prompt is cut into as many parts as there are columns, and each shows its worst token.
        highest = np.max(list(rows.values()), axis=0)
        stretches = np.array_split(np.arange(len(numbers)), min(len(numbers), _MAX_COLUMNS))
        shown = [int(stretch[highest[stretch].argmax()]) for stretch in stretches]
        first, tokens = len(self.figures.tokens), measures[0][1].tokens
        assert tokens is not None
        self.figures.tokens_left_out += len(numbers) - len(shown)
        chosen = numbers[shown].tolist()
        places = zip(chosen, steps_of(round, chosen), *place_of(round, tokens, chosen), strict=True)
        for number, step, sequence, position in places:
            self.figures.tokens.append(Token(step, sequence, position, self._text_of(round, number)))
        for row, errors in rows.items():
            if row in self.figures.errors or len(self.figures.errors) < _MAX_ROWS:
                cells = {
                    first + column: float(f"{errors[at]:.2g}") for column, at in enumerate(shown) if errors[at] >= 0
                }
                self.figures.errors.setdefault(row, {}).update(cells)

    def _text_of(self, round: Round, number: int) -> str:
        for batch, at in batches_of_tokens(round, [number] if round.target_batches else []):
            if batch.ids is not None:
                return self._decode([int(batch.ids[at])]) if self._decode else str(batch.ids[at])
        return ""


def _row_of(result: Result) -> str:
    entry = result.entry
    return (entry.module or entry.name) if entry.layer_id is None else f"layer {entry.layer_id}"


def _errors(baseline: Array, target: Array) -> Array:
    """Each element's absolute error.

    It is infinite where only one side is NaN or Inf, and 0 where both have the same.
    """
    left, right = widened(baseline), widened(target)
    errors = np.abs(left - right)
    errors = np.where((left == right) | ((left != left) & (right != right)), 0, errors)
    return np.asarray(np.where(errors != errors, np.inf, errors))


def _worst(errors: Array, baseline: Array, target: Array) -> list[tuple[list[int], str, str]]:
    flat = errors.reshape(-1)
    count = min(_WORST, flat.size)
    largest = sorted(np.argpartition(flat, -count)[-count:].tolist(), key=lambda index: (-flat[index], index))
    places = [np.unravel_index(index, errors.shape) for index in largest if flat[index]]
    return [(list(map(int, place)), _as_text(baseline[place]), _as_text(target[place])) for place in places]


def _as_text(value: np.generic | Array) -> str:
    plain = value.item()
    return f"{plain:.9g}" if isinstance(plain, float) else str(plain)


def _thumbnail(values: Array) -> list[list[float]]:
    """Each cell is the element of its block that is furthest from 0."""
    grid = np.abs(values) if values.dtype.kind == "c" else values
    grid = np.nan_to_num(grid.reshape(-1, grid.shape[-1] if grid.ndim else 1).astype(np.float32))
    for axis in (0, 1):
        starts = np.arange(0, grid.shape[axis], math.ceil(grid.shape[axis] / _THUMBNAIL_SIDE))
        low, high = np.minimum.reduceat(grid, starts, axis), np.maximum.reduceat(grid, starts, axis)
        grid = np.where(-low > high, low, high)
    return list(grid.tolist())
