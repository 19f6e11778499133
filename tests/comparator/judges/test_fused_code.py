"""Verdicts in 16 bits on code that a compiler has fused."""

import torch
from torch import nn
from torch.nn import functional

from tests.support.captures import compared, recorded
from tests.support.zoo.fused import as_if_compiled

WIDTH, IDS = 64, torch.arange(32)[None]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.fault = 0

    def forward(self, x):
        normed = functional.rms_norm(x, (WIDTH,))
        x = functional.rms_norm(x + 4 * self.down(self.gate(normed) * self.up(normed)), (WIDTH,))
        x[:, 5] += self.fault * x[:, 5].roll(1, -1)
        return x


def test_a_token_that_jumps_between_two_modules_does_not_pass_as_a_deep_models_rounding(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(32, WIDTH), *(Block() for _ in range(11)), nn.Linear(WIDTH, 32))
    baseline, verdicts = recorded(tmp_path, model.bfloat16().float(), IDS), []
    for model[10].fault in (0, 0.11, 0.3):
        verdicts.append(compared(baseline, as_if_compiled(recorded(tmp_path, model.bfloat16(), IDS))).verdict)
    assert (verdicts[0], verdicts[1] == "match", verdicts[2]) == ("match", False, "diverged")


class PostNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixer, self.first, self.second = Block(), nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.out, self.fault = nn.Linear(WIDTH, WIDTH), 0

    def forward(self, x):
        x = self.first(x + self.mixer(x))
        x = x + self.fault * x.roll(1, -1)
        return self.second(x + self.out(x))


def test_a_few_percent_that_a_fused_norm_adds_do_not_pass_as_rounding(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(32, WIDTH), PostNorm(), PostNorm(), nn.Linear(WIDTH, 32))
    baseline, verdicts = recorded(tmp_path, model.bfloat16().float(), IDS), []
    for model[2].fault in (0, 0.04):
        verdicts.append(compared(baseline, as_if_compiled(recorded(tmp_path, model.bfloat16(), IDS))).verdict)
    assert verdicts == ["match", "incomplete"]
