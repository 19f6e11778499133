"""Works out the picture of errors by layer and token. Each cell stands for one tensor, and has that one's verdict."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dumpd.comparator.explain.failures import failing_tokens
from dumpd.comparator.explain.results import Result
from dumpd.comparator.model.figures import NOT_FINITE, Figures, TensorKey, Token
from dumpd.comparator.model.names import in_any_layer
from dumpd.comparator.model.records import TensorComparison
from dumpd.store.format.dtypes import Array

NO_TOKEN = -1
"""The number of the column for a round's tensors that have no tokens."""

_MAX_COLUMNS = 1024
_MAX_ROWS = 300
"""As many again may have a failure."""
_NO_TOKENS = np.array([NO_TOKEN])
_FAILED, _ALLOWED, _GAP = 3, 2, 1


@dataclass(frozen=True)
class _Part:
    """One tensor's errors, or one rank's, by token."""

    at: int
    """Its result's place in execution order."""
    numbers: Array
    errors: Array
    severity: Array
    """0 for a token in which it passes."""


class HeatMap:
    """Adds each round's columns to `Figures`. It keeps the first rounds, and the first that fails."""

    def __init__(self, figures: Figures) -> None:
        self._figures, self._has_shown_failure = figures, False
        self._stacks: set[str] = set()

    def add(self, results: Sequence[Result], tokens_of: Callable[[Result, list[int]], list[Token]]) -> None:
        figures, results = self._figures, list(filter(_is_shown, results))
        is_first_failure = not self._has_shown_failure and any(each.has_failed for each in results)
        lead = next((each for each in results if each.tensor and len(each.tensor.figures.tokens)), None)
        if len(figures.tokens) >= _MAX_COLUMNS and not is_first_failure:
            figures.tokens_left_out += len(lead.tensor.figures.tokens) if lead and lead.tensor else 0
            return
        if not (parts := [part for at, each in enumerate(results) for part in _parts_of(at, each)]):
            return
        self._has_shown_failure |= is_first_failure
        numbers = np.unique(np.concatenate([each.numbers for each in parts]))
        rows: dict[str, _Row] = {}
        self._stacks.update(filter(None, map(_stack_of, results)))
        for part in parts:
            if (name := _row_of(results[part.at], names_stacks=len(self._stacks) > 1)) not in rows:
                rows[name] = _Row(len(numbers))
            rows[name].add(part, np.searchsorted(numbers, part.numbers), len(results))
        # A long prompt is cut into as many stretches as there are columns, and each shows its worst token.
        scores, first = np.max([row.scores for row in rows.values()], axis=0), int(numbers[0] == NO_TOKEN)
        stretches = np.array_split(np.arange(first, len(numbers)), max(1, min(len(numbers) - first, _MAX_COLUMNS)))
        shown = [0] * first + [int(each[scores[each].argmax()]) for each in stretches if len(each)]
        figures.tokens_left_out += len(numbers) - len(shown)
        self._add_rows(rows, shown, results)
        figures.tokens += tokens_of(lead or results[0], numbers[shown].tolist())

    def _add_rows(self, rows: dict[str, "_Row"], shown: list[int], results: Sequence[Result]) -> None:
        figures, indices = self._figures, dict[int, int]()
        for name, row in rows.items():
            if name not in figures.errors and len(figures.errors) >= _MAX_ROWS * (1 + bool(row.severity.any())):
                continue
            errors, sources = figures.errors.setdefault(name, {}), figures.sources.setdefault(name, {})
            cells = zip(*(each[shown].tolist() for each in (row.results, row.errors, row.severity)), strict=True)
            for column, (at, error, severity) in enumerate(cells, len(figures.tokens)):
                if at < 0:
                    continue
                if indices.setdefault(at, len(figures.tensors)) == len(figures.tensors):
                    figures.tensors.append(TensorKey.of(results[at].record.name, results[at].record.location))
                errors[column], sources[column] = float(f"{error:.2g}"), (indices[at], severity > 0)


class _Row:
    """For each token of one layer: the first tensor that fails in it, or else the one with the largest error."""

    def __init__(self, count: int) -> None:
        self.scores, self.results = np.full(count, -1.0), np.full(count, -1)
        self.errors, self.severity = np.zeros(count), np.zeros(count, np.int64)

    def add(self, part: _Part, columns: Array, count: int) -> None:
        errors = np.fmin(part.errors.astype(np.float64), NOT_FINITE)
        scores = np.where(part.severity, (part.severity + 1) * count - part.at, 0) + errors / (1 + errors)
        chosen = scores > self.scores[columns]
        columns = columns[chosen]
        self.scores[columns], self.errors[columns] = scores[chosen], errors[chosen]
        self.severity[columns], self.results[columns] = part.severity[chosen], part.at


def _severity_of(result: Result) -> int:
    return _FAILED if result.has_failed else _ALLOWED if result.decision.differs else _GAP * result.is_gap


def _is_shown(result: Result) -> bool:
    """Of what passes, only results are. An input would repeat the error of the layer before."""
    if not (result.is_measured or result.decision.differs):
        return False
    is_result = result.entry.kind in ("output", "manual", "grad") and result.record.status == "passed"
    return is_result or bool(_severity_of(result))


def _parts_of(at: int, result: Result) -> Iterator[_Part]:
    tensor, severity, record = result.tensor, _severity_of(result), result.record
    if tensor is None or not len(tensor.figures.tokens):
        if (reading := result.measurement.reading) or severity or result.entry.is_backward:
            error = tensor.figures.error if tensor else reading.worst.error if reading else 1.0
            error = np.inf if tensor and tensor.figures.mismatches else error
            yield _Part(at, _NO_TOKENS, np.array([error]), np.array([severity]))
        return
    failure = record.diff.failure if isinstance(record, TensorComparison) and record.diff else None
    for trial in (each for each in tensor.trials if len(each.measure.tokens)):
        marks = failing_tokens(trial, result.decision, failure) if failure else np.ones(len(trial.measure.tokens), bool)
        errors = np.where(marks & bool(failure), trial.measure.errors, trial.measure.token_errors)
        yield _Part(at, trial.measure.tokens, errors, marks * severity)


def _stack_of(result: Result) -> str:
    """The path of the list that holds its layer. An encoder and a decoder each have one."""
    stack, number, _ = in_any_layer(result.entry.module or "").partition("#")
    return stack if number and result.entry.layer_id is not None else ""


def _row_of(result: Result, *, names_stacks: bool) -> str:
    entry, stack = result.entry, _stack_of(result) if names_stacks else ""
    place = (entry.module or entry.value_name) if entry.layer_id is None else f"{stack or 'layer '}{entry.layer_id}"
    return f"{place}, backward" if entry.is_backward else place
