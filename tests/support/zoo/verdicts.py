"""What each judge makes of a pair, and whether that is right."""

from dataclasses import dataclass
from typing import NamedTuple

import dumpd
from dumpd.comparator.model.options import Options
from dumpd.comparator.pipeline.comparison import compare
from tests.support.zoo.floor import floor_cause
from tests.support.zoo.fused import as_if_compiled
from tests.support.zoo.index import Pair
from tests.support.zoo.isolation import in_brief

OF_MUTANTS = ("located", "wrong module", "false match", "incomplete", "error")
OF_SERVED_MUTANTS = ("located", "wrong step", *OF_MUTANTS[1:])
OF_CLEAN_PAIRS = ("match", "incomplete", "false alarm", "error")


class Finding(NamedTuple):
    verdict: str
    module: str | None = None
    evidence: str = ""
    step: int | None = None


def _by_dumpd(baseline, target, pair):
    *_, summary = compare(baseline, target, Options())
    if pair.served and pair.expected is not None and _may_pass_on_common_tokens(summary):
        *_, lenient = compare(baseline, target, Options(common_tokens=True))
        if lenient.verdict == "match":
            return Finding("match", evidence=f"With common_tokens. It is {summary.verdict} without.")
    if cause := summary.cause:
        return Finding(summary.verdict, cause.module, f"{cause.name}: {cause.kind}. {cause.evidence}", cause.step)
    return Finding(summary.verdict, evidence=next(iter(summary.problems), ""))


def _may_pass_on_common_tokens(summary):
    """A difference that was found with every token paired has nothing to lose by the flag."""
    if summary.verdict != "diverged":
        return summary.verdict != "match"
    seen = summary.tokens
    return not seen or seen.baseline_compared < seen.baseline_total or seen.target_compared < seen.target_total


def _by_the_floor(baseline, target, pair):
    cause = floor_cause(baseline, target)
    return Finding("diverged", *cause) if cause else Finding("match")


def _on_linears_alone(baseline, target, pair):
    """Any module that encloses the fault is right, since the fault's own may have been fused away."""
    found = _by_dumpd(baseline, as_if_compiled(target), pair)
    outer = f"{found.module}.".lstrip(".")
    encloses = None not in (found.module, pair.expected) and f"{pair.expected}.".startswith(outer)
    return found._replace(module=pair.expected) if encloses else found


ON_LINEARS = "dumpd, on linears alone"
JUDGES = {"dumpd": _by_dumpd, "the floor": _by_the_floor, ON_LINEARS: _on_linears_alone}


@dataclass
class Judged:
    judge: str
    pair: Pair
    verdict: str
    found: str | None
    evidence: str
    step: int | None

    @property
    def outcome(self):
        if self.pair.expected is None:
            return "false alarm" if self.verdict == "diverged" else self.verdict
        if self.verdict != "diverged":
            return "false match" if self.verdict == "match" else self.verdict
        if self.found != self.pair.expected:
            return "wrong module"
        return "located" if self.pair.step in (None, self.step) else "wrong step"

    @property
    def is_right(self):
        return self.outcome in ("located", "match")

    def __str__(self):
        whole, worst = self.pair.error
        where = ""
        for word, path, step in (("expected", self.pair.expected, self.pair.step), ("found", self.found, self.step)):
            if path is not None:
                where += f", {word} {path or 'the root'}" + f" in step {step}" * (self.pair.served == "decoded")
        said = f"{self.pair.label} (result off by {whole:.1e}, {worst:.1e} at worst){where}. {self.evidence[:240]}"
        return f"{self.outcome} by {self.judge}: {said}"


def judged(folder, pair, judge="dumpd"):
    try:
        finding = JUDGES[judge](dumpd.load(folder / pair.baseline), dumpd.load(folder / pair.target), pair)
    except Exception as error:
        finding = Finding("error", evidence=in_brief(error))
    return Judged(judge, pair, *finding)
