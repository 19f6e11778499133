"""Aligns a tensor over many steps that both runs batched alike: each step as it would be alone, one after the other."""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import structs

from dumpd.comparator.align.layouts.alignment import MAX_TRIED, Alignment, Layout
from dumpd.comparator.align.layouts.meshes import UnalignedError
from dumpd.comparator.align.layouts.plans import Plan, Shape, shape_of
from dumpd.comparator.align.layouts.stacks import as_rows, form_of, joined_layouts, reshaped, stack_of
from dumpd.comparator.align.tokens.numbering import Tokens
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.store.format.dtypes import Array

Located = tuple[Alignment, list[Tokens | None]]
"""An alignment, with the tokens of each rank's copy if ranks are compared one by one, and else of all copies."""
AlignStep = Callable[[Round, Bundle, Bundle], Iterator[Located]]


@dataclass(eq=False)
class _Group:
    """Steps that follow each other and hold the tensor alike, so that the first one's alignments serve all."""

    steps: list[Round]
    alignments: Iterator[Located]
    known: list[Located]

    def like(self, lead: Alignment) -> Located | None:
        for at in range(MAX_TRIED):
            self.known += itertools.islice(self.alignments, at == len(self.known))
            if at == len(self.known):
                return None
            if _manner_of(self.known[at][0]) == _manner_of(lead):
                return self.known[at]
        return None


class StepStacker:
    """Stacks the alignments of a joined round's steps."""

    def __init__(self, round: Round, align_step: AlignStep) -> None:
        self._round, self._align_step = round, align_step
        self._forms = [tuple(batch.form for batch in each.target_batches) for each in round.steps]
        self._numbers = {
            step: np.concatenate([round.offsets[batch] + np.arange(batch.size) for batch in step.offsets])
            for step in round.steps
        }
        """For each step, the numbers that its tokens have in the joined round."""

    def alignments(self, baseline: Bundle, target: Bundle) -> Iterator[Located]:
        """Yields them likeliest first. Raises `UnalignedError` if no step has any."""
        groups, errors, lacks_steps = [], [], False
        held = (
            self._form_in(step, form, baseline, target)
            for step, form in zip(self._round.steps, self._forms, strict=True)
        )
        for form, pairs in itertools.groupby(zip(held, self._round.steps, strict=True), lambda each: each[0]):
            steps = [step for _, step in pairs]
            if isinstance(form, bool):
                lacks_steps |= form
                continue
            found = self._align_step(
                steps[0], baseline.within(steps[0].baseline[0].step), target.within(steps[0].place.step)
            )
            try:
                groups.append(_Group(steps, found, [next(found)]))
            except (UnalignedError, StopIteration) as error:
                errors.append(error if isinstance(error, UnalignedError) else UnalignedError("held for other tokens"))
        if not groups:
            raise errors[0] if errors else UnalignedError("held for other steps in the two runs")
        lead = max(groups, key=lambda each: len(each.steps))
        for at in range(MAX_TRIED):
            with contextlib.suppress(UnalignedError):
                lead.known += itertools.islice(lead.alignments, at == len(lead.known))
            if at == len(lead.known):
                return
            first = lead.known[at]
            parts = [(it, own) for it in groups if (own := first if it is lead else it.like(first[0]))]
            yield self._stacked(baseline, target, parts, lacks_steps or bool(errors) or len(parts) < len(groups))

    def _form_in(self, step: Round, batches: Hashable, baseline: Bundle, target: Bundle) -> Hashable:
        """For a step in which not both sides have the tensor, it is whether one of them has."""
        left, right = baseline.by_step.get(step.baseline[0].step), target.by_step.get(step.target[0].step)
        return (batches, form_of(left), form_of(right)) if left and right else bool(left or right)

    def _stacked(
        self, baseline: Bundle, target: Bundle, parts: list[tuple[_Group, Located]], lacks_steps: bool
    ) -> Located:
        lead, count = parts[0][1][0], len(parts[0][1][1])
        shapes = [[shape_of(own.target.copies[at]) for _, (own, _) in parts] for at in range(count)]
        found = [[tokens[at] for _, (_, tokens) in parts] for at in range(count)]
        forms = [_Form.of(*each) for each in zip(shapes, found, strict=True)]

        def side(bundle: Bundle, is_target: bool) -> Layout:
            layouts = []
            for group, (own, _) in parts:
                layout = own.target if is_target else own.baseline
                steps = [bundle.by_step[(it.target if is_target else it.baseline)[0].step] for it in group.steps]
                copies = (
                    forms[at % count].shaped(stack_of(it, steps[0], steps)) for at, it in enumerate(layout.copies)
                )
                layouts.append(structs.replace(layout, copies=tuple(copies)))
            return joined_layouts(layouts, "")

        tokens = [self._tokens([group for group, _ in parts], *each) for each in zip(forms, shapes, found, strict=True)]
        steps = [
            np.repeat([it.place.step for it in group.steps], forms[0].length(shape))
            for (group, _), shape in zip(parts, shapes[0], strict=True)
        ]
        fields = {"tokens": None, "steps": np.concatenate(steps), "lacks_steps": lacks_steps}
        return structs.replace(lead, baseline=side(baseline, False), target=side(target, True), **fields), tokens

    def _tokens(
        self, groups: list[_Group], form: "_Form", shapes: list[Shape], found: list[Tokens | None]
    ) -> Tokens | None:
        if not all(found):
            return None
        numbers, padding, doubtful = [], [], []
        for group, shape, own in zip(groups, shapes, filter(None, found), strict=True):
            table = np.array([self._numbers[step] for step in group.steps])
            numbers.append(np.concatenate(table[:, form.spread(own.numbers, shape)]))
            is_padding = form.spread(np.False_ if own.padding is None else own.padding, shape)
            padding += [is_padding] * len(group.steps)
            doubtful += [] if own.doubtful is None else [table[:, own.doubtful].reshape(-1)]
        is_padding = np.concatenate(padding)
        return Tokens(
            np.concatenate(numbers),
            is_padding if is_padding.any() else None,
            None,
            np.concatenate(doubtful) if doubtful else None,
        )


