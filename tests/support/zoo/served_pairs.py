"""Captures the pairs whose runs are served differently, in bf16: decoded or not, and batched or not."""

import random
from functools import partial

import torch
from torch.overrides import TorchFunctionMode

import dumpd
from tests.support.zoo.effects import BEYOND_FLOAT32, TRIES, effect_of, errors, is_a_number
from tests.support.zoo.index import Pair
from tests.support.zoo.isolation import in_brief
from tests.support.zoo.mutants import FAULTS, Places
from tests.support.zoo.serving import DECODE_STEPS, Decoding, ways_to_batch, ways_to_decode
from tests.support.zoo.tracing import trace

_NOT_CLEAN = 0.1


def add_served_pairs(folder, specimen, index):
    attention = next((each for each in reversed(specimen.attentions) if _runs_in(specimen, each)), "eager")
    exact = specimen.model("float32", attention)
    for ways in (ways_to_decode(exact, index.kind), ways_to_batch(exact, index.kind)):
        problems = []
        for way in ways:
            if not (problem := _problem_with(way, specimen, attention)):
                _Runs(folder, specimen, attention, way, index).add_pairs()
                break
            problems.append(problem)
        else:
            index.left_out += problems[:1]


def _runs_in(specimen, attention):
    try:
        return all(is_a_number(specimen.run(dtype, attention)) for dtype in ("float32", "bfloat16"))
    except Exception:
        return False


def _problem_with(way, specimen, attention):
    for dtype in ("float32", "bfloat16"):
        try:
            arguments = specimen.model(dtype, attention), specimen.inputs(dtype)
            results = way.plain(*arguments), way.served(*arguments)
            whole, worst = errors(*results)
        except Exception as error:
            return f"it cannot be {way.name}: {dtype}, {in_brief(error)}"
        if not all(map(is_a_number, results)):
            return f"a run returns NaN: {way.name}, {dtype}"
        if dtype == "float32" and worst > BEYOND_FLOAT32:
            return f"it computes other things when {way.name}: {worst:.1e} in float32"
        if whole > _NOT_CLEAN and _is_mended_by_stable_ties(way, arguments):
            return f"it computes other things when {way.name}: {whole:.1e}, since top-k breaks exact ties by length"
    return None


class _StableTopK(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (_first_k if func in (torch.topk, torch.Tensor.topk) else func)(*args, **(kwargs or {}))


def _first_k(input, k, dim=-1, largest=True, sorted=True):
    found = input.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk([each.narrow(dim, 0, k) for each in found])


def _is_mended_by_stable_ties(way, arguments):
    """The runs then pick other keys from equal scores, which is a real difference and no rounding."""
    with _StableTopK():
        return errors(way.plain(*arguments), way.served(*arguments))[0] < _NOT_CLEAN / 4


class _Runs:
    """The plain run and the served ones, of one way to serve."""

    def __init__(self, folder, specimen, attention, way, index):
        self._folder, self._way, self._index = folder, way, index
        self._model, self._inputs = specimen.model("bfloat16", attention), specimen.inputs("bfloat16")
        self._run = partial(way.served, self._model, self._inputs)

    def add_pairs(self):
        way = self._way
        with dumpd.record(self._folder / way.plain_name, self._model):
            self._baseline = way.plain(self._model, self._inputs)
        self._noise = errors(self._baseline, self._captured(way.name))
        self._index.pairs.append(Pair(way.label, way.plain_name, way.name, self._noise, served=way.name))
        if not self._index.clean_only:
            self._add_mutants()

    def _add_mutants(self):
        self._clean = trace(self._model, self._run, lambda: self._way.step)
        chance = random.Random(f"{self._index.name} {self._index.depth} {self._index.seed} {self._way.name}")
        for fault, steps in _decoding_faults(chance) if isinstance(self._way, Decoding) else [_any_fault(chance)]:
            places = Places(self._model, [each for each in self._clean if steps is None or each.step in steps])
            drawn = filter(None, (places.draw(fault, chance) for _ in range(TRIES)))
            # A weight is the same in every step.
            mutants = (each for each in drawn if steps is None or not each.weight)
            if not any(self._add_if_it_counts(fault, mutant, steps) for mutant in mutants):
                self._index.left_out.append(f"no mutant counts: {fault}, {self._way.name}")

    def _add_if_it_counts(self, fault, mutant, steps):
        way, name = self._way, f"{self._way.name}-{fault.replace(' ', '-')}"
        with mutant.planted(self._model, lambda: steps is None or way.step in steps):
            effect = effect_of(
                mutant, self._model, self._run, self._baseline, self._noise, self._clean, lambda: way.step
            )
            if not effect:
                return False
            self._captured(name)
        error, first = effect
        when = "" if steps is None else f" from step {steps[0]} on" if steps[1:] else f" in step {steps[0]}"
        known = first.maker, fault, mutant.strength, self._noise, way.name, first.step
        self._index.pairs.append(Pair(f"{mutant}{when}, {way.label}", way.plain_name, name, error, *known))
        return True

    def _captured(self, name):
        with dumpd.record(self._folder / name, self._model):
            return self._run()


def _decoding_faults(chance):
    """Two faults, with the steps that each is active in: one that lasts, and one that passes."""
    lasting, passing = chance.sample([each for each in FAULTS if each != "changed weight"], 2)
    start, only = chance.choice([1, chance.randrange(2, DECODE_STEPS)]), chance.randint(1, DECODE_STEPS)
    return [(lasting, range(start, DECODE_STEPS + 1)), (passing, range(only, only + 1))]


def _any_fault(chance):
    return chance.choice(FAULTS), None
