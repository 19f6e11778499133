"""Pairs each round's tensors and has them measured. The executor works ahead, also across the ends of rounds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.measure.executors import Executor, once_measured
from dumpd.comparator.measure.jobs import Job
from dumpd.comparator.measure.measurement import Measurement, Obstacle
from dumpd.comparator.measure.pairs import PairMeasurer, Searches
from dumpd.comparator.measure.precision import Precision
from dumpd.comparator.measure.selection import Selection, forms_of
from dumpd.comparator.model.options import Options
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.pairing.matching import Pair, pair_bundles
from dumpd.core.errors import UnreadableError

Progress = Callable[[float], None]
"""Given the fraction done."""

_SECONDS_A_PAIR = 5e-5
"""What one counts for besides its job, so that few rounds' metadata waits in memory even where little is compared."""


@dataclass(eq=False)
class MeasuredRound:
    """All that the judges get to see of a round."""

    round: Round
    selection: Selection
    errors: list[UnreadableError]
    """One for each file that cannot be read."""
    measurements: list[Measurement] = field(default_factory=list)
    """In execution order."""
    apart: list[str] = field(default_factory=list)
    """The names of what the two sides hold for different tokens only."""


def measured_rounds(
    sides: tuple[Side, Side],
    rounds: Sequence[Round],
    options: Options,
    executor: Executor,
    progress: Progress,
    *,
    is_replay: bool,
) -> Iterator[MeasuredRound]:
    precision, searches = Precision(*sides), Searches()
    by_statistics = any(side.capture.holds_only_statistics for side in sides)
    formats = [side.format for side in sides]

    def planned() -> Iterator[tuple[tuple[MeasuredRound, PairMeasurer, Pair | None], Job | float]]:
        """None for a pair marks the end of its round."""
        for round in rounds:
            (left, left_errors), (right, right_errors) = map(Side.bundles, sides, (round.baseline, round.target))
            # A reference computes more than was captured, and is not itself in question.
            pairs = [pair for pair in pair_bundles(left, right) if pair.target or not is_replay]
            selection = Selection(pairs, round, options, formats=formats, is_replay=is_replay)
            measured = MeasuredRound(round, selection, left_errors + right_errors)
            measurer = PairMeasurer(round, precision, searches, by_statistics=by_statistics)
            for pair in selection.compared:
                yield (measured, measurer, pair), measurer.job_for(pair) or 0.0
            yield (measured, measurer, None), _SECONDS_A_PAIR * (1 + len(pairs))

    rounds_done = 0
    for measured, measurer, pair in once_measured(planned(), executor):
        if pair is None:
            rounds_done += 1
            yield measured
            continue
        if pair in measured.selection.setup and not pair.was_dropped:
            measured.measurements.append(Measurement(pair, obstacle=Obstacle("setup", forms_of(pair))))
        elif measurement := measurer.measure(pair):
            measured.measurements.append(measurement)
        else:
            measured.apart.append(pair.entry.name)
        pairs_done = len(measured.measurements) + len(measured.apart)
        progress((rounds_done + pairs_done / len(measured.selection.compared)) / len(rounds))
