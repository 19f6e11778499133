"""Work that a live server does before and after the root's forward pass."""

import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import dumpd
from dumpd.agent.session.step_counter import QUIET_SECONDS
from dumpd.agent.session.tracker import trackers_of
from tests.support.captures import compared, during, recorded
from tests.support.models import Function, llama, mlp, prompt
from tests.support.processes import wait_until


def rest():
    began = time.monotonic()
    wait_until(lambda: time.monotonic() - began > QUIET_SECONDS * 1.5)


def test_a_slow_head_and_a_slow_dump_keep_the_last_step_open(controller):
    job = controller.attach(model := Function(lambda x: x, head=Function(lambda x: rest() or x * 2)))
    controller.client.step(job=job)
    model.head(model(torch.ones(1)))
    dumpd.dump("sampled", lambda: rest() or 7)

    capture = controller.finished(job)
    assert (capture.status, capture.tensor("head.output").item(), capture.tensor("sampled")) == ("complete", 2, 7)


def test_an_encoder_that_wakes_an_idle_server_belongs_to_the_first_step(controller):
    job = controller.attach(model := Function(lambda x: x, encoder=mlp()))
    controller.client.step(job=job)
    model(torch.ones(4))
    controller.client.step(job=job)
    dumpd.dump("request", "abc")
    rest()
    model(encoded := model.encoder(torch.ones(4)))

    capture = controller.finished(job)
    assert (capture.status, capture.steps, capture.tensor("request")) == ("complete", 1, "abc")
    assert torch.equal(capture.tensor("encoder.output"), encoded)


def test_another_prompt_to_an_encoder_is_a_different_input(tmp_path):
    model = Function(lambda x: x, encoder=mlp())
    for value in (0, 1):
        with dumpd.record(tmp_path / str(value), model):
            model(model.encoder(torch.full((4,), float(value))))
    assert compared(dumpd.load(tmp_path / "0"), dumpd.load(tmp_path / "1")).cause.kind == "different_inputs"


def test_a_report_names_selected_modules_that_never_ran(tmp_path):
    bypassed = Function(torch.sin)
    capture = recorded(tmp_path, Function(bypassed.forward, bypassed=bypassed), torch.ones(1))
    assert compared(capture, capture).notes[-1] == "Neither capture saw 1 selected module run: bypassed."


def test_an_empty_manual_step_does_not_cost_the_next_request(controller):
    job = controller.attach(model := mlp(), auto_step=False)
    dumpd.step()
    controller.client.step(job=job)
    model(torch.ones(4))
    dumpd.step()
    assert controller.finished(job).status == "complete"


def test_a_manual_step_that_disable_cuts_off_says_so(controller):
    job = controller.attach(model := mlp(), auto_step=False)
    with controller.client.capture(job=job) as capture:
        model(torch.ones(4))
    assert capture.problems == ["rank 0: step 0: the capture ended in the middle of it."]


@pytest.mark.parametrize("what", ["the dump 'sampled'", "a call of head", "the optimizer's step", "a backward pass"])
def test_what_comes_after_the_last_step_has_closed_is_counted(controller, monkeypatch, what):
    monkeypatch.setattr("dumpd.agent.sources.training.source.BACKWARD_SECONDS", QUIET_SECONDS)
    monkeypatch.setattr("dumpd.agent.sources.training.source._FIRST_OPTIMIZER_SECONDS", QUIET_SECONDS)
    model = Function(lambda x: model.body(x), body=nn.Linear(4, 4), head=nn.Linear(4, 4))
    job, optimizer = controller.attach(model), torch.optim.SGD(model.parameters())
    controller.client.step(job=job, params=True)
    result = model(torch.ones(4))
    if what != "a backward pass":
        result.sum().backward()
    assert controller.finished(job).status == "complete"

    {
        "the dump 'sampled'": lambda: dumpd.dump("sampled", result),
        "a call of head": lambda: model.head(result),
        "the optimizer's step": optimizer.step,
        "a backward pass": lambda: result.sum().backward(),
    }[what]()
    (problem,) = wait_until(lambda: controller.finished(job).problems)
    assert f"{what} came after its step had been closed" in problem


def test_a_dump_that_comes_hours_late_is_counted(controller, monkeypatch):
    job = controller.attach(model := mlp())
    controller.client.step(job=job)
    model(torch.ones(4))
    assert controller.finished(job).status == "complete"

    monkeypatch.setattr("dumpd.agent.session.captures.time", SimpleNamespace(monotonic=lambda: time.monotonic() + 1e5))
    trackers_of(model)[0].captures.tick()
    dumpd.dump("sampled", 1)
    assert "the dump 'sampled' came after" in wait_until(lambda: controller.finished(job).problems)[0]


def test_the_next_capture_waits_for_a_dump_that_the_last_one_lost(controller):
    job = controller.attach(model := mlp())
    controller.client.step(job=job)
    model(torch.ones(4))
    controller.finished(job)
    rest()
    dumpd.dump("sampled", 1)

    controller.client.step(job=job)
    model(torch.ones(4))
    rest()
    dumpd.dump("sampled", 2)
    assert controller.finished(job).tensor("sampled") == 2


def test_the_next_requests_own_work_is_no_loss(controller):
    job = controller.attach(model := Function(abs, encoder=nn.Identity()))
    controller.client.step(job=job, filter='name != "unwanted"')
    for _ in range(2):
        dumpd.dump("prompt", "hello")
        dumpd.dump("answer", model(model.encoder(torch.ones(1))))
        first = controller.finished(job)
        dumpd.dump("unwanted", 1)
    controller.client.step(job=job)  # The rank has answered, so the controller has heard all that came before.
    assert dumpd.load(first.path).problems == []


