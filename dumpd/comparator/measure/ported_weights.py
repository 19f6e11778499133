"""Puts the fingerprints of another implementation's weights under the frame's names, and in its order of rows.

Implementations may store one function in different weights, as when a norm's are folded into the next matrix. So a
weight pairs only if it is near its counterpart in most layers. Any other shows in the tensors that it is used for.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from dumpd.comparator.measure.weight_layouts import line_up
from dumpd.comparator.model.names import in_any_layer
from dumpd.comparator.pairing.weights import ReplicaWeights, Weight
from dumpd.comparator.ports.arrangements import Arrangement
from dumpd.comparator.ports.modules import ModuleLink
from dumpd.comparator.ports.port import Port
from dumpd.store.format.dtypes import Array
from dumpd.store.format.fingerprints import Fingerprint, vector_type

_NEAR = 0.25


def under_the_frames_names(
    baseline: ReplicaWeights, target: ReplicaWeights, port: Port
) -> tuple[ReplicaWeights, ReplicaWeights]:
    """What does not pair is left to one side."""
    frame, other = map(copy.copy, (baseline, target)[:: 1 if port.frame == "baseline" else -1])
    theirs = by_module(other)
    own = by_module(frame)
    frame.by_name, other.by_name = {each.name: each for each in frame.by_name.values()}, {}
    layers: dict[Hashable, list[tuple[Weight, Weight, float]]] = defaultdict(list)
    for link in port.modules:
        for weight in own.get(link.module, ()):
            options = list(_counterparts(weight, [theirs.get(it, []) for it in link.sources], link.arrangement))
            found = _nearest(weight, options)
            if found and math.isinf(found[1]) and (unpadded := _without_padding(weight, link)):
                frame.by_name[weight.name], found = unpadded, _nearest(unpadded, options)
            if found:
                layers[in_any_layer(weight.name)].append((weight, *found))
    for members in layers.values():
        is_alike = 2 * sum(error < _NEAR for *_, error in members) >= len(members)
        for weight, counterpart, _ in members:
            name = weight.name if port.keeps_names else counterpart.name
            counterpart = replace(counterpart, name=name, module=weight.module)
            # Even one that does not pair says in how many bits it is stored.
            other.by_name[weight.name] = counterpart if is_alike else _unread(counterpart)
    return (frame, other) if port.frame == "baseline" else (other, frame)


def weights_error(link: ModuleLink, frame: dict[str, list[Weight]], other: dict[str, list[Weight]]) -> float:
    """How far the furthest of a module's weights is from its sources'. Both sides' weights are by module."""
    sources = [other.get(each, []) for each in link.sources]
    own = frame.get(link.module, ())
    found = (_nearest(weight, list(_counterparts(weight, sources, link.arrangement))) for weight in own)
    return max((each[1] if each else math.inf for each in found), default=math.inf)


def by_module(weights: ReplicaWeights) -> dict[str, list[Weight]]:
    found = defaultdict(list)
    for weight in weights.by_name.values():
        if not weight.first.is_buffer:
            found[weight.module].append(weight)
    return found


def _counterparts(weight: Weight, modules: list[list[Weight]], arrangement: Arrangement) -> Iterator[Weight]:
    """One for each of the sources' weights that has as many axes, under each orientation that may fit."""
    for first in (each for each in modules[0] if len(each.first.shape) == len(weight.first.shape)):
        parts = [each for own in modules for each in own if each.first.key == first.first.key]
        if len(parts) < len(modules):
            continue
        if any(shard.unread for each in (weight, *parts) for shard in each.shards):
            yield _unread(first)
        elif arrangement.is_identity:
            yield from (first, _transposed(first)) if len(first.first.shape) == 2 else (first,)
        elif len(first.first.shape) in (1, 2):
            for own in (parts, list(map(_transposed, parts))) if len(first.first.shape) == 2 else (parts,):
                if whole := _rearranged(own, arrangement):
                    yield from (whole, _transposed(whole)) if len(first.first.shape) == 2 else (whole,)


def _nearest(weight: Weight, options: Sequence[Weight]) -> tuple[Weight, float] | None:
    """Of a norm's weight and bias, each is nearest to its own kind."""

    def error(option: Weight) -> float:
        if option.first.unread or weight.first.unread:
            return np.inf
        with np.errstate(all="ignore"):
            return float(np.nan_to_num(lined.error, nan=np.inf)) if (lined := line_up(option, weight)) else np.inf

    alike = [each for each in options if each.first.key == weight.first.key] or options
    return min(((each, error(each)) for each in alike), key=lambda each: each[1], default=None)


def _without_padding(weight: Weight, link: ModuleLink) -> Weight | None:
    """Rows that pad a vocabulary need not be zero."""
    if link.arrangement.width == link.width or len(weight.first.shape) not in (1, 2) or weight.first.unread:
        return None
    return _rearranged([weight], Arrangement.of(np.arange(link.arrangement.width), [link.width]))


def _unread(weight: Weight) -> Weight:
    reason = "the implementations store it differently"
    return replace(
        weight, shards=[msgspec.structs.replace(each, unread=each.unread or reason) for each in weight.shards]
    )


def _transposed(weight: Weight) -> Weight:
    def of(shard: Fingerprint) -> Fingerprint:
        data = np.roll(shard.numbers(), shard.shape[1], 1).tobytes()
        return msgspec.structs.replace(shard, shape=shard.shape[::-1], data=data, placements=())

    return replace(weight, shards=list(map(of, weight.shards)))


def _rearranged(parts: list[Weight], arrangement: Arrangement) -> Weight | None:
    """Each row of a weight makes one column of its module's result. A column's sum is known only if no row is left."""
    shards: list[Fingerprint] = []
    for part, width in zip(parts, arrangement.widths, strict=True):
        distinct = list({each.data: each for each in part.shards}.values())
        if sum(each.shape[0] for each in distinct) != width:
            return None
        shards += distinct
    if len({each.shape[1:] for each in shards}) > 1:
        return None
    first, picked = shards[0], arrangement.columns
    numbers: Array = np.concatenate([each.numbers()[..., : each.shape[0]] for each in shards], axis=-1)[..., picked]
    if not first.is_vector:
        columns = np.array([each.numbers()[:, each.shape[0] :] for each in shards], np.float64)
        totals = np.array([columns[:, 0].sum(axis=0), np.hypot.reduce(columns[:, 1])])
        has_all = np.array_equal(np.sort(picked), np.arange(sum(arrangement.widths)))
        numbers = np.hstack([numbers, totals if has_all else np.full_like(totals, np.nan)])
    whole = msgspec.structs.replace(
        first,
        shape=(len(picked), *first.shape[1:]),
        data=numbers.astype(vector_type(first.dtype) if first.is_vector else "<f4").tobytes(),
        placements=(),
        peak=max(each.peak for each in shards),
        fits=first.fits if len({each.fits for each in shards}) == 1 else None,
    )
    return replace(parts[0], shards=[whole] * len(parts[0].holders))
