"""Finds the line that made a tensor, for where the two runs' operators cannot be paired."""

import math

from dumpd_client import _operations as operations
from dumpd_client._models import Cause, TensorInfo
from dumpd_client._operations import Operation

_PAGE = 10_000


def operator_that_made(cause: Cause, capture: str) -> Operation[TensorInfo | None]:
    """The module's first operator whose result holds the values of the cause's tensor. Later ones only view them."""
    place = f"step == {cause.step} and rank == {min(cause.ranks, default=0)}"
    names = [cause.name, f"{cause.name}.0"]  # An engine's module may return a tuple where the baseline's does not.
    wanted = f"{place} and (name in {names!r} or kind == 'op' and module == {cause.module!r})"
    found = (yield from operations.tensors(capture, filter=wanted, limit=_PAGE)).tensors
    if (wrong := next((each for each in found if each.name in names), None)) is None:
        return None
    return next((each for each in found if each.tags.get("source") and _hold_the_same(each, wrong)), None)


def _hold_the_same(first: TensorInfo, second: TensorInfo) -> bool:
    """A norm is summed in the tensor's own order, so that of a transposed copy may differ in its last digits."""
    facts = [(math.prod(each.shape), each.min, each.max, each.nan, each.inf) for each in (first, second)]
    return facts[0] == facts[1] and math.isclose(first.norm or 0, second.norm or 0, rel_tol=1e-5)
