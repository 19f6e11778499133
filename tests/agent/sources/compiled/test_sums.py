"""The result of a linear that ends in an all-reduce, as the operators of a compiled graph go by."""

import pytest
import torch
from torch import nn

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime import torch_private_dispatch as dispatch
from dumpd.agent.runtime.engine_modules import Product
from dumpd.agent.runtime.sites import find_sites
from dumpd.agent.sources.compiled.linears import Linear
from dumpd.agent.sources.compiled.origins.graph import ProductOrigins
from dumpd.agent.sources.compiled.owners import Owners
from dumpd.agent.sources.compiled.products import Products

X = torch.ones(2, 3)


@torch.library.custom_op("two_ranks::all_reduce", mutates_args=())
def all_reduce(part: torch.Tensor) -> torch.Tensor:
    return part * 2


@torch.library.custom_op("two_ranks::fused_allreduce_norm", mutates_args=["part"])
def all_reduce_and_norm(part: torch.Tensor) -> None:
    part.fill_(-1)


@torch.library.custom_op("two_ranks::add_adapter", mutates_args=["part"])
def add_adapter(part: torch.Tensor) -> None:
    part.add_(1)


class Results(dict):
    def enter(self, linear, given):
        pass

    def leave(self, linear, result):
        self[linear.site.info.path] = result[0, 0].item()

    def fail(self, error):
        raise error


def in_other_order(first, second):
    all_reduce(second)
    all_reduce(first)


def after_a_bias_that_moves_it(first, second):
    all_reduce(first)
    all_reduce(second + 10)


def fused_with_a_norm(first, second):
    all_reduce_and_norm(first)


def of_something_else(first, second):
    all_reduce(X[:1])


def of_a_copy_and_then_of_reused_memory(first, second):
    all_reduce(second)
    with torch_private.unobserved():  # A fused kernel shows no operator.
        copy = first.clone()
        first.fill_(7)
    all_reduce(copy)
    all_reduce(first)


def of_another_product_in_the_same_memory(first, second):
    all_reduce(second)
    all_reduce(torch.mm(X, torch.eye(3), out=first))


def after_an_adapter(first, second):
    add_adapter(first)
    add_adapter(second)
    all_reduce(first)
    all_reduce(second)


def of_a_view(first, second):
    all_reduce(first.view(1, 6))


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        (in_other_order, {"0": 6, "1": 12}),
        (after_a_bias_that_moves_it, {"0": 6, "1": 32}),
        (fused_with_a_norm, {"0": 3}),
        (of_something_else, {}),
        (of_a_copy_and_then_of_reused_memory, {"1": 12}),
        (of_another_product_in_the_same_memory, {"1": 12}),
        (after_an_adapter, {}),
        (of_a_view, {"0": 6}),
    ],
)
def test_a_sum_is_named_after_the_linear_whose_part_it_takes(graph, expected):
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3)).requires_grad_(False)
    for value, each in enumerate(model, 1):
        each.weight.fill_(value)
    linears = [Linear(site, site.module, Product(is_summed=True), True) for site in find_sites(model)[1:]]
    dispatch.push_mode(mode := Products(Owners(linears), results := Results(), ProductOrigins(None, [])))
    try:
        graph(*(torch.mm(X, each.weight.T) for each in model))
    finally:
        dispatch.remove_mode(mode)
    assert results == expected
