"""Shows an eager capture as one of compiled code would be, since compiling every architecture would take hours."""

import math
from dataclasses import replace

from msgspec import structs

from dumpd.store.format.records import PRESUMED_SUFFIXES

_LINEARS = {"Linear", "Conv1D", "FalconLinear"}
_CONVOLUTIONS = {"Conv1d", "Conv2d", "Conv3d"}


def as_if_compiled(capture):
    """It keeps the root's values, the linears' and the routers'."""
    for rank in (rank for replica in capture.replicas for rank in replica.ranks):
        modules = {each.path: each for each in rank.manifest.modules}
        called = {each.entry.module for step in rank.segments for each in rank.read_step(step)[0]}
        rank.end.fused = [path for path, each in modules.items() if not (_is_seen(each) and path in called)]
        rank.end.never_ran = []

        def read_step(step, read=rank.read_step, modules=modules):
            stored, errors = read(step)
            shown = ((each, _shown(each.entry, modules[each.entry.module])) for each in stored)
            return [replace(each, entry=entry) for each, entry in shown if entry], errors

        rank.read_step = read_step
    return capture


def _is_seen(module):
    return not module.path or module.module_class in _LINEARS | _CONVOLUTIONS


def _shown(entry, module):
    is_scores = entry.name in (f"{module.path}.output", f"{module.path}.output.0") and _fits_the_weight(
        entry, module, 0
    )
    is_operand = entry.name == f"{module.path}.input.0" and _fits_the_weight(entry, module, 1)
    if not (_is_seen(module) or is_scores or is_operand):
        return None
    shape = entry.shape
    if module.path and module.module_class not in _CONVOLUTIONS and len(shape) > 2:
        shape = (math.prod(shape[:-1]), shape[-1])
    name = entry.name if _is_seen(module) else module.path + PRESUMED_SUFFIXES[entry.kind]
    return structs.replace(entry, name=name, shape=shape, parent=module.parent)


def _fits_the_weight(entry, module, axis):
    weight = module.weights.get("weight", ())
    return len(weight) == 2 and entry.shape[-1:] == weight[axis : axis + 1] and "Embedding" not in module.module_class
