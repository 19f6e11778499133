"""The calls of one round as a tree, which says what each value can have been made from, and what it feeds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.comparator.pairing.tree import ModuleTree
from dumpd.store.format.records import Entry

_FIRST_SOURCES, _LAST_SOURCES = 8, 32
"""Of those that a call has made. Most have gone into later ones, but a router's come before all its experts'."""


@dataclass(eq=False)
class Call:
    """One call of a module, as far as it was captured."""

    module: str
    parent: "Call | None"
    number: int | None = None
    """None until one of its own values is seen."""
    inputs: list[Measurement] = field(default_factory=list)
    inner: list[Measurement] = field(default_factory=list)
    """What it gave to its children and got from them, in order."""
    outputs: list[Measurement] = field(default_factory=list)
    children: set[str] = field(default_factory=set)

    @property
    def members(self) -> list[Measurement]:
        return [*self.inputs, *self.inner, *self.outputs]

    def lineage(self) -> Iterator["Call"]:
        """Itself, and then the calls that enclose it."""
        call: Call | None = self
        while call:
            yield call
            call = call.parent


class Dataflow:
    """The tree of one round's calls. It is built from the values' order and checksums, and from no name."""

    def __init__(self, measurements: Sequence[Measurement], trees: Sequence[ModuleTree], *, is_filtered: bool) -> None:
        self.measurements, self.trees, self.is_filtered = measurements, trees, is_filtered
        self.index = {each: at for at, each in enumerate(measurements)}
        self.call_of: dict[Measurement, Call] = {}
        """For a module's input or output."""
        self._made_before: dict[Measurement, int] = {}
        self._places: dict[TensorMeasurement, list[Measurement]] = {}
        self._previous: dict[Measurement, Measurement] = {}
        self._passed_to_children: set[TensorMeasurement] = set()
        self._latest: dict[str, Call] = {}
        self._numbered: dict[tuple[str, int], Call] = {}
        self._fused_modules = set[str]().union(*(tree.fused for tree in trees))
        if self._fused_modules:  # A module may have run eagerly in these steps, or not have been needed in others.
            self._fused_modules -= {
                it.entry.module for it in measurements if it.entry.kind == "output" and not it.obstacle
            }
        self._recent = list[Measurement]()
        self._seen_before: dict[Measurement, int] = {}
        for each in measurements:
            if self._fused_modules and each.entry.kind in ("input", "output"):
                self._seen_before[each] = len(self._recent)
                if each.reading or (each.tensor and each.tensor not in self._places):
                    self._recent.append(each)
            if each.tensor:
                if places := self._places.setdefault(each.tensor, []):
                    self._previous[each] = places[-1]
                places.append(each)
            if each.entry.kind in ("input", "output") and each.entry.module is not None:
                self._add(each, each.entry.module)

    def maker_of(self, value: Measurement) -> Call | None:
        """The call whose own code made it."""
        call = self.call_of.get(value)
        return call.parent if call and value.entry.kind == "input" else call

    def places_of(self, value: Measurement) -> list[Measurement]:
        """One stored tensor is often a child's output, then its parent's, and then the next module's input."""
        return self._places[value.tensor] if value.tensor else [value]

    def first_of(self, value: Measurement) -> Measurement:
        return self.places_of(value)[0]

    def previous_place_of(self, value: Measurement) -> Measurement | None:
        return self._previous.get(value)

    def sources_of(self, value: Measurement) -> list[Measurement]:
        """Its maker's inputs, and what has gone to its maker's children or come from them so far."""
        if (maker := self.maker_of(value)) is None:
            return []
        if self.has_fused_parts(maker):
            return self._across_fused_code(value, maker)
        start = max(0, (end := self._made_before[value]) - _LAST_SOURCES)
        # A later pipeline stage's inputs come after what the first has made.
        inputs = [each for each in maker.inputs if self.index[each] < self.index[value]]
        return inputs + maker.inner[: min(start, _FIRST_SOURCES)] + maker.inner[start:end]

    def is_fused(self, value: Measurement) -> bool:
        """Whether one run lacks it because a compiler has fused its module with the neighbours."""
        if len(value.pair.bundles) > 1 or value not in self.call_of:
            return False
        own, entry = value.pair.bundles[0].side.tree, value.entry
        others = (tree for tree in self.trees if tree is not own and entry.module in tree.modules)
        return any(entry.module in tree.fused or entry.parent in tree.fused for tree in others)

    def has_fused_parts(self, call: Call) -> bool:
        if not (fused := self._fused_modules):
            return False
        return call.module in fused or any(not fused.isdisjoint(it.children.get(call.module, ())) for it in self.trees)

    def fused_code_before(self, value: Measurement) -> Call | None:
        """The innermost call that holds all the fused code which ran since the last value that was measured."""
        if (maker := self.maker_of(value)) is None or not self.has_fused_parts(maker):
            return None
        earlier = (each for each in reversed(self.measurements[: self.index[value]]) if each in self.call_of)
        last = next((each for each in earlier if (each.tensor or each.reading) and each.is_activation), None)
        around = list(self.call_of[last].lineage()) if last else []
        return next((call for call in maker.lineage() if call in around or call.parent is None), maker)

    def siblings_of(self, value: Measurement) -> list[Measurement]:
        """What is passed or returned together with it, itself included."""
        if (call := self.call_of.get(value)) is None:
            return [value]
        return call.inputs if value.entry.kind == "input" else call.outputs

    def goes_to_own_code(self, source: Measurement) -> bool:
        """Whether it is a child's result that no other child is given as it is."""
        return source.entry.kind == "output" and source.tensor not in self._passed_to_children

    def fed_by(self, value: Measurement) -> list[Measurement]:
        """The results of the nearest call that it goes into, and whose results were captured."""
        return next(self._results_around(value), [])

    def enclosing_results(self, value: Measurement) -> Iterator[Measurement]:
        """The first result of each call that it goes into, the innermost first."""
        return (results[0] for results in self._results_around(value))

    def results_after(self, entry: Entry) -> list[Measurement]:
        """What `fed_by` would give for a value that is not among the round's, going by its module's last call."""
        module = entry.module if entry.kind == "input" else entry.parent
        while module and module not in self._latest:
            module = module.rpartition(".")[0]
        call = None if module is None else self._latest.get(module)
        return next((each.outputs for each in call.lineage() if each.outputs), []) if call else []

    def is_leaf(self, call: Call) -> bool:
        return not (call.children or self.unseen_children(call) or self.has_fused_parts(call))

    def unseen_children(self, call: Call) -> int:
        """How many may have run that a filter left out."""
        if not self.is_filtered:
            return 0
        return max(len(tree.children.get(call.module, set()) - call.children - tree.idle) for tree in self.trees)

    def _across_fused_code(self, value: Measurement, maker: Call) -> list[Measurement]:
        """Fused code has no calls that would hold its sources, so any of the latest values may be one."""
        end = self._seen_before[value]
        own = [each for each in (*maker.inputs, *maker.inner[: self._made_before[value]]) if not self.is_fused(each)]
        sources = {*self._recent[max(0, end - _LAST_SOURCES) : end], *own[:_FIRST_SOURCES], *own[-_LAST_SOURCES:]}
        return sorted((each for each in sources if self.index[each] < self.index[value]), key=self.index.__getitem__)

    def _results_around(self, value: Measurement) -> Iterator[list[Measurement]]:
        call = self.call_of.get(value)
        start = call.parent if call and value.entry.kind == "output" else call
        for outer in start.lineage() if start else ():
            if outer.outputs and self.index[outer.outputs[-1]] > self.index[value]:
                yield outer.outputs

    def _add(self, value: Measurement, module: str) -> None:
        entry = value.entry
        if (call := self._numbered.get((module, entry.call))) is None:
            if (call := self._latest.get(module)) is None or call.number is not None:
                call = self._open(module, entry.parent)
            call.number, self._numbered[module, entry.call] = entry.call, call
        self.call_of[value] = call
        maker = self.maker_of(value)
        self._made_before[value] = len(maker.inner) if maker else 0
        (call.inputs if entry.kind == "input" else call.outputs).append(value)
        if call.parent:
            call.parent.inner.append(value)
            if entry.kind == "input" and value.tensor and value in self._previous:
                self._passed_to_children.add(value.tensor)

    def _open(self, module: str, parent: str | None) -> Call:
        outer = None if parent is None or parent == module else self._latest.get(parent)
        # What an engine runs after the root has returned, such as its head, goes on from the root's values.
        if parent is not None and parent != module and (outer is None or (outer.outputs and parent)):
            known = next((tree.modules[parent] for tree in self.trees if parent in tree.modules), None)
            outer = self._open(parent, known.parent if known else "" if parent else None)
        self._latest[module] = call = Call(module, outer)
        if outer:
            outer.children.add(module)
        return call
