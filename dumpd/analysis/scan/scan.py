"""Goes through a capture one step at a time, and ends with the verdict."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from dumpd.analysis.scan.causes import cause_of, contents_in_words
from dumpd.analysis.scan.checks import FiniteCheck, checks_of
from dumpd.analysis.scan.origins import onsets_in
from dumpd.comparator.explain.gaps import Gaps
from dumpd.comparator.explain.summary import summary_of
from dumpd.comparator.measure.rounds import Progress
from dumpd.comparator.model.names import in_any_layer
from dumpd.comparator.model.records import (
    Cause,
    Comparison,
    Config,
    Error,
    Location,
    NotFinite,
    Record,
    Skip,
    Status,
    Summary,
)
from dumpd.comparator.pairing.stages import Stages
from dumpd.core.wording import counted, listing, numbered
from dumpd.store.capture import Capture
from dumpd.store.completeness import Replica, fused_modules

_MAX_CAUSES = 5


def scan(capture: Capture, progress: Progress | None = None) -> Iterator[Record]:
    """The config, a record for each tensor that is not finite or could not be read, and the summary."""
    yield Config({"baseline_path": None, "target_path": str(capture.path)})
    found, done, total = _Scan(), 0, sum(len(replica.step_numbers) for replica in capture.replicas)
    for replica in capture.replicas:
        stages, was_finite = Stages(replica), True
        for step in replica.step_numbers:
            ranks, whole_ranks = [], 0
            for rank in replica.ranks:
                stored, errors = rank.read_step(step)
                for message in map(str, errors):
                    yield found.gap(Error(name="", location=Location(step, replica.name), reason=message))
                ranks.append(checks_of([stages.with_global_layer(each) for each in stored]))
                whole_ranks += rank.has_all_of(step) and not errors
                yield from found.records_of(ranks[-1])
            faults = [each for own in ranks for each in own if each.is_fault]
            is_harmless = all(each.is_in_padding for each in faults)
            # What follows a step with a NaN may have it from the weights or a cache, and is no new cause.
            if faults and was_finite:
                onsets, is_whole = onsets_in(ranks, stages.of_rank), whole_ranks >= replica.size
                cause = cause_of(
                    onsets, replica.ranks[0].manifest, fused_modules(replica.ranks), has_all_ranks=is_whole
                )
                found.blame(cause, len(faults), is_harmless=is_harmless)
            elif faults:
                found.latest.downstream += len(faults)
            was_finite, done = is_harmless, done + 1
            if progress:
                progress(done / total)
    yield found.summary(capture)


class _Scan:
    """Gathers a scan's counts, causes and gaps for its summary."""

    latest: Cause

    def __init__(self) -> None:
        self._causes: dict[tuple[bool, str], Cause] = {}
        self._counts = Counter[Status]()
        self._gaps = Gaps()
        self._remarks: dict[str, dict[str, None]] = defaultdict(dict)
        self._has_a_selected_pass = False

    def gap(self, record: Comparison) -> Comparison:
        self._counts[record.status] += 1
        self._gaps.add(record)
        return record

    def records_of(self, step: list[FiniteCheck]) -> Iterator[Comparison]:
        for each in step:
            entry = each.entry
            if each.gap or each.is_fault:
                place = Location(each.stored.step, each.stored.replica, entry.call, {"rank": each.stored.rank})
                if each.gap:
                    yield self.gap(
                        (Error if each.is_damaged else Skip)(name=entry.name, location=place, reason=each.gap)
                    )
                else:
                    self._counts["failed"] += 1
                    nan, inf, negative = each.found
                    yield NotFinite(
                        name=entry.name, location=place, reason=contents_in_words(each), nan=nan, inf=inf + negative
                    )
                continue
            self._counts["passed"] += 1
            self._has_a_selected_pass |= entry.selected
            if each.is_contained:
                self._remarks["NaN or Inf that its module discards was passed over in"][entry.name] = None
            elif each.found.negative_inf:
                self._remarks["-inf was taken for a mask in"][entry.name] = None

    def blame(self, cause: Cause, faults: int, *, is_harmless: bool) -> None:
        """Adds a cause. The same fault in another layer, step or replica counts as one cause, at its earliest step."""
        known = self._causes.get(place := (is_harmless, in_any_layer(cause.name)))
        if known is None or cause.step < known.step:
            cause.downstream = known.downstream if known else -1
            self._causes[place] = cause
        self.latest = self._causes[place]
        self.latest.downstream += faults

    def summary(self, capture: Capture) -> Summary:
        # NaN that stays in padding comes after any that reaches a real token.
        places = sorted(self._causes, key=lambda place: (place[0], self._causes[place].step))
        causes = [self._causes[place] for place in places[:_MAX_CAUSES]]
        problems = [*capture.problems, *self._gaps.lines()]
        watched = max((replica.watched for replica in capture.replicas), default=0)
        why = f"its trigger watched {counted(watched, 'step')} and never fired" if watched else "it has no tensor"
        notes = [note for replica in capture.replicas for note in _limits_of(replica)]
        notes += (
            f"{text} {counted(len(names), 'tensor')}: {listing(names, 3)}." for text, names in self._remarks.items()
        )
        nothing = None if self._has_a_selected_pass else f"Nothing was scanned, since {why}."
        return summary_of(self._counts, causes, problems, list(dict.fromkeys(notes)), nothing_checked=nothing)


def _limits_of(replica: Replica) -> Iterator[str]:
    if fired := replica.fired:
        yield f"{fired.account} That was step {fired.watched_step:,} of the watch."
    if text := replica.ranks[0].manifest.settings.get("filter"):
        yield f"Only what the filter {text!r} kept was scanned."
    if len(ranks := [rank.rank for rank in replica.ranks]) < replica.size:
        yield f"The capture holds only {numbered('rank', ranks)} of {replica.size}."
