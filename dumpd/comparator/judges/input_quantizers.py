"""Allows for modules that hold quantized weights in both runs, and so may quantize their inputs too, as W8A8 does.

That turns the least difference into whole steps of a grid. No captured value shows whether a module does so.
"""

import math
from dataclasses import replace

from dumpd.comparator.align.tokens.rounds import Round, are_alike
from dumpd.comparator.judges.calls import Call
from dumpd.comparator.judges.context import Context
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.decisions import Excuse
from dumpd.comparator.judges.limits import Limit
from dumpd.comparator.judges.noise import Noise
from dumpd.comparator.judges.operations import Operation
from dumpd.comparator.judges.unknown_inputs import widened_for_quantization
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.pairing.bundles import topology_of

MAY_QUANTIZE_INPUTS = Excuse(
    "as far apart as quantizing activations takes it, and a small bug cannot be told from that. "
    "If the model quantizes its activations, pass --quantized",
    "impossible",
    is_noise=True,
)
GRID_STEP = 0.1
"""The relative spacing of float8_e4m3, and of int8 under one scale for a token that has outliers."""
_UNRELATED = GRID_STEP / math.sqrt(6)
"""The error between two roundings to that grid which have nothing to do with each other."""


def limit_with_quantized_inputs(
    value: Measurement, operation: Operation | None, limit: Limit, flow: Dataflow, context: Context, round: Round
) -> Limit | None:
    """None if no module that may have made the value is quantized in both runs."""
    quantized = context.quantizing_modules
    if not quantized or value.entry.is_of_root("input"):
        return None
    if operation is None or (maker := flow.maker_of(value)) is None:
        return widened_for_quantization(limit, _UNRELATED)
    around = flow.fused.around(value)
    is_unmeasured = around is not None or operation.has_unseen_parts
    if not (holders := _unseen_in(around or maker, quantized, is_unmeasured=is_unmeasured)):
        return None
    # An error of e flips a share e / step of the elements. Other scales, or other quantizers before it, flip any.
    is_alone = holders == [maker.module] and not flow.fused and _has_the_same_scales(round, context)
    # The worst token may be the one that sets a scale for all.
    error = max([limit.expected, *(each.worst for each in limit.inherited)])
    typical = min(math.sqrt(error * GRID_STEP), _UNRELATED) if is_alone else _UNRELATED
    return replace(limit, inherited=[*limit.inherited, Noise(typical, _UNRELATED)])


def _has_the_same_scales(round: Round, context: Context) -> bool:
    """A scale may be taken over all that a rank is given: its shard, the other tokens of the step, and padding."""
    topologies = {topology_of(replica) for side in context.sides for replica in side.replicas}
    return len(topologies) == 1 and are_alike(round.baseline_batches, round.target_batches) and not round.has_padding


def _unseen_in(call: Call, modules: frozenset[str], *, is_unmeasured: bool) -> list[str]:
    """A child that was seen to run answers for its own values, unless they are fused, or gathered as an expert's."""
    seen = () if is_unmeasured else tuple(f"{child}." for child in call.children)
    own = f"{call.module}." if call.module else ""
    return [each for each in modules if f"{each}.".startswith(own) and not f"{each}.".startswith(seen)]
