"""Pairs the values of any round by the links that were found, and lists those that have no counterpart."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.model.options import Label
from dumpd.comparator.model.records import Pairs
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.comparator.pairing.matching import Pair
from dumpd.comparator.pairing.tree import ModuleTree
from dumpd.comparator.ports.calls import Key, key_of, results_around, results_of
from dumpd.comparator.ports.modules import ModuleLink
from dumpd.comparator.ports.skeleton import Link
from dumpd.comparator.ports.usage import Usage
from dumpd.store.format.dtypes import epsilon
from dumpd.store.format.records import Entry
from dumpd.store.format.roles import is_a_setting
from dumpd.store.readers.interface import Order, Stored

NO_COUNTERPART = "it has no counterpart in the other run"
_FEEDS_NOTHING = "it has no counterpart, and the filter left out what it feeds"


@dataclass(frozen=True, eq=False)
class Lone:
    """A value that only one implementation computes."""

    pair: Pair
    fed: list[Pair]
    """The first pairs that it goes into. It is empty if there are none."""
    following: Pair | None
    """For a value of the frame, the next pair."""
    reason: str = NO_COUNTERPART


@dataclass(eq=False)
class Port:
    """How the values of two implementations pair."""

    frame: Label
    links: dict[Key, list[Link]]
    usages: tuple[Usage, Usage]
    """The frame's, and the other side's."""
    trees: tuple[ModuleTree, ModuleTree]
    """Likewise, each as it was captured."""
    modules: list[ModuleLink]
    record: Pairs
    keeps_names: bool = False
    """Whether a report goes by the frame's names even where that is the baseline."""
    longest_sequence: int = 0
    """How many tokens it has, up to the last that is compared. It is 0 for runs without token ids."""
    notes: list[str] = field(default_factory=list)

    def pairs(self, baseline: list[Bundle], target: list[Bundle], round: Round) -> tuple[list[Pair], list[Lone]]:
        """Returns both in execution order."""
        sides = [(baseline, round.baseline_batches), (target, round.target_batches)]
        (own, own_batches), (theirs, their_batches) = sides[:: 1 if self.frame == "baseline" else -1]
        own, theirs = ([each for each in side if not each.is_handoff] for side in (own, theirs))
        by_key, made = _by_key(own), self.counterparts(theirs, their_batches)
        pairs: dict[Link, Pair] = {}
        following: dict[Bundle, int] = {}
        for bundle in own:
            following[bundle] = len(pairs)
            for link in self.links.get(key_of(bundle), ()):
                if link not in pairs and (shards := link.own.shards(by_key, own_batches)):
                    pairs[link] = self._pair(_presented(link, bundle, shards, is_own=True), made.get(link))
        # A step of the frame may lack what the sampled one had.
        pairs.update((link, self._pair(None, each)) for link, each in made.items() if link not in pairs)
        ordered, by_link = list(pairs.values()), {link.key: pair for link, pair in pairs.items()}
        results = [by_link[key] for each in results_of(own) if (key := key_of(each)) in by_link]
        lone = [
            Lone(self._pair(bundle, None), fed, next(iter(ordered[following[bundle] :][:1]), None), reason)
            for bundle, fed, reason in self._lone(own, 0, by_link, [])
        ]
        lone += (Lone(self._pair(None, it), fed, None, why) for it, fed, why in self._lone(theirs, 1, by_link, results))
        return ordered, lone

    def counterparts(self, theirs: Sequence[Bundle], batches: Sequence[Batch]) -> dict[Link, Bundle]:
        """The other side's values, under the frame's names and with its axes."""
        by_key = _by_key(theirs)
        return {
            link: _presented(link, by_key[link.theirs.parts[0][0]], shards, is_own=False)
            for links in self.links.values()
            for link in links
            if (shards := link.theirs.shards(by_key, batches))
        }

    def _pair(self, own: Bundle | None, theirs: Bundle | None) -> Pair:
        return Pair(own, theirs) if self.frame == "baseline" else Pair(theirs, own)

    def _lone(
        self, bundles: list[Bundle], side: int, pairs: dict[Key, Pair], results: list[Pair]
    ) -> Iterator[tuple[Bundle, list[Pair], str]]:
        """`results` are what a value feeds if its side has no modules to say more."""
        usage, tree, ends = self.usages[side], self.trees[side], set(results_of(bundles))
        found: list[tuple[Bundle, list[Pair], str]] = []

        def pair_of(bundle: Bundle) -> Pair | None:
            return pairs.get(link) if (link := usage.links.get(key_of(bundle))) else None

        last: list[Pair] = []
        for bundle, around in results_around(bundles, tree):
            if (pair := pair_of(bundle)) and key_of(bundle) not in usage.in_part:
                last = last or ([] if bundle.entry.role else [pair])
            elif dropped := next(filter(None, (each.entry.dropped for each in bundle.shards)), None):
                found.append((bundle, [], f"dropped: {dropped}"))
            elif bundle in ends or bundle.entry.is_backward or _is_an_unknown_result(bundle.entry):
                found.append((bundle, [], f"{NO_COUNTERPART}, for some of its columns" if pair else NO_COUNTERPART))
            elif bundle.entry.module is None and not bundle.entry.role:
                is_fed = not tree.modules and (last or not _may_be_a_result(bundle, results))
                found.append((bundle, results if is_fed else [], NO_COUNTERPART))
            elif bundle.entry.is_tensor and not (bundle.entry.role or is_a_setting(bundle.entry)):
                fed = (list(filter(None, map(pair_of, outputs))) for outputs in around)
                # Under a filter, no enclosing call may have kept its results. It still feeds what follows its layer.
                later = [each for each in last if each.entry.layer_id != bundle.entry.layer_id]
                first = next(filter(None, fed), [] if bundle.entry.is_of_root("output") else later)
                found.append(
                    (bundle, first, _FEEDS_NOTHING if bundle.side.is_filtered and not first else NO_COUNTERPART)
                )
        return reversed(found)


