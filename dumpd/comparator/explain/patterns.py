"""Looks at a wrong tensor for a known kind of mistake."""

from collections.abc import Callable, Iterator

import numpy as np

from dumpd.comparator.align.layouts.plans import SHARED, Sum, assemble, owners
from dumpd.comparator.judges.decisions import Decision
from dumpd.comparator.measure.metrics import widened
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.comparator.model.records import CauseKind
from dumpd.core.wording import counted, listing
from dumpd.store.format.dtypes import Array, element_type, epsilon

Pattern = tuple[CauseKind, str]

_EXPLAINED = 0.35
"""A pattern must leave less than this much of the difference, or no more than noise."""
_MAX_ELEMENTS = 2**24
_MAX_ROWS_SOUGHT = 64
_COARSE_FORMATS = ("float8_e5m2", "float8_e4m3fn", "bfloat16", "float16", "float32")


class _Sides:
    """Both sides of a tensor, as rows of float64."""

    def __init__(self, tensor: TensorMeasurement, decision: Decision, tokens: Array | None) -> None:
        self.bias, self.dtype = decision.bias, decision.limit.dtype if decision.limit else None
        noise = decision.limit.expected if decision.limit and decision.limit.own != 1 else 0.0
        self.tensor, stored = tensor, tensor.worst.arrays()
        width = stored[1].shape[-1] if stored[1].ndim else 1
        self.rows: Array | slice = slice(None)
        if tokens is not None and tensor.worst.tokens:
            self.rows = np.isin(
                np.broadcast_to(tensor.worst.tokens.numbers, stored[1].shape).reshape(-1, width)[:, 0], tokens
            )
            self.rows = self.rows if self.rows.any() else slice(None)
        rows = (side.reshape(-1, width)[self.rows] for side in stored)
        self.x, self.y = (np.nan_to_num(widened(side).real, posinf=0, neginf=0) for side in rows)
        self.difference, self._noise = self.y - self.x, noise

    def is_explained_by(self, expected: Array, where: tuple[slice | Array, ...] = (slice(None),)) -> bool:
        left, gap = (float(np.linalg.norm(each)) for each in (self.y[where] - expected, self.difference[where]))
        size = float(np.linalg.norm(expected))
        return left <= size / 2 and (left < _EXPLAINED * gap or left < min(0.8 * gap, self._noise * size))


def find_pattern(tensor: TensorMeasurement, decision: Decision, tokens: Array | None = None) -> Pattern | None:
    if not 0 < tensor.worst.arrays()[1].size <= _MAX_ELEMENTS:
        return None
    with np.errstate(all="ignore"):
        sides = _Sides(tensor, decision, tokens)
        tests: list[Callable[[_Sides], Iterator[Pattern]]] = [_permuted_shards, _moved_tokens]
        tests += [] if tensor.figures.exact else [_lost_precision, _scale]
        return next((pattern for test in (*tests, _offset) for pattern in test(sides)), None)


def is_unreduced(tensor: TensorMeasurement, side: str) -> bool:
    """Whether a side's copies sum to the other's tensor, but for a bias that each of them added."""
    copies, trial = tensor.layouts[side].copies, tensor.worst
    other = widened(trial.arrays()[side == "baseline"])
    if other.ndim < 2 or other.size < 4 * other.shape[-1] or other.size > _MAX_ELEMENTS:
        return False
    with np.errstate(all="ignore"):
        gaps = [(widened(assemble(plan)) - other).reshape(-1, other.shape[-1]) for plan in (Sum(copies), *copies)]
        summed, *apart = (float(np.linalg.norm(gap - gap.mean(axis=0))) for gap in gaps)
    return summed < _EXPLAINED * min(apart)


def _permuted_shards(sides: _Sides) -> Iterator[Pattern]:
    owned = owners(sides.tensor.worst.target).reshape(-1, sides.y.shape[1])[sides.rows]
    ranks = np.unique(owned).tolist()
    if sides.tensor.alignment.rank_by_rank:
        parts = {trial.target: trial.arrays() for trial in sides.tensor.trials}
        held = {int(owners(plan).flat[0]): tuple(map(widened, both)) for plan, both in parts.items() if both[1].size}
    elif len(ranks) > 1 and SHARED not in ranks:
        held = {rank: (sides.x[owned == rank], sides.y[owned == rank]) for rank in ranks}
    else:
        return
    moves = []
    for rank, (own, found) in held.items():
        gaps = {
            other: np.linalg.norm(found - expected)
            for other, (expected, _) in held.items()
            if expected.shape == own.shape
        }
        nearest = min(gaps, key=gaps.__getitem__)
        if gaps[nearest] < _EXPLAINED * gaps[rank]:
            moves.append(f"rank {rank} holds rank {nearest}'s")
    if moves:
        yield "permuted_shards", f"The shards are in the wrong places: {listing(moves, 4)}."


