"""A verdict does not change with a model's names, depth or width, with padding, or with how a prompt is cut up."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.support.captures import compared, during
from tests.support.examples import examples

pytestmark = pytest.mark.models

LENGTH, HEAD, WRONG_TOKEN = 24, 16, 19
IDS = torch.randint(1, 100, (1, LENGTH), generator=torch.Generator().manual_seed(0))
PARTS = ("norm", "mixer", "query", "key", "value", "out", "up", "act", "down")
MISLEADING = ("router", "experts", "gate", "attention", "softmax", "layer_norm", "dropout", "mask", "lm_head")
BUGS = {
    None: None,
    "scale": lambda values, positions: values * 1.3,
    "one token": lambda values, positions: values * (positions != WRONG_TOKEN)[..., None],
    "swapped columns": lambda values, positions: values.roll(1, -1),
}


@dataclass(frozen=True)
class Form:
    names: tuple = PARTS
    depth: int = 3
    width: int = 32
    padding: int = 0
    cuts: tuple = (LENGTH,)


def of_a_class_named(name, base, *args):
    return type(name.title(), (base,), {})(*args)


class Mixer(nn.Module):
    def __init__(self, names, width):
        super().__init__()
        self.names, self.past = names[2:6], None
        for name in self.names:
            self.add_module(name, of_a_class_named(name, nn.Linear, width, width))

    def forward(self, x, sees):
        *inputs, out = (getattr(self, name) for name in self.names)
        query, *pair = (each(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in inputs)
        self.past = [torch.cat(both, 2) for both in zip(self.past, pair, strict=True)] if self.past else pair
        return out(F.scaled_dot_product_attention(query, *self.past, sees).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, names, width):
        super().__init__()
        self.names = (*names[:2], *names[6:])
        kinds = [(nn.RMSNorm, width, 1e-6), (Mixer, names, width), (nn.Linear, width, 2 * width), (nn.SiLU,)]
        for name, kind in zip(self.names, [*kinds, (nn.Linear, 2 * width, width)], strict=True):
            self.add_module(name, of_a_class_named(name, *kind))

    def forward(self, x, sees):
        norm, mixer, up, act, down = (getattr(self, name) for name in self.names)
        x = x + mixer(norm(x), sees)
        return x + down(act(up(x)))


class Model(nn.Module):
    def __init__(self, form):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(100, form.width)
        self.layers = nn.ModuleList(Layer(form.names, form.width) for _ in range(form.depth))

    def forward(self, input_ids, position_ids, attention_mask):
        self.positions, x, seen = position_ids, self.table(input_ids), torch.arange(attention_mask.shape[1])
        own = seen[-input_ids.shape[1] :, None]
        for layer in self.layers:
            x = layer(x, (seen == own) | ((seen < own) & attention_mask.bool()))
        return x


def served(tmp_path, form, dtype, bug=None, part=0):
    """Also the path of the module that has the bug."""
    model, names = Model(form).to(dtype).eval(), form.names
    path = f"layers.1.{names[1]}.{names[part]}" if 2 <= part < 6 else f"layers.1.{names[part]}"
    if bug:
        model.get_submodule(path).register_forward_hook(lambda module, args, out: BUGS[bug](out, model.positions))
    ids, end = F.pad(IDS, (form.padding, 0)), 0
    positions = ((ids > 0).cumsum(1) - 1).clamp(min=0)

    def run(model):
        nonlocal end
        for count in (form.cuts[0] + form.padding, *form.cuts[1:]):
            start, end = end, end + count
            model(ids[:, start:end], position_ids=positions[:, start:end], attention_mask=(ids[:, :end] > 0).long())

    return during(tmp_path, model, run), path


CHANGES = {
    "names": st.permutations(MISLEADING).map(tuple),
    "depth": st.sampled_from([2, 8, 16, 24]),
    "width": st.sampled_from([16, 64, 128, 256]),
    "padding": st.integers(1, 8),
    "cuts": st.integers(1, LENGTH - 1).map(lambda first: (first, *[1] * (LENGTH - first))),
}


@pytest.mark.parametrize("change", CHANGES)
@settings(max_examples=examples(12), phases=[Phase.generate])
@given(data=st.data(), bug=st.sampled_from(list(BUGS)), part=st.integers(0, len(PARTS) - 1))
def test_the_verdict_and_its_module_stay(tmp_path, change, data, bug, part):
    form = replace(Form(), **{change: data.draw(CHANGES[change])})
    # Padding and decoding may be the target's alone.
    theirs = replace(form, padding=0, cuts=(LENGTH,)) if data.draw(st.booleans()) else form
    (baseline, _), (target, path) = (
        served(tmp_path, theirs, torch.float32),
        served(tmp_path, form, torch.bfloat16, bug, part),
    )
    report = compared(baseline, target)
    assert (report.verdict, report.cause and report.cause.module) == (("diverged", path) if bug else ("match", None))
