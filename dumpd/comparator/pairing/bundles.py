"""One side of a comparison, read a few steps at a time and grouped into bundles of shards."""

import functools
import operator
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import msgspec

from dumpd.comparator.model.dims import Dims, parse_dims
from dumpd.comparator.model.options import Label, Options
from dumpd.comparator.model.regexes import found_in, replaced
from dumpd.comparator.pairing.encoders import made_by_encoders
from dumpd.comparator.pairing.item_lists import with_lists_joined
from dumpd.comparator.pairing.stages import Stages
from dumpd.comparator.pairing.step_reader import StepReader
from dumpd.comparator.pairing.tree import ModuleTree
from dumpd.core.errors import UnreadableError
from dumpd.store.capture import Capture
from dumpd.store.completeness import Replica
from dumpd.store.format.records import Entry
from dumpd.store.readers.interface import CaptureFormat, Stored

Item = TypeVar("Item", bound=Hashable)
_CACHED_NAMES = 2**16
_ENTRY = operator.attrgetter("entry")


@dataclass(frozen=True)
class Place:
    """One step of one replica."""

    replica: Replica
    step: int


@dataclass(eq=False, slots=True)
class Bundle:
    """One tensor or value, as each rank of a replica held it. Each rank's part is a shard."""

    shards: list[Stored]
    side: "Side"
    replica: Replica
    tags: dict[str, Any]
    """The tags that tell it from other values of its name."""
    call: int
    lacks_ranks: bool
    """Some of the replica's ranks left no full account of this step, so they may hold more of it."""
    is_handoff: bool = False
    is_encoders: bool = False
    """Whether an encoder made it or was given it, so that it has none of the step's own tokens."""
    turn: int = 0
    """The number of its call, not counting an encoder's calls of the same module."""
    origin: Entry | None = None
    """Its own entry, if it was paired by value and goes by the other run's name."""
    entry: Entry = field(init=False)
    """The entry of its first shard."""
    _by_step: dict[int, list[Stored]] | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        if self.shards:
            self.entry = self.shards[0].entry

    @property
    def ranks(self) -> list[int]:
        return [self.shards[0].rank] if self.replica.size == 1 else list({shard.rank: None for shard in self.shards})

    @property
    def format(self) -> CaptureFormat:
        return self.replica.format

    @property
    def dims(self) -> Dims | None:
        """Raises `InvalidValueError` for dims that were dumped with a mistake in them."""
        text = (self.side.overrides and self.side.override_for(self.entry.name)) or self.entry.dims
        return parse_dims(text) if text and self.entry.shape else None

    @property
    def topology(self) -> Hashable:
        return self.side.topologies[self.replica]

    @property
    def by_step(self) -> dict[int, list[Stored]]:
        if not self._by_step:
            self._by_step = {}
            for shard in self.shards:
                self._by_step.setdefault(shard.step, []).append(shard)
        return self._by_step

    def within(self, step: int, ranks: Container[int] | None = None) -> "Bundle":
        """The same bundle with only that step's shards, and only those ranks' if they are given."""
        kept = [shard for shard in self.by_step.get(step, ()) if ranks is None or shard.rank in ranks]
        return self if len(kept) == len(self.shards) else replace(self, shards=kept)


def topology_of(replica: Replica) -> Hashable:
    """Equal for two replicas that have the same size and the same parallel axes."""
    axes = replica.ranks[0].manifest.parallel
    return replica.size, tuple(sorted((axis, size) for axis, (_, size) in axes.items() if size > 1))


@dataclass(frozen=True)
class _Step:
    ranks: list[list[Stored]]
    handoffs: set[Stored]
    whole_ranks: int
    of_encoders: set[Stored]


