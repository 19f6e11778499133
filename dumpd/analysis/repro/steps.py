"""Runs a model through the target's steps up to the one at fault, so that it fills its own caches as the target did."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dumpd.analysis.replay.passes import arguments_of
from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.coverage import Schedule
from dumpd.comparator.align.tokens.pairing import SequenceMatch
from dumpd.comparator.align.tokens.rounds import Batches, Round, blocks_of
from dumpd.comparator.align.tokens.runs import Run
from dumpd.comparator.align.tokens.schedule import likeliest_sequences
from dumpd.comparator.align.tokens.sequences import Sequence
from dumpd.comparator.model.records import Cause
from dumpd.comparator.pairing.bundles import Bundle, Place, Side
from dumpd.core.errors import InvalidValueError

_PLAIN = (Tensor, bool, int, float, str, bytes, type(None), torch.dtype, torch.device)


@dataclass(frozen=True)
class ModelPass:
    """One pass of the model. Each round has that pass as its target, and one of the captures as its baseline."""

    number: int
    run: Callable[[], None]
    of_baseline: Round | None
    of_target: Round


class Steps:
    """The steps that lead to a cause. Each must be run before the next."""

    def __init__(self, baseline: Side, target: Side, schedule: Schedule, cause: Cause, model: nn.Module) -> None:
        self._side, self._schedule, self._cause, self._model = target, schedule, cause, model
        self._matches, self._batches = _sequences_of(baseline, target, schedule)
        self._device = next((weight.device for weight in model.parameters()), torch.device("cpu"))
        self._place = next(it for it in target.places if (it.replica.name, it.step) == (cause.replica, cause.step))
        self._match = self._sequence_at_fault()
        self._objects: dict[str, object] = {}
        """What the model has been given or has returned, and a capture holds only the class of, such as a cache."""
        self._cache: dict[str, object] = {}

    def __iter__(self) -> Iterator[ModelPass]:
        if self._match is not None and self._goes_by_tokens():
            return self._by_tokens(self._match)
        return map(self._as_it_was_called, self._places())

    @property
    def starts_late(self) -> bool:
        """Whether the sequence's first captured token is past position 0, as it is after a cached prefix."""
        if self._match is None:
            return False
        first = self._match.target.chunks[0]
        return first.start > 0 or (first.batch.stated is not None and bool(first.batch.stated[:, first.tokens].min()))

    def _sequence_at_fault(self) -> SequenceMatch | None:
        def rows_of(match: SequenceMatch) -> list[int]:
            parts = match.target.between(match.start, match.end)
            return [int(batch.sequence[tokens[0]]) for batch, tokens in parts if batch.place == self._place]

        present = [match for match in self._matches if rows_of(match)]
        blamed = (match for match in present if rows_of(match)[:1] == self._cause.sequences[:1])
        return next(blamed, next(iter(present), None))

    def _goes_by_tokens(self) -> bool:
        """An engine's batch fits no plain call, and transformers makes its own masks and cache for one sequence."""
        is_packed = any(it.entry.kind == "manual" and it.entry.role == "requests" for it in self._bundles(self._place))
        batches = self._batches[1][self._place]
        is_one_text = all(each.grid[0] == 1 and len(each.runs) == 1 and each.is_real.all() for each in batches)
        is_one_text &= not any(each.encoder or each.media or each.has_other_rows for each in batches)
        return is_packed or (is_one_text and self._is_of_transformers and any(each.has_cache for each in batches))

    @property
    def _is_of_transformers(self) -> bool:
        return any(base.__name__ == "PreTrainedModel" for base in type(self._model).__mro__)

    def _by_tokens(self, match: SequenceMatch) -> Iterator[ModelPass]:
        own = Sequence(match.target.start)
        for chunk in (each for each in match.target.chunks if each.batch.place.step <= self._place.step):
            place, tokens = chunk.batch.place, np.arange(len(chunk.tokens))
            ids = match.target.ids[chunk.start - match.target.start :][: len(tokens)]
            batch = Batch(place, {0}, (1, len(tokens)), [Run(tokens, chunk.start)], ids)
            own.add(batch, tokens)

            def round_with(captured: Sequence, start: int, end: int, batch: Batch = batch) -> Round:
                blocks = blocks_of([SequenceMatch(captured, own, start, end)])
                places = list(dict.fromkeys(block.baseline.place for block in blocks))
                held = self._batches[captured is match.target]
                return Round(places, [batch.place], [each for it in places for each in held[it]], [batch], blocks)

            start, end = max(chunk.start, match.start), min(chunk.end, match.end)
            yield ModelPass(
                place.step,
                lambda ids=ids: self._feed(ids),  # type: ignore[misc]
                round_with(match.baseline, start, end) if start < end else None,
                round_with(match.target, chunk.start, chunk.end),
            )

    def _feed(self, ids: Any) -> None:
        settings = {"use_cache": True} if self._is_of_transformers else {}
        result = self._model(torch.tensor(ids, dtype=torch.long, device=self._device)[None], **settings, **self._cache)
        if isinstance(result, Mapping):
            self._cache = {key: value for key, value in result.items() if "Cache" in type(value).__name__}

    def _places(self) -> list[Place]:
        if self._match is not None:
            places = [chunk.batch.place for chunk in self._match.target.chunks]
        else:
            has_state = any(each.entry.opaque for each in self._given(self._place))
            places = [each for each in self._side.places if each.replica is self._place.replica and has_state]
        return [*dict.fromkeys(each for each in places if each.step < self._place.step), self._place]

    def _as_it_was_called(self, place: Place) -> ModelPass:
        given = self._given(place)
        if not any(it.entry.is_tensor for it in given) or any(it.entry.dropped or it.call for it in given):
            raise InvalidValueError(
                f"The target's capture lacks the root's inputs. {how_to_capture(self._cause.module)}"
            )

        def run() -> None:
            objects = {each: self._object(each.entry.opaque) for each in given if each.entry.opaque}
            args, kwargs = arguments_of(
                self._side, given, {it: made for it, made in objects.items() if made is not None}
            )
            moved = [each.to(self._device) if isinstance(each, Tensor) else each for each in (*args, *kwargs.values())]
            result = self._model(*moved[: len(args)], **dict(zip(kwargs, moved[len(args) :], strict=True)))
            self._objects.update((type(each).__name__, each) for each in objects_in((objects, result)))

        batches = self._schedule.batches[1].get(place, [])
        paired = next((each for each in self._schedule.rounds if place in each.target and each.baseline), None)
        return ModelPass(place.step, run, paired, Round([place], [place], batches, batches))

    def _object(self, class_name: str) -> object:
        """An earlier step's object of that class, or else a new one if the model's own file has the class."""
        if class_name in self._objects or self._is_of_transformers:
            return self._objects.get(class_name)
        maker = getattr(sys.modules[type(self._model).__module__], class_name, None)
        try:
            return maker() if isinstance(maker, type) else None
        except TypeError:  # It takes arguments, so the model is left to make its own.
            return None

    def _given(self, place: Place) -> list[Bundle]:
        return [each for each in self._bundles(place) if each.entry.is_of_root("input") and not each.is_handoff]

    def _bundles(self, place: Place) -> list[Bundle]:
        return self._side.bundles([place])[0]


def _sequences_of(
    baseline: Side, target: Side, schedule: Schedule
) -> tuple[list[SequenceMatch], tuple[Batches, Batches]]:
    """Runs with the same batches are compared step by step, so their schedule has not paired their sequences."""
    if schedule.matches:
        return schedule.matches, schedule.batches
    (left_batches, left), (right_batches, right) = map(likeliest_sequences, (baseline, target))
    alike = (pair for pair in zip(left, right, strict=False) if np.array_equal(pair[0].ids, pair[1].ids))
    return [SequenceMatch(ours, theirs, theirs.start, theirs.end) for ours, theirs in alike if theirs.ids.size], (
        left_batches,
        right_batches,
    )


def objects_in(value: object) -> Iterator[object]:
    """Finds what is neither a tensor nor plain data, inside any lists and dicts."""
    if isinstance(value, Mapping | list | tuple):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from objects_in(member)
    elif not isinstance(value, _PLAIN):
        yield value


def how_to_capture(module: str | None) -> str:
    return f"Capture both runs again with no filter, or with --filter \"module == '' or match('{module}', module)\"."
