"""Pins the private torch behaviour that the agent leans on. The collectives' part is in e2e/test_tensor_parallel.py."""

import pytest
import torch
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from dumpd.agent.runtime import torch_private


def test_a_module_runs_the_call_attribute_and_the_plain_call_runs_its_hooks():
    module = nn.Identity()
    module.register_forward_hook(lambda module, args, output: output + 1)
    setattr(module, torch_private.CALL_ATTRIBUTE, lambda x: torch_private.plain_call(module)(x) * 10)
    assert module(1) == 20
    assert torch_private.CALL_ATTRIBUTE not in module.__getstate__()


@pytest.mark.filterwarnings("ignore")
def test_wrappers_and_compiled_modules_are_recognised():
    inner, in_place = nn.Linear(2, 2), nn.Linear(2, 2)
    in_place.compile(backend="eager")
    compiled = torch.compile(inner, backend="eager")
    assert torch_private.wrapped_module(compiled) is torch_private.wrapped_module(nn.DataParallel(inner)) is inner
    modules = (inner, compiled, in_place)
    assert [torch_private.is_compiled(module) for module in modules] == [False, True, True]


def test_a_compilation_is_noticed():
    torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(1))
    assert torch_private.has_compiled_anything()


def test_a_pending_collective_is_recognised_without_being_waited_for():
    buffer = torch.ones(2)
    collective = AsyncCollectiveTensor(buffer)
    assert isinstance(collective, torch_private.collective_class())
    assert torch_private.collective_state(collective) == (buffer, False)
    assert all(callable(getattr(collective, name)) for name in torch_private.COLLECTIVE_WAIT_METHODS)
    assert [torch_private.has_own_dispatch(tensor) for tensor in (buffer, collective)] == [False, True]
