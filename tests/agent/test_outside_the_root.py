"""Work that a live server does before and after the root's forward pass."""

import time

import torch

import dumpd
from dumpd.agent.recorders import QUIET_SECONDS
from tests.support.captures import compared, recorded
from tests.support.models import Function, mlp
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
