"""The rules for products and for attention, in which a token's row meets the rows of others.

A product with other requests' rows, or with data of unknown origin, is no longer the token's own. Only attention may
read those, if a mask keeps them from it or if the model has chosen its keys from a key-value cache.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from dumpd.agent.ownership.call import OperatorCall
from dumpd.agent.ownership.marks import ColumnMarks, Marks, is_all_foreign, merged, of_requests
from dumpd.agent.runtime import torch_private_dispatch as dispatch

_MASKS = ("attn_mask", "attn_bias", "bias", "mask", "cum_seq_q", "cu_seqlens_q")


@dataclass(frozen=True)
class ProductRule:
    """The rule for an operator that multiplies two matrices, such as `mm` or `baddbmm`."""

    left: int
    """The place of the first factor among the arguments. Any before it is added."""

    def __call__(self, call: OperatorCall, result: Tensor) -> Marks | None:
        a, b = call.args[self.left : self.left + 2]
        found = _product(a, b, call.marks(a), call.marks(b), result)
        if found and found.columns and call.origins.is_from_a_cache(b):
            found = found._replace(columns=found.columns._replace(is_apart=True))
        added = call.args[: self.left]
        if added and found and found.columns and result.ndim > 2:
            return _with_masks(call, found, added, result)
        return merged([found, *(call.broadcast(each, result.ndim) for each in added)])


def _product(a: Tensor, b: Tensor, left: Marks | None, right: Marks | None, result: Tensor) -> Marks | None:
    if left is not None and (columns := left.columns) is not None:
        left = left._replace(columns=None)
        if columns.is_weights and left.axis != a.ndim - 1:
            return left
        if not columns.is_own:
            return left._replace(foreign=np.ones_like(left.foreign)).mixed()
    if left is not None and left.axis == a.ndim - 1:
        left = left.mixed()
    if right is not None and right.axis is not None:
        is_summed = right.axis == max(0, b.ndim - 2)
        right = right.mixed() if is_summed else right.shifted(result.ndim - b.ndim)
        if is_summed:
            return merged([left, right])
    # Scores of a single query, against a single key, or against keys whose rows are not known.
    if left and right and len(of_requests([left, right])) == 2 and None in (left.axis, right.axis):
        return left._replace(columns=ColumnMarks(right.foreign).joined(right.columns))
    return merged([left, right])


def masked(call: OperatorCall, result: Tensor) -> Marks | None:
    """For an operator that may apply a mask. None unless it does so to attention's scores."""
    for given in call.inputs:
        if given.is_floating_point() and (marks := call.broadcast(given, result.ndim)) and marks.columns:
            masks = [each for each in call.inputs if each is not given]
            if given.shape == result.shape and any(each.ndim for each in masks):
                return _with_masks(call, marks, masks, result)
    return None


def _with_masks(call: OperatorCall, scores: Marks, masks: list[Tensor], result: Tensor) -> Marks | None:
    """An engine makes its masks outside the model, of what it knows of all requests."""
    every = [call.broadcast(each, result.ndim) for each in masks]
    found = merged([scores, *(marks for marks in every if not is_all_foreign(marks))])
    assert found is not None
    assert found.columns is not None
    is_added = any(is_all_foreign(marks) and each.is_floating_point() for each, marks in zip(masks, every, strict=True))
    has_unknown = found.columns.has_unknown or is_added
    is_weights = found.columns.is_weights and not is_added
    return found._replace(columns=found.columns._replace(is_apart=True, has_unknown=has_unknown, is_weights=is_weights))


def weighted(marks: Marks | None) -> Marks | None:
    """After a softmax, the keys that are kept from a token have no weight."""
    if marks is None or marks.columns is None or not marks.columns.is_apart:
        return marks
    return marks._replace(columns=marks.columns._replace(is_weights=True))


def fused(call: OperatorCall, result: Tensor) -> Marks | None:
    query, *others = call.inputs
    if result is not call.results[0] or result.ndim != query.ndim or (marks := call.marks(query)) is None:
        return None
    has_mask = any(isinstance(call.named.get(name), Tensor) for name in _MASKS)
    if has_mask or dispatch.operator_name(call.func).startswith("higher_order::"):
        return marks
    is_layer = "encoder_layer" in dispatch.operator_name(call.func)
    read = [each for each in ([query] if is_layer else others[:2]) if not call.origins.is_from_a_cache(each)]
    return merged([marks, *(_attended(call, each) for each in read)])


def _attended(call: OperatorCall, keys: Tensor) -> Marks | None:
    """What unmasked keys or values give to each query."""
    if (marks := call.marks(keys)) is None or marks.is_constant or marks.axis is None:
        return marks
    if marks.axis != keys.ndim - 2:
        return marks if marks.axis == 0 else marks.mixed()
    is_causal = call.named.get("is_causal") and call.inputs[0].shape[-2] == keys.shape[-2]
    return marks._replace(foreign=np.logical_or.accumulate(marks.foreign)) if is_causal else marks.mixed()
