"""What a capture keeps of weights, buffers and attributes by default, and what it must not keep."""

import threading

import numpy as np
import pytest
import torch
from torch import nn

import dumpd
from dumpd.agent.staging.fingerprints import blocks, taking
from dumpd.agent.staging.snapshot import UncapturableError
from dumpd.store.archive import pack, unpack
from tests.support.captures import during, recorded
from tests.support.models import Function, llama, mlp, prompt
from tests.support.processes import wait_until
from tests.support.weights import Judged, codes_and_scale, fingerprints, held, holder

X = torch.ones(2, 4)


def expected(weight):
    axes = [weight.double().movedim(axis, 0).flatten(1) for axis in range(weight.ndim)]
    return torch.stack([torch.cat([each.sum(1) for each in axes]), torch.cat([each.norm(dim=1) for each in axes])])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8, torch.bool]
)
@pytest.mark.parametrize(
    "view", [lambda w: w.view(1500, 400), lambda w: w.view(6, 100, 1000).mT, lambda w: w.view(20, 30, 10, 100)[:, ::2]]
)
def test_the_sums_are_those_of_each_axis(tmp_path, view, dtype, device):
    weight = view((9 * torch.randn(600_000, generator=torch.Generator().manual_seed(0))).to(device, dtype))
    found = fingerprints(held(tmp_path, holder(w=weight)))["w"]
    assert (found.shape, found.peak) == (weight.shape, pytest.approx(weight.float().abs().max().item()))
    assert found.fits == {torch.float64: None, torch.float16: "float16"}.get(dtype, "bfloat16")
    np.testing.assert_allclose(found.numbers(), expected(weight.cpu()), rtol=1e-5, atol=0.01)


@pytest.mark.parametrize("group", ["tensor", "row", 8])
def test_a_scale_is_multiplied_in(tmp_path, group):
    codes, scale = codes_and_scale(torch.randn(4, 6, 16), "int8", group)
    model = holder(weight=codes.view(4, 6, 16), weight_scale=scale.view(() if group == "tensor" else (4, 6, -1)))
    found = fingerprints(held(tmp_path, model))["weight"]
    np.testing.assert_allclose(found.numbers(), expected((codes * scale).view(4, 6, 16)), atol=1e-4)


def test_every_kind_of_holding_is_listed_and_nothing_raises(tmp_path):
    container = nn.Module()
    container.inner = nn.ParameterList([torch.ones(2)])
    odd = {"meta": torch.ones(2, 2, device="meta"), "sparse": torch.eye(3).to_sparse(), "cache": torch.ones(2, 2, 2)}
    plain = {"turns": torch.ones(3, dtype=torch.complex64), "steps": torch.tensor(2**40 + 1), "unset": None}
    model = holder(
        a=nn.Linear(2, 3), b=nn.Linear(2, 3), box=container, lazy=nn.LazyLinear(2, False), buffers=odd | plain
    )
    model.b.weight = model.a.weight
    found = fingerprints(during(tmp_path, model, lambda model: model()))
    assert {name for name, each in found.items() if each.unread} == {*odd, "lazy.weight"}
    assert (found["a.weight"].data, found["box.inner.0"].module) == (found["b.weight"].data, "")
    assert (found["turns"].shape, found["steps"].numbers().tolist()) == ((3, 2), [2**40 + 1])


@pytest.mark.parametrize("settings", [{}, {"mode": "stats"}, {"trigger": "nan"}])
def test_the_selected_modules_have_fingerprints_and_all_have_shapes(tmp_path, settings):
    (model := llama()).model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    capture = recorded(tmp_path, model, prompt(), settings={"filter": "layer_id == 1", **settings})
    assert set(fingerprints(capture)) == {name for name, _ in model.named_parameters() if ".1." in name}
    modules = {each.path: each for each in capture.replicas[0].ranks[0].manifest.modules}
    assert (modules["lm_head"].weights, modules["lm_head"].attributes) == ({"weight": model.lm_head.weight.shape}, {})


def test_they_travel_in_an_archive_and_are_missed_if_lost(tmp_path):
    capture = recorded(tmp_path, mlp(), X)
    with (tmp_path / "archive").open("w+b") as stream:
        stream.writelines(pack(capture.path))
        stream.seek(0)
        unpack(stream.read, tmp_path / "copy", 2**20, tmp_path)
    assert fingerprints(dumpd.load(tmp_path / "copy")) == fingerprints(capture)
    next(capture.path.rglob("fingerprints.msgpack")).unlink()
    assert "fingerprints.msgpack" in dumpd.load(capture.path).problems[0]


