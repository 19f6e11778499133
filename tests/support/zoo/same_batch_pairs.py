"""Captures the pairs whose runs are given the same batch, and differ in dtype or in attention."""

import random
from functools import partial

import dumpd
from tests.support.zoo.effects import BEYOND_FLOAT32, TRIES, effect_of, errors, is_a_number
from tests.support.zoo.index import Pair
from tests.support.zoo.isolation import in_brief
from tests.support.zoo.mutants import FAULTS, Places
from tests.support.zoo.tracing import trace


def add_same_batch_pairs(folder, specimen, index):
    runs = _Runs(folder, specimen, index)
    runs.add_clean_pairs()
    if not index.pairs:
        index.failure = index.left_out.pop(0)
    elif not index.clean_only:
        runs.add_mutants()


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
                if not is_a_number(result):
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
            if target[0] == "float32" and error[0] > BEYOND_FLOAT32:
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
        for turn, fault in enumerate(self._index.faults or FAULTS, chance.randrange(2)):
            baseline = baselines[turn % len(baselines)]
            mutants = filter(None, (places.draw(fault, chance) for _ in range(TRIES)))
            if not any(self._add_if_it_counts(fault, mutant, baseline, clean) for mutant in mutants):
                self._index.left_out.append(f"no mutant counts: {fault}")

    def _add_if_it_counts(self, fault, mutant, baseline, clean):
        model, run = self._specimen.model(*self._target), partial(self._specimen.run, *self._target)
        noise = errors(self._results[baseline], self._results[self._target])
        with mutant.planted(model):
            if not (effect := effect_of(mutant, model, run, self._results[baseline], noise, clean)):
                return False
            self._captured(self._target, name := fault.replace(" ", "-"))
        label = f"{mutant}, against {'-'.join(baseline)}"
        pair = Pair(label, "-".join(baseline), name, effect[0], mutant.paths[0], fault, mutant.strength, noise)
        self._index.pairs.append(pair)
        return True

    def _captured(self, run, name):
        with dumpd.record(self._folder / name, self._specimen.model(*run)):
            return self._specimen.run(*run)
