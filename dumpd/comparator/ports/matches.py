"""A value of the frame beside its likely counterpart, and how near the two are."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from dumpd.comparator.ports.arrangements import Arrangement
from dumpd.comparator.ports.samples import Sample, SampledRun, Value, sketch_columns
from dumpd.store.format.dtypes import Array, epsilon

NEAR = 0.5
"""Unrelated values have an error of about 1.4, or less if they share a mean."""
WITNESSES = 8
"""How many of the following values show whether a difference goes on."""
_JUMP, _RIVAL = 4.0, 2.0
_LEAST_NOISE = 2e-5

Source = tuple[Value, Sample]


@dataclass(frozen=True, eq=False)
class Match:
    """A value of the frame, as an arrangement of values of the other side."""

    value: Value
    sample: Sample
    sources: tuple[Source, ...]
    arrangement: Arrangement

    @classmethod
    def plain(cls, value: Value, sample: Sample, source: Value, theirs: Sample) -> "Match":
        """Column by column. Where one is wider, its surplus is left over."""
        columns = np.arange(sample.width) if sample.width < theirs.width else None
        return cls(value, sample, ((source, theirs),), Arrangement.of(columns, [theirs.width]))

    @functools.cached_property
    def _sketches(self) -> tuple[Array, Array]:
        at, rows = sketch_columns(self.sample.width), self.sample.present.copy()
        if any(each.row_kind != self.sample.row_kind for _, each in self.sources):
            return np.zeros(0), np.zeros(0)
        for _, each in self.sources:
            rows &= each.present
        if self.arrangement.is_identity and self.arrangement.width == self.sample.width:
            return self.sample.sketch[rows], self.sources[0][1].sketch[rows]
        is_held = at < self.arrangement.width
        theirs = np.zeros((len(rows), np.count_nonzero(is_held)), np.float32)
        parts = zip(self.sources, self.arrangement.scales, self.arrangement.by_source(at[is_held]), strict=True)
        for (_, sample), scale, (places, columns) in parts:
            theirs[:, places] = sample.read(columns) * math.sqrt(scale)
        return self.sample.sketch[rows][:, is_held], theirs[rows]

    @functools.cached_property
    def error(self) -> float:
        own, theirs = self._sketches
        size = (np.vdot(own, own) + np.vdot(theirs, theirs)) / 2
        return math.sqrt(np.vdot(own - theirs, own - theirs) / size) if size else 0.0 if own.size else math.sqrt(2)

    @functools.cached_property
    def difference(self) -> Array:
        """Of the values themselves, and not of their roots."""
        own, theirs = (each * np.abs(each, dtype=np.float64) for each in self._sketches)
        return np.asarray(own - theirs)

    @functools.cached_property
    def sizes(self) -> Array:
        """Each element's magnitude, and no less than a usual one's."""
        sizes = np.square(self._sketches[0], dtype=np.float64)
        return np.asarray(sizes + (np.median(sizes) if sizes.size else 0.0) + 1e-30)

    @property
    def rule(self) -> Hashable:
        """Equal for the matches that one rule gives in each layer."""
        return self.layers_rule, self.sample.view, tuple(it.view for _, it in self.sources), self.arrangement.key

    @property
    def layers_rule(self) -> Hashable:
        """The same, whatever the arrangement."""
        return self.value.template, tuple((it.template, it.ordinal - self.value.ordinal) for it, _ in self.sources)

    @property
    def contents(self) -> tuple[Hashable, ...]:
        return tuple(each.content for each, _ in self.sources)

    def for_layer(self, value: Value, other: SampledRun) -> "Match | None":
        """What the same rule gives for another value of the template."""
        if value is self.value:
            return self
        sources = []
        for source, sample in self.sources:
            alike, at = other.templates[source.template], source.ordinal + value.ordinal - self.value.ordinal
            if not (0 <= at < len(alike) and (theirs := alike[at].sample_under(sample.view))):
                return None
            sources.append((alike[at], theirs))
        if (own := value.sample_under(self.sample.view)) is None or any(
            it.row_kind != own.row_kind for _, it in sources
        ):
            return None
        if self.arrangement.is_identity and own.width == sources[0][1].width:
            return Match.plain(value, own, *sources[0])
        is_as_wide = own.width == self.sample.width and tuple(it.width for _, it in sources) == self.arrangement.widths
        return Match(value, own, tuple(sources), self.arrangement) if is_as_wide else None


class NoiseProfile:
    """Tells a jump in error from noise, by the error that the two runs have reached at each point of the pass."""

    def __init__(self, floor: float, matches: Sequence[Match]) -> None:
        """`matches` are in order. An error counts once the following values have it too."""
        distinct = list({each.value.content: each for each in reversed(matches) if each.sample.is_float}.values())
        distinct.sort(key=lambda each: each.value.position)
        errors = [each.error for each in distinct]
        lasting = [min(error, float(np.median(errors[at : at + WITNESSES]))) for at, error in enumerate(errors)]
        self.floor, self._levels = floor, np.maximum.accumulate([floor, *lasting])
        self._positions = [each.value.position for each in distinct]

    def limit_at(self, value: Value) -> float:
        """An error beyond this is a jump."""
        first = value.samples[0].holders[0].position
        return min(NEAR, _JUMP * float(self._levels[np.searchsorted(self._positions, first)]))

    def explains(self, match: Match) -> bool:
        return match.error <= self.limit_at(match.value)


def least_noise(runs: Sequence[SampledRun]) -> float:
    """The error of one rounding to the coarsest dtype that either run uses."""
    dtypes = {value.entry.dtype or "" for run in runs for value in run.values}
    for run in runs:
        dtypes.update(run.side.replicas[0].ranks[0].manifest.setup.get("dtypes", ())[:1])
    return max([_LEAST_NOISE, *(min(epsilon(each) or 0.0, 2.0**-7) / 2 for each in dtypes)])


class Claims:
    """How near the frame's values come to each column of the other side. A column has one counterpart."""

    def __init__(self, floor: float, matches: Iterable[Match]) -> None:
        self._floor = floor
        self._whole: dict[Hashable, float] = defaultdict(lambda: math.inf)
        self._parts: dict[Sample, Array] = {}
        for match in matches:
            self.add(match)

    def add(self, match: Match) -> None:
        if match.arrangement.picked is None:
            for content in match.contents:
                self._whole[content] = min(self._whole[content], match.error)
            return
        for (_, sample), (_, columns) in zip(match.sources, match.arrangement.by_source(), strict=True):
            errors = self._parts.setdefault(sample, np.full(sample.width, np.inf, np.float32))
            errors[columns] = np.minimum(errors[columns], match.error)

    def best_on(self, sample: Sample, columns: Array | slice = slice(None)) -> float:
        parts = self._parts.get(sample)
        of_columns = math.inf if parts is None else float(np.sort(own := parts[columns])[len(own) // 2])
        return min(self._whole[sample.content], of_columns)

    def unclaimed(self, sample: Sample) -> Array:
        """The columns that nothing has been matched with."""
        errors = self._parts.get(sample, np.full(sample.width, np.inf))
        return np.flatnonzero(np.isinf(np.minimum(errors, self._whole[sample.content])))

    def has_a_rival(self, match: Match, times: float = _RIVAL) -> bool:
        """Whether another value is so many times nearer to one of its sources."""
        if match.error <= self._floor:
            return False
        parts = zip(match.sources, match.arrangement.by_source(), strict=True)
        return any(times * self.best_on(it, at) + self._floor < match.error for (_, it), (_, at) in parts if len(at))
