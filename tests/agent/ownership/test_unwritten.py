"""What lay in a buffer before `torch.empty` handed it out is never stored for a request."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dumpd
from dumpd.engines import Adapter, EngineStep, Packing
from tests.support.models import Function

MARKER = 7_654_321
FIRST, TWICE, ORDER = torch.tensor([0]), torch.tensor([0, 0, 2, 3]), torch.tensor([1, 0, 3, 2])
IS_FIRST = torch.arange(4)[:, None] == 0


class UsedMemory(TorchDispatchMode):
    """An allocator whose memory has all held another request. It lies below dumpd's modes."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kept = args[0].numel() if "resize" in func.__name__ else 0
        result = func(*args, **kwargs or {})
        if "empty" in func.__name__ or "resize" in func.__name__:
            result.as_strided([result.numel() - kept], [1], kept).fill_(MARKER)
        return result


def written(buffer, *writes):
    for place, value in writes:
        buffer[place] = value
    return buffer


def unseen_kernel(x, result=None):
    (result := torch.empty_like(x) if result is None else result).numpy()[: len(x)] = x.numpy()
    return result


def declared_kernel(x):
    torch.ops.unwritten.copy(result := torch.empty_like(x), x)
    return result


def changed_in_part(x):
    """As a rotary kernel turns the queries within a fused product."""
    torch.ops.unwritten.copy((fused := unseen_kernel(x))[:, :2], x[:, :2])
    return fused


def back_in_order(x, put):
    order = (-x[:, 0]).argsort()
    return x * 0 + put(torch.empty_like(x), order, x[order])


def reordered_meanwhile(x):
    order = x[:, 0].argsort()
    order[1] = 0
    return x + torch.empty_like(x).index_copy_(0, order, x)


LIBRARY = torch.library.Library("unwritten", "DEF")
LIBRARY.define("copy(Tensor(a!) result, Tensor x) -> ()")
LIBRARY.impl("copy", lambda result, x: (result.copy_(x), None)[1], "CPU")

# The batch has 4 rows of 4, and the request's are the first two.
PARTLY_FILLED = {
    "put": lambda x: torch.empty_like(x).index_put_((FIRST,), x[:1]),
    "put twice": lambda x: torch.empty_like(x).index_put_((TWICE,), x),
    "put in a column": lambda x: torch.empty_like(x).index_put_((torch.arange(4), FIRST), x[:, 0]),
    "put into a copy": lambda x: torch.empty_like(x).index_put((FIRST,), x[:1]),
    "scattered": lambda x: x.new_empty(4, 4).scatter_(1, TWICE.expand(4, 4), x),
    "copied by index": lambda x: torch.empty_strided((4, 4), (4, 1)).index_copy_(0, FIRST, x[:1]),
    "copied by index, and added": lambda x: x + torch.empty_like(x).index_copy_(0, TWICE, x),
    "by an order that has changed": reordered_meanwhile,
    "masked": lambda x: torch.empty_like(x).masked_fill_(IS_FIRST, 0),
    "masked in": lambda x: torch.empty_like(x).masked_scatter_(IS_FIRST, torch.ones(4)),
    "a half twice": lambda x: written(torch.empty_like(x), *[((..., slice(2)), x[:, :2])] * 2),
    "a half, and added": lambda x: x + written(torch.empty(16), (slice(2), x[0, :2])).view(4, 4),
    "a half, through the rest": lambda x: written(b := written(torch.empty_like(x), (0, x[0])), (1, b[1] + x[1])),
    "grown": lambda x: x[:1].clone().resize_(4, 4),
}
NEVER_FILLED = {
    "computed": lambda x: torch.empty_like(x) * 1,
    "added": lambda x: x + torch.empty(4),
    "added by index": lambda x: torch.empty_like(x).index_add_(0, ORDER, x),
    "added to": lambda x: torch.empty_like(x).add_(x),
    "copied": lambda x: x.clone().copy_(torch.empty_like(x)),
    "like a weight": lambda x: x + torch.empty_like(torch.zeros(4)),
    "padded": lambda x: written(torch.empty_like(x), (3, 0)) * 1,
}
FILLED = {
    "by halves": lambda x: written(torch.empty_like(x), *[((..., slice(at, 4, 2)), x[:, at::2]) for at in (0, 1)]),
    "by a kernel": declared_kernel,
    "by an unseen kernel": lambda x: unseen_kernel(x) * 1,
    "by an unseen kernel, but for padding": lambda x: unseen_kernel(x[:3], written(torch.empty_like(x), (3, 4))) * 1,
    "by two kernels": changed_in_part,
    "by a product": lambda x: torch.addmm(torch.empty_like(x), x, torch.eye(4), beta=0),
    "put back": lambda x: back_in_order(x, lambda buffer, order, rows: written(buffer, (order, rows))),
    "copied back": lambda x: back_in_order(x, lambda buffer, order, rows: buffer.index_copy(0, order, rows)),
    "scattered back": lambda x: back_in_order(x, lambda b, at, rows: b.scatter_(0, at[:, None].expand(4, 4), rows)),
}
FILLED_BY_A_HOSTS_INDEX = {
    "expert by expert": lambda x: written(torch.empty_like(x), *[(mask, x[mask]) for mask in (ORDER < 2, ORDER >= 2)]),
    "by masks": lambda x: x + torch.empty_like(x).masked_fill_(IS_FIRST, 0).masked_fill_(~IS_FIRST, 0),
}


def captured(folder, deeds, *, is_shared, **settings):
    """The values that are stored, by name. Each deed is a module."""

    def run(ids):
        for name in deeds:
            getattr(model, name)(ids[:, None].float().repeat(1, 4))

    model, ids, names = Function(run, **{name: Function(it) for name, it in deeds.items()}), torch.arange(1, 5), "ab"
    step = Adapter("ours").step(model, EngineStep(names, lambda: Packing(names, [2, 2], ids)))
    with (
        UsedMemory(),
        dumpd.record(folder, model, request_id="a", **settings),
        step if is_shared else dumpd.context(request_id="a"),
    ):
        model(ids)
    capture, stored = dumpd.load(folder), {}
    for tags in capture.tags():
        with contextlib.suppress(dumpd.DumpdError):  # Dropped.
            stored[tags["name"], tags["call"]] = capture.tensor(tags["name"], order=tags["order"])
    return {key: value for key, value in stored.items() if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "alone"])
@pytest.mark.parametrize(
    ("is_on_host", "mode", "ops"),
    [(True, torch.no_grad, False), (True, torch.inference_mode, True), (False, torch.no_grad, False)],
    ids=["host", "operators", "device"],
)
def test_only_what_has_been_written_is_stored(tmp_path, monkeypatch, is_shared, is_on_host, mode, ops):
    stale, filled = PARTLY_FILLED | NEVER_FILLED, FILLED | FILLED_BY_A_HOSTS_INDEX
    if not is_on_host:
        stale, filled = PARTLY_FILLED, FILLED
        device = SimpleNamespace(values=lambda _: None, checksum=lambda _: None)
        for module in ("picks", "unwritten"):
            monkeypatch.setattr(f"dumpd.agent.ownership.{module}.peek", device)
    with mode():
        stored = captured(tmp_path, stale | filled, is_shared=is_shared, ops=ops)
    assert sorted({name for (name, _), value in stored.items() if (value.float().abs() > MARKER / 2).any()}) == []
    rows = [[number] * 4 for number in range(1, 3 if is_shared else 5)]
    kept = {name: value.tolist() for (name, _), value in stored.items()}
    assert [name for name in filled if kept.get(f"{name}.output") != rows] == []
