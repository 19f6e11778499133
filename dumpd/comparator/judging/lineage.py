"""Follows the module tree through a round, to say what each tensor can have been made from."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dumpd.comparator.measure.selection import is_a_setting
from dumpd.comparator.model.operators import Kind, kind_of
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.results import Result
from dumpd.store.records import Entry
from dumpd.store.roles import last_word

_MAX_SOURCES = 256


def maker_of(entry: Entry) -> str | None:
    """The module whose own code made it. For a child's input that is the parent."""
    return entry.module if entry.kind in ("output", "param") else entry.parent


@dataclass(frozen=True)
class Origin:
    sources: list[Result]
    """The maker's inputs, and what its children have returned so far in this call."""
    kind: Kind
    is_leaf: bool
    is_known: bool
    """False where too little of the maker was captured for its sources to say anything."""
    is_partial: bool = False
    passed_on: Result | None = None
    """The source that one run hands on unchanged, so that the other can only round it."""

    @property
    def is_plain(self) -> bool:
        """One simple operator, all of whose inputs are known."""
        return self.is_known and bool(self.passed_on or (self.is_leaf and self.kind in ("simple", "norm")))


class Tree:
    """The modules of both runs."""

    def __init__(self, *sides: Side, is_filtered: bool) -> None:
        self.is_filtered = is_filtered
        self.classes: dict[str | None, str] = {}
        self.children: dict[str | None, set[str]] = defaultdict(set)
        self.idle: set[str] = set()
        for rank in (rank for side in sides for replica in side.replicas[:1] for rank in replica.ranks):
            self.idle.update(rank.end.never_ran if rank.end else ())
            for module in rank.manifest.modules:
                self.classes[module.path] = module.module_class
                self.children[module.parent].add(module.path)


def origins_of(results: Sequence[Result], tree: Tree) -> dict[Result, Origin]:
    entries = [result.pair.entry for result in results]
    classes = {**tree.classes, **{entry.module: entry.module_class or "" for entry in entries}}
    ran = {entry.module for entry in entries if entry.kind == "output"}
    parents = {entry.parent for entry in entries if entry.module is not None and entry.op is None}
    scopes: dict[str | None, list[Result]] = {}
    calls: dict[str | None, int] = {}
    origins = {}
    for result, entry in zip(results, entries, strict=True):
        maker, is_hooked = maker_of(entry), entry.kind in ("input", "output")
        sources = scopes.get(maker, [])[-_MAX_SOURCES:] if is_hooked and maker is not None else []
        children = tree.children.get(maker, set())
        is_leaf = maker not in parents and not (children and tree.is_filtered)
        has_inputs = maker in calls or not tree.is_filtered
        is_known = is_hooked and maker is not None and has_inputs and (is_leaf or maker in parents)
        is_partial = tree.is_filtered and not children <= ran | tree.idle
        floats = [each for each in sources if not is_a_setting(each.pair.entry)]
        kind = kind_of(classes.get(maker), last_word(maker or ""))
        origins[result] = Origin(sources, kind, is_leaf, is_known, is_partial, _passed_on(result, floats))
        if entry.kind == "input":
            if calls.get(entry.module, entry.call) != entry.call:
                scopes[entry.module] = []
            if not is_a_setting(entry) or entry.role or entry.module in calls:
                calls[entry.module] = entry.call
            scopes.setdefault(entry.module, []).append(result)
        elif entry.kind == "output":
            scopes.setdefault(entry.parent, []).append(result)
    return origins


def _passed_on(result: Result, sources: list[Result]) -> Result | None:
    if result.finding is None or result.pair.entry.kind != "output":
        return None

    def checksums(each: Result, side: int) -> list[str | None]:
        return [shard.entry.checksum for shard in each.pair.bundles[side].shards]

    # The baseline is the run to trust. Its last child's result is the likeliest.
    last = [each for each in sources[-1:] if each.finding and not each.finding.summed_sides]
    return next((each for each in last if checksums(each, 1) == checksums(result, 1)), None)
