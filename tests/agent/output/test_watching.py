import math

import pytest
import torch

import dumpd
from dumpd.controller.captures.long_captures import totals_so_far
from tests.support.architectures import TEXTS
from tests.support.captures import during, recorded
from tests.support.models import Function, llama, mlp, prompt
from tests.support.processes import Ranks, wait_until

EVERYTHING = "nonfinite,min,max,mean,norm,zeros"


@pytest.fixture
def layers(pytestconfig):
    """Each layer gives a trigger the same chances of a false alarm again."""
    return 1 if pytestconfig.getoption("--short") else 4


def test_every_nth_step_shares_a_few_files(tmp_path):
    with torch.no_grad(), dumpd.record(tmp_path, model := mlp(), mode="stats", filter="step % 10 == 0"):
        for step in range(205):
            model(torch.full((4,), float(step)))
    capture = dumpd.load(tmp_path)
    assert (capture.problems, capture.steps) == ([], 205)
    assert [tags["step"] for tags in capture.tags("0.output")] == list(range(0, 205, 10))
    assert capture.stats("input.0", step=200).max == 200
    assert len(list(tmp_path.glob("*/*.safetensors"))) < 10


@pytest.mark.parametrize(
    ("when", "odd"), [("nan", math.nan), ("inf", math.inf), ("norm", 1e3), ("nonfinite", -math.inf)]
)
def test_a_trigger_saves_the_steps_that_led_to_it(tmp_path, when, odd):
    with dumpd.record(tmp_path, model := Function(lambda x: x + 0), trigger={"when": when, "keep": 3}):
        for step in range(40):
            model(torch.tensor([step, odd if step == 30 else 50.0]))
    capture = dumpd.load(tmp_path)
    saved = [capture.tensor("output", step=step)[0] for step in range(capture.steps)]
    assert (capture.problems, saved) == ([], [] if odd < 0 else [28, 29, 30])


@pytest.mark.parametrize("settings", [{"mode": "stats"}, {"trigger": "nonfinite,norm"}, {"mode": "stats", "ops": True}])
def test_watching_changes_no_result_and_draws_no_random_number(tmp_path, settings):
    def train(model):
        torch.manual_seed(0)
        (loss := torch.dropout(model(prompt())["logits"], 0.5, True).square().sum()).backward()
        return [loss, torch.rand(1), *(weight.grad for weight in model.parameters())]

    with dumpd.record(tmp_path, model := llama(), grads=True, params=True, **settings):
        watched = train(model)
    assert all(map(torch.equal, watched, train(llama())))


@pytest.mark.parametrize(("when", "odd"), [("max", 40.0), ("nan", math.nan), ("inf", [1.0, math.inf])])
def test_a_dumped_loss_sets_a_trigger_off(tmp_path, when, odd):
    with dumpd.record(tmp_path, trigger=when):
        for step in range(40):
            dumpd.dump("tokens seen", 10**9 * (step == 25))
            dumpd.dump("loss", odd if step == 30 else 3 - step / 50)
            dumpd.step()
    fired = dumpd.load(tmp_path).fired
    assert (fired.name, fired.watched_step) == ("loss", 30)


@pytest.mark.parametrize("when", ["min", "max", "norm"])
def test_a_tensor_that_grows_as_a_whole_sets_a_trigger_off(tmp_path, when):
    draws = torch.Generator().manual_seed(0)
    with dumpd.record(tmp_path, trigger=when):
        for step in range(40):
            dumpd.dump("x", torch.randn(64, generator=draws) * (1000 if step == 30 else 1))
            dumpd.step()
    assert dumpd.load(tmp_path).fired.watched_step == 30


def test_a_gradient_of_negative_inf_sets_a_trigger_off(tmp_path):
    with dumpd.record(tmp_path, model := Function(lambda x: -x.sqrt()), trigger="inf", grads=True):
        model(torch.zeros(2, requires_grad=True)).sum().backward()
    assert dumpd.load(tmp_path).fired.name == "input.0.grad"


def test_a_step_that_raises_is_still_saved(tmp_path):
    model = Function(lambda x: model.root(x).multinomial(1), root=Function(torch.sqrt))
    with pytest.raises(RuntimeError, match="probability"), dumpd.record(tmp_path, model, trigger="nan"):  # noqa: PT012
        for value in (3.0, 2.0, -1.0):
            model(torch.tensor([value]))
    capture = dumpd.load(tmp_path)
    assert (capture.fired.name, capture.tensor("input.0", step=2).item()) == ("root.output", -1)


def test_a_watch_that_could_not_read_a_tensor_does_not_pass_for_a_quiet_one(tmp_path):
    capture = recorded(tmp_path, Function(lambda x: x.to("meta")), torch.ones(2), settings={"trigger": "nan"})
    assert capture.status == "incomplete"
    assert "missed 1 tensor. The first reason was that a tensor on the meta device" in capture.problems[0]


