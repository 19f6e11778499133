"""Looks, where every name pairs, for a tensor that one run holds in another order of columns."""

from collections.abc import Hashable, Sequence

import numpy as np

from dumpd.comparator.model.names import in_any_layer
from dumpd.comparator.pairing.bundles import Bundle, Side
from dumpd.comparator.pairing.matching import pair_bundles
from dumpd.comparator.ports.calls import Key, key_of
from dumpd.comparator.ports.matches import NEAR, Match
from dumpd.comparator.ports.nearest import best_plain
from dumpd.comparator.ports.samples import Probe, Tokens

_NEARER = 8


def first_permuted(
    sides: Sequence[Side], bundles: Sequence[list[Bundle]], tokens: Sequence[Tokens]
) -> tuple[Key, Key] | None:
    """Each side's key of the first tensor that is far from its namesake, if the order of its columns explains that.

    A convention holds in every layer, so each module is read in its first layer alone.
    """
    distinct: dict[Hashable, list[Bundle]] = {}
    for pair in pair_bundles(*map(_of_first_layers, bundles)):
        contents = tuple(tuple(it.entry.checksum for it in each.shards) for each in pair.bundles)
        if len(set(contents)) == 2:
            distinct.setdefault(contents, pair.bundles[::-1])
    for both in distinct.values():
        own, theirs = (Probe(side, [it], rows).values for side, it, rows in zip(sides, both, tokens, strict=True))
        if own and theirs and (match := best_plain(own[0], theirs[0])) and match.error > NEAR / 2:
            is_permuted = match.sample.is_float and _NEARER * _error_in_any_order(match) < match.error
            return (key_of(both[0]), key_of(both[1])) if is_permuted else None
    return None


def _of_first_layers(bundles: list[Bundle]) -> list[Bundle]:
    firsts: dict[str, Bundle] = {}
    for bundle in (each for each in bundles if each.entry.kind == "output" and each.entry.module):
        firsts.setdefault(in_any_layer(bundle.entry.name), bundle)
    return list(firsts.values())


def _error_in_any_order(match: Match) -> float:
    samples = match.sample, match.sources[0][1]
    own, theirs = (np.sort(each.read()[samples[0].present & samples[1].present]) for each in samples)
    return float(np.linalg.norm(own - theirs) / (np.linalg.norm(theirs) + 1e-30))
