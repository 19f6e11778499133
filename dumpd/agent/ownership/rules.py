"""What each of torch's operators does to rows. One that has no rule here may carry any row into any other."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dumpd.agent.ownership import attention, picks
from dumpd.agent.ownership.call import OperatorCall, tensors_in
from dumpd.agent.ownership.marks import CONSTANT, OUTSIDE, Marks, is_all_foreign, merged, of_requests
from dumpd.agent.runtime import torch_private_dispatch as dispatch

Rule = Callable[[OperatorCall, Tensor], Marks | None]
"""Gives the marks of one result."""

_REORDERS = re.compile(r"permute|sort|shuffle|scatter|(?<!all_)gather|dispatch|all_?to_?all")
_EXCHANGES = re.compile(r"all_?reduce|broadcast|recv|^reduce_$")
_MASKED_BELOW = -9000


@functools.lru_cache(maxsize=4096)
def rule_for(func: Any) -> Rule:
    namespace, _, name = dispatch.operator_name(func).rpartition("::")
    if namespace not in ("aten", "higher_order"):
        return _unordered if _REORDERS.search(name) else _exchanged if _EXCHANGES.search(name) else kernel
    if (rule := _BY_NAME.get(name := name.removesuffix("_"))) is not None:
        return rule
    if "attention" in name or name == "_transformer_encoder_layer_fwd":
        return attention.fused
    if dispatch.is_pointwise(func):
        return _pointwise
    return _along_dims if {"dim", "dims"} & dispatch.argument_names(func) else _mixing


def marks_for(call: OperatorCall, rule: Rule, result: Tensor) -> Marks | None:
    """The rules follow rows. Only those that work element by element also leave attention's columns in place."""
    marks = rule(call, result)
    keeps_columns = rule in (_pointwise, _masking, _exponential) or isinstance(rule, attention.ProductRule)
    return marks if marks is None or keeps_columns else marks.with_columns_moved()


def _unordered(call: OperatorCall, result: Tensor) -> None:
    return None


def _outside(call: OperatorCall, result: Tensor) -> Marks:
    return OUTSIDE


def _mixing(call: OperatorCall, result: Tensor) -> Marks | None:
    every = [call.marks(each) for each in call.inputs]
    found = merged([marks and marks.mixed() for marks in every])
    return None if found is None or (any(marks is None for marks in every) and not found.foreign.any()) else found


def _pointwise(call: OperatorCall, result: Tensor) -> Marks | None:
    return merged([call.broadcast(each, result.ndim) for each in call.inputs])


def _masking(call: OperatorCall, result: Tensor) -> Marks | None:
    if (scores := attention.masked(call, result)) is not None:
        return scores
    # One flag for each token only chooses, as that of a sharded vocabulary does, which comes out of compiled code.
    flags = [each for each in call.inputs if each.dtype is torch.bool and each.numel() == call.token_count]
    given = [each for each in call.inputs if not (call.marks(each) is OUTSIDE and any(each is flag for flag in flags))]
    is_choice = result.numel() > call.token_count and result.is_floating_point()
    return merged([call.broadcast(each, result.ndim) for each in (given if is_choice else call.inputs)])


def _sorted(call: OperatorCall, result: Tensor) -> Marks | None:
    return picks.sorted_values(call, result) or _along_dims(call, result)


def _softmax(call: OperatorCall, result: Tensor) -> Marks | None:
    return attention.weighted(_along_dims(call, result))


def _exponential(call: OperatorCall, result: Tensor) -> Marks | None:
    return attention.weighted(_pointwise(call, result))


def _with_weights(rule: Rule, count: int | None = None) -> Rule:
    """For an operator whose further arguments, or `count` of them, reach every row. They are weights as a rule."""

    def with_weights(call: OperatorCall, result: Tensor) -> Marks | None:
        others = of_requests(map(call.marks, call.inputs[1:][:count]))
        return (marks := rule(call, result)) and merged([marks, *(each.mixed() for each in others)])

    return with_weights


def _like_first(call: OperatorCall, result: Tensor) -> Marks | None:
    return call.broadcast(call.inputs[0], result.ndim)


def _copy(call: OperatorCall, result: Tensor) -> Marks | None:
    return call.broadcast(call.args[1], result.ndim) if isinstance(call.args[1], Tensor) else filled(call, result)


