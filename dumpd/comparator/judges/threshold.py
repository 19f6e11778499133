"""Judges floats by the user's own rule, in place of the default."""

from dumpd.comparator.judges.decisions import Decision, Outcome
from dumpd.comparator.judges.limits import fixed_limit
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.metrics import Measure
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.comparator.model.options import Threshold
from dumpd.comparator.model.regexes import is_whole_of
from dumpd.comparator.model.thresholds import Predicate

NO_RULE = "No regex of diff_threshold matches its whole name. Add a rule for '.*'."


class Thresholds:
    """The rules of `diff_threshold`."""

    def __init__(self, thresholds: list[Threshold]) -> None:
        self.rules = [(rule.match, Predicate(rule.predicate)) for rule in thresholds]

    def rule_for(self, value: Measurement) -> Predicate | None:
        return next((rule for pattern, rule in self.rules if is_whole_of(pattern, value.entry.name)), None)


def by_rule(tensor: TensorMeasurement, rule: Predicate, dtype: str | None, tokens: int | None) -> Decision:
    wrong = tuple(trial for trial in tensor.trials if not _holds(rule, trial.measure))
    # A threshold is for two runs. Declared copies of one run are held to rounding whatever it says.
    between = fixed_limit(dtype, tokens)
    replicas = {
        side: not (wrong or tensor.layouts[side].declares_replicas) or all(between.accepts(it.measure) for it in apart)
        for side, apart in tensor.replicas.items()
    }
    outcome: Outcome = "differs" if wrong or not all(replicas.values()) else "agrees"
    return Decision(outcome, rule=rule.text, wrong_trials=wrong, replicas_agree=replicas)


def _holds(rule: Predicate, found: Measure) -> bool:
    figures = {name: getattr(found, name) for name in ("max_abs", "mean_abs", "rel_l2", "cosine")}
    return not found.mismatches and rule.holds(rel=found.rel_diff, **figures)
