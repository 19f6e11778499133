"""Estimates how far each module's own error moves the model's result, from gradients through the reference.

A module's error moves the result by about the error times a Jacobian. A backward pass from a random direction gives one
projection of that for every module at once, and the mean square of several is the squared size of the move.
"""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dumpd.agent.runtime.flatten import flatten
from dumpd.agent.runtime.sites import Site
from dumpd.analysis.replay.captured_values import CapturedValues
from dumpd.analysis.replay.forcing import Lookup
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.measure.logits import LOGITS_NAMES, PLAIN_RESULTS, is_as_wide_as_the_vocabulary
from dumpd.comparator.model.records import Effect, Summary
from dumpd.comparator.pairing.tree import ModuleTree
from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import listing
from dumpd.store.format.dtypes import Array
from dumpd.store.format.records import Entry

_FEWEST_DIRECTIONS, _MOST_DIRECTIONS, _CHEAP_PRODUCTS = 16, 64, 2**37
"""A small model gets more directions, while directions times weights times rows stay under `_CHEAP_PRODUCTS`."""
_MOST_SHRINKAGE = 1.5
"""How far `_blended` may move an estimate, in standard errors."""


class _Injection(torch.autograd.Function):
    """Goes on with the captured value. Its gate's gradient is, row by row, what the error does to the result."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, captured: Tensor, gate: Tensor | None) -> Tensor:
        ctx.error = None if gate is None else torch.where(captured == own, 0, captured - own)
        return captured.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor | None]:
        if ctx.error is None:
            return gradient, None, None
        # What is masked may be infinite, and has no gradient.
        return gradient, None, (gradient * ctx.error).masked_fill_(gradient == 0, 0).sum(-1).reshape(-1)


class EffectEstimator:
    """Sums each module's effect over the forward passes of a replay."""

    def __init__(self, sites: list[Site], tree: ModuleTree) -> None:
        self._parents, self._tree = {site.info.path: site.info.parent for site in sites}, tree
        self._weights = sum(each.numel() for each in sites[0].module.parameters())
        self._root_class = sites[0].info.module_class
        self._choosers: dict[str, None] = {}
        """The modules whose integers, such as a router's picks, are not the reference's."""
        self._gates: list[tuple[str, Tensor]] = []
        self._sizes: dict[str, float] = defaultdict(float)
        self._positions, self._are_logits = 0, True
        self._random = torch.Generator().manual_seed(0)

    def injecting(self, values: CapturedValues) -> Lookup:
        """The captured values, through which gradients flow as if the reference had computed them."""

        def injected(entry: Entry, own: Tensor) -> Tensor | None:
            captured = values.in_place_of(entry, own.detach())
            if captured is None:
                return None
            # A child's input comes from its parent's own code.
            maker = (entry.module if entry.kind == "output" else self._parents[entry.module or ""]) or ""
            if captured.is_floating_point():
                return self._injected(maker, own, captured)
            if own.ndim and not torch.equal(captured.sort().values, own.sort().values):
                self._choosers[maker] = None
            return captured

        return injected

    def add(self, returned: object, values: CapturedValues, round: Round) -> None:
        """Takes what the forward pass returned."""
        name, result, self._are_logits = self._result_in(returned)
        if self._gates and not result.requires_grad:
            raise InvalidValueError(
                "No gradient reaches the reference's result, so effects cannot be estimated. "
                "Give a model whose forward does not detach it, nor run under no_grad."
            )
        if captured := values.with_mask(Entry(name, "output", 0, "", self._root_class), result.detach()):
            # The root's own code may cap or scale the logits. And a rollout has none for most of its prompt, where the
            # head's error is therefore unknown, so those positions would count against every module but the head.
            rows = self._injected("", result, captured[0])[captured[1].any(-1)]
        else:
            rows = _real_rows(result, round)
        gates, self._gates = self._gates, []
        self._positions += len(rows)
        if not (gates and len(rows)):
            return
        products = self._weights * math.prod(result.shape[:-1])
        count = min(max(_CHEAP_PRODUCTS // max(1, products), _FEWEST_DIRECTIONS), _MOST_DIRECTIONS)
        modules = list(dict.fromkeys(module for module, _ in gates))
        squares = np.zeros((2, len(modules)))
        for direction in self._directions(rows.detach(), count):
            found = torch.autograd.grad(rows, [it for _, it in gates], direction, retain_graph=True, allow_unused=True)
            squares += _squares_of(modules, zip((module for module, _ in gates), found, strict=True)) / count
        for module, size in zip(modules, _blended(squares[0], squares[1], count).tolist(), strict=True):
            self._sizes[module] += size

    def add_to(self, summary: Summary) -> None:
        if not math.isfinite(total := sum(self._sizes.values())):
            summary.notes.append("Effects were not estimated, since values or their gradients are not finite.")
            return
        summary.effects = [
            Effect(module, size / total, size / 2 / self._positions if self._are_logits else None)
            for module, size in sorted(self._sizes.items(), key=lambda item: -item[1])
            if size
        ]
        if self._choosers:
            summary.notes.append(
                f"Effects leave out what the other picks of {listing([it or 'the root' for it in self._choosers], 3)} "
                "do, since a choice has no gradient. Those may matter far more than their shares say."
            )

    def _injected(self, maker: str, own: Tensor, captured: Tensor) -> Tensor:
        gate = None
        if not torch.equal(captured, own):
            gate = own.new_zeros(math.prod(own.shape[:-1]), requires_grad=True)
            self._gates.append((maker, gate))
        with torch.enable_grad():  # A lookup is hidden from autograd.
            result: Tensor = _Injection.apply(own, captured, gate)  # type: ignore[no-untyped-call]
        return result

    def _directions(self, rows: Tensor, count: int) -> Iterator[Tensor]:
        roots = rows.softmax(-1).sqrt_() if self._are_logits else None
        for _ in range(count):
            direction = torch.randn(rows.shape, generator=self._random).to(rows)
            if roots is not None:
                # Its covariance is then the Fisher matrix, under which a squared size is twice the KL.
                direction.sub_(roots * (roots * direction).sum(-1, keepdim=True)).mul_(roots)
            yield direction

    def _result_in(self, returned: object) -> tuple[str, Tensor, bool]:
        """The logits if there are any, and else the first floats, with their name. The flag says which."""
        leaves = flatten("output", returned)
        floats = {name: it for name, it in leaves if isinstance(it, Tensor) and it.is_floating_point() and it.ndim}
        if not floats:
            raise InvalidValueError("The reference returns no floats, so there is no result for an error to move.")
        for name, leaf in floats.items():
            is_plain = name in PLAIN_RESULTS and is_as_wide_as_the_vocabulary(leaf.shape[-1], self._tree)
            if (is_plain or re.search(LOGITS_NAMES, name)) and leaf.ndim <= 3 and leaf.shape[-1] > 1:
                return name, leaf, True
        name = max(floats, key=lambda each: floats[each].requires_grad)
        return name, floats[name], False


@contextlib.contextmanager
def without_weight_gradients(model: nn.Module) -> Iterator[None]:
    """Freezes the weights, so that autograd does not keep every linear's input."""
    with contextlib.ExitStack() as restore:
        for weight in model.parameters():
            restore.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
        yield


def _squares_of(modules: list[str], projections: Iterable[tuple[str, Tensor | None]]) -> Array:
    """For each module, the square of its projection, and the sum of the squares of its rows' parts in that."""
    by_module: dict[str, dict[int, Array]] = {module: {} for module in modules}
    for module, by_row in projections:
        if by_row is not None:
            own = by_module[module]
            own[len(by_row)] = own.get(len(by_row), 0) + by_row.cpu().double().numpy()
    joined = (np.concatenate([np.zeros(1), *own.values()]) for own in by_module.values())
    return np.array([(each.sum() ** 2, each @ each) for each in joined]).T


def _blended(whole: Array, by_row: Array, directions: int) -> Array:
    """The square of the whole is right on average, and noisy. The sum by rows is steady, and misses that the errors
    of several tokens may add up.

    So their ratio is shrunk towards 1 as far as chance explains it, by Efron and Morris's limited translation rule.
    """
    variance, counts = 2 / directions, (whole > 0) & np.isfinite(whole)
    ratios = np.log(whole[counts] / by_row[counts]) + variance / 2
    chance = min(1.0, variance / np.square(ratios).mean()) if counts.any() else 0.0
    most, blended = _MOST_SHRINKAGE * math.sqrt(variance), by_row.copy()
    blended[counts] *= np.exp(ratios - np.clip(chance * ratios, -most, most))
    return blended


def _real_rows(result: Tensor, round: Round) -> Tensor:
    rows, batches = result.reshape(-1, result.shape[-1]), round.target_batches
    if len(batches) == 1 and batches[0].size == len(rows) and not batches[0].is_real.all():
        return rows[torch.from_numpy(batches[0].is_real)]
    return rows