class Side:
    """The baseline or the target: a capture, with the options that say how to name and group its values."""

    def __init__(self, label: Label, capture: Capture, options: Options) -> None:
        self.label = label
        self.capture = capture
        self.replicas = [replica for replica in capture.replicas if replica.steps]
        self.stages = {replica: Stages(replica) for replica in self.replicas}
        self.readers = {rank: StepReader(rank, it.steps - 1) for it in capture.replicas for rank in it.ranks}
        self.is_filtered = any(it.ranks[0].manifest.settings.get("filter") for it in self.replicas)
        self.tree = ModuleTree(self.replicas[:1])
        self.topologies = {replica: topology_of(replica) for replica in capture.replicas}
        self.places = [Place(replica, step) for replica in self.replicas for step in replica.step_numbers]
        self.splits = [stages.split for stages in self.stages.values()][:1]
        self.format = capture.format
        self.is_rank_by_rank = "rank" not in options.skip_keys
        self.override_for = functools.lru_cache(_CACHED_NAMES)(self._override_for)
        self.common_name = functools.lru_cache(_CACHED_NAMES)(self._common_name)
        self.used_overrides: set[str] = set()
        self.unfinished: dict[Replica, list[str]] = {}
        """The weights' gradients that were left out as still accumulating, until a step is read that finishes them."""
        # In a capture of one request, its id tells no value from another.
        is_of_one_request = any(it.ranks[0].manifest.settings.get("request_id") for it in self.replicas)
        self._skip_keys = options.skip_keys | {"request_id"} if is_of_one_request else options.skip_keys
        self.overrides, self._renames = options.overrides_of(label), options.renames_of(label)
        self._recent: dict[Place, _Step] = {}

    def bundles(
        self, places: Sequence[Place], *, joins_lists: bool = False
    ) -> tuple[list[Bundle], list[UnreadableError]]:
        """Returns the bundles of one replica's steps in execution order, and an error for each unreadable file.

        `joins_lists` makes one tensor of a list that has one for each image.
        """
        errors: list[UnreadableError] = []
        # The steps that are no longer needed are freed before others are read.
        self._recent = {place: self._recent[place] for place in places if place in self._recent}
        self._recent = {place: self._recent.get(place) or self._read(place, errors) for place in places}
        bundles: dict[Hashable, Bundle] = {}
        orders: list[list[Bundle]] = []
        known: dict[int, tuple[list[Hashable] | None, list[Bundle]]] = {}
        for place, step in self._recent.items():
            for at, stored in enumerate(step.ranks):
                if joins_lists and step.of_encoders:
                    stored, of_encoders = with_lists_joined(stored, step.of_encoders)
                    step = replace(step, of_encoders=of_encoders)
                # The steps of a decode hold the same values in the same order, so they reuse the grouping.
                outline = _outline_of(stored, step) if len(places) > 1 else None
                if outline is None or known.get(at, (None,))[0] != outline:
                    known[at] = outline, list(self._grouped(place, step, stored, bundles))
                    orders.append(known[at][1])
                for bundle, item in zip(known[at][1], stored, strict=True):
                    bundle.shards.append(item)
        whole_ranks = min((step.whole_ranks for step in self._recent.values()), default=0)
        handoffs = set[Stored]().union(*(step.handoffs for step in self._recent.values()))
        for bundle in bundles.values():
            bundle.entry = bundle.shards[0].entry
            # A rank that was passed None holds no part of what the others were passed.
            if len(bundle.shards) > 1 and (
                held := [it for it in bundle.shards if it.entry.key or not it.entry.is_placeholder]
            ):
                bundle.shards, bundle.entry = held, held[0].entry
            ranks = max(whole_ranks, len(bundle.shards) // len(places))
            bundle.lacks_ranks = ranks < bundle.replica.size and not self.is_rank_by_rank
            bundle.is_handoff = bundle.shards[0] in handoffs
        return merge_orders(orders), errors

    def preview(self, places: Sequence[Place]) -> list[Bundle]:
        """The bundles alone. Steps with an unreadable file are not kept, so that their round still reports it."""
        bundles, errors = self.bundles(places)
        self._recent = {} if errors else self._recent
        return bundles

    def may_hide_an_encoder(self, entry: Entry) -> bool:
        """Whether it may be an encoder's although nothing shows that, since a filter left the encoder's input out."""
        return self.is_filtered and self.readers[self.replicas[0].ranks[0]].may_be_an_encoders(entry)

    def has_lost(self, place: Place) -> bool:
        """Whether a step was captured, and some of its files cannot be read."""
        ranks = place.replica.ranks
        return any(place.step not in rank.journal.finished_steps or rank.read_step(place.step)[1] for rank in ranks)

    def _grouped(
        self, place: Place, step: _Step, stored: list[Stored], bundles: dict[Hashable, Bundle]
    ) -> Iterator[Bundle]:
        """Yields the bundle of each of one rank's values, and adds those that are new to `bundles`."""
        repeats: dict[Hashable, int] = {}
        encoders_calls: dict[str | None, set[int]] = {}
        for item in stored:
            entry, tags, is_encoders = item.entry, self._telling_tags(item), item in step.of_encoders
            if item in step.handoffs:
                tags = {**tags, "stage": self.stages[place.replica].of_rank[item.rank]}
            # A module that an encoder shares is called once more in the step that encodes.
            if is_encoders and entry.kind == "output":
                encoders_calls.setdefault(entry.module, set()).add(entry.call)
            turn = entry.call - (
                0 if is_encoders else sum(it < entry.call for it in encoders_calls.get(entry.module, ()))
            )
            series = entry.alias or entry.name, entry.kind, encoded(tags), turn, is_encoders
            # Two leaves can spell one name, as {"a.b": x, "a": {"b": y}} do. They pair in order.
            variant = series, entry.layer_id, encoded(entry.tags)
            repeat = repeats[variant] = repeats.get(variant, 0) + 1
            if (bundle := bundles.get(key := (series, repeat))) is None:
                bundle = bundles[key] = Bundle(
                    [], self, place.replica, tags, entry.call, False, False, is_encoders, turn
                )
            yield bundle

    def _read(self, place: Place, errors: list[UnreadableError]) -> _Step:
        stages, ranks, whole_ranks, of_encoders = self.stages[place.replica], [], 0, set[Stored]()
        is_accumulating = place.step in place.replica.accumulating_steps
        unfinished = self.unfinished[place.replica] = []
        for rank in place.replica.ranks:
            stored, unreadable = self.readers[rank].read(place.step)
            unfinished += [each.entry.name for each in stored if each.entry.of == "param"] if is_accumulating else []
            # A recompute was checked against its first pass when it was captured.
            stored = [
                each for each in stored if not (each.entry.recompute or (is_accumulating and each.entry.of == "param"))
            ]
            errors += unreadable
            whole_ranks += rank.has_all_of(place.step) and not unreadable
            ranks.append(list(map(stages.with_global_layer, stored)) if stages.count > 1 else stored)
            if not stages.of_rank[rank.rank]:
                of_encoders |= made_by_encoders(ranks[-1])
        has_handoffs = stages.count > 1 and not self.is_rank_by_rank
        handoffs = stages.handoffs([item for stored in ranks for item in stored]) if has_handoffs else set()
        return _Step(ranks, handoffs, whole_ranks, of_encoders)

    def _telling_tags(self, item: Stored) -> dict[str, Any]:
        entry = item.entry
        if not (entry.tags or entry.module is None or self.is_rank_by_rank):
            return {}
        tags = dict(entry.tags or {})
        if entry.module is None and entry.layer_id is not None and not self.format.has_layers_in_names:
            tags["layer_id"] = entry.layer_id
        if tags:
            tags = {tag: value for tag, value in tags.items() if tag not in self._skip_keys}
        return {**tags, "rank": item.rank} if self.is_rank_by_rank else tags

    def _override_for(self, name: str) -> str | None:
        rule = next((rule for rule in self.overrides if found_in(rule.match, name)), None)
        if rule:
            self.used_overrides.add(rule.match)
        return rule.dims if rule else None

    def _common_name(self, name: str) -> str:
        """The name by which it pairs."""
        return self.renamed(self.format.canonical_name(name))

    def renamed(self, name: str) -> str:
        for rule in self._renames:
            name = replaced(rule.match, rule.replacement, name)
        return name


def _outline_of(stored: list[Stored], step: _Step) -> list[Hashable]:
    """Equal for two steps whose values are grouped in the same way."""
    outline: list[Hashable] = [
        (it.name, it.call, it.layer_id, it.tags and encoded(it.tags)) for it in map(_ENTRY, stored)
    ]
    for marked in (step.handoffs, step.of_encoders):
        outline.append(tuple([at for at, item in enumerate(stored) if item in marked]) if marked else ())
    return outline


def encoded(tags: dict[str, Any] | None) -> bytes:
    return msgspec.json.encode(tags, order="sorted") if tags else b""


def merge_orders(orders: Iterable[Sequence[Item]]) -> list[Item]:
    """Merges several orders into one that keeps the first.

    An item that only a later order has goes before the next item that both have.
    """
    first, *others = [list(dict.fromkeys(order)) for order in orders] or [[]]
    if all(order == first for order in others):
        return first
    before: dict[Item, list[Item]] = {}
    last: list[Item] = []
    for order in (first, *others):
        new: list[Item] = []
        for item in order:
            if item not in before:
                new.append(item)
            elif new:
                before[item] += new
                before.update((each, []) for each in new)
                new = []
        last += new
        before.update((each, []) for each in new)
    merged, waiting = [], last
    while waiting:
        merged.append(item := waiting.pop())
        waiting += before[item]
    return merged[::-1]