def _may_be_a_result(array: Bundle, results: list[Pair]) -> bool:
    """For a saved array that no pair follows. Where the order is a guess, only its shape can speak for that."""
    if not epsilon(array.entry.dtype or ""):
        return False
    is_alike = any(math.prod(each.entry.shape) == math.prod(array.entry.shape) for each in results)
    return is_alike or array.replica.ranks[0].order is not Order.GUESSED


def _is_an_unknown_result(entry: Entry) -> bool:
    """What the root returns beside its tensors. A cache's contents show in later steps."""
    if not entry.is_of_root("output") or entry.is_tensor:
        return False
    return entry.value is not None or (entry.opaque is not None and "Cache" not in entry.opaque)


def _by_key(bundles: Sequence[Bundle]) -> dict[Key, Bundle]:
    return {key_of(each): each for each in reversed(bundles)}


def _presented(link: Link, bundle: Bundle, shards: list[Stored], *, is_own: bool) -> Bundle:
    """Both sides' shards get the link's name and place, and keep their own values."""
    like, recipe = link.entry, link.own if is_own else link.theirs
    place = {each: getattr(like, each) for each in _PLACE}
    place |= {} if recipe.form is None else {"dims": None, "placements": ()}
    if not (is_own and all(getattr(shards[0].entry, key) == value for key, value in place.items())):
        shards = [replace(each, entry=msgspec.structs.replace(each.entry, **place)) for each in shards]
    origin = None if is_own else link.origin
    fields = {"tags": link.tags, "call": like.call, "turn": link.turn, "is_encoders": link.is_encoders}
    return replace(bundle, shards=shards, origin=origin, **fields)  # type: ignore[arg-type]


_PLACE = ("name", "kind", "module", "module_class", "layer_id", "parent", "call", "alias", "role", "of")
