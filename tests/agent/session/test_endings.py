"""A capture says how it ended, and how many of the steps that were asked for it has."""

import pytest
import torch

import dumpd
from tests.support.models import mlp
from tests.support.processes import run_dumpd


@pytest.mark.parametrize(
    ("command", "reason", "words"),
    [("step", "replaced", "a second command began another capture"), ("disable", "disabled", "it was disabled")],
)
def test_a_capture_that_a_second_command_cuts_short(controller, command, reason, words):
    job = controller.attach(model := mlp())
    controller.client.step(5, job=job, name="cut")
    for _ in range(2):
        model(torch.ones(4))
    getattr(controller.client, command)(job=job)

    for found in (controller.finished(f"{job}/cut"), controller.client.get_capture(f"{job}/cut")):
        assert (found.status, found.steps, found.steps_asked, found.stop_reason) == ("incomplete", 2, 5, reason)
        assert found.ending == f"It ended after 2 of 5 steps, because {words}."


def test_a_trigger_that_never_fired(tmp_path):
    with dumpd.record(tmp_path, model := mlp(), trigger="nan", steps=5):
        for _ in range(3):
            model(torch.ones(4))

    ending = "It ended after 3 of 5 steps, because its block ended. Its trigger never fired, so no step was saved."
    assert dumpd.load(tmp_path).ending == ending
    assert ending in run_dumpd("show", tmp_path).stdout
    assert "closed, never fired" in run_dumpd("ls", tmp_path, COLUMNS="300").stdout


def test_a_capture_that_has_all_its_steps(controller):
    job = controller.attach(model := mlp())
    controller.client.step(job=job)
    assert controller.client.get_capture(job).stop_reason is None
    model(torch.ones(4))
    capture = controller.finished(job)
    assert (capture.status, capture.steps_asked, capture.stop_reason) == ("complete", 1, "steps")
