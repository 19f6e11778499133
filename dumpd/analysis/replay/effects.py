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
from dumpd.analysis.replay.forcing import Lookup
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.measure.logits import NAMES, PLAIN_RESULTS, is_as_wide_as_the_vocabulary
from dumpd.comparator.model.records import Effect, Summary
from dumpd.comparator.pairing.tree import ModuleTree
from dumpd.core.errors import InvalidValueError
from dumpd.store.format.dtypes import Array
from dumpd.store.format.records import Entry

_FEWEST_DIRECTIONS, _MOST_DIRECTIONS, _CHEAP_PRODUCTS = 16, 64, 2**37
"""More than the fewest are taken as far as their weights times their rows stay under that."""
_MOST_SHRINKAGE = 1.5
"""In standard errors."""


class _Injection(torch.autograd.Function):
    """Goes on with the captured value. Its gate's gradient is, row by row, what the error does to the result."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, captured: Tensor, gate: Tensor | None) -> Tensor:
        ctx.error = None if gate is None else torch.where(captured == own, 0, captured - own)
        return captured.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor | None]:
        return gradient, None, None if ctx.error is None else (gradient * ctx.error).sum(-1).reshape(-1)


class EffectTally:
    """Sums each module's effect over the forward passes of a replay."""

    def __init__(self, sites: list[Site], tree: ModuleTree) -> None:
        self._parents, self._tree = {site.info.path: site.info.parent for site in sites}, tree
        self._weights = sum(each.numel() for each in sites[0].module.parameters())
        self._gates: list[tuple[str, Tensor]] = []
        self._sizes: dict[str, float] = defaultdict(float)
        self._positions, self._are_logits = 0, True
        self._random = torch.Generator().manual_seed(0)

    def injecting(self, lookup: Lookup) -> Lookup:
        """The same captured values, through which gradients flow as if the reference had computed them."""

        def injected(entry: Entry, own: Tensor) -> Tensor | None:
            captured = lookup(entry, own.detach())
            if captured is None or not captured.is_floating_point():
                return captured
            gate = None
            if not torch.equal(captured, own):
                # A child's input comes from its parent's own code.
                maker = entry.module if entry.kind == "output" else self._parents[entry.module or ""]
                gate = own.new_zeros(math.prod(own.shape[:-1]), requires_grad=True)
                self._gates.append((maker or "", gate))
            with torch.enable_grad():  # A lookup is hidden from autograd.
                result: Tensor = _Injection.apply(own, captured, gate)  # type: ignore[no-untyped-call]
            return result

        return injected

    def add(self, returned: object, round: Round) -> None:
        """Takes what the forward pass returned."""
        gates, self._gates = self._gates, []
        result, self._are_logits = self._result_in(returned)
        rows = _real_rows(result, round)
        self._positions += len(rows)
        if not gates:
            return
        if not rows.requires_grad:
            raise InvalidValueError(
                "No gradient reaches the reference's result, so effects cannot be estimated. "
                "Give a model whose forward does not detach it, nor run under no_grad."
            )
        count = min(max(_CHEAP_PRODUCTS // max(1, self._weights * len(rows)), _FEWEST_DIRECTIONS), _MOST_DIRECTIONS)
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

    def _directions(self, rows: Tensor, count: int) -> Iterator[Tensor]:
        roots = rows.softmax(-1).sqrt_() if self._are_logits else None
        for _ in range(count):
            direction = torch.randn(rows.shape, generator=self._random).to(rows)
            if roots is not None:
                # Its covariance is then the Fisher matrix, under which a squared size is twice the KL.
                direction.sub_(roots * (roots * direction).sum(-1, keepdim=True)).mul_(roots)
            yield direction

    def _result_in(self, returned: object) -> tuple[Tensor, bool]:
        """The logits if there are any, and else the first floats. The flag says which."""
        leaves = flatten("output", returned)
        floats = {name: it for name, it in leaves if isinstance(it, Tensor) and it.is_floating_point() and it.ndim}
        if not floats:
            raise InvalidValueError("The reference returns no floats, so there is no result for an error to move.")
        for name, leaf in floats.items():
            is_plain = name in PLAIN_RESULTS and is_as_wide_as_the_vocabulary(leaf.shape[-1], self._tree)
            if (is_plain or re.search(NAMES, name)) and leaf.ndim <= 3 and leaf.shape[-1] > 1:
                return leaf, True
        return next((each for each in floats.values() if each.requires_grad), next(iter(floats.values()))), False


@contextlib.contextmanager
def without_weight_gradients(model: nn.Module) -> Iterator[None]:
    """Or autograd would keep every linear's input."""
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