def _moved_tokens(sides: _Sides) -> Iterator[Pattern]:
    x, y = sides.x, sides.y
    gaps = np.linalg.norm(sides.difference, axis=1)
    wrong = np.flatnonzero(gaps > gaps.max() / 8)
    sought = wrong[np.linspace(0, len(wrong) - 1, min(len(wrong), _MAX_ROWS_SOUGHT)).astype(int)]
    if x.shape[1] < 4 or len(x) < 2 or not len(sought) or not y[sought].any(axis=1).all():
        return
    nearest = (np.square(x).sum(axis=1) - 2 * y[sought] @ x.T).argmin(axis=1)
    is_moved = np.linalg.norm(y[sought] - x[nearest], axis=1) < _EXPLAINED * np.minimum(
        gaps[sought], np.linalg.norm(y[sought], axis=1)
    )
    if is_moved.mean() < 0.8:
        return
    shifts = set((sought - nearest)[is_moved].tolist())
    if len(shifts) == 1 and is_moved.sum() > 1:
        shift = shifts.pop()
        yield (
            "shifted_positions",
            f"Each wrong row holds that of {counted(abs(shift), 'token')} {'earlier' if shift > 0 else 'later'}.",
        )
    examples = (
        f"row {row} holds row {other}'s" for row, other in zip(sought[is_moved], nearest[is_moved], strict=True)
    )
    yield "permuted_tokens", f"The values are right and belong to other tokens: {listing(examples, 3)}."


def _lost_precision(sides: _Sides) -> Iterator[Pattern]:
    own = epsilon(sides.dtype or "") or 0.0
    # A constant, such as a norm's first weight, fits any format.
    for name in _COARSE_FORMATS if sides.y.size >= 16 and np.ptp(sides.y) else ():
        spacing = epsilon(name) or 0.0
        if not (spacing > own and sides.tensor.figures.typical < 2 * spacing):
            continue
        if (np.frexp(sides.y[0])[0] % (spacing / 2)).any():  # A row with more digits spares the import of ml_dtypes.
            continue
        fits = [bool((each.astype(element_type(name)).astype(np.float64) == each).all()) for each in (sides.x, sides.y)]
        if fits == [False, True]:
            yield "lost_precision", f"Every value of the target's fits in {name}, so it was rounded to that on the way."


def _scale(sides: _Sides) -> Iterator[Pattern]:
    bias, tensor = sides.bias, sides.tensor
    by_column = np.square(sides.difference).sum(axis=0) / np.square(sides.x).sum(axis=0)
    wrong = np.flatnonzero(by_column > np.nanmax(by_column, initial=0, where=np.isfinite(by_column)) / 16)
    stretch = (int(wrong[0]), int(wrong[-1]) + 1) if len(wrong) else None
    for columns in (None, stretch, tensor.worst.biases[1].columns):
        where = (slice(None), slice(*columns) if columns else slice(None))
        factor = float(np.vdot(sides.x[where], sides.y[where]) / np.vdot(sides.x[where], sides.x[where]))
        is_biased = bias is not None and bias.columns == columns
        outside = float(np.square(sides.difference).sum() - np.square(sides.difference[where]).sum())
        is_all = (
            is_biased or outside < np.square(sides.difference[where]).sum() or columns == tensor.worst.biases[1].columns
        )
        if abs(factor) > 1e-3 and is_all and (is_biased or sides.is_explained_by(factor * sides.x[where], where)):
            for label, ratio in (("target", factor), ("baseline", 1 / factor)):
                ranks = len(tensor.layouts[label].copies)
                if not columns and ranks > 1 and abs(ratio / ranks - 1) < 0.02:
                    yield (
                        "doubled_reduction",
                        (
                            f"The {label}'s is {ranks} times the other run's, and {ranks} ranks each hold it: "
                            "look for an all-reduce of what was already reduced."
                        ),
                    )
            part = f"Columns {columns[0]} to {columns[1] - 1} are" if columns else "It is"
            factor = 1 + bias.scale if bias and is_biased else factor
            yield "constant_scale", f"{part} the baseline's times {1 + float(f'{factor - 1:.3g}'):.10g}."


def _offset(sides: _Sides) -> Iterator[Pattern]:
    shift = sides.difference.mean()
    if sides.is_explained_by(sides.x + shift):
        yield "constant_offset", f"It is the baseline's plus {shift:.3g}."
    if len(sides.x) >= 4 and sides.is_explained_by(sides.x + sides.difference.mean(axis=0)):
        yield "constant_offset", "Every token is off by the same vector, as when a bias is missing or added twice."