class Adapted(nn.Module):
    """As PEFT's two wrappers are: `generate` goes past their `forward`."""

    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, input_ids, **options):
        return self.inner.forward(input_ids, **options)

    def generate(self, *args, **kwargs):
        return self.inner.generate(*args, **kwargs)


class WithValueHead(Adapted):
    def __init__(self, model):
        super().__init__(model)
        self.value = nn.Linear(96, 1)


@pytest.mark.parametrize("wrap", [lambda model: Adapted(Adapted(model)), WithValueHead, nn.DataParallel])
def test_a_wrapper_that_generate_goes_past_still_has_steps_with_tokens(controller, tmp_path, wrap):
    def generate(_):
        return bare.generate(prompt(5), max_new_tokens=3, do_sample=False)

    wrapper = wrap(bare := llama("transformers"))
    tokens = generate(bare)[0].tolist()
    offline, job = during(tmp_path, wrapper, generate), controller.attach(wrapper)
    controller.client.step(3, job=job)
    generate(bare)

    for capture in (offline, controller.finished(job)):
        steps = [capture.tensor("input.input_ids", step=step)[0].tolist() for step in range(capture.steps)]
        assert (steps, capture.problems) == ([tokens[:5], tokens[5:6], tokens[6:7]], [])
    assert compared(offline, capture).verdict == "match"
    assert recorded(tmp_path, wrapper, prompt()).steps == 1


def test_a_generating_wrapper_with_a_soft_prompt_still_has_steps(tmp_path):
    class Prompted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.soft = torch.nn.Parameter(torch.ones(4))
            self.inner = torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.Linear(4, 4))

        def generate(self, ids):
            for _ in range(3):
                ids = (self.inner(ids) + self.soft).argmax(-1)

    capture = during(tmp_path, Prompted(), lambda model: model.generate(torch.tensor([1, 2])))
    assert (capture.steps, capture.tensor("input.0", step=0).tolist()) == (3, [1, 2])


def language_model():
    return nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4))


def decode(step, ids):
    for _ in range(3):
        ids = step(ids).argmax(-1)


class Critic(nn.Module):
    def __init__(self, **others):
        super().__init__()
        self.policy = language_model()
        for name, child in others.items():
            self.add_module(name, child)

    def forward(self, ids):
        return self.policy(ids)


class GeneratingCritic(Critic):
    def generate(self, ids):
        for _ in range(3):
            ids = self.policy(ids).argmax(-1)


@pytest.mark.parametrize(
    ("wrapper", "generate"),
    [
        (lambda: GeneratingCritic(value=nn.Linear(4, 1)), GeneratingCritic.generate),
        (lambda: GeneratingCritic(value=mlp(), reference=language_model()), GeneratingCritic.generate),
        (lambda: Critic(value=nn.Linear(4, 1)), lambda model, ids: decode(model.policy, ids)),
        (lambda: Critic(value=mlp()), lambda model, ids: decode(model.policy, ids)),
    ],
    ids=["a head", "a second model", "an outer loop", "an outer loop and a deep head"],
)
def test_a_model_without_generate_beside_a_value_head_still_has_steps(controller, tmp_path, wrapper, generate):
    model, ids = wrapper(), torch.tensor([1, 2])
    offline, job = during(tmp_path, model, lambda _: generate(model, ids)), controller.attach(model)
    controller.client.step(3, job=job)
    generate(model, ids)
    for capture in (offline, controller.finished(job)):
        assert (capture.steps, capture.tensor("input.0", step=0).tolist()) == (3, [1, 2])
    assert recorded(tmp_path, model, ids).steps == 1


class Distilled(nn.Module):
    """It has no `forward`, as a training framework's module may not."""

    def __init__(self, make):
        super().__init__()
        self.teacher, self.policy = make(), make()


def headless():
    return nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 2))


def tempered():
    wrapper = Critic()
    wrapper.temperature = nn.Parameter(torch.ones(1))
    return wrapper


@pytest.mark.parametrize(
    "wrapper",
    [lambda: Critic(reference=language_model()), lambda: Distilled(headless), tempered],
    ids=["two language models", "no forward", "a parameter of its own"],
)
def test_any_model_that_runs_in_its_wrappers_place_has_steps(tmp_path, wrapper):
    capture = during(tmp_path, wrapper(), lambda model: decode(model.policy, torch.tensor([1, 2])))
    assert (capture.steps, capture.tensor("input.0", step=0).tolist()) == (3, [1, 2])


def test_each_of_two_generating_models_has_steps(tmp_path):
    wrapper = Distilled(GeneratingCritic)
    capture = during(tmp_path, wrapper, lambda _: [each.generate(torch.tensor([1])) for each in wrapper.children()])
    assert capture.steps == 6


def test_an_encoder_that_reads_tokens_takes_no_step(tmp_path):
    wrapper = Function(abs, encoder=headless(), decoder=headless())
    assert during(tmp_path, wrapper, lambda model: model(model.encoder(torch.tensor([1])))).steps == 1


@pytest.mark.parametrize("kind", ["built-in", "transformers"])
def test_a_language_model_with_its_own_head_is_no_wrapper(controller, kind):
    controller.attach(model := llama(kind))
    assert [name for name, module in model.named_modules() if "forward" in vars(module)] == [""]
