"""Pairs what the two sides hold of a step, name with name."""

from collections import defaultdict
from collections.abc import Callable, Hashable

from dumpd.comparator.pairing.bundles import Bundle, encoded, merge_orders
from dumpd.store.format.records import Entry
from dumpd.store.format.roles import last_word, role_by_name

_MAX_CHOICES = 64


class Pair:
    __slots__ = ("all_tensors", "baseline", "bundles", "entry", "target")

    def __init__(self, baseline: Bundle | None, target: Bundle | None) -> None:
        self.baseline, self.target = baseline, target
        self.bundles = [bundle for bundle in (target, baseline) if bundle is not None]
        self.entry: Entry = self.bundles[0].entry
        self.all_tensors = all(shard.entry.key is not None for bundle in self.bundles for shard in bundle.shards)

    @property
    def was_dropped(self) -> bool:
        return any(shard.entry.dropped for bundle in self.bundles for shard in bundle.shards)

    @property
    def selected(self) -> bool:
        return any(shard.entry.selected for bundle in self.bundles for shard in bundle.shards)


def pair_bundles(baseline: list[Bundle], target: list[Bundle]) -> list[Pair]:
    """In execution order. What is left after each way of naming is tried with the next."""
    partners: dict[Bundle, Bundle] = {}

    def pair_by(name: Callable[[Bundle], str], rest: Callable[[Bundle], Hashable]) -> None:
        def key(bundle: Bundle) -> Hashable:
            return name(bundle), bundle.call, rest(bundle)

        waiting: dict[Hashable, list[Bundle]] = defaultdict(list)
        for bundle in reversed(baseline):
            if bundle not in partners:
                waiting[key(bundle)].append(bundle)
        for bundle in target if waiting else ():
            if bundle not in partners and (found := waiting.get(key(bundle))):
                at = next(
                    (at for at in range(-1, -1 - min(len(found), _MAX_CHOICES), -1) if _fit(found[at], bundle)), 0
                )
                if at:
                    partners[bundle] = found.pop(at)
                    partners[partners[bundle]] = bundle

    for name in NAMINGS:
        pair_by(name, lambda bundle: encoded(bundle.tags))
    for name in NAMINGS:
        pair_by(name, lambda bundle: bundle.is_handoff)
    pairs = {bundle: Pair(partners.get(bundle), bundle) for bundle in target}
    pairs.update({bundle: pairs[partners[bundle]] if bundle in partners else Pair(bundle, None) for bundle in baseline})
    # The fewer the ranks, the less of a side's order is guessed.
    sides = sorted((target, baseline), key=lambda side: side[0].replica.size if side else 0)
    return merge_orders([pairs[bundle] for bundle in side] for side in sides)


def _fit(left: Bundle, right: Bundle) -> bool:
    """A tag that only one of them has does not keep them apart."""
    if not (left.tags and right.tags):
        return True
    fewer, more = sorted((left.tags, right.tags), key=len)
    return all(tag in more and more[tag] == value for tag, value in fewer.items())


def _as_passed(bundle: Bundle) -> str:
    return bundle.side.common_name(bundle.entry.name)


def _by_parameter(bundle: Bundle) -> str:
    return bundle.side.common_name(bundle.entry.alias or bundle.entry.name)


def _by_meaning(bundle: Bundle) -> str:
    """A lone result pairs with the first of a tuple, and token ids or positions pair under any of their names."""
    entry = bundle.entry
    name = entry.alias or entry.name
    if entry.role in ("token_ids", "positions") and last_word(name) != "cache_position":
        return f"<{entry.role}>" if role_by_name(name) or entry.is_of_root("input") else name
    name = _as_passed(bundle)
    return name.removesuffix(".0") if entry.kind == "output" and name.endswith("output.0") else name


NAMINGS = (_as_passed, _by_parameter, _by_meaning)
