"""What is known of code that a compiler has fused, of which a run holds only the values between its kernels."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from dumpd.comparator.judges.calls import Call
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.pairing.tree import ModuleTree
from dumpd.store.format.records import Entry

_Node = TypeVar("_Node")


def is_presumed(value: Measurement) -> bool:
    """Whether one run has only a side of its module's product, which need not be what the module takes or returns.

    Where the value itself is a guess, two such runs may have guessed differently. Quantized numbers are stored without
    their scales, which two right runs may choose differently.
    """
    presumed = [each.entry for each in value.pair.bundles if each.entry.is_presumed]
    return len(presumed) == 1 or any(each.guessed or _lacks_scales(each) for each in presumed)


def _lacks_scales(entry: Entry) -> bool:
    return (entry.dtype or "").startswith(("int", "uint", "float8", "float4"))


def enclosing(maker: _Node, last_checked: _Node | None, parent_of: Callable[[_Node], _Node | None]) -> _Node:
    """The innermost module, or call, that holds both. A fault in fused code lies somewhere between the two."""
    earlier = []
    while last_checked is not None:
        earlier.append(last_checked)
        last_checked = parent_of(last_checked)
    while maker not in earlier and (parent := parent_of(maker)) is not None:
        maker = parent
    return maker


class FusedCode:
    """The fused code of one round. It is empty unless a run was compiled."""

    def __init__(
        self, values: Sequence[Measurement], trees: Sequence[ModuleTree], call_of: Mapping[Measurement, Call]
    ) -> None:
        self._trees, self._call_of = trees, call_of
        self._modules = set[str | None]().union(*(tree.fused for tree in trees))
        self._measured: list[Measurement] = []
        self._count_before: dict[Measurement, int] = {}
        again = (each.entry for each in values if each.entry.call and each in call_of) if self._modules else ()
        self._repeated = {each.module for each in again if self._is_amid_fused_code(each)}
        for value in (each for each in values if each in call_of) if self._modules else ():
            self._count_before[value] = len(self._measured)
            if (value.tensor or value.reading) and value.is_activation and not self.hides(value):
                self._measured.append(value)
            # A module may have run eagerly in these steps, or only not have been needed in others.
            is_own = value.entry.kind == "output" and not any(each.entry.is_presumed for each in value.pair.bundles)
            if is_own and not value.obstacle:
                self._modules.discard(value.entry.module)

    def __bool__(self) -> bool:
        return bool(self._modules)

    def hides(self, value: Measurement) -> bool:
        """Whether a run lacks it because its module was fused with the neighbours."""
        if is_presumed(value) or self._may_be_another_calls(value):
            return not (value.tensor and value.tensor.is_near)
        if len(value.pair.bundles) > 1 or value not in self._call_of:
            return False
        own, entry = value.pair.bundles[0].side.tree, value.entry
        others = (tree for tree in self._trees if tree is not own and entry.module in tree.modules)
        return any(entry.module in tree.fused or entry.parent in tree.fused for tree in others)

    def is_part_of(self, call: Call) -> bool:
        """Whether the call's own code was fused, or a child's."""
        return bool(self._modules) and (call.module in self._modules or bool(self.children_of(call)))

    def children_of(self, call: Call) -> set[str]:
        return {path for tree in self._trees for path in tree.children.get(call.module, ()) if path in self._modules}

    def last_checked(self, value: Measurement) -> Measurement | None:
        """The last activation before it that shows how far the run was still right."""
        return next((each for each in self._before(value) if not is_presumed(each)), None)

    def around(self, value: Measurement) -> Call | None:
        """The innermost call that holds all the fused code which has run since then. None if none has."""
        if (call := self._call_of.get(value)) is None:
            return None
        maker = call.parent if value.entry.kind == "input" else call
        if maker is None or not self.is_part_of(maker):
            return None
        last = self.last_checked(value)
        return enclosing(maker, self._call_of[last] if last else None, lambda call: call.parent)

    def calls_left(self, value: Measurement) -> list[Call]:
        """The calls that have returned since the last value that was measured."""
        last, own = next(self._before(value), None), list(self._call_of[value].lineage())
        own = own[value.entry.kind == "output" :]
        return [each for each in self._call_of[last].lineage() if each not in own] if last else []

    def may_choose(self, call: Call) -> bool:
        """Whether a fused child returns integers in the other run, as the top-k of sparse attention does."""
        results = (each for each in call.inner if each.entry.kind == "output" and self.hides(each))
        return any((each.entry.dtype or "").startswith(("int", "bool")) for each in results)

    def sources_of(self, value: Measurement, most: int) -> list[Measurement]:
        """Fused code has no inputs of its own, so any of the latest values of the call around it may be a source."""
        around, latest, seen = self.around(value), list[Measurement](), set[object]()
        for each in self._before(value):
            if len(latest) == most:
                break
            if (key := each.tensor or each) not in seen:
                seen.add(key)
                latest.append(each)
        inside = list(itertools.takewhile(lambda each: around in [*self._call_of[each].lineage()], latest))
        # Other rows come from further away, as an encoder's do that a decoder attends to.
        return inside if any(_rows_of(each) == _rows_of(value) for each in inside) else latest

    def _may_be_another_calls(self, value: Measurement) -> bool:
        """A compiler may reorder a module's calls, merge them or drop one, which changes their numbers."""
        return value.entry.module in self._repeated and value in self._call_of and not value.reading

    def _is_amid_fused_code(self, entry: Entry) -> bool:
        trees = [tree for tree in self._trees if tree.fused and not tree.children.get(entry.module)]
        return any(not tree.fused.isdisjoint({entry.parent, *tree.children.get(entry.parent, ())}) for tree in trees)

    def _before(self, value: Measurement) -> Iterator[Measurement]:
        return (self._measured[at] for at in reversed(range(self._count_before.get(value, 0))))


def _rows_of(value: Measurement) -> tuple[bool, int]:
    return value.pair.bundles[0].is_encoders, value.tensor.figures.rows if value.tensor else 0
