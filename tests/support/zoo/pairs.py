"""Captures an architecture's clean pairs and mutants."""

import random
from functools import partial

import transformers

import dumpd
from tests.support.zoo.index import Index, Pair
from tests.support.zoo.isolation import in_brief
from tests.support.zoo.mutants import FAULTS, Places
from tests.support.zoo.specimen import Specimen
from tests.support.zoo.tracing import first_to_differ, trace

MARGIN = 4
ROUNDING = 2**-8
"""The least noise that a pair in bf16 is taken to have, even if its two runs agree exactly."""
TRIES = 12


def capture_pairs(folder, architecture, depth, seed, clean_only=False):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    index = Index(architecture.name, architecture.kind, depth, seed, clean_only)
    try:
        specimen = Specimen(architecture, depth, seed)
    except Exception as error:
        index.failure = in_brief(error)
        return index
    index.cast = specimen.cast
    runs = _Runs(folder, specimen, index)
    runs.add_clean_pairs()
    if not index.pairs:
        index.failure = index.left_out.pop(0)
    elif not clean_only:
        runs.add_mutants()
    return index


def errors(baseline, target):
    """The relative L2 error: whole, and in the worst token."""
    # Some heads rule tokens out with the dtype's lowest number.
    is_kept = ~(baseline < -1e30)
    baseline, target = (each.where(is_kept, 0).reshape(-1, each.shape[-1]) for each in (baseline, target))
    gaps, sizes = (target - baseline).norm(dim=1), baseline.norm(dim=1).clamp(min=1e-30)
    return float(gaps.norm() / sizes.norm()), float((gaps / sizes).max())


class _Runs:
    """A run is a dtype and an attention."""

    def __init__(self, folder, specimen, index):
        self._folder, self._specimen, self._index, self._results = folder, specimen, index, {}

    def add_clean_pairs(self):
        problems = {}
        for attention in self._specimen.attentions:
            for run in (("float32", attention), ("bfloat16", attention)):
                try:
                    result = self._captured(run, "-".join(run))
                except Exception as error:
                    problems[run] = f"a run fails: {'-'.join(run)}, {in_brief(error)}"
                    continue
                if result.isnan().any() or result.isposinf().any():
                    problems[run] = f"a run returns NaN: {'-'.join(run)}"
                else:
                    self._results[run] = result
        usual = "sdpa" if {("float32", "sdpa"), ("bfloat16", "sdpa")} <= set(self._results) else "eager"
        pairs = {"float32 against bf16": (("float32", usual), ("bfloat16", usual))}
        if "sdpa" in self._specimen.attentions:
            pairs["eager against sdpa, float32"] = (("float32", "eager"), ("float32", "sdpa"))
            pairs["eager against sdpa, bf16"] = (("bfloat16", "eager"), ("bfloat16", "sdpa"))
        for label, (baseline, target) in pairs.items():
            if problem := problems.get(baseline) or problems.get(target):
                self._index.left_out.append(problem)
                continue
            error = errors(self._results[baseline], self._results[target])
            # No rounding does this to float32, so it is a bug in the family's code, and an alarm would be right.
            if target[0] == "float32" and error[0] > 1e-3:
                self._index.left_out += [f"eager and sdpa compute different things: {error[0]:.1e} in float32"] * 2
                self._results.pop(("bfloat16", "eager"), None)
                break
            self._index.pairs.append(Pair(label, "-".join(baseline), "-".join(target), error))
        self._target = ("bfloat16", usual)

    def add_mutants(self):
        others = (("float32", self._target[1]), ("bfloat16", "eager"))
        baselines = [run for run in others if run in self._results and run != self._target]
        if self._target not in self._results or not baselines:
            return
        model, run = self._specimen.model(*self._target), partial(self._specimen.run, *self._target)
        clean = trace(model, run)
        places = Places(model, clean)
        chance = random.Random(f"{self._index.name} {self._index.depth} {self._index.seed}")
        for turn, fault in enumerate(FAULTS, chance.randrange(2)):
            baseline = baselines[turn % len(baselines)]
            mutants = filter(None, (places.draw(fault, chance) for _ in range(TRIES)))
            if not any(self._add_if_it_counts(fault, mutant, baseline, clean) for mutant in mutants):
                self._index.left_out.append(f"no mutant counts: {fault}")

    def _add_if_it_counts(self, fault, mutant, baseline, clean):
        model, run = self._specimen.model(*self._target), partial(self._specimen.run, *self._target)
        noise = errors(self._results[baseline], self._results[self._target])
        with mutant.planted(model):
            try:
                result = run()
            except (RuntimeError, ValueError, IndexError):  # A fault that crashes needs no dumpd.
                return False
            error = errors(self._results[baseline], result)
            counts = any(moved >= MARGIN * max(usual, ROUNDING) for moved, usual in zip(error, noise, strict=True))
            # A weight may be read outside its owner, and a fault may change nothing in the first layer.
            if not (counts and error[0] < 1e30 and first_to_differ(clean, trace(model, run)) == mutant.paths[0]):
                return False
            self._captured(self._target, name := fault.replace(" ", "-"))
        label = f"{mutant}, against {'-'.join(baseline)}"
        pair = Pair(label, "-".join(baseline), name, error, mutant.paths[0], fault, mutant.strength, noise)
        self._index.pairs.append(pair)
        return True

    def _captured(self, run, name):
        with dumpd.record(self._folder / name, self._specimen.model(*run)):
            return self._specimen.run(*run)
