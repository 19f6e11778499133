"""Derives, from what each rank wrote alone, which steps a replica covers and what it lacks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from dumpd.core.wording import counted, listing, numbered
from dumpd.store.format.records import Firing, Segment
from dumpd.store.readers.interface import CaptureFormat, RankReader

# These stops reach each rank at a slightly different step, and the earliest one ends the window for all.
_ASYNCHRONOUS_STOPS = ("disabled", "max_bytes", "max_seconds")


def never_ran(ranks: Iterable[RankReader]) -> list[str]:
    """Selected modules that none of these ranks was seen to call."""
    first, *others = [rank.end.never_ran if rank.end else [] for rank in ranks] or [[]]
    everywhere = set(first).intersection(*others)
    return [path for path in first if path in everywhere]


def fused_modules(ranks: Iterable[RankReader]) -> set[str]:
    """Selected modules that a compiler fused with their neighbours on any of these ranks."""
    return {path for rank in ranks if rank.end for path in rank.end.fused}


@dataclass(eq=False)
class Replica:
    """The ranks of a capture that stepped together, and what their files show when taken together."""

    name: str
    ranks: list[RankReader]

    def __post_init__(self) -> None:
        for rank in self.ranks:
            rank.weights_only_step = self.final_weights_step if rank.end and rank.end.final_weights else None

    @property
    def format(self) -> CaptureFormat:
        return self.ranks[0].format

    @cached_property
    def steps(self) -> int:
        if self.fired:
            return max(rank.end.steps for rank in self.ranks if rank.end)
        stops = [rank.end.steps for rank in self.ranks if rank.end and rank.end.reason in _ASYNCHRONOUS_STOPS]
        reached = [rank.end.steps if rank.end else max(rank.segments, default=-1) + 1 for rank in self.ranks]
        return min(stops) if stops else max(reached)

    @cached_property
    def step_numbers(self) -> Sequence[int]:
        if not self.format.records_window:
            return sorted({step for rank in self.ranks for step in rank.journal.finished_steps})
        # Every rank skips the same steps.
        skips = max((rank.journal.skipped for rank in self.ranks), key=lambda found: sum(each.count for each in found))
        if not skips:
            return range(self.steps)
        starts, ends = [0, *(skip.first + skip.count for skip in skips)], [*(skip.first for skip in skips), self.steps]
        return [step for start, end in zip(starts, ends, strict=True) for step in range(start, min(end, self.steps))]

    @cached_property
    def final_weights_step(self) -> int | None:
        """The step after the last, where that holds the weights as the last update left them."""
        is_kept = self.steps and all(rank.end and rank.end.final_weights for rank in self.ranks)
        has_any = any(part.selected for rank in self.ranks for part in rank.segments.get(self.steps, ()))
        return self.steps if is_kept and has_any else None

    @cached_property
    def size(self) -> int:
        return max(rank.manifest.size for rank in self.ranks)

    @property
    def was_passed_over(self) -> bool:
        """Whether it waited for one request until it was told to stop, as it does when another replica serves that."""
        ends = [rank.end for rank in self.ranks]
        is_stopped = all(end and end.reason == "disabled" and not (end.steps or end.disabled_as) for end in ends)
        return is_stopped and bool(self.ranks[0].manifest.settings.get("request_id"))

    @cached_property
    def fired(self) -> Firing | None:
        found = (rank.end.fired for rank in self.ranks if rank.end and rank.end.fired)
        return min(found, key=lambda each: each.precedence, default=None)

    @cached_property
    def watched(self) -> int:
        """How many steps its trigger saw."""
        return max((rank.end.watched for rank in self.ranks if rank.end), default=0)

    @cached_property
    def accumulating_steps(self) -> set[int]:
        """The steps whose weights' gradients are unfinished, because a later step adds to them or reduces them."""
        marks = {(part.step, part.gradients) for _, part in self.segments() if part.gradients}
        applied = {step for step, mark in marks if mark == "applied"}
        return {step for step, _ in marks}.union(range(max(applied, default=0))) - applied

    def segments(self) -> Iterator[tuple[RankReader, Segment]]:
        for rank in self.ranks:
            for step, segments in rank.segments.items():
                if step < self.steps:
                    yield from ((rank, segment) for segment in segments)

    def problems(self) -> list[str]:
        by_text: dict[str, list[int]] = defaultdict(list)
        for rank in self.ranks:
            for text in dict.fromkeys(self._problems_of(rank)):
                by_text[text].append(rank.rank)
        found = [f"{numbered('rank', ranks)}: {text}" for text, ranks in by_text.items()]
        return [*self._missing_ranks(), *found, *self._drops(), *self._unequal_steps(), *self._different_requests()]

    def _missing_ranks(self) -> Iterator[str]:
        manifest = self.ranks[0].manifest
        wanted = manifest.settings.get("ranks") or range(self.size)
        present = {rank.rank for rank in self.ranks}
        if missing := [rank for rank in wanted if rank < self.size and rank not in present]:
            yield f"{numbered('rank', missing)} of {self.size} wrote nothing here."
        if any(rank.manifest.size != manifest.size for rank in self.ranks):
            yield "its ranks disagree on how many ranks there are, so the folder mixes two runs."

    def _problems_of(self, rank: RankReader) -> Iterator[str]:
        if rank.journal.damage:
            yield str(rank.journal.damage)
        if rank.end is None:
            yield "did not finish: it is still recording (disable it first), or its process ended."
        else:
            yield from rank.end.problems
            if self.fired and rank.end.watched != self.fired.watched_step + 1:
                yield f"did not hear in time that rank {self.fired.rank}'s trigger fired, and lacks its steps."
        if unfinished := [step for step in self.step_numbers if step not in rank.journal.finished_steps]:
            yield f"lacks {numbered('step', unfinished)}."
        for step, segments in rank.segments.items():
            if step < self.steps:
                yield from (f"step {step}: {text}" for segment in segments for text in segment.problems)
        if damaged := rank.missing_or_cut_files(self.steps + (self.final_weights_step is not None)):
            yield f"missing or cut short: {listing(damaged, 3)}. Copy the capture again."

    def _drops(self) -> Iterator[str]:
        counts: Counter[str] = Counter()
        ranks: dict[str, set[int]] = defaultdict(set)
        last = self.final_weights_step
        final = ((rank, part) for rank in self.ranks if last is not None for part in rank.segments.get(last, ()))
        for rank, segment in (*self.segments(), *final):
            counts.update(segment.dropped)
            for reason in segment.dropped:
                ranks[reason].add(rank.rank)
        for reason, count in counts.items():
            yield f"{numbered('rank', sorted(ranks[reason]))}: dropped {counted(count, 'tensor')}: {reason}."

    def _unequal_steps(self) -> Iterator[str]:
        """Reports ranks that were all idle when they stopped, yet ran different numbers of steps."""
        ends = {rank.rank: rank.end.steps for rank in self.ranks if rank.end and rank.end.at_rest}
        if len(ends) == len(self.ranks) and len(set(ends.values())) > 1:
            counts = listing(f"rank {rank} ran {counted(steps, 'step')}" for rank, steps in ends.items())
            yield f"its ranks do not step together: {counts}. Give each its own DUMPD_REPLICA."

    def _different_requests(self) -> Iterator[str]:
        """Ranks that differ only in their tensor-parallel index are given the same token ids."""
        groups: dict[object, list[RankReader]] = defaultdict(list)
        for rank in self.ranks:
            parallel = rank.manifest.parallel
            if "tp" in parallel:
                groups[tuple(place for axis, place in sorted(parallel.items()) if axis != "tp")].append(rank)
        differing = set()
        for group in groups.values():
            # A larger group spans an axis that was not named, along which requests may well differ.
            if 1 < len(group) <= group[0].manifest.parallel["tp"][1]:
                for step in set.intersection(*(rank.journal.finished_steps for rank in group)):
                    seen = {tuple(ids for part in rank.segments[step] for ids in part.token_ids) for rank in group}
                    if step < self.steps and len(seen - {()}) > 1:
                        differing.add(step)
        if steps := sorted(differing):
            yield (
                f"tensor-parallel ranks saw different token ids in {numbered('step', steps)}. "
                "Either they sample apart, or dumpd.attach is not called at the same point of the program on each."
            )
