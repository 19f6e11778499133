"""The line at fault, where the runs are written differently."""

import torch

from tests.support.captures import compared, recorded
from tests.support.models import Function


def test_a_view_that_pairs_with_another_lines_by_chance_is_not_blamed(tmp_path):
    def plain(x):
        y = x.sin()
        return y.view(4, 32)

    def rewritten(x):
        x.cos().view(4, 32)
        return x.sin().view(4, 32) * 0.9

    x, settings = torch.linspace(0, 3, 128), {"ops": True}
    models = [torch.nn.Sequential(Function(each)) for each in (plain, rewritten)]
    cause = compared(*(recorded(tmp_path, model, x, settings=settings) for model in models)).cause
    assert (cause.module, cause.code) == ("0", "return x.sin().view(4, 32) * 0.9")
