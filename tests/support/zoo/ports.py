"""Rewrites any model as another implementation might have it: with other names, nesting, fusions and layouts.

The model's own code still runs. Where it called a child, it now calls a plain object that goes through the new modules.
"""

import copy
import random
import re
from collections import defaultdict

import torch
from torch import nn

_WORDS = ("core", "unit", "part", "stage", "op", "net", "mix", "map", "gate", "head", "cell", "path", "node", "step")
_LAYOUTS = ("as it is", "tokens first", "flat")
_RANK, _PADDED_TO = 4, 96


class Port(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, **inputs):
        return self.inner(**inputs)


class Adapted(nn.Module):
    """A linear with an adapter that has not been merged."""

    def __init__(self, linear, generator):
        super().__init__()
        weight = linear.weight.detach().float()
        down = torch.randn(_RANK, weight.shape[1], generator=generator) * weight.std()
        up = torch.randn(len(weight), _RANK, generator=generator) / 8
        self.base, self.down, self.up = (
            _linear(weight - up @ down, linear.bias, linear),
            _linear(down, None, linear),
            _linear(up, None, linear),
        )

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class _StandIn:
    def __init__(self, original, call):
        self.__dict__.update(_original=original, _call=call)

    def __getattr__(self, name):
        return getattr(self._original, name)

    def __call__(self, *args, **kwargs):
        return self._call(*args, **kwargs)


def ported(model, run, seed):
    """`run` calls a model on its input. Each choice is drawn once, and holds for every layer."""
    model = copy.deepcopy(model)
    given = _inputs_of_leaves(model, run)
    head = model.get_output_embeddings()
    for path, parent in list(model.named_modules()):
        if parent._modules and not isinstance(parent, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            _Rewriter(parent, f"{seed} {re.sub(r'[0-9]+', '#', path)}", given, head).rewrite()
    return Port(model).eval()


def _inputs_of_leaves(model, run):
    """For each linear and norm that is called once and with one tensor: that tensor."""
    calls = defaultdict(list)
    leaves = [
        it for it in model.modules() if type(it) is nn.Linear or type(it).__name__.endswith(("RMSNorm", "LayerNorm"))
    ]
    hooks = [
        each.register_forward_hook(
            lambda module, args, kwargs, _: calls[module].append(args * (not kwargs)), with_kwargs=True
        )
        for each in leaves
    ]
    run(model)
    for hook in hooks:
        hook.remove()
    return {module: own[0][0] for module, own in calls.items() if len(own) == len(own[0]) == 1}


class _Rewriter:
    """Rewrites the children of one module."""

    def __init__(self, parent, seed, given, head):
        self._parent, self._seed, self._given, self._head = parent, seed, given, head

    def rewrite(self):
        children = {name: child for name, child in self._parent._modules.items() if child is not None}
        sharing = defaultdict(list)
        for name, child in children.items():
            del self._parent._modules[name]
            if type(child) is nn.Linear and child in self._given:
                sharing[id(self._given[child]), child.bias is None, child.weight.dtype].append(name)
        for names in sharing.values():
            if len(names) > 1 and (chance := self._chance(names[0], "fusion")).random() < 0.8:
                self._fuse({name: children.pop(name) for name in chance.sample(names, len(names))}, chance)
        for name, child in children.items():
            self._parent.__dict__[name] = self._rewritten(name, child)

    def _chance(self, *words):
        return random.Random(" ".join((self._seed, *words)))

    def _add(self, name, module):
        chance, holder = self._chance(name, "name"), self._parent
        if chance.random() < 0.2:
            holder = holder._modules.setdefault("inside", nn.Module())
        holder._modules[f"{chance.choice(_WORDS)}_{''.join(chance.choices('abcdefgh', k=4))}"] = module
        return module

    def _rewritten(self, name, child):
        if child not in self._given:
            return self._add(name, child)
        chance, is_linear = self._chance(name, "form"), type(child) is nn.Linear
        draw, layout = chance.random(), chance.choice(_LAYOUTS)
        if is_linear and child is self._head:
            return self._padded(name, child)
        if is_linear and draw < 0.15 and child.out_features >= 32:
            return self._split(name, child, layout)
        if is_linear and draw < 0.2:
            return _StandIn(child, self._add(name, Adapted(child, torch.Generator().manual_seed(0))))
        is_over_columns = is_linear or (
            self._given[child].ndim == 3 and getattr(child, "data_format", "") != "channels_first"
        )
        return _StandIn(child, _in_layout(self._add(name, child), layout if is_over_columns else _LAYOUTS[0]))

    def _padded(self, name, head):
        size, extra = head.out_features, -head.out_features % _PADDED_TO or _PADDED_TO
        bias = None if head.bias is None else nn.functional.pad(head.bias, (0, extra))
        padded = self._add(name, _linear(nn.functional.pad(head.weight, (0, 0, 0, extra)), bias, head))
        return _StandIn(head, lambda x: padded(x)[..., :size].contiguous())

    def _split(self, name, linear, layout):
        biases = (None, None) if linear.bias is None else linear.bias.chunk(2)
        halves = enumerate(zip(linear.weight.chunk(2), biases, strict=True))
        parts = [_in_layout(self._add(f"{name} {at}", _linear(*half, linear)), layout) for at, half in halves]
        return _StandIn(linear, lambda x: torch.cat([part(x) for part in parts], -1))

    def _fuse(self, linears, chance):
        """The parts come in any order, whole or head by head. A part's heads may be interleaved, as for a rotation."""
        sizes, first = [each.out_features for each in linears.values()], next(iter(linears.values()))
        blocks = list(torch.arange(sum(sizes)).split(sizes))
        for at, block in enumerate(blocks):
            if len(blocks) > 2 and len(block) % 16 == 0 and chance.random() < 0.5:
                blocks[at] = block.view(-1, 2, 8).transpose(1, 2).flatten()
        groups = 2 if chance.random() < 0.3 and all(size % 32 == 0 for size in sizes) else 1
        order = torch.cat([block.view(groups, -1) for block in blocks], 1).flatten()
        weight = torch.cat([each.weight for each in linears.values()])[order]
        bias = None if first.bias is None else torch.cat([each.bias for each in linears.values()])[order]
        fused = _in_layout(self._add(" ".join(sorted(linears)), _linear(weight, bias, first)), chance.choice(_LAYOUTS))
        waiting = {}

        def part(name, x):
            if name not in waiting:
                parts = fused(x)[..., order.argsort()].split(sizes, -1)
                waiting.update(zip(linears, parts, strict=True))
            return waiting.pop(name).contiguous()

        for name, linear in linears.items():
            self._parent.__dict__[name] = _StandIn(linear, lambda x, name=name: part(name, x))


def _in_layout(module, layout):
    def call(x):
        if layout == "tokens first" and x.ndim == 3:
            return module(x.transpose(0, 1).contiguous()).transpose(0, 1).contiguous()
        if layout == "flat" and x.ndim > 2:
            return module(x.reshape(-1, x.shape[-1])).unflatten(0, x.shape[:-1])
        return module(x)

    return call


def _linear(weight, bias, like):
    linear = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    linear.weight = nn.Parameter(weight.detach().to(like.weight.dtype).clone())
    linear.bias = None if bias is None else nn.Parameter(bias.detach().clone())
    return linear
