"""Finds the plain attributes, such as an epsilon or a window, that the same module has with different values."""

import math
from dataclasses import dataclass
from typing import Any

from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.pairing.weights import global_path
from dumpd.store.format.records import ModuleInfo

_FLOAT32_ROUNDING = 2.0**-23
"""`d ** -0.5` and `1 / sqrt(d)` differ in their last bits."""


@dataclass(frozen=True)
class AttributeDifference:
    """One attribute of a module, with its value in each run."""

    name: str
    baseline: Any
    target: Any


def attribute_differences(baseline: Side, target: Side) -> dict[str, list[AttributeDifference]]:
    """Returns them by the target's module path. A value that any rank of the baseline also has is no difference."""
    theirs = {_common_path(baseline, path): copies for path, copies in _modules(baseline).items()}
    is_cut_alike = set(baseline.topologies.values()) == set(target.topologies.values())
    modes = {
        rank.manifest.setup.get("training")
        for side in (baseline, target)
        for each in side.replicas
        for rank in each.ranks
    }
    found: dict[str, list[AttributeDifference]] = {}
    for path, copies in _modules(target).items():
        others = theirs.get(_common_path(target, path), [])
        if not others or all(each.attributes == others[0].attributes for each in copies):
            continue
        for name, values in _values(copies).items() if (known := _values(others)) else ():
            # The whole model's mode is a fact of the set-up, and would be repeated for every module.
            if name not in known or (name == "training" and len(modes) > 1):
                continue
            odd = [value for value in values if not any(_is_same(value, other) for other in known[name])]
            if odd and (is_cut_alike or not _follows_sharding(known[name], values, others, copies)):
                found.setdefault(path, []).append(AttributeDifference(name, known[name][0], odd[0]))
    return found


def _modules(side: Side) -> dict[str, list[ModuleInfo]]:
    found: dict[str, list[ModuleInfo]] = {}
    for replica in side.replicas:
        for rank in replica.ranks:
            for module in (each for each in rank.manifest.modules if each.attributes):
                found.setdefault(global_path(side, replica, rank, module.path), []).append(module)
    return found


def _common_path(side: Side, path: str) -> str:
    """Applies the renames to a module's path.

    They are written for tensors' names, so it goes by the module's output.
    """
    return side.common_name(f"{path}.output" if path else "output").rpartition(".")[0]


def _values(copies: list[ModuleInfo]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for module in copies:
        for name, value in module.attributes.items():
            if value not in (values := found.setdefault(name, [])):
                values.append(value)
    return found


def _is_same(left: Any, right: Any) -> bool:
    if isinstance(left, float) and isinstance(right, float):
        return math.isclose(left, right, rel_tol=_FLOAT32_ROUNDING)
    return bool(left == right)


def _follows_sharding(left: list[Any], right: list[Any], *modules: list[ModuleInfo]) -> bool:
    """Whether sharding explains the difference, as it does for a rank's own index or a linear's `out_features`."""
    if not all(type(value) is int for value in (*left, *right)):
        return False
    sizes = ({size for shape in copies[0].weights.values() for size in shape} for copies in modules)
    return (
        len(left) > 1 or len(right) > 1 or all(own[0] in held for own, held in zip((left, right), sizes, strict=True))
    )
