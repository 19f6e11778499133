"""What a worker is asked to do for one pair of tensors, and what it answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dumpd.comparator.align.layouts.plans import shape_of
from dumpd.comparator.measure.metrics import Measure
from dumpd.comparator.measure.scale_bias import ScaleBias
from dumpd.comparator.measure.trials import Trial, worst_trial
from dumpd.store.readers.interface import Stored

_SECONDS_A_TRIAL, _SECONDS_AN_ELEMENT = 1e-4, 3e-9
_SECONDS_A_BIAS = 0.03
"""At most, since it samples a large tensor's rows."""

Figures = tuple[list[Measure], tuple[ScaleBias, ScaleBias] | None]


@dataclass(eq=False)
class Job:
    """A guess at the figures that will be asked for. Those that it misses are worked out when they are."""

    shards: list[Stored]
    """All are verified, also copies that no trial reads."""
    trials: list[Trial]
    """Of the layout that is expected to fit."""
    other_trials: list[Trial]
    may_be_biased: tuple[float, float] | None
    """The errors between which the judge will ask how the worst of `trials` leans."""
    is_done: bool = False

    @property
    def seconds(self) -> float:
        """Roughly."""
        sizes = [math.prod(shape_of(each.target)) for each in self.trials + self.other_trials]
        bias = min(_SECONDS_A_BIAS, sizes[0] * 4 * _SECONDS_AN_ELEMENT) if self.may_be_biased else 0
        return len(sizes) * _SECONDS_A_TRIAL + sum(sizes) * _SECONDS_AN_ELEMENT + bias

    def run(self) -> Figures | None:
        """None if it fails. The pair is then compared without it, which meets the same error and reports it."""
        try:
            measures = [each.measure for each in self.trials + self.other_trials]
            for shard in self.shards:
                shard.file.verify(shard.entry)
            worst = worst_trial(self.trials)
            may_be_biased = self.may_be_biased and self.may_be_biased[0] < worst.measure.rel_l2 < self.may_be_biased[1]
            return measures, worst.biases if may_be_biased else None
        except Exception:
            return None

    def fill_in(self, figures: Figures | None) -> None:
        if figures is None:
            return
        measures, biases = figures
        for trial, measure in zip(self.trials + self.other_trials, measures, strict=True):
            trial.known_measure = measure
        worst_trial(self.trials).known_biases = biases
        self.is_done = True


def run_jobs(jobs: Sequence[Job]) -> list[Figures | None]:
    return [job.run() for job in jobs]
