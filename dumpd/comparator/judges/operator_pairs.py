"""Operators pair by their name and count in a module, which is chance where the runs are written differently."""

from dumpd.comparator.pairing.matching import Pair
from dumpd.store.format.records import Operator

_ONLY_MOVE_VALUES = frozenset(
    f"aten.{name}"
    for name in ("view", "_unsafe_view", "reshape", "t", "expand", "squeeze", "unsqueeze", "clone", "contiguous")
) | {"aten.view_as", "aten.lift_fresh"}


def only_moves_values(operator: Operator) -> bool:
    """Two correct runs may well differ in such operators, by their layouts or their batches."""
    return operator.name in _ONLY_MOVE_VALUES


def is_paired_by_chance(pair: Pair) -> bool:
    """Whether two different lines each move values. Neither can have made them wrong."""
    operators = [each.entry.op for each in pair.bundles if each.entry.op]
    return len({each.code for each in operators}) > 1 and only_moves_values(operators[0])
