"""What the listing of a compiled graph shows of the tokens' rows."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from dumpd.agent.ownership.listing import read_listing

IN_PLACE = {
    "rotary": lambda x: torch.cat([-x[:, 4:], x[:, :4]], -1),
    "norm": lambda x: x * x.square().mean(-1, keepdim=True).rsqrt(),
    "halves": lambda x: torch.mul(*x.split([4, 4], -1)),
    "heads": lambda x: x.unflatten(1, (2, 4)).sum(1),
    "wider": lambda x: functional.pad(x, (0, 2)),
    "column": lambda x: x[:, 0],
}
MOVED = {
    "shift": lambda x: torch.cat([x[1:], x[:1]]),
    "padded shift": lambda x: functional.pad(x, (0, 0, 1, -1)),
    "shift of the transpose": lambda x: functional.pad(x.T, (1, 0))[:, :-1].T,
    "first row": lambda x: x + x[0],
    "mean row": lambda x: x - x.mean(0),
    "total": lambda x: x / x.sum(),
    "running sum": lambda x: x.cumsum(0),
    "softmax": lambda x: x.softmax(0),
    "convolution": lambda x: functional.conv1d(x.T[None], x.new_ones(8, 8, 3), padding=1),
}


@pytest.mark.parametrize("sizes", ["real", "symbolic"])
@pytest.mark.parametrize("name", [*IN_PLACE, *MOVED])
def test_rows_stay_in_place_unless_an_operator_crosses_the_tokens_axis(name, sizes):
    graph = make_fx((IN_PLACE | MOVED)[name])(torch.ones(5, 8))
    listing = graph.print_readable(print_output=False, include_stride=True, include_device=True)
    if sizes == "symbolic":
        listing = listing.replace("[5, ", "[s7, ").replace(", 5]", ", s7]")
    assert read_listing(listing).inputs_looked_up(5) == (frozenset() if name in IN_PLACE else None)
