"""Puts the weights that differ among a round's values, each where the model first uses it."""

from collections import defaultdict
from collections.abc import Sequence

from dumpd.comparator.explain.results import Result
from dumpd.comparator.judges.weights.judge import WeightDecision


def with_weights(results: Sequence[Result], weights: Sequence[WeightDecision]) -> list[Result | WeightDecision]:
    """A weight comes just before the first of its module's values that differs, or else before the module's result.

    Where that module made none, an enclosing one may have used the weight, so it goes before that one's.
    """
    places: dict[str | None, int] = {}
    has_failed: set[str | None] = set()
    for at, result in enumerate(results if weights else ()):
        if result.entry.kind in ("input", "output") and (maker := result.entry.maker) not in has_failed:
            places[maker] = (
                at
                if result.has_failed or (result.entry.kind == "output" and not result.entry.call)
                else places.get(maker, at)
            )
            has_failed.update([maker] * result.has_failed)
    before: dict[int, list[WeightDecision]] = defaultdict(list)
    for weight in weights:
        path = weight.module
        while path and path not in places:
            path = path.rpartition(".")[0]
        before[places.get(path, len(results))].append(weight)
    items: list[Result | WeightDecision] = []
    for at, result in enumerate(results):
        items += [*before.get(at, ()), result]
    return items + before.get(len(results), [])
