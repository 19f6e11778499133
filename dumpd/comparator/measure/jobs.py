"""What a worker is asked to measure for one tensor, and what it answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dumpd.comparator.align.layouts.plans import shape_of
from dumpd.comparator.measure.metrics import Measure, measure
from dumpd.comparator.measure.scale_bias import ScaleBias, scale_biases
from dumpd.comparator.measure.trials import Trial, worst_of
from dumpd.core.errors import DumpdError, UnreadableError
from dumpd.store.readers.interface import Stored

_SECONDS_A_TRIAL, _SECONDS_AN_ELEMENT = 1e-4, 3e-9
_MOST_SECONDS_A_BIAS = 0.02
"""The scale bias of a large tensor is taken from a sample of its rows, so its cost has a ceiling."""


@dataclass(slots=True)
class JobResult:
    """The figures of each of a job's trials, and the scale bias of the worst if the job asked for that."""

    measures: list[Measure]
    biases: tuple[ScaleBias, ScaleBias] | None


@dataclass(frozen=True)
class JobFailure:
    """Why a job has no result. It travels as text, since not every exception can be pickled."""

    reason: str
    is_unreadable: bool = False

    @classmethod
    def of(cls, error: Exception) -> "JobFailure":
        reason = str(error) if isinstance(error, DumpdError) else f"comparing it failed with {error!r}"
        return cls(reason, isinstance(error, UnreadableError))


JobOutcome = JobResult | JobFailure


@dataclass(eq=False, slots=True)
class MeasureJob:
    """Trials of one tensor that its layout search is waiting for."""

    trials: Sequence[Trial]
    shards: list[Stored]
    """The shards whose checksums are verified. They include copies that no trial reads."""
    bias_range: tuple[float, float] | None = None
    """If the worst trial's error lies in this range, its scale bias is measured while its values are at hand."""
    failure: JobFailure | None = None

    @property
    def seconds(self) -> float:
        """A rough estimate, which decides how jobs are batched and how many workers are worth starting."""
        size = math.prod(shape_of(self.trials[0].target))
        bias = min(_MOST_SECONDS_A_BIAS, 2 * size * _SECONDS_AN_ELEMENT) if self.bias_range else 0
        return len(self.trials) * (_SECONDS_A_TRIAL + size * _SECONDS_AN_ELEMENT) + bias

    def run(self) -> JobOutcome:
        try:
            result = self._measured()
            self.verify()
        except Exception as error:  # One bad tensor must not stop the rest of its batch.
            return JobFailure.of(error)
        return result

    def verify(self) -> None:
        """Raises `UnreadableError` if a shard is damaged."""
        for shard in self.shards:
            shard.file.verify(shard.entry)

    def finish(self, outcome: JobOutcome) -> None:
        """Takes the outcome of `run`, which may have come from a copy of this job in another process."""
        if isinstance(outcome, JobFailure):
            self.failure = outcome
            return
        for trial, found in zip(self.trials, outcome.measures, strict=True):
            trial.measure = found
        if outcome.biases:
            self.trials[worst_of(outcome.measures)].known_biases = outcome.biases

    def _measured(self) -> JobResult:
        measures = []
        for trial in self.trials:
            arrays = None  # Memory holds one pair at a time.
            arrays = trial.raw_arrays()
            measures.append(measure(*arrays, trial.tokens.numbers if trial.tokens else None))
        worst = worst_of(measures)
        if not (self.bias_range and self.bias_range[0] < measures[worst].rel_l2 < self.bias_range[1]):
            return JobResult(measures, None)
        if arrays is None or worst < len(measures) - 1:
            arrays = self.trials[worst].raw_arrays()
        return JobResult(measures, scale_biases(*arrays))


def run_jobs(jobs: Sequence[MeasureJob]) -> list[JobOutcome]:
    return [job.run() for job in jobs]
