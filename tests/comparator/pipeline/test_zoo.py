"""A sample of `make bench-zoo`. It is from the tuning half, so that the other half stays unseen."""

import pytest

from tests.support.zoo.catalog import architectures
from tests.support.zoo.mutants import FAULTS
from tests.support.zoo.verdicts import judged

pytestmark = pytest.mark.models

SEED = 0
DEPTHS = {
    "gemma": 8,  # Dense.
    "cohere2": 2,  # Sliding windows.
    "deepseek_v3": 2,  # Experts in groups, with a bias on the router.
    "glm_moe_dsa": 2,  # Sparse attention.
    "bamba": 2,  # State spaces between attention layers.
    "t5": 2,
    "modernbert": 2,
    "swin": 2,
    "convnext": 4,
    "qwen3_vl": 2,
}
SERVED = ("deepseek_v3", "bamba", "qwen3_vl")
"""These are also decoded and batched."""


@pytest.mark.parametrize(
    ("name", "group"), [*((it, "same-batch") for it in DEPTHS), *((it, "served") for it in SERVED)]
)
def test_no_clean_pair_alarms_and_every_mutant_is_located(tmp_path, pytestconfig, name, group):
    from tests.support.zoo.pairs import capture_pairs  # It loads transformers, which collecting need not.

    architecture = next(each for each in architectures() if each.name == name)
    assert architecture.half == "tuning"
    # In a short run, the architectures take turns with two halves of the faults.
    faults = FAULTS[list(DEPTHS).index(name) % 2 :: 2] if pytestconfig.getoption("--short") else None
    index = capture_pairs(tmp_path, architecture, DEPTHS[name], SEED, group=group, faults=faults)
    assert index.failure is None
    assert {pair.expected is None for pair in index.pairs} == {True, False}
    verdicts = [judged(tmp_path, pair) for pair in index.pairs]
    wrong = [each for each in verdicts if not each.is_right and (each.pair.expected or each.outcome != "incomplete")]
    assert not wrong, "\n".join(map(str, wrong))