def _blank(call: OperatorCall, result: Tensor) -> Marks:
    """With rows, for the model to fill one request at a time."""
    sizes = list(result.shape)
    if not (axes := [axis for axis, size in enumerate(sizes) if size > 1]):
        return CONSTANT
    axis = next((axis for axis in axes if sizes[axis] == call.token_count), axes[0])
    return Marks(np.zeros(sizes[axis], bool), axis, is_constant=True)


def filled(call: OperatorCall, result: Tensor) -> Marks | None:
    """Any number but those of masks may be a user's."""
    value = call.args[-1]
    is_usual = isinstance(value, int | float) and (value in (0, 1, -1) or value < _MASKED_BELOW)
    return _blank(call, result) if is_usual else None


def _unwritten(call: OperatorCall, result: Tensor) -> Marks | None:
    """A kernel that torch does not see, such as Triton's, may fill it. With the tokens' shape, it has their order."""
    if (marks := call.by_shape(result)) is not None or not call.inputs:
        return marks
    # `new_empty` may differ from its source only in width, as where latent attention puts its keys together.
    marks, leading = call.marks(call.inputs[0]), call.inputs[0].shape[:-1]
    has_rows = marks is not None and not marks.is_constant and marks.axis in range(len(leading))
    return marks if has_rows and leading == result.shape[:-1] else None


def _along_dims(call: OperatorCall, result: Tensor) -> Marks | None:
    dims = call.named.get("dim", call.named.get("dims"))
    return merged([_without(call.marks(each), each, dims, result) for each in call.inputs])


def _without(marks: Marks | None, given: Tensor, dims: Any, result: Tensor) -> Marks | None:
    """After an operator that mixes the elements along `dims`, and may remove those."""
    if marks is None or marks.axis is None:
        return marks
    mixed = {dim % given.ndim for dim in ([dims] if isinstance(dims, int) else dims or range(given.ndim))}
    axis = marks.axis - (sum(dim < marks.axis for dim in mixed) if result.ndim < given.ndim else 0)
    is_kept = marks.axis not in mixed and result.shape[axis : axis + 1] == (len(marks.foreign),)
    return marks.at(axis) if is_kept else marks.mixed()


def _over(dims: Callable[[OperatorCall], Any]) -> Rule:
    return lambda call, result: _without(call.marks(call.args[0]), call.args[0], dims(call), result)


def _convolved(call: OperatorCall) -> list[int]:
    strides, pads = (np.broadcast_to(call.named[name], call.args[1].ndim - 2) for name in ("stride", "padding"))
    reaches = enumerate(zip(call.args[1].shape[2:], strides, pads, strict=True), 2)
    return [1, *(axis for axis, reach in reaches if reach != (1, 1, 0))]


def _batch_norm(call: OperatorCall, result: Tensor) -> Marks | None:
    return (_mixing if call.named.get("training") or result is not call.results[0] else _like_first)(call, result)


def _repeated(call: OperatorCall, result: Tensor) -> Marks | None:
    marks = _like_first(call, result)
    if marks is None or marks.axis is None:
        return marks
    return marks._replace(foreign=np.resize(marks.foreign, result.shape[marks.axis]))


def _padded(call: OperatorCall, result: Tensor) -> Marks | None:
    if (marks := call.marks(call.args[0])) is None or marks.axis is None:
        return marks
    place = 2 * (result.ndim - 1 - marks.axis)
    ends = tuple(call.args[1][place : place + 2]) or (0, 0)
    return marks._replace(foreign=np.pad(marks.foreign, ends)) if min(ends) >= 0 else marks.mixed()


def joined(call: OperatorCall, result: Tensor) -> Marks | None:
    """`cat` and `stack`."""
    dim = call.named.get("dim", 0) % result.ndim
    parts = [each for each in call.args[0] if each.numel()]
    every = [call.marks(each) for each in parts]
    is_stacked = bool(parts) and parts[0].ndim < result.ndim
    if is_stacked:
        every = [marks and marks.shifted(marks.axis is not None and marks.axis >= dim) for marks in every]
    if not (known := of_requests(every)):
        return merged(every)
    if any(marks.axis not in (dim, None) for marks in known):
        return None if any(map(call.is_unordered, parts)) else merged(every)
    sizes = [1 if is_stacked else part.shape[dim] for part in parts]
    flags = [marks.along(dim, size) if marks else np.ones(size, bool) for marks, size in zip(every, sizes, strict=True)]
    foreign = np.concatenate(flags)
    whole = Marks(foreign, dim, False, next((marks.columns for marks in known if marks.columns is not None), None))
    has_rows = any(marks.axis is not None for marks in known) or foreign.any() != foreign.all()
    return whole if has_rows else whole.mixed()


