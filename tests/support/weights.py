"""Records models for the sake of their weights, quantizes them, and judges the pair."""

import copy

import torch
from torch import nn

import dumpd
from dumpd.comparator.judges.weights.judge import judge_weights
from dumpd.comparator.model.options import Options
from dumpd.comparator.pairing.bundles import Side
from tests.support.captures import new_folder
from tests.support.models import Function


def sides(baseline, target, **options):
    return Side("baseline", baseline, Options(**options)), Side("target", target, Options(**options))


class Judged:
    def __init__(self, baseline, target, quantized=False, **options):
        self.weights = judge_weights(*sides(baseline, target, **options), Options(**options), quantized=quantized)
        self.by_name = {each.name: each for found in self.weights.decisions.values() for each in found}

    def named(self, outcome):
        return [name for name, each in self.by_name.items() if each.outcome == outcome]

    @property
    def all_agree(self):
        return bool(self.by_name) and self.named("agrees") == list(self.by_name)

    @property
    def difference(self):
        """The only one."""
        (name,) = self.named("differs")
        return self.by_name[name]


def holder(*, buffers=None, **weights):
    module = Function(lambda: torch.ones(1)).eval()
    for name, weight in weights.items():
        setattr(module, name, weight if isinstance(weight, nn.Module) else nn.Parameter(weight, requires_grad=False))
    for name, buffer in (buffers or {}).items():
        module.register_buffer(name, buffer)
    return module


def held(parent, *ranks, parallel=None, **settings):
    """A capture with a rank for each model, or None for a rank that is missing. One `dump` stands in for a pass."""
    folder = new_folder(parent)
    for rank, model in enumerate(ranks):
        axes = parallel(rank) if parallel else {"tp": (rank, len(ranks))} if len(ranks) > 1 else None
        if model is not None:
            with torch.no_grad(), dumpd.record(folder, model, parallel=axes, **settings):
                dumpd.dump("x", 1)
    return dumpd.load(folder)


def fingerprints(capture):
    return {each.name: each for each in capture.replicas[0].ranks[0].read_fingerprints().weights}


def codes_and_scale(weight, kind, group):
    """`group` is "tensor", "row", or how many elements share a scale."""
    groups = weight.float().reshape(-1, {"tensor": weight.numel(), "row": weight.shape[-1]}.get(group, group))
    scale = groups.abs().amax(1, keepdim=True).clamp(min=1e-20) / {"fp8": 448, "int8": 127, "int4": 7}[kind]
    codes = (groups / scale).to(torch.float8_e4m3fn) if kind == "fp8" else (groups / scale).round().to(torch.int8)
    return codes, scale


def quantized(model, kind, group, *, stores=False):
    """A copy with every matrix of its layers rounded: in place, or stored as codes beside a scale."""
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        weight = getattr(module, "weight", None)
        if any(map(str.isdecimal, name.split("."))) and weight is not None and weight.ndim == 2:
            codes, scale = codes_and_scale(weight.data, kind, group)
            if stores:
                module.weight = nn.Parameter(codes.view(weight.shape), requires_grad=False)
                module.register_buffer("weight_scale", scale.view(() if group == "tensor" else (len(weight), -1)))
            else:
                weight.data.copy_((codes.float() * scale).view(weight.shape))
    return model
