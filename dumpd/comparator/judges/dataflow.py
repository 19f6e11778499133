"""The calls of one round as a tree, which says what each value can have been made from, and what it feeds."""

from collections.abc import Iterator, Sequence

from dumpd.comparator.judges.calls import Call
from dumpd.comparator.judges.fused_code import FusedCode
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.comparator.pairing.tree import ModuleTree
from dumpd.store.format.records import Entry

_FIRST_SOURCES, _LAST_SOURCES = 8, 32
"""Of those that a call has made. Most have gone into later ones, but a router's come before all its experts'."""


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
        for each in measurements:
            if each.tensor:
                if places := self._places.setdefault(each.tensor, []):
                    self._previous[each] = places[-1]
                places.append(each)
            if each.entry.kind in ("input", "output") and each.entry.module is not None:
                self._add(each, each.entry.module)
        self.fused = FusedCode(measurements, trees, self.call_of)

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
        start = max(0, (end := self._made_before[value]) - _LAST_SOURCES)
        # A later pipeline stage's inputs come after what the first has made.
        inputs = [each for each in maker.inputs if self.index[each] < self.index[value]]
        own = inputs + maker.inner[: min(start, _FIRST_SOURCES)] + maker.inner[start:end]
        if not self.fused.is_part_of(maker):
            return own
        sources = {*(each for each in own if not self.fused.hides(each)), *self.fused.sources_of(value, _LAST_SOURCES)}
        return sorted(sources, key=self.index.__getitem__)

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
        return not (call.children or self.unseen_children(call) or self.fused.is_part_of(call))

    def unseen_children(self, call: Call) -> int:
        """How many may have run that a filter left out, or that have no counterparts."""
        if (hidden := self.trees[1].hidden.get(call.module, 0)) or not self.is_filtered:
            return hidden
        return max(len(tree.children.get(call.module, set()) - call.children - tree.idle) for tree in self.trees)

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