def test_record_takes_the_weights_that_the_first_step_used(tmp_path):
    def run(model):
        model[0].bias.data.fill_(1)
        model(X)
        model[0].bias.data.fill_(2)

    found = fingerprints(during(tmp_path, mlp(), run))
    assert (set(found["0.bias"].numbers()), found["0.bias"].changed, found["2.bias"].changed) == ({1}, True, False)


@pytest.mark.parametrize(
    "write",
    [lambda m: m.state.data[500].add_(1), lambda m: m.state.mul_(1), lambda m: setattr(m, "state", m.state.clone())],
)
def test_a_buffer_that_is_written_to_is_state(tmp_path, write):
    model = holder(buffers={"state": torch.ones(1000), "table": torch.ones(4)})
    found = fingerprints(during(tmp_path, model, lambda model: (model(), write(model))))
    assert (found["state"].data, found["state"].changed, found["table"].unread) == (b"", True, None)


def test_params_stores_buffers(tmp_path):
    capture = recorded(tmp_path, nn.BatchNorm1d(4).eval(), X, settings={"params": True})
    assert torch.equal(capture.tensor("running_var"), torch.ones(4))


def test_one_request_keeps_no_buffer_and_no_attribute(tmp_path):
    model = holder(w=torch.ones(2), buffers={"last_tokens": torch.tensor([1234.5])})
    model.last_prompt = "a secret"
    with dumpd.record(tmp_path, model, request_id="r", params=True), dumpd.context(request_id="r"):
        model()
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("*/*"))
    assert (b"secret" in stored, np.float32(1234.5).tobytes() in stored) == (False, False)
    assert fingerprints(dumpd.load(tmp_path))["w"].data


def test_attributes_are_plain_and_no_code_runs(tmp_path):
    class Touchy(int):
        def __int__(self):
            raise AssertionError

    class Scaled(Function):
        @property
        def derived(self):
            raise AssertionError

    kept = {"scale": 0.5, "window": None, "kind": "yarn", "sizes": (1, 2), "limit": float("inf")}
    vars(model := Scaled(lambda: X)).update(kept, _own=1, text="x" * 99, many=(0,) * 99, touchy=Touchy(1), tensor=X)
    (root,) = recorded(tmp_path, model).replicas[0].ranks[0].manifest.modules
    assert root.attributes == {**kept, "training": True, "sizes": [1, 2], "limit": "inf"}


def test_memory_that_is_freed_between_two_blocks_is_not_read():
    reader = blocks.blocks_of(weight := torch.ones(4096, 256), 256)
    next(reader)
    weight.untyped_storage().resize_(0)
    with pytest.raises(UncapturableError):
        next(reader)


@pytest.fixture
def slow_reading(monkeypatch):
    """Holds the background thread at its first matrix, until the event is set."""
    may_read, plain = threading.Event(), taking.figures_of

    def figures_of(tensor, scale):
        assert tensor.ndim < 2 or (threading.current_thread().name == "dumpd-weights" and may_read.wait(60))
        return plain(tensor, scale)

    monkeypatch.setattr(taking, "figures_of", figures_of)
    return may_read


def test_a_live_capture_reads_beside_the_model_and_drops_what_changed(controller, tmp_path, request):
    baseline = recorded(tmp_path, mlp(), X)
    may_read, job = request.getfixturevalue("slow_reading"), controller.attach(model := mlp())
    controller.client.step(2, job=job)
    with torch.no_grad():
        model(X)
        model[2].weight.data.copy_(torch.zeros(4, 8))
        model(X)
    may_read.set()
    judged = Judged(baseline, controller.finished(job))
    assert (judged.named("undecided"), judged.named("differs")) == (["2.weight"], [])
    wait_until(lambda: "dumpd-weights" not in [thread.name for thread in threading.enumerate()])


def test_a_rank_that_spools_delivers_them(controller, tmp_path, monkeypatch):
    monkeypatch.setenv("DUMPD_SPOOL", "1")
    monkeypatch.setenv("DUMPD_DIR", str(tmp_path / "own"))
    controller.client.step(1, job=(job := controller.attach(model := llama())), mode="stats")
    with torch.inference_mode():
        model(prompt())
    assert Judged(held(tmp_path, model), controller.finished(job)).all_agree


def test_a_live_capture_of_training_raises_no_alarm(controller, tmp_path):
    baseline, job = recorded(tmp_path, mlp(), X), controller.attach(model := mlp().train())
    model[0].bias.data += 1
    controller.client.step(1, job=job)
    model(X).sum().backward()
    assert len(Judged(baseline, controller.finished(job)).named("undecided")) == 4