def kernel(call: OperatorCall, result: Tensor) -> Marks | None:
    """An engine's own kernel, such as a fused norm or paged attention, gives a row for each row that it is given."""

    def known(given: Tensor) -> Marks | None:
        """Without its caches, and the indices into those."""
        marks = call.marks(given)
        is_index = not given.is_floating_point() and given is not call.inputs[0] and is_all_foreign(marks)
        return None if marks is OUTSIDE or is_index else marks

    read = [each for each in call.inputs if each.ndim and not any(each is out for out in call.results)]
    if any(each.is_floating_point() and call.by_shape(each) and known(each) is None for each in read[:1]):
        return None
    found = [rows for each in call.inputs for rows in _rows_in(result, each, known(each))]
    is_cache = any(result is each for each in call.inputs) and known(result) is None
    return None if is_cache or not found else merged([each for each in found if each.axis == found[0].axis])


def _exchanged(call: OperatorCall, result: Tensor) -> Marks | None:
    """Ranks that share the step exchange its own rows. Any further row may be a request's on another rank."""
    if (marks := kernel(call, result)) is None or call.by_shape(result) is not None:
        return marks
    return marks if (marks.foreign.any() if marks.axis is None else len(marks.foreign) == call.token_count) else None


def _rows_in(result: Tensor, given: Tensor, marks: Marks | None) -> Iterator[Marks]:
    if marks is not None and not marks.is_constant and given.ndim:
        axis = marks.axis or 0
        fitting = (each for each in (axis, 0, 1) if result.shape[each : each + 1] == (given.shape[axis],))
        if (own := next(fitting, None)) is not None:
            yield marks.at(own)


def written_by(func: Any, call: OperatorCall, result: Any) -> list[Tensor]:
    """What the operator changed in place, and its results but for views."""
    changed = [each for name in dispatch.written_arguments(func) for each in tensors_in(call.named.get(name))]
    if dispatch.operator_name(func).startswith("c10d::") and rule_for(func) is _exchanged:  # It does not declare them.
        changed = call.inputs
    given = {dispatch.storage_address(each) for each in (*call.inputs, *changed)}
    return [*(each for each in tensors_in(result) if dispatch.storage_address(each) not in given), *changed]


_NAMES: dict[Rule, str] = {
    _pointwise: """_to_copy clone tril triu lerp rsub floor_divide polar complex _conj_physical gelu
        elu celu leaky_relu softplus mish hardtanh hardswish hardsigmoid threshold log_sigmoid_forward _prelu_kernel
        native_dropout""",
    _masking: "add masked_fill where",
    _softmax: "_softmax _safe_softmax softmax",
    _exponential: "exp",
    _sorted: "sort",
    _like_first: "empty_like",
    _with_weights(_like_first, 1): "isin bucketize _grouped_mm _scaled_mm",
    _with_weights(_like_first): "_int_mm _weight_int8pack_mm _weight_int4pack_mm",
    _copy: "copy fill",
    _blank: "zeros ones zero zeros_like ones_like new_zeros new_ones arange eye",
    _mixing: "renorm _weight_norm_interface",  # Their `dim` is the one that they do not mix.
    filled: "full full_like new_full scalar_tensor",
    _unwritten: "empty new_empty empty_strided new_empty_strided",
    _outside: "set resize lift_fresh_copy",
    _with_weights(_over(lambda call: range(-len(call.args[1]), 0))): "native_layer_norm _fused_rms_norm rms_norm",
    _with_weights(_over(lambda call: range(1, call.args[0].ndim))): "native_group_norm",
    _with_weights(_over(_convolved)): "convolution",
    _with_weights(_batch_norm): "native_batch_norm cudnn_batch_norm _native_batch_norm_legit_no_training",
    _repeated: "repeat",
    _padded: "constant_pad_nd",
    joined: "cat stack",
    attention.ProductRule(0): "mm bmm mv",
    attention.ProductRule(1): "addmm baddbmm addmv _addmm_activation",
    picks.indexed: "index _unsafe_index index_select embedding",
    picks.gathered: "gather",
    picks.put: "index_put _index_put_impl",
    picks.scattered: "scatter scatter_add scatter_reduce index_add index_copy index_reduce index_fill",
    picks.masked_in: "masked_scatter",
}
_BY_NAME = {name: rule for rule, names in _NAMES.items() for name in names.split()}
