"""Faults that can be planted in any module of any model."""

import contextlib
import copy
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from tests.support.zoo.tracing import tensors_in


def _noise_like(rows, generator):
    return torch.randn(rows.shape, generator=generator) * rows.square().mean().sqrt()


def _scale(rows, strength, generator):
    return rows * (1 + strength) ** (1 if torch.rand((), generator=generator) < 0.5 else -1)


def _one_token(rows, strength, generator):
    row = rows[int(torch.rand((), generator=generator) * len(rows))]
    row += strength * _noise_like(row, generator)
    return rows


def _noise(rows, strength, generator):
    return rows + strength * _noise_like(rows, generator)


def _swapped_columns(rows, strength, generator):
    # As many as give a relative error of about `strength`.
    count = max(2, round(rows.shape[1] * strength**2 / 2))
    columns = torch.randperm(rows.shape[1], generator=generator)[:count]
    rows[:, columns] = rows[:, columns.roll(1)]
    return rows


_OF_OUTPUTS = {"scale": _scale, "one token": _one_token, "noise": _noise, "swapped columns": _swapped_columns}
FAULTS = (*_OF_OUTPUTS, "changed weight", "every layer")


@dataclass
class Mutant:
    how: str
    """A key of `_OF_OUTPUTS`."""
    paths: list[str]
    """In the order in which they first return."""
    weight: str | None
    """The parameter that is changed, if the output is not."""
    strength: float
    seed: int

    def __str__(self):
        where = f" in {self.weight}" * bool(self.weight) + f" in {len(self.paths)} layers" * (len(self.paths) > 1)
        return f"{self.how} {self.strength:.2f}{where}"

    @contextlib.contextmanager
    def planted(self, model, is_active=lambda: True):
        """A fault in an output asks `is_active` at each call."""

        def change(module, args, output):
            return self._in_first(output) if is_active() else None

        with contextlib.ExitStack() as stack:
            for module in map(model.get_submodule, self.paths):
                if self.weight:
                    weight = getattr(module, self.weight)
                    stack.callback(setattr, weight, "data", weight.data)
                    weight.data = self._changed(weight.data)
                else:
                    # dumpd sees a child's call from outside its hooks, so this is part of the module.
                    stack.enter_context(module.register_forward_hook(change))
            yield

    def _changed(self, tensor):
        rows = tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1).float().clone()
        rows = _OF_OUTPUTS[self.how](rows, self.strength, torch.Generator().manual_seed(self.seed))
        # The strides are kept, since callers may take views.
        return tensor.clone().copy_(rows.reshape(tensor.shape))

    def _in_first(self, value):
        """A copy with its first floating tensor changed."""
        if torch.is_tensor(value):
            return self._changed(value)
        members = value.items() if isinstance(value, Mapping) else enumerate(value or ())
        key = next((key for key, member in members if _has_floats(tensors_in(member))), None)
        if key is None:
            return value
        changed = list(value) if isinstance(value, tuple) else copy.copy(value)
        changed[key] = self._in_first(value[key])
        return getattr(value, "_make", tuple)(changed) if isinstance(value, tuple) else changed


def _has_floats(tensors):
    return any(tensor.is_floating_point() and tensor.numel() for tensor in tensors)


class Places:
    """Where faults can go in a model, given a trace of it."""

    def __init__(self, model, events):
        # The root is left out, as its hooks run outside of what dumpd sees.
        ran = (event.maker for event in events if event.is_output and event.maker and _has_floats(event.tensors))
        self._paths = list(dict.fromkeys(ran))
        # A tied weight has no one owner.
        owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
        self._weights = {
            path: [
                name
                for name, weight in model.get_submodule(path).named_parameters(recurse=False)
                if owners[id(weight)] == 1 and _has_floats([weight])
            ]
            for path in self._paths
        }
        self._layers = {}
        for path in self._paths:
            self._layers.setdefault(_in_any_layer(path), []).append(path)

    def draw(self, fault, chance):
        """A random mutant, or None if the model has no place for this fault."""
        is_repeated = fault == "every layer"
        in_weight = fault == "changed weight" or (is_repeated and chance.random() < 0.2)
        groups = [each for each in self._layers.values() if each[1:]] if is_repeated else [[p] for p in self._paths]
        choices = [
            (paths, weight)
            for paths in groups
            for weight in (self._weights[paths[0]] if in_weight else [None])
            if not weight or all(weight in self._weights[path] for path in paths)
        ]
        if not choices:
            return None
        how = fault if fault in _OF_OUTPUTS else chance.choice(list(_OF_OUTPUTS))
        strength = math.exp(chance.uniform(math.log(0.03), math.log(1.5)))
        return Mutant(how, *chance.choice(choices), strength, chance.getrandbits(32))


def _in_any_layer(path):
    return re.sub(r"\.\d+", ".*", path, count=1)
