"""A rank dies, freezes, comes late, forks or is cut off. The servers check every output that they serve."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import dumpd
from dumpd_client import ConflictError, ControllerError
from tests.support.cable import Cable
from tests.support.processes import Controller, freeze, new_job, wait_until
from tests.support.servers import inputs, serve, wait_for_steps

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module")
def controller(tmp_path_factory):
    with Controller(tmp_path_factory.mktemp("impatient"), "--rank-timeout", "2") as running:
        yield running


def has_ended(folder, rank):
    return '"type":"end"' in (folder / f"a.rank{rank}" / "journal.jsonl").read_text()


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "terminated"])
def test_a_rank_that_dies_and_restarts_keeps_its_steps_and_does_not_resume(controller, servers, ending):
    job, (survivor, victim) = servers.replica(controller)
    controller.client.step(10, job=job)
    serve([survivor, victim], 1, 2)
    wait_for_steps(controller.folder / job / "c1", 2, ranks=2)
    victim.signal(ending)
    assert victim.process.wait() == -ending
    (successor,) = servers.take(1)
    successor.join(controller.address, job, 1, 2)
    serve([successor], 8, 9)

    capture = controller.finished(job)
    assert [inputs(capture, rank) for rank in (0, 1)] == [[1, 2], [1, 2]]
    assert any(problem.startswith("rank 1: did not finish") for problem in capture.problems)
    wait_until(lambda: controller.live_ranks(job) == 2)
    controller.client.step(job=job)
    serve([survivor, successor], 3)
    assert controller.finished(job).status == "complete"


def test_a_server_that_exits_on_sigterm_writes_its_last_step_and_says_what_is_missing(controller, servers):
    job, (server,) = servers.replica(controller, size=1)
    server.call("exit_on_sigterm")
    controller.client.step(10, job=job)
    serve([server], 1, 2)
    server.signal(signal.SIGTERM)

    assert server.process.wait() == 0
    capture = controller.finished(job)
    assert inputs(capture) == [1, 2]
    assert capture.problems == ["rank 0: stopped after 2 of 10 steps: its process ended or dumpd was detached."]


def test_a_frozen_rank_is_named_and_no_rank_of_its_replica_captures(controller, servers):
    job, (running, frozen) = servers.replica(controller)
    hooks = running.call("footprint")["hooks"]
    freeze(frozen.process.pid)
    with pytest.raises(ControllerError, match=r"rank 1 of (replica a|2)"):
        controller.client.enable(job=job)
    frozen.signal(signal.SIGCONT)
    serve([running, frozen], 1)

    assert controller.client.captures(job=job) == []
    assert [rank.call("footprint")["hooks"] for rank in (running, frozen)] == [hooks, hooks]


@pytest.mark.parametrize("command", ["disable", "reset"])
def test_stopping_reaches_the_others_while_an_earlier_command_waits_for_a_frozen_rank(own_controller, servers, command):
    job, ranks = servers.replica(own_controller)
    folder, client = own_controller.folder / job / "c1", own_controller.client
    client.enable()
    serve(ranks, 1)
    wait_for_steps(folder, 1, ranks=2)
    freeze(ranks[1].process.pid)
    with ThreadPoolExecutor(2) as pool:
        earlier = pool.submit(client.configure, job=job, filter="layer_id == 0")
        stopping = pool.submit(getattr(client, command), job=job)
        wait_until(lambda: has_ended(folder, 0))
        assert earlier.exception() is None or "rank 1" in str(earlier.exception())
        with pytest.raises(ControllerError, match="No answer came from rank 1 of replica a") as refusal:
            stopping.result()

    assert (refusal.value.status, own_controller.job(job).enabled) == (504, False)
    ranks[1].signal(signal.SIGCONT)
    wait_until(lambda: has_ended(folder, 1))
    assert (dumpd.load(folder).problems, inputs(dumpd.load(folder), rank=1)) == ([], [1])


def test_a_rank_that_freezes_for_long_ends_the_capture_which_says_so(controller, servers):
    job, ranks = servers.replica(controller)
    controller.client.step(5, job=job)
    serve(ranks, 1, 2)
    freeze(ranks[1].process.pid)
    controller.finished(job)
    assert f"replica a, rank 1 went away during {job}/c1." in controller.job(job).warnings
    ranks[1].signal(signal.SIGCONT)
    wait_until(lambda: controller.live_ranks(job) == 2)

    capture = controller.finished(job)
    assert (inputs(capture, rank=1), capture.stop_reason) == ([1, 2], "failed")
    assert [problem.partition(": the")[0] for problem in capture.problems] == ["ranks 0, 1: was stopped by a fault"]


def test_a_late_rank_is_waited_for_and_a_late_replica_joins_no_running_capture(controller, servers):
    job, (first, second, other) = new_job(), servers.take(3)
    first.join(controller.address, job, 0, 2)
    wait_until(lambda: controller.live_ranks(job))
    with pytest.raises(ConflictError, match="rank 1 of 2 is not attached"):
        controller.client.enable(job=job)

    second.join(controller.address, job, 1, 2)
    wait_until(lambda: controller.live_ranks(job) == 2)
    with controller.client.capture(job=job) as info:
        other.join(controller.address, job, DUMPD_REPLICA="b")
        wait_until(lambda: controller.live_ranks(job) == 3)
        serve([first, second, other], 1)
    assert (info.status, [replica.name for replica in controller.finished(job).replicas]) == ("complete", ["a"])


def test_a_replica_that_gets_no_request_does_not_keep_a_counted_capture_open(controller, servers):
    job, (busy,) = servers.replica(controller, size=1)
    servers.take(1)[0].join(controller.address, job, DUMPD_REPLICA="b")
    wait_until(lambda: controller.live_ranks(job) == 2)
    controller.client.step(2, job=job)
    serve([busy], 1, 2)

    assert (controller.finished(job).status, inputs(controller.finished(job))) == ("complete", [1, 2])
    assert controller.job(job).warnings == [f"replica b got no request during {job}/c1."]


@pytest.mark.parametrize("spools", ["false", "true"])
def test_a_fork_in_the_middle_of_a_capture_leaves_it_to_the_parent(controller, servers, tmp_path, spools):
    job, (server,) = servers.replica(controller, size=1, DUMPD_SPOOL=spools, DUMPD_DIR=tmp_path)
    controller.client.step(3, job=job)
    serve([server], 1)
    assert [server.call("fork", values=values) for values in ([], [8, 9])] == [7, 7]
    serve([server], 2, 3)

    capture = controller.finished(job)
    assert (capture.problems, inputs(capture)) == ([], [1, 2, 3])


def test_a_cut_link_is_named_and_the_disable_arrives_once_it_is_mended(controller, servers):
    with Cable(controller.address) as cable:
        job, (near, far) = new_job(), servers.take(2)
        near.join(controller.address, job, 0, 2)
        far.join(cable.address, job, 1, 2)
        wait_until(lambda: controller.live_ranks(job) == 2)
        controller.client.enable(job=job)
        cable.is_cut = True
        serve([near, far], 1, 2)
        with pytest.raises(ControllerError, match="No answer came from rank 1"):
            controller.client.disable(job=job)
        assert "rank 1: did not finish" in controller.finished(job).problems[0]

        cable.is_cut = False
        wait_until(lambda: controller.live_ranks(job) == 2)
        capture = controller.finished(job)
    assert (capture.problems, inputs(capture, rank=1)) == ([], [1, 2])