def test_a_full_ring_keeps_the_newest_values_and_says_what_it_shed(tmp_path, monkeypatch):
    def run(model):
        for step in range(10):
            model(torch.full((2**16,), 7.5 - step))

    monkeypatch.setenv("DUMPD_QUEUE_BYTES", "1200KiB")
    capture = during(tmp_path, Function(torch.sqrt), run, trigger="nan")
    assert (capture.status, "ring had no room" in capture.problems[0]) == ("incomplete", True)
    assert capture.tensor("input.0", step=3)[0] == -0.5


@pytest.mark.models
def test_no_statistic_fires_on_a_healthy_server(tmp_path, layers):
    def serve(model):
        torch.manual_seed(0)
        for length in torch.randint(1, 60, (30,)).tolist():
            ids, cache = torch.randint(256, (1, length)), {}
            for _ in range(int(torch.randint(1, 30, ()))):
                result = model(ids, **cache)
                ids = result.logits[:, -1].softmax(-1).multinomial(1)
                cache = {key: result[key] for key in result if key != "logits"}

    model = llama("transformers", attention="eager", layers=layers)
    assert during(tmp_path, model, serve, mode="stats", trigger=EVERYTHING).fired is None


@pytest.mark.models
def test_healthy_training_fires_nothing_until_its_gradients_explode(tmp_path, layers):
    model, text = llama(layers=layers).train(), torch.tensor(list(" ".join(TEXTS).encode()))
    optimizer, _ = torch.optim.AdamW(model.parameters(), 1e-3), torch.manual_seed(0)
    with dumpd.record(tmp_path, model, mode="stats", grads=True, params=True, trigger=EVERYTHING):
        for step in range(70):
            ids = torch.stack([text[start : start + 33] for start in torch.randint(len(text) - 33, (4,))])
            loss = torch.nn.functional.cross_entropy(model(ids[:, :-1])["logits"].mT, ids[:, 1:])
            optimizer.zero_grad()
            (loss * (10 if step == 65 else 1)).backward()
            optimizer.step()
    fired = dumpd.load(tmp_path).fired
    assert (fired.watched_step, fired.name) == (65, "output.logits.grad")


def test_a_short_prompt_is_not_held_against_decoded_tokens(tmp_path):
    shapes = [(1, 16)] * 30 + [(4, 4)]
    model = Function(lambda x: x.softmax(-1))
    assert not during(tmp_path, model, lambda _: [model(torch.ones(each)) for each in shapes], trigger="norm").fired


def test_a_long_capture_is_totalled_as_its_journal_grows(tmp_path):
    def run(model):
        for _ in range(6):
            model(torch.ones(4))

    journal = next((capture := during(tmp_path, mlp(), run, mode="stats")).path.glob("*/journal.jsonl"))
    whole, size = journal.read_bytes(), sum(file.stat().st_size for file in capture.path.glob("*/*.safetensors"))
    for end in (len(whole) // 3, len(whole) // 2, None):
        journal.write_bytes(whole[:end])
        (totals,) = totals_so_far(capture.path, 0)
    assert (totals.steps, totals.tensors, totals.bytes, totals.dropped) == (6, 48, size, 0)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"trigger": "nna"}, "Give"),
        ({"trigger": {"kep": 1}}, "'keep'"),
        ({"grads": True, "request_id": "a"}, "to null"),
    ],
)
def test_bad_settings_say_what_to_change(tmp_path, settings, advice):
    with pytest.raises(dumpd.DumpdError, match=advice):
        recorded(tmp_path, mlp(), settings=settings)


@pytest.mark.models
def test_a_nan_on_one_live_rank_makes_all_save_the_same_steps(controller, tmp_path):
    with Ranks(3, tmp_path) as ranks:
        ranks.call("build_counter")
        job = ranks.attach(controller)
        ranks.call("spin")
        controller.client.enable(job=job, trigger="nan", ops=True)
        began = controller.job(job).ranks[0].step
        wait_until(lambda: controller.job(job).ranks[0].step > began + 10)
        ranks.call("plant_nan", only=[1])
        capture = controller.finished(job)
        assert (capture.problems, capture.fired.rank, capture.fired.step) == ([], 1, 3)
        seen = {tuple(int(capture.tensor("input.0", step=s, rank=rank)[0]) for s in range(4)) for rank in range(3)}
        assert len(seen) == 1
        assert not capture.tensor("op.c10d.allreduce_.input", step=3, rank=0).isnan().any()
        assert capture.tensor("op.c10d.allreduce_.output", step=3, rank=0).isnan().any()
