"""The calls that both implementations have. A module whose values have no counterparts counts as its caller's code."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from dumpd.comparator.pairing.bundles import Bundle
from dumpd.comparator.ports.calls import Key, key_of
from dumpd.comparator.ports.links import Recipe
from dumpd.comparator.ports.matches import Match
from dumpd.comparator.ports.samples import SampledRun, Value
from dumpd.store.format.records import Entry

_SUM_GAIN = 4


@dataclass(frozen=True, eq=False)
class Link:
    """One pair: the recipe of each side's tensor, and the entry under which both are compared."""

    entry: Entry
    turn: int
    tags: dict[str, object]
    is_encoders: bool
    own: Recipe
    theirs: Recipe
    origin: Entry
    """The other side's own entry, where it was made. Of a fused value, that is its first part's."""

    @classmethod
    def of(cls, bundle: Bundle, entry: Entry, own: Recipe, theirs: Recipe, origin: Entry) -> "Link":
        return cls(entry, bundle.turn, bundle.tags, bundle.is_encoders, own, theirs, origin)

    @property
    def key(self) -> Key:
        """That of the frame's bundle at whose place it is compared."""
        return self.own.parts[0][-1]


class Skeleton:
    """The frame's calls, as far as the matches let them be checked one by one."""

    def __init__(self, frame: SampledRun, other: SampledRun, matches: Sequence[Match], floor: float) -> None:
        self._head_inputs: set[Value] = set()
        self.matches = self._with_the_heads_rows(other, _without_idle_sums(matches, floor))
        self._linked = {key for each in self.matches for key in each.value.keys}
        self._callers = {
            it.entry.module: it.entry.parent for it in frame.bundles if it.entry.kind in ("input", "output")
        }
        self._callers = {**{it.path: it.parent for it in frame.side.tree.modules.values()}, **self._callers}
        self._calls = _calls_of(frame)
        self.inlined = set(self._inlined(frame))

    def links(self, extra: Sequence[tuple[Bundle, Bundle]]) -> Iterator[Link]:
        """`extra` are pairs that need no search, such as the token ids."""
        shown = {it.value.content for it in self.matches if it.value.entry.module not in self.inlined}
        for match in self.matches:
            value, entry = match.value, match.value.entry
            if entry.module in self.inlined and self._calls[entry.module, entry.call]["output"]:
                if value.content in shown and value not in self._head_inputs:
                    continue
                shown.add(value.content)
            if value.is_a_sum:
                last = value.terms[1].entry.name.rpartition(".")[2]
                entry = msgspec.structs.replace(entry, name=f"{entry.name}+{last}", alias=None)
            origin = match.sources[0][1].holders[0].entry
            yield Link.of(
                value.terms[0], self._placed(entry), Recipe.of_the_frame(match), Recipe.of_sources(match), origin
            )
        for own, theirs in extra:
            left, right = (Recipe(((key_of(each),),)) for each in (own, theirs))
            yield Link.of(own, self._placed(own.entry), left, right, theirs.entry)

    def kept_module(self, module: str | None) -> str | None:
        """The module itself, or else the nearest caller that is checked."""
        for _ in self._callers:
            if module not in self.inlined:
                break
            module = self._callers.get(module)
        return module

    def _placed(self, entry: Entry) -> Entry:
        """What a caller's own code makes is known as the input of a child."""
        kind = "input" if entry.module in self.inlined and entry.kind == "output" else entry.kind
        return msgspec.structs.replace(entry, kind=kind, parent=self.kept_module(entry.parent))

    def _inlined(self, frame: SampledRun) -> Iterator[str]:
        callers = {it.entry.parent for it in frame.bundles if it.entry.kind in ("input", "output")}
        layers: dict[Hashable, set[int | None]] = defaultdict(set)
        for value in frame.values:
            layers[value.content].add(value.entry.layer_id)
        for (module, _), values in self._calls.items():
            # A table that every layer is given, as a rotary one is, carries no error of the layers before.
            given = [it for it in values["input"] if self._is_linked(it) or len(layers[it.content] - {None}) < 2]
            has_inputs = (any if module in callers else all)(map(self._is_linked, given)) or not given
            has_outputs = any(map(self._is_linked, values["output"])) or not values["output"]
            if module and not (has_inputs and has_outputs):
                yield module

    def _is_linked(self, value: Value) -> bool:
        return value.keys[0] in self._linked

    def _with_the_heads_rows(self, other: SampledRun, matches: list[Match]) -> list[Match]:
        """An engine gives its head the last tokens alone. The frame's head is then held to those, input and all."""
        matches = [it for it in matches if not (_lacks_rows(it) and _is_given_only(it))]
        at = next((at for at, each in enumerate(matches) if _lacks_rows(each) and each.value.entry.kind == "output"), 0)
        if not at:
            return matches
        head = matches[at].sources[0][1].holders[0].entry
        given = [(it, sample) for it in _calls_of(other)[head.module, head.call]["input"] for sample in it.samples]
        if (last := matches[at - 1]).value.entry.kind != "input":
            return matches
        alike = (Match.plain(last.value, last.sample, *each) for each in given if each[1].family == last.sample.family)
        parts = [each for each in alike if _is_part_of(each, last)][:1]
        self._head_inputs.update(each.value for each in parts)
        return [*matches[: at - 1], *(parts or [last] * bool(given)), *matches[at:]]


def _without_idle_sums(matches: Sequence[Match], floor: float) -> list[Match]:
    """A sum tells nothing new if its terms and its counterpart all pair otherwise, and it is as near as they are."""
    singles = {each.value.keys[0]: each for each in matches if not each.value.is_a_sum}
    taken = {each.contents for each in singles.values()}

    def is_idle(match: Match) -> bool:
        terms = [singles[key] for key in match.value.keys if key in singles and match.value.is_a_sum]
        if any(each.contents == match.contents for each in terms):
            return True
        is_as_near = match.error <= _SUM_GAIN * max([floor, *(each.error for each in terms)])
        return len(terms) == 2 and match.contents in taken and is_as_near

    return [each for each in matches if not is_idle(each)]


def _lacks_rows(match: Match) -> bool:
    theirs = match.sources[0][1]
    return match.sample.view.has_tokens and theirs.view.has_tokens and theirs.present.sum() < match.sample.present.sum()


def _is_given_only(match: Match) -> bool:
    """Whether it pairs a result with the rows that were picked from such a result."""
    return match.value.entry.kind == "output" and match.sources[0][1].holders[0].entry.kind == "input"


def _is_part_of(part: Match, whole: Match) -> bool:
    own, theirs = part.sources[0][1], whole.sources[0][1]
    return whole.arrangement.is_identity and math.isclose(0, abs(own.sketch - theirs.sketch)[own.present].max())


def _calls_of(run: SampledRun) -> dict[tuple[str | None, int], dict[str, list[Value]]]:
    """The floats that each call was given, and those that it returned."""
    calls: dict[tuple[str | None, int], dict[str, list[Value]]] = defaultdict(lambda: defaultdict(list))
    for value in (each for each in run.values if not each.is_a_sum):
        if value.samples[0].is_float or value.entry.kind == "output":
            calls[value.entry.module, value.entry.call][value.entry.kind].append(value)
    return calls
