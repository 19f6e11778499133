"""Pairs what the two sides hold of a step, name with name."""

import itertools
from collections import defaultdict
from collections.abc import Hashable

from dumpd.comparator.pairing.bundles import Bundle, encoded, merge_orders
from dumpd.store.format.records import Entry
from dumpd.store.format.roles import last_word, role_by_name

_MAX_CHOICES = 64


class Pair:
    """One tensor or value as both runs hold it. A run that lacks it has None."""

    __slots__ = ("all_tensors", "baseline", "bundles", "entry", "selected", "target")

    def __init__(self, baseline: Bundle | None, target: Bundle | None) -> None:
        self.baseline, self.target = baseline, target
        self.bundles = list(filter(None, (target, baseline)))
        """The target's comes first."""
        self.entry: Entry = self.bundles[0].entry
        self.all_tensors, self.selected = True, False
        for bundle in self.bundles:
            for shard in bundle.shards:
                self.all_tensors &= shard.entry.key is not None
                self.selected |= shard.entry.selected

    @property
    def was_dropped(self) -> bool:
        return any(shard.entry.dropped for bundle in self.bundles for shard in bundle.shards)


def pair_bundles(baseline: list[Bundle], target: list[Bundle]) -> list[Pair]:
    """Returns the pairs in execution order. Bundles that find no partner under one naming are tried under the next."""
    partners: dict[Bundle, Bundle] = {}
    lefts, rights = baseline[::-1], target
    for by_tags, name in itertools.product((True, False), NAMINGS):
        waiting: dict[Hashable, list[Bundle]] = defaultdict(list)
        for bundle in lefts if rights else ():
            waiting[name(bundle), _place_of(bundle, by_tags)].append(bundle)
        for bundle in rights if waiting else ():
            found = waiting.get((name(bundle), _place_of(bundle, by_tags)), [])
            for at in range(-1, -1 - min(len(found), _MAX_CHOICES), -1):
                if _fit(found[at], bundle):
                    partners[bundle] = found.pop(at)
                    partners[partners[bundle]] = bundle
                    break
        lefts, rights = ([each for each in side if each not in partners] for side in (lefts, rights))
    pairs = {bundle: Pair(partners.get(bundle), bundle) for bundle in target}
    pairs.update({bundle: pairs[partners[bundle]] if bundle in partners else Pair(bundle, None) for bundle in baseline})
    sides = sorted((target, baseline), key=_doubt_of_order)
    return merge_orders([pairs[bundle] for bundle in side] for side in sides)


def _doubt_of_order(side: list[Bundle]) -> tuple[int, ...]:
    """A compiler reorders calls. And the fewer the ranks, the less of a side's order is guessed."""
    return (side[0].replica.ranks[0].order, bool(side[0].side.tree.fused), side[0].replica.size) if side else ()


def _place_of(bundle: Bundle, by_tags: bool) -> Hashable:
    return (bundle.turn, bundle.is_encoders, encoded(bundle.tags)) if by_tags else (bundle.call, bundle.is_handoff)


def _fit(left: Bundle, right: Bundle) -> bool:
    """Whether the tags of one are among those of the other. A tag that only one run has does not prevent a pair."""
    if not (left.tags and right.tags):
        return True
    fewer, more = sorted((left.tags, right.tags), key=len)
    return all(tag in more and more[tag] == value for tag, value in fewer.items())


def _as_passed(bundle: Bundle) -> str:
    return bundle.side.common_name(bundle.entry.name)


def _by_parameter(bundle: Bundle) -> str:
    return bundle.side.common_name(bundle.entry.alias or bundle.entry.name)


def _by_meaning(bundle: Bundle) -> str:
    """Names a lone result like the first of a tuple, and token ids or positions alike whatever they were called."""
    entry = bundle.entry
    name = entry.alias or entry.name
    if entry.role in ("token_ids", "positions") and last_word(name) != "cache_position":
        return f"<{entry.role}>" if role_by_name(name) or entry.is_of_root("input") else name
    name = _as_passed(bundle)
    if entry.is_presumed:  # It often is the module's first argument or result. The judge minds only if it agrees.
        return name.rpartition(".")[0] + (".input.0" if entry.kind == "input" else ".output")
    return name.removesuffix(".0") if entry.kind == "output" and name.endswith("output.0") else name


NAMINGS = (_as_passed, _by_parameter, _by_meaning)
