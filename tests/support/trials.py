"""The pairs of runs that a rule is tried on."""

import functools
from dataclasses import dataclass, replace

import torch

from dumpd.analysis.replay.replay import replay
from dumpd.comparator.model.options import Options
from dumpd.comparator.pipeline.comparison import compare
from tests.support.bugs import BUGS, Site
from tests.support.captures import Report
from tests.support.deployments import Deployment, capture, one_rank_of


@dataclass(frozen=True)
class Trial:
    label: str
    baseline: Deployment
    target: Deployment
    bug: str | None = None
    layer: int = 0


def clean_trials(parts):
    for dtype in ("float32", "bfloat16", "float16"):
        plain = Deployment(dtype)
        yield Trial("sharded", plain, replace(plain, is_sharded=True))
        yield Trial("eager", plain, replace(plain, attention="eager"))
        yield Trial("batched", replace(plain, feed="each"), replace(plain, feed="batch"))
        if parts.task == "causal":
            yield Trial("decoding", plain, replace(plain, feed="decode"))
        if dtype != "float32":
            yield Trial("against float32", Deployment(), plain)
            yield Trial("all at once", Deployment(), Deployment(dtype, "eager", is_sharded=True))


def bug_trials(parts, dtype, layers, seed=0):
    """The baseline has another attention back end, so that rounding noise is there from the first layer on."""
    for number, (name, bug) in enumerate(BUGS.items()):
        if bug.part(parts) is not None:
            first = layers // 2 if bug.feed == "stages" else 1
            layer = 0 if bug.in_first_layer else first + (number * 7 + seed) % (layers - first)
            baseline = Deployment(dtype, "eager", feed="each" if bug.feed == "batch" else "one")
            yield Trial(name, baseline, Deployment(dtype, "sdpa", bug.is_sharded, bug.feed), name, layer)


class Bench:
    """One architecture's captures. Those without a bug are made once."""

    def __init__(self, folder, parts, prompt=0, length=48, **settings):
        self.folder, self.parts, self._settings = folder, parts, settings
        self._samples, self._vocabulary = parts.samples(prompt, length), None
        if parts.task != "vision" and "/" in parts.source:
            self._vocabulary = torch.cat([torch.arange(2048), *self._samples]).unique()
            self._samples = [torch.searchsorted(self._vocabulary, ids) for ids in self._samples]
        self._build = functools.cache(self._built)
        self.clean = functools.cache(self._capture)
        self.layers = len(self._build("float32", "sdpa").get_submodule(parts.layers))

    def culprit(self, trial):
        return f"{self.parts.layers}.{trial.layer}.{BUGS[trial.bug].part(self.parts)}".rstrip(".")

    def target(self, trial):
        def plant(model, rank, group):
            layer = model.get_submodule(self.parts.layers)[trial.layer]
            BUGS[trial.bug].plant(Site(model, layer, self.parts, rank, group, model.get_submodule(self.culprit(trial))))

        return self._capture(trial.target, plant) if trial.bug else self.clean(trial.target)

    def judged(self, trial, target, method="comparison"):
        if method == "replay":
            reference = one_rank_of(self._build("float32", trial.target.attention), self.parts)
            return Report(list(replay(target, reference, Options())))
        noise = self.clean(Deployment(trial.target.dtype, feed=trial.baseline.feed)) if method == "--noise" else None
        return Report(list(compare(self.clean(trial.baseline), target, Options(), noise=noise)))

    def outcome_by_threshold(self, trial, report):
        """SGLang names no cause, so the first tensor over its default threshold stands for one."""
        diffs = ((each.name, getattr(each, "diff", None)) for each in report.comparisons)
        first = next((name for name, diff in diffs if diff and (diff.rel_diff > 1e-3 or diff.mismatches)), None)
        if first is None or not trial.bug:
            return "false alarm" if first else "missed" if trial.bug and not BUGS[trial.bug].may_pass else "match"
        module = (
            first.partition(".input.")[0].rpartition(".")[0] if ".input." in first else first.rpartition(".output")[0]
        )
        return "located" if module == self.culprit(trial) else "wrong place"

    def overflows(self, trial):
        """A run that returns NaN has no planted bug, and is not clean either."""
        capture = self.clean(trial.target)
        results = (name for name in capture.names() if name.startswith("output"))
        return not all(capture.tensor(name, step=0, rank=0).isfinite().all() for name in results)

    def outcome(self, trial, summary):
        if not summary.cause:
            return "missed" if trial.bug and not BUGS[trial.bug].may_pass else summary.verdict
        return (
            "false alarm"
            if not trial.bug
            else "located"
            if summary.cause.module == self.culprit(trial)
            else "wrong place"
        )

    def _built(self, dtype, attention):
        """Most of a small model's work is its vocabulary, so only a part of that is kept."""
        model = self.parts.build(getattr(torch, dtype), attention)
        if self._vocabulary is not None:
            for table in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
                table.weight = torch.nn.Parameter(table.weight.data[self._vocabulary])
        return model

    def _capture(self, deployment, plant=None):
        built = self._build(deployment.dtype, deployment.attention)
        return capture(self.folder, self.parts, built, deployment, self._samples, plant, **self._settings)
