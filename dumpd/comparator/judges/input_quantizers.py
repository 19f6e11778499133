"""Allows for modules that hold quantized weights in both runs, and so may quantize their inputs too, as W8A8 does.

That turns the least difference into whole steps of a grid. No captured value shows whether a module does so.
"""

import math
from dataclasses import replace

from dumpd.comparator.judges.calls import Call
from dumpd.comparator.judges.context import Context
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.decisions import Excuse
from dumpd.comparator.judges.limits import Limit
from dumpd.comparator.judges.noise import Noise
from dumpd.comparator.judges.unknown_inputs import widened_for_quantization
from dumpd.comparator.measure.measurement import Measurement

MAY_QUANTIZE_INPUTS = Excuse(
    "as far apart as quantizing activations takes it, and a small bug cannot be told from that. "
    "If the model quantizes its activations, pass --quantized",
    "impossible",
    is_noise=True,
)
_STEP = 0.1
"""The relative spacing of float8_e4m3, and of int8 under one scale for a token that has outliers."""
_UNRELATED = _STEP / math.sqrt(6)
"""The error between two roundings to that grid which have nothing to do with each other."""


def limit_with_quantized_inputs(
    value: Measurement, limit: Limit, flow: Dataflow, context: Context, *, has_known_inputs: bool
) -> Limit | None:
    """None if no module that may have made the value is quantized in both runs."""
    quantized = context.quantized_modules
    if not quantized or value.entry.is_of_root("input"):
        return None
    if not has_known_inputs or (maker := flow.maker_of(value)) is None:
        return widened_for_quantization(limit, _UNRELATED)
    around = flow.fused.around(value)
    if not (holders := _unseen_in(around or maker, quantized, is_fused=around is not None)):
        return None
    # An error of e flips a share e / step of the elements. Other shards, or other quantizers before it, flip any.
    is_alone = holders == [maker.module] and not flow.fused and len({each.size for each in context.manifests}) == 1
    typical = min(math.sqrt(limit.expected * _STEP), _UNRELATED) if is_alone else _UNRELATED
    return replace(limit, inherited=[*limit.inherited, Noise(typical, _UNRELATED)])


def _unseen_in(call: Call, modules: frozenset[str], *, is_fused: bool) -> list[str]:
    """A child that was seen to run answers for its own values."""
    seen = () if is_fused else tuple(f"{child}." for child in call.children)
    own = f"{call.module}." if call.module else ""
    return [each for each in modules if f"{each}.".startswith(own) and not f"{each}.".startswith(seen)]
