"""The weights that a capture's last update leaves are stored, and compared."""

import pytest
import torch
from torch import nn

import dumpd
from tests.support.captures import compared, new_folder

BATCH = torch.arange(32.0).view(4, 8).sin()


def trainer(by_hand=False):
    torch.manual_seed(0)
    model = nn.Linear(8, 8)
    optimizer = torch.optim.AdamW(model.parameters())

    def train(rate):
        model(BATCH).square().mean().backward()
        if by_hand:
            model.weight.data -= rate * model.weight.grad
        else:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
        model.zero_grad()

    return model, train


def trained(parent, rates, by_hand=False, **settings):
    model, train = trainer(by_hand)
    with dumpd.record(folder := new_folder(parent), model, params=True, **settings):
        for rate in rates:
            train(rate)
    return dumpd.load(folder)


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("settings", [{}, {"grads": True, "steps": 2}, {"mode": "stats"}])
def test_a_wrong_last_update_is_found(tmp_path, by_hand, settings):
    later = [0.5] * ("steps" in settings)
    baseline, same, wrong = (trained(tmp_path, [0.01, rate, *later], by_hand, **settings) for rate in (0.01, 0.01, 1))
    assert (baseline.steps, baseline.problems, compared(baseline, same).verdict) == (2, [], "match")
    report = compared(baseline, wrong)
    assert (report.verdict, report.cause.step) == ("diverged", 2)


def test_runs_of_different_lengths_do_not_differ_by_their_last_weights(tmp_path):
    assert compared(trained(tmp_path, [0.01]), trained(tmp_path, [0.01] * 2)).verdict == "incomplete"


@pytest.mark.parametrize("ending", ["idle", "the next step", "disabled within the next step"])
def test_a_live_capture_has_them_in_the_step_after_its_last(controller, ending):
    model, train = trainer()
    job = controller.attach(model)
    controller.client.configure(job=job, enable=True, params=True, steps=None if "disabled" in ending else 1)
    train(0.1)
    updated = model.weight.detach().clone()
    if ending == "the next step":
        train(0.1)
    elif ending != "idle":
        loss = model(BATCH).sum()
        controller.client.disable(job=job)
        loss.backward()

    capture = controller.finished(job)
    assert (capture.steps, capture.problems) == (1, [])
    assert capture.tensor("weight", step=1).equal(updated)
    assert not capture.tensor("weight").equal(updated)
