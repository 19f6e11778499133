"""Shows an eager capture as one of compiled code would be, since compiling every architecture would take hours."""

import math
from dataclasses import replace

from msgspec import structs

_LINEARS = {"Linear", "Conv1D", "FalconLinear"}
_CONVOLUTIONS = {"Conv1d", "Conv2d", "Conv3d"}


def as_if_compiled(capture):
    """It keeps the root's values and the linears', whose leading dimensions are folded into one."""
    for rank in (rank for replica in capture.replicas for rank in replica.ranks):
        parents = {each.path: each.parent for each in rank.manifest.modules}
        seen = {"", *(it.path for it in rank.manifest.modules if it.module_class in _LINEARS | _CONVOLUTIONS)}
        called = {each.entry.module for step in rank.segments for each in rank.read_step(step)[0]}
        rank.end.fused, rank.end.never_ran = [path for path in parents if path not in seen & called], []

        def read_step(step, read=rank.read_step, seen=seen, parents=parents):
            stored, errors = read(step)
            return [_folded(each, parents) for each in stored if each.entry.module in seen], errors

        rank.read_step = read_step
    return capture


def _folded(stored, parents):
    entry = stored.entry
    is_folded = entry.module_class in _LINEARS and len(entry.shape) > 2
    shape = (math.prod(entry.shape[:-1]), entry.shape[-1]) if is_folded else entry.shape
    return replace(stored, entry=structs.replace(entry, shape=shape, parent=parents[entry.module]))
