"""The three outcomes, and what a decision keeps for those who explain it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from dumpd.comparator.judges.limits import Limit
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.metrics import Measure
from dumpd.comparator.measure.scale_bias import ScaleBias
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.comparator.measure.trials import Trial
from dumpd.store.format.dtypes import Array

Outcome = Literal["agrees", "differs", "undecided"]
Check = Callable[[Measure], bool]
Fault = Literal["missing_reduction", "unreduced_gradient", "unlike_replicas", "rerouted", "own_error", "off_its_curve"]


@dataclass(frozen=True)
class Excuse:
    """Why a value, or a part of it, is undecided."""

    reason: str
    cover: Literal["exempt", "needed", "impossible"] = "needed"
    """What makes it harmless: being on the closed list, agreement of what it feeds, or nothing."""
    is_partial: bool = False
    """The rest of it was measured, and agrees."""
    is_setup: bool = False
    """It says how a run was set up or batched. The report lists it as that, and gives it no record."""
    is_noise: bool = False
    """Its error is real, so what is made from it inherits that. Otherwise the runs only hold it differently."""

    @property
    def severity(self) -> tuple[int, bool]:
        return ("exempt", "needed", "impossible").index(self.cover), not self.is_partial


@dataclass(frozen=True, eq=False)
class Decision:
    """A judge's finding on one measurement."""

    outcome: Outcome
    excuse: Excuse | None = None
    limit: Limit | None = None
    rule: str | None = None
    """The user's predicate, where that took the place of a limit."""
    wrong_trials: tuple[Trial, ...] = ()
    replicas_agree: dict[str, bool] = field(default_factory=dict)
    fault: Fault | None = None
    """What is wrong with it, where that is more than an error over its limit."""
    evidence: str = ""
    bias: ScaleBias | None = None
    tokens: Array | None = None
    """The numbers of the tokens that were rerouted; or, if it does not differ, that a tie flipped here."""
    is_new: bool = True
    """If it differs: whether nothing that differed before accounts for that."""
    has_unseen_cache: bool = False
    """If its bits differ: whether those of earlier tokens, which were not compared, may account for that."""

    @property
    def differs(self) -> bool:
        return self.outcome == "differs"

    @property
    def is_measured_alike(self) -> bool:
        """It agrees, in whole or in part."""
        return self.outcome == "agrees" or bool(self.excuse and self.excuse.is_partial)


Decisions = dict[Measurement, Decision]
AGREES = Decision("agrees")


def by_trials(tensor: TensorMeasurement, accepts: Check, accepts_replicas: Check | None = None) -> Decision:
    """It agrees if every rank is near enough to the other run, and every replica to the others of its own run."""
    between = accepts_replicas or accepts
    wrong = tuple(trial for trial in tensor.trials if not accepts(trial.measure))
    replicas = {side: all(between(each.measure) for each in apart) for side, apart in tensor.replicas.items()}
    if not (wrong or replicas):
        return AGREES
    outcome: Outcome = "differs" if wrong or not all(replicas.values()) else "agrees"
    return Decision(outcome, wrong_trials=wrong, replicas_agree=replicas)


def undecided(excuse: Excuse) -> Decision:
    return Decision("undecided", excuse)
