"""The line at fault, where the runs are written differently."""

import torch
import torch.distributed as dist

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
    assert (cause.module, cause.code, cause.only_in) == ("0", "return x.sin().view(4, 32) * 0.9", "target")


def test_a_wrong_view_of_a_buffer_that_a_collective_has_filled_is_blamed(tmp_path):
    def gathered(x):
        group._allgather_base(buffer := torch.empty(len(x)), x).wait()
        return buffer

    def plain(x):
        return gathered(x).view(4, 4).permute(0, 1)

    def transposed(x):
        return gathered(x).view(4, 4).permute(1, 0)

    store, gloo = dist.HashStore(), dist.ProcessGroup.BackendType.GLOO
    (group := dist.ProcessGroup(store, 0, 1))._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, 0, 1))
    x, settings = torch.linspace(0, 3, 16), {"ops": True}
    models = [torch.nn.Sequential(Function(each)) for each in (plain, transposed)]
    cause = compared(*(recorded(tmp_path, model, x, settings=settings) for model in models)).cause
    assert cause.code == "return gathered(x).view(4, 4).permute(1, 0)"
