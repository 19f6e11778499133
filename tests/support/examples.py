"""How many random examples a test of a property draws."""

is_short = False
"""conftest.py sets it for `--short`, before the tests are imported."""


def examples(full):
    return max(5, full // 4) if is_short else full
