"""Captures the pairs of a model and a generated port of it."""

import random
from functools import partial

import dumpd
from tests.support.zoo.effects import BEYOND_FLOAT32, TRIES, changes_the_function, effect_of, errors, is_a_number
from tests.support.zoo.index import Pair
from tests.support.zoo.inputs import result_of
from tests.support.zoo.isolation import in_brief
from tests.support.zoo.mutants import FAULTS, Places
from tests.support.zoo.ports import ported
from tests.support.zoo.tracing import trace

_DTYPES = ("float32", "bfloat16")


def add_ported_pairs(folder, specimen, index):
    def run(dtype, model):
        return result_of(model, specimen.inputs(dtype))

    def captured(name, dtype, model):
        with dumpd.record(folder / name, model):
            return run(dtype, model)

    try:
        models = {dtype: specimen.model(dtype, "eager") for dtype in _DTYPES}
        ports = {dtype: ported(models[dtype], partial(run, dtype), f"{index.name} {index.seed}") for dtype in _DTYPES}
        own = {dtype: captured(dtype, dtype, models[dtype]) for dtype in _DTYPES}
        theirs = {dtype: captured(f"port-{dtype}", dtype, ports[dtype]) for dtype in _DTYPES}
    except Exception as error:
        index.failure = in_brief(error)
        return
    if not all(map(is_a_number, (*own.values(), *theirs.values()))):
        index.failure = "a run returns NaN"
    elif errors(own["float32"], theirs["float32"])[0] > BEYOND_FLOAT32:
        index.failure = "the port computes something else"
    if index.failure:
        return
    for left, right in (("float32", "float32"), ("float32", "bfloat16"), ("bfloat16", "bfloat16")):
        index.pairs.append(
            Pair(f"{left} against a port in {right}", left, f"port-{right}", errors(own[left], theirs[right]))
        )
    if index.clean_only:
        return
    port, chance = ports["bfloat16"], random.Random(f"{index.name} {index.depth} {index.seed}")
    clean = trace(port, rerun := partial(run, "bfloat16", port))
    places, exact = Places(port, clean), ports["float32"]

    def is_undone(mutant):
        # Linears of two dtypes are not fused, so the float32 port may lack the module. The mutant then counts.
        has_its_modules = set(mutant.paths) <= dict(exact.named_modules()).keys()
        return has_its_modules and not changes_the_function(
            mutant, exact, partial(run, "float32", exact), theirs["float32"]
        )

    for turn, fault in enumerate(FAULTS, chance.randrange(2)):
        noise = errors(own[baseline := _DTYPES[turn % 2]], theirs["bfloat16"])
        for mutant in filter(None, (places.draw(fault, chance) for _ in range(TRIES))):
            with mutant.planted(port):
                if not (effect := effect_of(mutant, port, rerun, own[baseline], noise, clean)):
                    continue
                if is_undone(mutant):
                    index.left_out.append(f"a mutant changes no result in float32, and another is drawn: {mutant}")
                    continue
                captured(name := fault.replace(" ", "-"), "bfloat16", port)
            label = f"{mutant}, against {baseline}"
            index.pairs.append(Pair(label, baseline, name, effect[0], mutant.paths[0], fault, mutant.strength, noise))
            break
        else:
            index.left_out.append(f"no mutant counts: {fault}")
