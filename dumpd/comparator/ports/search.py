"""Proposes a counterpart for each of the frame's values: by its own values, by other layers, by name or by place."""

import bisect
import functools
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from dumpd.comparator.ports.arrangements import Arrangement
from dumpd.comparator.ports.columns import FEWEST_ROWS, Columns, arrangement_of
from dumpd.comparator.ports.matches import NEAR, Claims, Match, NoiseProfile, least_noise
from dumpd.comparator.ports.nearest import best_plain, cost_of, nearest_matches
from dumpd.comparator.ports.samples import Sample, SampledRun, Value
from dumpd.store.readers.interface import Order

_NEIGHBOURS, _MOST_AHEAD = 8, 160
"""A counterpart lies among those of so many pairs on each side. After the last pair, it lies within so many values."""
_MOST_FAILURES, _MOST_VIEWS, _CACHED_SAMPLES = 2, 3, 96
_UNRELATED, _LIKELIER = 0.9, 2


@dataclass(frozen=True, eq=False)
class Proposal:
    """A match, and the plainer one that holds in its place unless the following values agree."""

    match: Match
    fallback: Match | None = None
    is_certain: bool = False
    """It is a result's, or the user's."""


class Search:
    """Proposes the pairs of two runs. `namesakes` are those that names suggest, and `pinned` the user's."""

    def __init__(
        self,
        frame: SampledRun,
        other: SampledRun,
        namesakes: Mapping[Value, Value],
        pinned: Mapping[Value, Match | None],
    ) -> None:
        self._frame, self._other, self._namesakes, self._pinned = frame, other, namesakes, pinned
        self.floor = least_noise((frame, other))
        self._columns_of = functools.lru_cache(_CACHED_SAMPLES)(Columns.of)
        self._arranged: dict[Hashable, Match | None] = {}
        self._nearest = nearest_matches(frame, other)
        self._claims = Claims(self.floor, (each[0] for each in self._nearest.values()))
        anchors = [each[0] for each in self._nearest.values() if not self._claims.has_a_rival(each[0])]
        self._noise = NoiseProfile(self.floor, anchors)
        self._anchors = self._distinct(anchors)
        # Of values without modules, the last is the result. A guess at that needs something else to have paired.
        last = [each for each in frame.values if each.samples[0].is_float and not any(frame.side.tree.modules)][-1:]
        self._own_results = frame.results or last * bool(anchors)
        self._results = {each.content for each in self._own_results}
        self._departures: set[Hashable] = set()
        """Each tensor, with its counterpart, that is far from what the other layers' rule gives."""
        self.has_too_few_rows = False

    def proposals(self) -> list[Proposal]:
        found: dict[Value, Proposal] = {}
        for values in self._frame.templates.values():
            found.update((each.match.value, each) for each in self._of_template(values))
        # What breaks the layers' rule is no convention where it is passed on either, as to the final norm.
        for value, each in found.items():
            if (value.content, each.match.contents) in self._departures:
                found[value] = Proposal(_straightened(each.match) or each.match)
        self._claims = Claims(self.floor, (each.match for each in found.values()))
        for match in self._of_results():
            for value in match.sample.holders:
                found[value] = Proposal(replace(match, value=value), is_certain=True)
            if head := self._a_step_short_of(match):
                found[head.value] = Proposal(head, is_certain=True)
            self._claims.add(match)
        found.update((each.value, Proposal(each)) for each in self._by_place(found))
        for value, pinned in self._pinned.items():
            found.pop(value, None)
            found.update({value: Proposal(pinned, is_certain=True)} if pinned else {})
        return [found[value] for value in self._frame.values if value in found]

    def _of_template(self, values: list[Value]) -> Iterator[Proposal]:
        options = {value: list(self._nearest.get(value, ())) for value in values}
        # A namesake's parts may be summed only later, in another module, which is then as near and looks plainer.
        for value in (each for each in values if each in self._namesakes and options[each]):
            if (named := best_plain(value, self._namesakes[value])) and named.sources[0][1].view.is_summed:
                options[value].append(named)
        self._add_arranged(options)
        fitting = {value: self._fitting(own) for value, own in options.items()}
        support = Counter(each.rule for own in fitting.values() for each in own)
        # The same sources are arranged in one way in every layer, or a layer's bug would pass for a convention.
        leaders: dict[Hashable, Match] = {}
        examples = {each.rule: each for own in fitting.values() for each in own}
        for each in sorted(examples.values(), key=lambda each: (-support[each.rule], *self._rank(each))):
            leaders.setdefault(each.layers_rule, each)
        usual = [each for each in leaders.values() if 2 * support[each.rule] >= len(values)]
        for value in values:
            named = best_plain(value, self._namesakes[value]) if value in self._namesakes else None
            expected = [match for each in usual if (match := each.for_layer(value, self._other))]
            if fits := [each for each in fitting[value] if _is_arranged_as(each, leaders[each.layers_rule])]:
                match = min(fits, key=lambda each: (-support[each.rule], *self._rank(each)))
                if value is value.samples[0].holders[0]:
                    # Its counterpart's wrapper returns the same in most layers, and has to answer for the others.
                    expected = [each for each in expected if support[each.rule] >= support[match.rule]]
                # A module that does nothing returns what an earlier one did, and leaves its own counterpart unpaired.
                others = (
                    it for it in (*expected, named) if it and it.contents != match.contents and it.error > match.error
                )
                missed = next((each for each in others if not self._noise.explains(each)), None)
                yield Proposal(match, missed or _straightened(match))
                continue
            loose = [each for each in options[value] if all(each.contents != it.contents for it in expected)]
            # By chance it may be fairly near to another value's counterpart, as a doubled state is to its norm.
            loose = [each for each in loose if not (expected and self._claims.has_a_rival(each))]
            likely = [*expected[:1], *filter(None, [named])]
            if loose or likely:
                match = min(
                    (*likely, *loose), key=lambda it: (it.error / (_LIKELIER if it in likely else 1), *self._rank(it))
                )
                if match in expected and _straightened(match) is None:
                    self._departures.add((value.content, match.contents))
                yield Proposal(match, _straightened(match))

    def _fitting(self, options: Sequence[Match]) -> list[Match]:
        fits = [each for each in options if self._noise.explains(each)]
        least = min((each.error for each in fits), default=0.0)
        return [each for each in fits if each.error <= 1.5 * least + self.floor / 4]

    def _rank(self, match: Match) -> tuple[object, ...]:
        """Among equally near matches, the plainest comes first, and then that of the most similar place in a call."""
        source, arrangement = match.sources[0][0], match.arrangement
        is_plain = arrangement.straightened is arrangement
        is_namesake = self._namesakes.get(match.value) is source
        return not is_plain, not is_namesake, source.is_a_sum, source.entry.kind != match.value.entry.kind

    def _add_arranged(self, options: dict[Value, list[Match]]) -> None:
        """Looks for a fusion, a split, a permutation or a scale in the first layers, and tries it on the others."""
        found: dict[Hashable, Match] = {}
        searches = failures = 0
        for value, own in options.items():
            if value.is_a_sum or value.content in self._results or not value.samples[0].is_float:
                continue
            # The first layer may have a bug on top of a convention, so a second one has its say.
            is_doubtful = searches < 2 and any(_straightened(each) for each in found.values())
            fits = [it for it in own if self._noise.explains(it) and not self._claims.has_a_rival(it)]
            # A projection may have met a slice that was cut from a fused one, whose weights should pair with its own.
            if not is_doubtful and any(
                _is_returned(it.sources[0][1]) or not self._is_a_projection(value) for it in fits
            ):
                continue
            match, least = self._arrangement_of(value), min((each.error for each in own), default=math.inf)
            searches, failures = searches + 1, failures + (match is None or match.error > least / 2 > self.floor)
            if (
                match
                and _is_credible(match)
                and match.rule not in found
                and match.error < min(_UNRELATED, least + self.floor)
            ):
                found[match.rule] = match
                for each, matches in options.items():
                    if (same := match.for_layer(each, self._other)) and same.error < _UNRELATED:
                        matches.append(same)
            if failures == _MOST_FAILURES:
                break

    def _is_a_projection(self, value: Value) -> bool:
        shapes = self._frame.side.tree.weights_of(value.entry)
        return (
            value is value.samples[0].holders[0] and value.entry.kind == "output" and any(len(it) == 2 for it in shapes)
        )

    def _arrangement_of(self, value: Value) -> Match | None:
        if value.content not in self._arranged:
            self._arranged[value.content] = next(self._arrangements(value), None)
        match = self._arranged[value.content]
        return match and replace(match, value=value)

    def _arrangements(self, value: Value) -> Iterator[Match]:
        every = [each for each in self._window(value) if not each.is_a_sum]
        returned = [each for each in every if _is_returned(each.samples[0])]
        windows = [returned, every] if self._is_a_projection(value) and len(returned) < len(every) else [every]
        for window, sample in itertools.product(windows, value.samples[:_MOST_VIEWS]):
            if not sample.present.all() or len(sample.present) < FEWEST_ROWS:
                self.has_too_few_rows |= sample.view.has_tokens and len(sample.present) < FEWEST_ROWS
                continue
            holders: dict[Sample, Value] = {}
            for source in window:
                fits = (it for it in source.samples if it.row_kind == sample.row_kind and it.present.all())
                holders.update((it, it.holders[0]) for it in fits if _is_cut_alike(it, source.samples[0]))
            if found := arrangement_of(sample, list(holders), self._columns_of):
                yield Match(value, sample, tuple((holders[each], each) for each in found[0]), found[1])

    def _window(self, value: Value, reach: int = _NEIGHBOURS) -> list[Value]:
        """The other side's values that execution order allows as its counterpart."""
        if self._other.side.replicas[0].ranks[0].order is Order.GUESSED:
            return [
                each
                for each in self._other.values
                if self._claims.best_on(each.samples[0]) > self._noise.limit_at(value)
            ]
        at = bisect.bisect_left(self._anchors, (value.samples[0].holders[0].position,))
        before, after = self._anchors[max(0, at - reach) : at], self._anchors[at : at + reach + 1]
        places = [theirs for _, theirs in (*before, *after)]
        start = min(places) if len(before) == reach else 0
        end = max(places, default=0) + (_MOST_AHEAD if len(after) <= reach else 1)
        return self._other.values[start:end]

    def _distinct(self, matches: Sequence[Match]) -> list[tuple[int, int]]:
        """The first place of each tensor on each side."""
        floats = (each for each in matches if each.sample.is_float)
        return sorted({(it.sample.holders[0].position, it.sources[0][1].holders[0].position) for it in floats})

    def _of_results(self) -> Iterator[Match]:
        """Results pair however far apart they are, and no permutation or scale can be a convention in them."""
        own, theirs = self._own_results, self._other.results
        if not own or (not theirs and any(self._other.side.tree.modules)):
            return
        near = {it: match for it in own for match in self._nearest.get(it, [])[:1] if self._noise.explains(match)}
        taken, limit = {each.contents[0] for each in near.values()}, self._noise.limit_at(own[0])
        arrays = (it for it in reversed(self._other.values) if self._claims.best_on(it.samples[0]) > limit)
        spare = [each for each in theirs or arrays if each.content not in taken]
        for value in own:
            match, namesake = near.get(value), self._namesakes.get(value)
            # It may equal what the other side computes on the way to its result, if it has left the last step out.
            is_on_the_way = (
                match and value is own[0] and theirs and all(it.content != match.contents[0] for it in theirs)
            )
            if namesake and not theirs:
                match = best_plain(value, namesake) or match
            elif match is None or is_on_the_way:
                match = self._among(value, spare, may_be_padded=value is own[0] and match is None) or match
            if match:
                spare = [each for each in spare if each.content != match.contents[0]]
                yield match

    def _a_step_short_of(self, result: Match) -> Match | None:
        """The head that made the result may agree with the other side's, whose logits are then scaled or capped.

        A mild cap is no further from the head than noise is, so this holds for a result that seems right too.
        """
        head, end = result.sample.holders[0], result.sources[0][1].holders[0].position
        theirs = next((it for it in reversed(self._other.values[:end]) if it.entry.is_main_output), None)
        if head is result.value or theirs is None:
            return None
        match = best_plain(head, theirs) or _in_common_columns(head, theirs)
        return match if match and self._noise.explains(match) else None

    def _among(self, result: Value, spare: Sequence[Value], *, may_be_padded: bool) -> Match | None:
        """The likeliest of `spare` comes first."""
        alike = [match for each in spare if (match := best_plain(result, each))]
        if not alike and may_be_padded:
            padded = ((each, _in_common_columns(result, each)) for each in spare)
            alike = [match for each, match in padded if match and (each is spare[0] or match.error < _UNRELATED)]
        named = [each for each in alike if each.sources[0][0] is self._namesakes.get(result)]
        return min(named or alike, key=cost_of, default=None)

    def _by_place(self, found: Mapping[Value, Proposal]) -> Iterator[Match]:
        """After a gross bug nothing is near. What is left between two pairs then pairs by its width and its order."""
        placed: dict[Hashable, Match] = {}
        self._anchors = self._distinct([it.match for it in found.values() if not self._claims.has_a_rival(it.match)])
        for value in self._frame.values:
            own = found[value].match if value in found else None
            if own and not self._claims.has_a_rival(own):
                continue
            if value.content in placed:
                yield replace(placed[value.content], value=value)
            elif value is value.samples[0].holders[0] and (match := self._placed(value)):
                if own and own.error < NEAR / 2 and match.error > _UNRELATED:
                    continue
                placed[value.content] = match
                self._claims.add(match)
                yield match

    def _placed(self, value: Value) -> Match | None:
        if value.is_a_sum or not value.samples[0].is_float:
            return None
        firsts = (
            each
            for each in self._window(value, _NEIGHBOURS // 2)
            if each is each.samples[0].holders[0] and not each.is_a_sum
        )
        matches = [match for each in firsts if (match := self._with_what_is_left(value, each))]
        if not matches or (best := min(matches, key=cost_of)).error < _UNRELATED:
            return best if matches else None
        is_ordered = self._other.side.replicas[0].ranks[0].order is not Order.GUESSED
        has_a_place = value.entry.module is not None or bisect.bisect(self._anchors, (value.position,))
        alike = (each for each in matches if self._is_made_alike(value, each.sources[0][0]))
        return next(alike, None) if is_ordered and has_a_place else None

    def _with_what_is_left(self, value: Value, source: Value) -> Match | None:
        """The whole of a source, or the part of a fused one that no other value has taken."""
        left = {each: self._claims.unclaimed(each) for each in source.samples}
        if all(len(columns) == each.width for each, columns in left.items()):
            return best_plain(value, source)
        for own, (theirs, columns) in itertools.product(value.samples, left.items()):
            if own.row_kind == theirs.row_kind and own.width == len(columns) < theirs.width:
                return Match(value, own, ((source, theirs),), Arrangement.of(columns, [theirs.width]))
        return None

    def _is_made_alike(self, value: Value, source: Value) -> bool:
        if value.entry.module is None or source.entry.module is None:
            return True
        sides = (self._frame, value.entry), (self._other, source.entry)
        return len({(entry.kind, bool(run.side.tree.weights_of(entry))) for run, entry in sides}) == 1


def _is_returned(sample: Sample) -> bool:
    return sample.holders[0].entry.kind != "input"


def _is_credible(match: Match) -> bool:
    """Free to take any column for each of its own, a search comes fairly near to anything."""
    arrangement = match.arrangement
    is_in_order = arrangement.straightened.digest == arrangement.digest
    takes_all = len(set(arrangement.columns.tolist())) == arrangement.width == sum(arrangement.widths)
    return match.error < NEAR / 2 or (is_in_order and (takes_all or len(match.sources) == 1))


def _straightened(match: Match) -> Match | None:
    plain = match.arrangement.straightened
    return None if plain is match.arrangement else replace(match, arrangement=plain)


def _is_arranged_as(match: Match, leader: Match) -> bool:
    return match.arrangement.key == leader.arrangement.key or (
        match.arrangement.is_identity and leader.arrangement.is_identity
    )


def _is_cut_alike(sample: Sample, likeliest: Sample) -> bool:
    """One rank's shard has the columns of a part of the whole, and must not be taken for it."""
    return (sample.view.joined is None) == (likeliest.view.joined is None)


def _in_common_columns(value: Value, source: Value) -> Match | None:
    """One side's vocabulary may be padded."""
    views = [(own, theirs) for own in value.samples for theirs in source.samples if own.row_kind == theirs.row_kind]
    matches = (Match.plain(value, own, source, theirs) for own, theirs in views if own.width > 1 < theirs.width)
    best = min(matches, key=cost_of, default=None)
    return (
        best if best and (best.error < _UNRELATED or 1 / 2 < best.sample.width / best.sources[0][1].width < 2) else None
    )
