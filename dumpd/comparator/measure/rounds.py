"""Pairs each round's tensors and has them measured. The executor works ahead, also across the ends of rounds."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from dumpd.comparator.align.tokens.joining import FEWEST_STEPS
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.measure.executors.base import Collect, Executor
from dumpd.comparator.measure.jobs import MeasureJob
from dumpd.comparator.measure.measurement import Measurement, Obstacle
from dumpd.comparator.measure.pairs import PairMeasurer, Search
from dumpd.comparator.measure.precision import Precision
from dumpd.comparator.measure.selection import PairSelection, forms_of
from dumpd.comparator.model.options import Options
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.pairing.matching import Pair, pair_bundles
from dumpd.comparator.ports.port import Lone, Port
from dumpd.core.errors import UnreadableError

Progress = Callable[[float], None]
"""Is called with the fraction of the work that is done."""

BATCH_SECONDS = 0.05
_BATCHES_A_WORKER = 3
"""Each worker has one batch to run and two at hand, so that a slow batch does not leave the others idle."""
_SECONDS_A_PAIR = 5e-5
"""Every pair counts for this much work, so that few rounds wait in memory even where little of them is compared."""


@dataclass(eq=False)
class MeasuredRound:
    """A round with the measurement of each of its pairs. The judges see nothing else of it."""

    round: Round
    selection: PairSelection
    errors: list[UnreadableError]
    """One for each file that cannot be read."""
    measurements: list[Measurement] = field(default_factory=list)
    """In execution order."""
    apart: list[Pair] = field(default_factory=list)
    """The tensors that the two sides hold only for different tokens."""
    lone: list[Lone] = field(default_factory=list)
    """The values that only one of two implementations computes."""


def measured_rounds(
    sides: tuple[Side, Side],
    rounds: Sequence[Round],
    options: Options,
    executor: Executor,
    progress: Progress,
    *,
    is_replay: bool,
    port: Port | None = None,
) -> Iterator[MeasuredRound]:
    """Yields the rounds in turn. What each holds does not depend on the executor."""
    precision = Precision(*sides)
    by_statistics = any(side.capture.holds_only_statistics for side in sides)
    formats = [side.format for side in sides]

    def started(round: Round) -> _RoundUnderWay:
        left, left_errors = sides[0].bundles(round.baseline, joins_lists=bool(round.blocks))
        right, right_errors = sides[1].bundles(round.target, joins_lists=bool(round.blocks))
        pairs, lone = port.pairs(left, right, round) if port and left and right else (pair_bundles(left, right), [])
        # A replay's reference computes more than was captured, and is not itself in question.
        pairs = [pair for pair in pairs if pair.target or not is_replay]
        selection = PairSelection(pairs, round, options, formats=formats, is_replay=is_replay)
        measurer = PairMeasurer(round, precision, by_statistics=by_statistics, is_exact=options.exact)
        measured = MeasuredRound(round, selection, left_errors + right_errors, apart=list(selection.elsewhere))
        measured.lone = [
            each for each in lone if (each.pair.target or not is_replay) and selection.is_selected(each.pair)
        ]
        # Sending a worker the plans of many steps takes longer than measuring their small tensors.
        is_in_bulk = max(len(round.baseline), len(round.target)) >= FEWEST_STEPS
        return _RoundUnderWay(measured, measurer, Executor() if is_in_bulk else executor, pairs)

    waiting, under_way = deque(rounds), deque[_RoundUnderWay]()
    for done in range(len(rounds)):
        oldest = under_way.popleft() if under_way else started(waiting.popleft())
        # The workers measure the next rounds while this process judges the oldest.
        while waiting and sum(it.seconds for it in under_way) < _BATCHES_A_WORKER * BATCH_SECONDS * executor.workers:
            under_way.append(started(waiting.popleft()))
        yield oldest.finish(part_of(progress, done / len(rounds), (done + 1) / len(rounds)))
        del oldest  # Or memory would hold its steps beside the next round's.


def part_of(progress: Progress, start: float, end: float) -> Progress:
    """Reports a stage's progress as that part of the whole."""
    return lambda fraction: progress(start + fraction * (end - start))


class _RoundUnderWay:
    """Advances all of a round's searches together, and sends the jobs that they ask for to the executor in batches."""

    def __init__(self, measured: MeasuredRound, measurer: PairMeasurer, executor: Executor, pairs: list[Pair]) -> None:
        self._measured, self._executor = measured, executor
        self.seconds = _SECONDS_A_PAIR * (
            1 + len(pairs) * max(1, len(measured.round.baseline), len(measured.round.target))
        )
        self._found: dict[Pair, Measurement | None] = {}
        self._searches: list[tuple[Pair, Search[Measurement | None]]] = []
        self._batches: deque[tuple[list[MeasureJob], Collect]] = deque()
        for pair in measured.selection.setup:
            if not pair.was_dropped:
                self._found[pair] = Measurement(pair, obstacle=Obstacle("setup", forms_of(pair)))
        self._advance((pair, measurer.measure(pair)) for pair in measured.selection.compared if pair not in self._found)

    def finish(self, progress: Progress) -> MeasuredRound:
        first_batches, collected = len(self._batches), 0
        while self._searches:
            while self._batches:
                jobs, collect = self._batches.popleft()
                for job, outcome in zip(jobs, collect(), strict=True):
                    job.finish(outcome)
                # Most tensors fit their first layout, so the first batches are most of the work.
                progress(min(1.0, (collected := collected + 1) / max(1, first_batches)))
            self._advance(self._searches)
        for pair in self._measured.selection.compared:
            if measurement := self._found[pair]:
                self._measured.measurements.append(measurement)
            else:
                self._measured.apart.append(pair)
        progress(1.0)
        return self._measured

    def _advance(self, searches: Iterable[tuple[Pair, Search[Measurement | None]]]) -> None:
        """Runs each search, in execution order, until it ends, asks for a job, or waits for an earlier search."""
        self._searches, jobs, seconds = [], [], 0.0
        for pair, search in searches:
            try:
                job = next(search)
            except StopIteration as end:
                self._found[pair] = end.value
                continue
            self._searches.append((pair, search))
            if job:
                jobs.append(job)
                if (seconds := seconds + job.seconds) >= BATCH_SECONDS:
                    self._start(jobs, seconds)
                    jobs, seconds = [], 0.0
        if jobs:
            self._start(jobs, seconds)

    def _start(self, jobs: list[MeasureJob], seconds: float) -> None:
        self._batches.append((jobs, self._executor.start(jobs, seconds)))
        self.seconds += seconds
