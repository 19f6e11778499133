"""The controller dies, forgets, or loses its answer. The servers check every output that they serve."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import dumpd
from dumpd.protocol.messages import REDIAL_SECONDS
from dumpd_client import ConflictError, DumpClient, InvalidRequestError
from tests.support.cable import Cable
from tests.support.models import mlp
from tests.support.processes import freeze, has_ended, wait_until
from tests.support.servers import inputs, serve

pytestmark = pytest.mark.faults


def test_with_the_controller_killed_each_rank_stops_at_its_own_limit(own_controller, servers):
    job, ranks = servers.replica(own_controller)
    own_controller.client.enable(max_seconds=1.5)
    serve(ranks, 1, 2)
    own_controller.kill()
    folder = own_controller.folder / job / "c1"
    wait_until(lambda: dumpd.load(folder).status == "complete")
    serve(ranks, 3)

    own_controller.start()
    wait_until(lambda: own_controller.live_ranks(job) == 2 and not own_controller.job(job).enabled)
    assert [inputs(own_controller.finished(job), rank) for rank in (0, 1)] == [[1, 2], [1, 2]]


@pytest.mark.parametrize("loss", [shutil.rmtree, lambda state: (state / "state.db").write_bytes(b"junk" * 2000)])
def test_a_lost_database_ends_the_capture_which_says_so_and_keeps_its_pin(own_controller, servers, loss):
    job, ranks = servers.replica(own_controller)
    own_controller.client.step(5)
    own_controller.client.pin(job)
    serve(ranks, 1, 2)
    own_controller.kill()
    (own_controller.folder / ".dumpd" / "state.db-wal").unlink()
    loss(own_controller.folder / ".dumpd")
    own_controller.start()
    wait_until(lambda: own_controller.live_ranks(job) == 2)

    capture = own_controller.finished(job)
    assert inputs(capture, rank=1) == [1, 2]
    assert capture.problems[0].startswith("ranks 0, 1: was stopped by a fault")
    assert own_controller.client.get_capture(job).pinned
    own_controller.client.step()
    serve(ranks, 3)
    assert inputs(own_controller.finished(f"{job}/c2")) == [3]


def test_a_frozen_controller_blames_no_rank_when_it_wakes(own_controller, servers):
    job, ranks = servers.replica(own_controller)
    own_controller.client.step(2)
    freeze(own_controller.process.pid)
    serve(ranks, 1)
    with pytest.raises(TimeoutError):  # This outlasts --rank-timeout, and the time that a rank gets to come back.
        DumpClient(own_controller.url, timeout=3.5).health()
    own_controller.process.send_signal(signal.SIGCONT)
    assert own_controller.live_ranks(job) == 2
    serve(ranks, 2)
    assert (own_controller.finished(job).problems, own_controller.job(job).warnings) == ([], [])


def test_a_controller_that_was_frozen_until_its_ranks_dialled_again_knows_each_once(own_controller, servers):
    job, ranks = servers.replica(own_controller)
    own_controller.client.step(2)
    freeze(own_controller.process.pid)
    serve(ranks, 1)
    with pytest.raises(TimeoutError):
        DumpClient(own_controller.url, timeout=2 * REDIAL_SECONDS + 2).health()
    own_controller.process.send_signal(signal.SIGCONT)
    serve(ranks, 2)

    assert own_controller.finished(job).problems == []
    assert own_controller.client.diagnose(job=job).jobs[0].verdict == "healthy"
    state = own_controller.job(job)
    assert ([rank.alive for rank in state.ranks], state.warnings) == ([True, True], [])


def test_a_rank_that_is_replaced_before_it_is_missed_leaves_no_twin(own_controller, servers):
    job, (first,) = servers.replica(own_controller, size=1)
    (second,) = servers.take(1)
    second.join(own_controller.address, job)
    wait_until(lambda: own_controller.live_ranks(job) == 2)
    first.kill()
    wait_until(lambda: [rank.alive for rank in own_controller.job(job).ranks] == [True], timeout=20)


def test_a_request_whose_answer_is_lost_starts_one_capture(own_controller, servers):
    job, ranks = servers.replica(own_controller, size=1)
    lost = []

    def lose_the_first(answer):
        if lost:
            return answer
        serve(ranks, 1)
        lost.append(own_controller.finished(job))

    with Cable(own_controller.url) as cable, DumpClient(cable.address) as client:
        cable.on_answer = lose_the_first
        assert client.step(job=job).jobs[0].capture == f"{job}/c1"
    assert cable.sent.count(b"POST /step") == 2
    assert [(each.id, each.status) for each in own_controller.client.captures()] == [(f"{job}/c1", "complete")]


def test_a_retry_is_known_after_a_restart_and_while_the_first_try_runs(own_controller, servers):
    job, ranks = servers.replica(own_controller, size=1)
    ranks[0].call("spin")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: own_controller.client.step(idempotency_key="once"), range(4)))
    own_controller.finished(job)
    own_controller.kill()
    own_controller.start()

    own_controller.client.step(idempotency_key="once")
    wait_until(lambda: own_controller.live_ranks(job))
    own_controller.client.step(idempotency_key="once")
    with pytest.raises(InvalidRequestError, match="different request"):
        own_controller.client.step(2, idempotency_key="once")
    assert len(own_controller.client.captures()) == 1


def test_a_bare_step_is_repeated_harmlessly_until_its_first_step_has_begun(controller):
    job = controller.attach(mlp())
    for _ in range(2):
        assert controller.http.post("/step", json={"job": job, "count": 3, "name": "mine"}).status_code == 200
    assert [each.id for each in controller.client.captures(job=job)] == [f"{job}/mine"]


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "terminated"])
def test_an_interrupted_comparison_is_marked_and_leaves_no_worker(own_controller, ending):
    for name in ("c1", "c2"):
        with dumpd.record(folder := own_controller.folder / "stuck" / name):
            dumpd.dump("x", 1)
    (journal,) = folder.rglob("journal.jsonl")
    journal.unlink()
    os.mkfifo(journal)
    request = {"json": {"baseline": "stuck/c1", "target": "stuck/c2", "wait": 0}, "headers": {"Idempotency-Key": "k"}}
    first, again = (own_controller.http.post("/compare", **request).json()["id"] for _ in range(2))
    (worker,) = wait_until(psutil.Process(own_controller.process.pid).children)
    (fork,) = wait_until(worker.children)

    own_controller.process.send_signal(ending)
    assert own_controller.process.wait() == (0 if ending == signal.SIGTERM else -9)
    wait_until(lambda: has_ended(worker) and has_ended(fork))
    own_controller.kill()
    own_controller.start()
    assert first == again
    with pytest.raises(ConflictError, match="it was interrupted"):
        own_controller.client.get_comparison(first)
