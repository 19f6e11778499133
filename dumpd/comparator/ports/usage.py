"""Which of each side's values the links compare, in whole or in part."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from dumpd.comparator.ports.calls import Key
from dumpd.comparator.ports.matches import Match
from dumpd.comparator.ports.samples import Sample, SampledRun, Value
from dumpd.comparator.ports.skeleton import Link
from dumpd.store.format.dtypes import Array


@dataclass
class Usage:
    """Which of one side's values are compared, and which of those only in part."""

    links: dict[Key, Key] = field(default_factory=dict)
    """For each bundle that is compared, itself or as a copy: the key of a link that does so."""
    in_part: set[Key] = field(default_factory=set)
    """Those of them that have columns which are neither compared nor padding."""
    has_padding: bool = False


def usages(
    frame: SampledRun, other: SampledRun, matches: Sequence[Match], links: Sequence[Link]
) -> tuple[Usage, Usage]:
    keys = {each.own.parts[0] for each in links}
    own, theirs = _UsedColumns(frame), _UsedColumns(other)
    for match in (each for each in matches if each.value.keys in keys):
        key = match.value.keys[-1]
        own.add(match.value, match.sample, np.arange(match.arrangement.width), key)
        for source, (_, columns) in zip(match.sources, match.arrangement.by_source(), strict=True):
            theirs.add(*source, columns, key)
    found = own.usage(), theirs.usage()
    for link in links:
        found[0].links.update((key, link.key) for key in link.own.parts[0])
        found[1].links.update(
            (key, link.key) for keys in link.theirs.parts for key in keys if key not in found[1].links
        )
    return found


class _UsedColumns:
    """Collects the columns that the matches take from each tensor of one side."""

    def __init__(self, run: SampledRun) -> None:
        self._run = run
        self._links: dict[Hashable, Key] = {}
        self._columns: dict[Hashable, dict[Sample, Array]] = defaultdict(dict)

    def add(self, value: Value, sample: Sample, columns: Array, link: Key) -> None:
        for term in filter(None, (self._run.by_keys.get((key,)) for key in value.keys)):
            self._links[_bytes_of(term)] = link
            self._columns[_bytes_of(term)].setdefault(sample, np.zeros(sample.width, bool))[columns] = True

    def usage(self) -> Usage:
        found, is_whole = Usage(), dict[Hashable, bool]()
        for content, samples in self._columns.items():
            is_whole[content] = any(each.all() for each in samples.values())
            if not is_whole[content] and any(_is_padded(*each) for each in samples.items()):
                is_whole[content] = found.has_padding = True
        for value in (each for each in self._run.values if not each.is_a_sum and _bytes_of(each) in self._links):
            found.links[value.keys[0]] = self._links[_bytes_of(value)]
            found.in_part.update(() if is_whole[_bytes_of(value)] else value.keys)
        return found


def _bytes_of(value: Value) -> Hashable:
    """Equal for a tensor and its reshaped copies."""
    return tuple(each.entry.checksum for each in value.terms[0].shards)


def _is_padded(sample: Sample, is_used: Array) -> bool:
    """Whether the unused columns come last, and hold one value throughout."""
    if not is_used[: np.count_nonzero(is_used)].all():
        return False
    rest = sample.read(np.flatnonzero(~is_used))[sample.present]
    return bool((rest == rest.flat[0]).all())
