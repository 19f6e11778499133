"""Tells which layer a dump call is made in. SGLang tags each dump with it, and its users' filters rely on that."""

import inspect
import weakref

from torch import nn
from torch.compiler import is_dynamo_compiling

from dumpd.agent.runtime.sites import find_sites
from dumpd.agent.runtime.tags import current_tags
from dumpd.agent.session.capture import RankCapture
from dumpd.agent.session.tracker import trackers

_layers: "weakref.WeakKeyDictionary[RankCapture, dict[int, int]]" = weakref.WeakKeyDictionary()


def current_captures() -> list[RankCapture]:
    if is_dynamo_compiling():
        return []
    return [captured.capture for tracker in list(trackers) if (captured := tracker.current()) is not None]


def layer_tag() -> dict[str, int]:
    """Gives the tag `layer_id`. It reads the call stack, since the filter may have left the layer itself unhooked."""
    if not (captures := current_captures()) or "layer_id" in (current_tags() or {}):
        return {}
    known = [_layers_of(capture) for capture in captures]
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is nn.Module.__call__.__code__:
            module = id(frame.f_locals.get("self"))
            for layers in known:
                if module in layers:
                    return {"layer_id": layers[module]}
        frame = frame.f_back
    return {}


def _layers_of(capture: RankCapture) -> dict[int, int]:
    """Maps each module's `id` to its `layer_id`."""
    if capture not in _layers:
        sites = find_sites(root.module) if (root := capture.root) else []
        _layers[capture] = {id(site.module): site.info.layer_id for site in sites if site.info.layer_id is not None}
    return _layers[capture]
