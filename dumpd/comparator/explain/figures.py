"""Gathers what pictures need beyond the records: each tensor's worst elements, and each layer's error by token.

It costs another pass over a tensor, so it is gathered only on request and within a budget.
"""

import contextlib
import functools
import math
from collections.abc import Callable

import numpy as np
from msgspec.structs import asdict, replace

from dumpd.comparator.align.tokens.locating import batches_of_tokens, place_of, steps_of
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.explain.elements import spread_of, text_at, thumbnails_of
from dumpd.comparator.explain.heat_map import NO_TOKEN, HeatMap
from dumpd.comparator.explain.inventory import Decode
from dumpd.comparator.explain.results import Result
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.comparator.model.figures import Elements, Figures, TensorKey, Token
from dumpd.core.errors import DumpdError

LOCAL_ELEMENT_BUDGET = 2**29
"""How many elements are read again for figures, where no controller has other comparisons waiting."""
MAX_THUMBNAILS = 100
"""The most thumbnails of tensors that fail. As many are kept of tensors that pass."""

_MAX_TENSORS = 10_000


class FigureCollector:
    """Gathers `Figures` from each judged round.

    It reads at most about `element_budget` elements of the tensors that pass, and as many of those that fail.
    """

    def __init__(self, element_budget: int, *, with_thumbnails: bool = False) -> None:
        self.figures = Figures()
        self._text_of: Callable[[int], str] = str
        self._with_thumbnails = with_thumbnails
        # Failing tensors have a budget of their own, so that those which pass cannot use up what the cause needs.
        self._budgets = {has_failed: [element_budget, _MAX_TENSORS] for has_failed in (False, True)}
        self._heat_map = HeatMap(self.figures)

    def show_tokens_with(self, decode: Decode) -> None:
        self.figures.has_texts, self._text_of = True, functools.cache(lambda token: decode([token]))

    def add(self, results: list[Result], round: Round) -> None:
        known: dict[TensorMeasurement, Elements] = {}
        # What makes an error of its own is likeliest to be a cause.
        for result in sorted(results, key=lambda each: not (each.has_failed and each.decision.is_new)):
            with contextlib.suppress(DumpdError):  # The file was sound a moment ago, and its record stands.
                self._add_elements(result, round, known)
        self._heat_map.add(results, functools.partial(self._tokens_of, round))

    def _add_elements(self, result: Result, round: Round, known: dict[TensorMeasurement, Elements]) -> None:
        """`known` spares a second pass over a tensor that is one module's output and the next one's input."""
        tensor, budget = result.tensor, self._budgets[result.decision.differs]
        if tensor is None or budget[1] <= 0 or not (size := math.prod(tensor.shape)):
            return
        is_drawn = self._with_thumbnails and _MAX_TENSORS - budget[1] < MAX_THUMBNAILS
        if tensor.figures.is_equal and not is_drawn:
            return
        if tensor not in known:
            if budget[0] < (1 if result.decision.differs else size):
                return
            known[tensor] = self._elements_of(result, tensor, round, is_drawn=is_drawn)
            budget[0] -= size
        budget[1] -= 1
        key, pictures = TensorKey.of(result.record.name, result.record.location), known[tensor].thumbnails * is_drawn
        self.figures.elements.append(
            replace(known[tensor], **asdict(key), has_failed=result.has_failed, thumbnails=pictures)
        )

    def _elements_of(self, result: Result, tensor: TensorMeasurement, round: Round, *, is_drawn: bool) -> Elements:
        trial = tensor.worst
        baseline, target = trial.raw_arrays()
        with np.errstate(all="ignore"):
            histogram, places = spread_of(baseline, target, trial.measure.size or 1.0)
            thumbnails = thumbnails_of(baseline, target) if is_drawn else []
        numbers = np.broadcast_to(trial.tokens.numbers, target.shape) if trial.tokens else None
        return Elements(
            **asdict(TensorKey.of(result.record.name, result.record.location)),
            has_failed=result.has_failed,
            histogram=histogram,
            worst=[(list(each), text_at(baseline, each), text_at(target, each)) for each in places],
            worst_tokens=[] if numbers is None else self._tokens_of(round, result, [int(numbers[at]) for at in places]),
            thumbnails=thumbnails,
        )

    def _tokens_of(self, round: Round, result: Result, numbers: list[int]) -> list[Token]:
        """`result` is any of the round's that has those tokens."""
        real = [number for number in numbers if number != NO_TOKEN]
        places = place_of(round, result.tensor.worst.tokens, real) if result.tensor and real else ([], [])
        tokens = list(map(Token, steps_of(round, real), *places, [""] * len(real)))
        found = batches_of_tokens(round, real) if round.target_batches else []
        for token, (batch, at) in zip(tokens, found, strict=False):
            token.is_source = round.offsets[batch] > round.offsets[round.target_batches[-1]]
            if not batch.is_real[at]:
                token.position = None
            elif batch.ids is not None:
                token.text = self._text_of(int(batch.ids[at]))
        return [Token(round.place.step, 0, None, "")] * (len(numbers) - len(real)) + tokens
