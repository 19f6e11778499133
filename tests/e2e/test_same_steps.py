"""Arm-then-seal, on ranks that never stop stepping."""

import signal

import pytest

from dumpd_client import ConflictError, ControllerError
from tests.support.processes import Ranks, freeze, wait_until


@pytest.fixture
def ranks(tmp_path):
    with Ranks(3, tmp_path) as running:
        running.call("build_counter")
        yield running


def steps_by_rank(capture):
    return [
        [int(capture.tensor("input.0", step=step, rank=rank)[0]) for step in range(capture.steps)] for rank in range(3)
    ]


def test_ranks_cover_the_same_steps_in_every_capture(controller, ranks, pytestconfig):
    job = ranks.attach(controller)
    ranks.call("spin")
    for number in range(16 if pytestconfig.getoption("--short") else 100):
        if number % 2:
            controller.client.step(5, job=job)
        else:
            controller.client.enable(job=job)
            journals = controller.folder / controller.job(job).capture
            wait_until(lambda journals=journals: len(list(journals.glob("*/step000001.*"))) == 3)
            controller.client.disable(job=job)
        capture = controller.finished(controller.job(job).capture)
        first, *others = steps_by_rank(capture)

        assert capture.problems == []
        assert others == [first, first]
        assert first == list(range(first[0], first[0] + (5 if number % 2 else len(first))))
    ranks.call("stop_spinning")
    ranks.call("detach")


def test_a_frozen_rank_and_a_killed_one_are_named(own_controller, ranks):
    job = ranks.attach(own_controller)
    freeze(ranks.processes[1].pid)
    with pytest.raises(ControllerError, match="rank 1 of") as refusal:
        own_controller.client.enable()
    assert refusal.value.status in (409, 504)
    assert own_controller.client.captures() == []

    ranks.processes[1].send_signal(signal.SIGCONT)
    wait_until(lambda: own_controller.live_ranks(job) == 3)
    own_controller.client.enable()
    ranks.processes[2].kill()
    assert any("rank 2" in problem for problem in own_controller.finished(job).problems)
    assert [rank.alive for rank in own_controller.job(job).ranks] == [True, True, False]
    with pytest.raises(ConflictError, match="rank 2 of 3 is not attached"):
        own_controller.client.enable()
