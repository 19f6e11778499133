"""One pair's outcome, which the judge decides and later tensors of its round may still revise."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from dumpd.comparator.measure.tensors import Finding
from dumpd.comparator.model.records import Comparison, Status, TensorComparison
from dumpd.comparator.pairing.matching import Pair
from dumpd.store.dtypes import Array

if TYPE_CHECKING:
    from dumpd.comparator.judging.lineage import Origin
    from dumpd.comparator.judging.ties import Choice


@dataclass(eq=False)
class Result:
    pair: Pair
    record: Comparison
    finding: Finding | None = None
    is_setup: bool = False
    """It turned out to be a difference in set-up, and is listed as one instead of being a record."""
    origin: "Origin | None" = None
    inherited: float = 0.0
    """The error that it would have if its own module were right."""
    token_excess: float = 0.0
    """How many times the error that its inputs explain its worst token has. Set only for a calibration."""
    is_router: bool = False
    """It holds the scores by which a mixture chooses its experts."""
    is_swamped: bool = False
    """Rounding has grown so large that it says nothing either way."""
    is_new: bool = True
    """If it has failed: whether nothing that failed before it accounts for that."""
    ties: Array | None = None
    """The tokens, by their numbers, whose top-k choice flipped within noise."""
    rerouted: "Choice | None" = None
    """Set where its module's top-k choice changed by more than that."""

    @property
    def has_failed(self) -> bool:
        return self.record.status == "failed" and not (self.record.allowed or self.is_setup)

    def is_within(self, outer: "Result") -> bool:
        """Whether `outer` is the main output of a module during whose call this was seen."""
        entry, module = self.pair.entry, outer.pair.entry.module
        place = entry.module if entry.kind == "input" else entry.parent
        if not outer.pair.entry.is_main_output or module is None or place is None:
            return False
        return not module or f"{place}.".startswith(f"{module}.")

    def settle(self) -> None:
        """Brings the record in line with the finding, once that has its tolerance."""
        if (finding := self.finding) and isinstance(record := self.record, TensorComparison):
            record.diff, record.replicated_checks = finding.diff(), finding.replicated_checks
            record.status = "passed" if record.diff.passed else "failed"

    def revise(self, status: Status, reason: str) -> None:
        self.record.status, self.record.reason = status, reason
        if isinstance(self.record, TensorComparison) and self.record.diff:
            self.record.diff.passed = False