@dataclass(frozen=True)
class _Form:
    """How steps of unequal shapes become one tensor: as they are, as rows of one width, or as one long row."""

    rest: Shape | None
    """The shape of the token numbers after the first dimension, if the steps are joined as they are."""
    width: int | None

    @classmethod
    def of(cls, shapes: Sequence[Shape], tokens: Sequence[Tokens | None]) -> "_Form":
        known = [each.numbers.shape for each in tokens if each] if all(tokens) else []
        if len({shape[1:] for shape in shapes}) == 1 and all(shapes):
            return cls(np.broadcast_shapes((1,) * len(shapes[0][1:]), *(each[1:] for each in known)), None)
        has_rows = all(len(shape) > 1 and shape[-1] for shape in shapes) and all(each[-1] == 1 for each in known)
        return cls(None, max(shape[-1] for shape in shapes) if has_rows else None)

    def length(self, shape: Shape) -> int:
        """How much of the first dimension one step takes."""
        return shape[0] if self.rest is not None else math.prod(shape[:-1] if self.width else shape)

    def shaped(self, stack: Plan) -> Plan:
        count, *shape = shape_of(stack)
        if self.width:
            return as_rows(stack, self.width)
        return reshaped(stack, (count * self.length(tuple(shape)), *(() if self.rest is None else shape[1:])))

    def spread(self, values: Array | np.bool_, shape: Shape) -> Array:
        """Values that broadcast against one step, made to broadcast against its part of the whole."""
        if self.rest is not None:
            return np.broadcast_to(values, (shape[0], *self.rest))
        return (
            np.broadcast_to(values, (*shape[:-1], 1)).reshape(-1, 1)
            if self.width
            else np.broadcast_to(values, shape).reshape(-1)
        )


def _manner_of(alignment: Alignment) -> Hashable:
    layouts = alignment.baseline, alignment.target
    return alignment.rank_by_rank, *((each.description, len(each.copies)) for each in layouts)
