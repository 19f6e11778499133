"""Measures, without dumpd, whether two runs agree and whether a mutant counts."""

from tests.support.zoo.tracing import first_to_differ, trace

MARGIN = 4
ROUNDING = 2**-8
"""The least noise that a pair in bf16 is taken to have, even if its two runs agree exactly."""
BEYOND_FLOAT32 = 1e-3
"""No rounding does this to float32, so it is a bug in the family's code, and an alarm would be right."""
TRIES = 12
"""How many mutants are drawn in search of one that counts."""


def errors(baseline, target):
    """The relative L2 error: whole, and in the worst token."""
    # Some heads rule tokens out with the dtype's lowest number.
    is_kept = ~(baseline < -1e30)
    baseline, target = (each.where(is_kept, 0).reshape(-1, each.shape[-1]) for each in (baseline, target))
    gaps, sizes = (target - baseline).norm(dim=1), baseline.norm(dim=1).clamp(min=1e-30)
    return float(gaps.norm() / sizes.norm()), float((gaps / sizes).max())


def is_a_number(result):
    return not (result.isnan().any() or result.isposinf().any())


def effect_of(mutant, model, run, baseline, noise, clean, step=lambda: None):
    """A planted mutant's `errors` and the first event that it changed, or None if it does not count.

    `baseline` is the other run's result, and `clean` is a trace of `run` without the mutant.
    """
    try:
        result = run()
    except (RuntimeError, ValueError, IndexError):  # A fault that crashes needs no dumpd.
        return None
    error = errors(baseline, result)
    counts = any(moved >= MARGIN * max(usual, ROUNDING) for moved, usual in zip(error, noise, strict=True))
    first = counts and error[0] < 1e30 and first_to_differ(clean, trace(model, run, step))
    # A weight may be read outside its owner, and a fault may change nothing in the first layer.
    return (error, first) if first and first.maker == mutant.paths[0] else None


def changes_the_function(mutant, model, run, clean):
    """Whether a mutant moves the result of a float32 model, which is `clean` without it.

    One that later code undoes, as a norm does a factor, only makes a bf16 run round differently.
    """
    with mutant.planted(model):
        return not max(errors(clean, run())) < BEYOND_FLOAT32
