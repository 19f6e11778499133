"""What comes with /step or `client.capture` holds for that capture, and what comes with /configure lasts."""

import pytest
import torch

from tests.support.models import mlp
from tests.support.processes import run_dumpd, wait_until

NARROW, WIDER = "layer_id == 0", "layer_id < 2"


def with_step(controller, job, model):
    controller.client.step(job=job, filter=NARROW, mode="stats")
    model(torch.ones(4))


def with_the_command(controller, job, model):
    assert not run_dumpd("step", "--job", job, "--filter", NARROW, "--mode", "stats", "--url", controller.url).stderr
    model(torch.ones(4))


def with_a_block(controller, job, model):
    with controller.client.capture(job=job, filter=NARROW, mode="stats"):
        model(torch.ones(4))


def cut_short(controller, job, model):
    controller.client.step(5, job=job, filter=NARROW, mode="stats")
    model(torch.ones(4))


def kept(controller, capture):
    settings = controller.client.get_capture(capture, wait=60).settings
    return settings.get("filter", ""), settings.get("mode", "tensors")


@pytest.mark.parametrize("first", [with_step, with_the_command, with_a_block, cut_short])
def test_the_next_capture_has_the_configured_settings(controller, first):
    job = controller.attach(model := mlp())
    controller.client.configure(job=job, filter=WIDER)
    first(controller, job, model)
    controller.client.step(job=job)
    model(torch.ones(4))
    assert [kept(controller, f"{job}/c{n}") for n in (1, 2)] == [(NARROW, "stats"), (WIDER, "tensors")]
    assert controller.job(job).settings["filter"] == WIDER


@pytest.mark.parametrize(
    ("route", "body", "capture", "then"),
    [
        ("/configure", {"enable": True}, "c2", ""),
        ("/configure", {"max_seconds": 50}, "c2", ""),
        ("/configure", {"filter": NARROW}, "c1", NARROW),
        ("/dumper/configure", {"enable": True}, "c2", ""),
        ("/dumper/configure", {"filter": WIDER}, "c2", WIDER),
    ],
)
def test_a_command_during_such_a_capture_keeps_only_what_it_gives(controller, route, body, capture, then):
    job = controller.attach(model := mlp())
    with controller.client.capture(job=job, filter=NARROW, mode="stats"):
        model(torch.ones(4))
        controller.http.post(route, json={"job": job, **body}).raise_for_status()
        assert controller.job(job).capture == f"{job}/{capture}"
    controller.client.disable(job=job)
    settings = controller.job(job).settings
    assert (settings["filter"], settings["mode"]) == (then, "tensors")


def test_they_end_with_their_capture_across_a_restart(own_controller):
    job = own_controller.attach(model := mlp())
    own_controller.client.step(filter=NARROW)
    own_controller.kill()
    own_controller.start()
    assert own_controller.job(job).settings["filter"] == NARROW
    model(torch.ones(4))
    wait_until(lambda: not own_controller.job(job).enabled)
    assert own_controller.job(job).settings["filter"] == ""


def fire(controller, job, model):
    model(torch.full((4,), torch.nan))
    assert controller.finished(job).fired


def disable(controller, job, model):
    controller.client.disable(job=job)


@pytest.mark.parametrize("end", [fire, disable])
def test_steps_are_saved_after_a_watch_and_enabling_catches_another(controller, end):
    job = controller.attach(model := mlp())
    controller.client.enable(job=job, trigger="nan")
    end(controller, job, model)
    for capture in (with_step, with_a_block):
        capture(controller, job, model)
        assert (controller.finished(job).steps, controller.job(job).warnings) == (1, [])
    controller.client.enable(job=job)
    assert "trigger of an earlier command" in controller.job(job).warnings[0]
    fire(controller, job, model)


@pytest.mark.parametrize("command", ["configure", "enable"])
def test_a_step_watches_with_a_trigger_that_was_configured_or_still_watches(controller, command):
    job = controller.attach(model := mlp())
    controller.client.enable(job=job, trigger="nan")
    fire(controller, job, model)
    getattr(controller.client, command)(job=job, trigger="nan")
    controller.client.step(5, job=job)
    assert len(controller.job(job).warnings) == (command == "enable")
    fire(controller, job, model)
