"""What each judge makes of a pair, and whether that is right."""

from dataclasses import dataclass

import dumpd
from dumpd.comparator.model.options import Options
from dumpd.comparator.pipeline.comparison import compare
from tests.support.zoo.floor import floor_cause
from tests.support.zoo.index import Pair
from tests.support.zoo.isolation import in_brief

OF_MUTANTS = ("located", "wrong module", "false match", "incomplete", "error")
OF_CLEAN_PAIRS = ("match", "incomplete", "false alarm", "error")


def _by_dumpd(baseline, target):
    *_, summary = compare(baseline, target, Options())
    if cause := summary.cause:
        return summary.verdict, cause.module, f"{cause.name}: {cause.kind}. {cause.evidence}"
    return summary.verdict, None, next(iter(summary.problems), "")


def _by_the_floor(baseline, target):
    cause = floor_cause(baseline, target)
    return ("diverged", *cause) if cause else ("match", None, "")


JUDGES = {"dumpd": _by_dumpd, "the floor": _by_the_floor}


@dataclass
class Judged:
    judge: str
    pair: Pair
    verdict: str
    found: str | None
    evidence: str

    @property
    def outcome(self):
        if self.pair.expected is None:
            return "false alarm" if self.verdict == "diverged" else self.verdict
        if self.verdict == "diverged":
            return "located" if self.found == self.pair.expected else "wrong module"
        return "false match" if self.verdict == "match" else self.verdict

    @property
    def is_right(self):
        return self.outcome in ("located", "match")

    def __str__(self):
        whole, worst = self.pair.error
        modules = {"expected": self.pair.expected, "found": self.found}
        where = "".join(f", {word} {path or 'the root'}" for word, path in modules.items() if path is not None)
        said = f"{self.pair.label} (result off by {whole:.1e}, {worst:.1e} at worst){where}. {self.evidence[:240]}"
        return f"{self.outcome} by {self.judge}: {said}"


def judged(folder, pair, judge="dumpd"):
    try:
        return Judged(judge, pair, *JUDGES[judge](dumpd.load(folder / pair.baseline), dumpd.load(folder / pair.target)))
    except Exception as error:
        return Judged(judge, pair, "error", None, in_brief(error))
