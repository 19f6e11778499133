"""The summary's notes: what a verdict allows for, what it left out, and how the two set-ups differ."""

from collections import defaultdict
from collections.abc import Iterator

from dumpd.comparator.explain.results import Result
from dumpd.comparator.judges.context import Context
from dumpd.comparator.judges.excuses import FUSED, GATHERED
from dumpd.comparator.judges.last_rows import HEAD_ROWS
from dumpd.comparator.model.options import Options
from dumpd.comparator.model.records import Cause
from dumpd.comparator.pairing.attributes import AttributeDifference
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.pairing.matching import Pair
from dumpd.core.wording import counted, listing, numbered, shortened
from dumpd.store.completeness import never_ran


class Notes:
    """Gathers the summary's notes. A remark that holds for many tensors becomes one line."""

    def __init__(self, baseline: Side, target: Side, options: Options) -> None:
        self._sides = baseline, target
        self._thresholds = options.diff_threshold
        self._overrides = list(
            {rule.match: rule for side in self._sides for rule in options.overrides_of(side.label)}.values()
        )
        self._names: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, result: Result) -> None:
        record, excuse = result.record, result.decision.excuse
        if result.is_allowed:
            self.remark(f"The verdict overlooks, as allowed, the {record.status} status of", record.name)
        elif excuse == GATHERED and record.allowed:
            self.remark(
                "Experts gather rows in their own order, so the mixture's output was checked in place of", record.name
            )
        elif excuse == FUSED and record.allowed:
            self.remark("The compiler has fused their modules, so what they feed was checked in place of", record.name)
        elif excuse == HEAD_ROWS:
            self.remark("One run computes rows only for its last tokens, so only those were compared in", record.name)
        elif excuse and excuse.cover == "needed" and (record.allowed or record.status == "passed"):
            words = "a part of" if excuse.is_partial else "all of"
            self.remark(f"What they feed was checked in place of {words}", record.name)
        if result.tensor and not result.decision.differs:
            for remark in _remarks_on(result):
                self.remark(remark, record.name)

    def remark(self, text: str, name: str) -> None:
        self._names[text][name] = None

    def lines(self) -> Iterator[str]:
        baseline, target = self._sides
        if baseline.capture.path.resolve() == target.capture.path.resolve():
            yield "The baseline and the target are the same capture."
        if self._thresholds:
            yield f"Floats pass where {listing((rule.predicate for rule in self._thresholds), 3)}."
        for rule in self._overrides:
            if not any(rule.match in side.used_overrides for side in self._sides):
                yield f"The override for {shortened(rule.match)} applied to no tensor."
        for side in self._sides:
            for replica in side.replicas[:1]:
                if len(ranks := [rank.rank for rank in replica.ranks]) < replica.size:
                    yield f"The {side.label} holds only {numbered('rank', ranks)} of {replica.size}."
                if side.stages[replica].renumbers:
                    yield f"The {side.label}'s stages each number their layers from 0. They are counted on here."
        if paths := never_ran(rank for side in self._sides for replica in side.replicas for rank in replica.ranks):
            yield f"Neither capture saw {counted(len(paths), 'selected module')} run: {listing(paths, 3)}."
        for remark, names in self._names.items():
            yield f"{remark} {counted(len(names), 'tensor')}: {listing(names, 3)}."


def _remarks_on(result: Result) -> Iterator[str]:
    assert result.tensor is not None
    if any(result.tensor.figures.nans):
        yield "Both runs have the same NaN in"
    for bundle in result.pair.bundles:
        label, layout = bundle.side.label, result.tensor.layouts[bundle.side.label]
        if bundle.replica.size == len(bundle.shards) == 1 and not layout.padding:
            continue
        stage = bundle.side.stages[bundle.replica].of_rank
        ranks = bundle.ranks
        if len(ranks) < list(stage.values()).count(stage[ranks[0]]) and not bundle.side.is_rank_by_rank:
            yield f"Only some of the {label}'s ranks hold"
        if result.pair.entry.is_of_root("output") and layout.inferred_join:
            yield f"The {label}'s ranks each return only a shard of"
        dims, axes = bundle.dims, bundle.shards[0].parallel
        if dims and len(ranks) > 1 and set(axes) != {"world"} and "inferred" in layout.source:
            for axis in dims.axes - set(axes):
                yield f"The {label} has no axis {axis!r}, so it was passed over in the dims of"
        if layout.padding:
            yield f"Padding was cut off the {label}'s shards of"


class SetupDifferences:
    """Gathers how the two runs were set up differently: dtypes, ranks, settings and modules' attributes."""

    def __init__(self, context: Context) -> None:
        self._context, self._sides, self._is_replay = context, context.sides, context.is_replay
        self._names: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, name: str, words: str) -> None:
        """Adds a value that is itself a difference in set-up, such as an argument that only one run passes."""
        self._names[words][name] = None

    def add_compared(self, pair: Pair) -> None:
        if pair.baseline and pair.target and not self._is_replay:
            left, right = pair.baseline.entry.dtype, pair.target.entry.dtype
            if left and right and left != right:
                self._names[f"{left} in the baseline, {right} in the target"][pair.entry.name] = None
            for tag in pair.baseline.tags.keys() ^ pair.target.tags.keys():
                self._names[f"only one run has the tag {shortened(tag)}"][pair.entry.name] = None

    def lines(self, cause: Cause | None) -> Iterator[str]:
        """The attributes that differ at the cause come first."""
        attributes = self._context.attributes
        at_the_cause = cause.module if cause else None
        yield from (
            f"{_path(at_the_cause, it)}: {in_words(it)}"
            for it in attributes.get(at_the_cause or "", ())
            if at_the_cause is not None
        )
        baseline, target = map(_facts, self._sides)
        for key in baseline if target and not self._is_replay else ():
            if key in target and baseline[key] != target[key]:
                yield f"{key}: {baseline[key]} in the baseline, {target[key]} in the target"
        yield from (f"{listing(names, 1)}: {words}" for words, names in self._names.items())
        alike: dict[tuple[str, str], list[str]] = defaultdict(list)
        for module, differences in attributes.items():
            for each in differences if module != at_the_cause else ():
                alike[each.name, in_words(each)].append(_path(module, each))
        yield from (f"{listing(names, 1)}: {words}" for (_, words), names in alike.items())


def in_words(difference: AttributeDifference) -> str:
    return f"{shortened(difference.baseline, 40)} in the baseline, {shortened(difference.target, 40)} in the target"


def _path(module: str | None, difference: AttributeDifference) -> str:
    return f"{module}.{difference.name}" if module else difference.name


def _facts(side: Side) -> dict[str, str]:
    if not side.capture.replicas:
        return {}
    manifest = side.capture.replicas[0].ranks[0].manifest
    axes = ", ".join(f"{axis}={size}" for axis, (_, size) in manifest.parallel.items() if axis != "world")
    return {
        "ranks": f"{manifest.size} ({axes})" if axes else str(manifest.size),
        "filter": shortened(manifest.settings.get("filter") or None),
        **{key: listing(value) if isinstance(value, list) else str(value) for key, value in manifest.setup.items()},
    }
