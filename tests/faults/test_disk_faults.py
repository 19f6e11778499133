"""The disk hangs, fills up or turns read-only. A pipe in a file's place stands for a hang; the others are mounts."""

import contextlib
import os
import shutil
import signal
import threading

import pytest

import dumpd
from dumpd.agent.output import destination
from dumpd_client import ConflictError, ControllerError
from tests.support.hosts import Host
from tests.support.models import mlp
from tests.support.processes import Controller, new_job, wait_until
from tests.support.servers import inputs, serve, wait_for_steps

pytestmark = pytest.mark.faults

MIB_WIDE = 2**18
ONLY_INPUT = 'name == "input.0"'


@pytest.fixture
def host():
    with Host() as running:
        yield running


def fill(path):
    with contextlib.suppress(OSError), path.open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))


def test_a_rank_whose_disk_hangs_serves_on_obeys_and_counts_its_drops(own_controller, servers):
    job, ranks = servers.replica(own_controller, size=1, DUMPD_QUEUE_BYTES="3MiB")
    folder = own_controller.folder / job / "c1"
    own_controller.client.enable(filter=ONLY_INPUT)
    serve(ranks, 0)
    wait_for_steps(folder, 1, ranks=1)
    os.mkfifo(pipe := folder / "a.rank0" / ".step000001.0.safetensors.partial")

    serve(ranks, *range(1, 10), width=MIB_WIDE)
    assert own_controller.client.disable().jobs[0].ranks[0].alive
    assert own_controller.client.get_capture(job).status == "recording"
    written = pipe.read_bytes()
    own_controller.client.get_capture(job, wait=60)
    (file := pipe.with_name("step000001.0.safetensors")).unlink()
    file.write_bytes(written)

    capture = own_controller.finished(job)
    assert inputs(capture, steps=3) == [0, 1, 2]
    assert [problem.partition(".")[0] for problem in capture.problems] == [
        "rank 0: dropped 7 tensors: the queue was full"
    ]


def test_a_rank_whose_disk_hangs_before_a_capture_refuses_it_in_time(own_controller, monkeypatch):
    disk = threading.Event()
    monkeypatch.setattr(destination, "require_room", lambda *arguments: disk.wait())
    job = own_controller.attach(mlp())
    with pytest.raises(ConflictError, match="rank 0: its disk did not answer within 1 s"):
        own_controller.client.enable()
    disk.set()
    assert own_controller.client.enable().jobs[0].capture == f"{job}/c1"


def test_a_controller_whose_disk_hangs_still_stops_captures_and_says_why_it_starts_none(own_controller, servers):
    job, ranks = servers.replica(own_controller, size=1)
    # A replica that is left out makes the controller rewrite capture.json when the capture ends.
    servers.take(1)[0].join(own_controller.address, job, 0, 2, DUMPD_REPLICA="half")
    wait_until(lambda: own_controller.live_ranks(job) == 2)
    own_controller.client.enable()
    os.mkfifo(own_controller.folder / job / "c1" / ".capture.json.partial")
    serve(ranks, 1)

    assert not own_controller.client.disable().jobs[0].enabled
    serve(ranks, 2)
    with pytest.raises(ControllerError, match="disk did not answer within 2 s") as refusal:
        own_controller.client.enable()
    assert (refusal.value.status, own_controller.live_ranks(job), own_controller.client.health()) == (503, 2, True)
    assert inputs(own_controller.finished(job)) == [1]


def test_a_folder_under_its_floor_takes_no_capture(own_controller, servers):
    job, _ = servers.replica(own_controller, size=1, DUMPD_MIN_FREE_BYTES="1000TiB")
    with pytest.raises(ConflictError, match=r"rank 0: Cannot write .* floor of 1000.0 TiB free"):
        own_controller.client.enable()
    assert own_controller.client.captures(job=job) == []


def test_a_capture_stops_at_the_floor_of_free_disk(host, servers, tmp_path):
    with Controller(host.mount(tmp_path / "disk", "16m"), DUMPD_MIN_FREE_BYTES="9MiB") as controller:
        job, ranks = servers.replica(controller, size=1, DUMPD_MIN_FREE_BYTES="8MiB")
        controller.client.enable(filter=ONLY_INPUT)
        serve(ranks, *range(30), width=MIB_WIDE)

        capture = controller.finished(job)
        assert inputs(capture, steps=7) == list(range(7))
        assert "stopped because the disk is down to its floor of 8.0 MiB free" in capture.problems[0]
        assert shutil.disk_usage(controller.folder).free > 7.5 * 2**20
        wait_until(lambda: controller.http.get("/readyz").status_code == 503)
        with pytest.raises(ConflictError, match=r"floor of 9\.0 MiB"):
            controller.client.enable()
        controller.client.delete_capture(f"{job}/c1")
        wait_until(lambda: controller.http.get("/readyz").status_code == 200)


def test_a_disk_that_something_else_fills_loses_no_finished_step_and_no_command(host, servers, tmp_path):
    with Controller(host.mount(tmp_path / "disk", "8m"), log=tmp_path / "log") as controller:
        job, ranks = servers.replica(controller, DUMPD_MIN_FREE_BYTES="0")
        controller.client.enable()
        serve(ranks, 1, 2)
        wait_for_steps(controller.folder / job / "c1", 2, ranks=2)
        fill(controller.folder / "filler")
        serve(ranks, 3, 4)

        assert not controller.client.disable().jobs[0].enabled
        capture = controller.finished(job)
        assert inputs(capture, rank=1, steps=2) == [1, 2]
        assert any("No space left on device" in problem for problem in capture.problems)
        controller.kill()
        controller.start()
        assert controller.client.get_capture(job).status == "incomplete"
        controller.client.delete_capture(f"{job}/c1")


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "terminated"])
def test_a_controller_that_starts_on_a_full_disk_keeps_its_results_and_catches_up(host, servers, tmp_path, ending):
    disk = host.mount(tmp_path / "disk", "8m")
    for name in ("c1", "c2"):
        with dumpd.record(disk / "earlier" / name):
            dumpd.dump("x", 1)
    with Controller(tmp_path / "disk", log=tmp_path / "log", mounts=host.pid) as controller:
        job, _ = servers.replica(controller, size=1)
        summary = controller.client.compare("earlier/c1", "earlier/c2")
        controller.process.send_signal(ending)
        controller.process.wait()
        controller.kill()
        fill(filler := disk / "filler")
        controller.start()

        def is_behind():
            return any("state.db" in warning for warning in controller.client.state().warnings)

        wait_until(lambda: controller.live_ranks(job))
        controller.client.configure(filter=ONLY_INPUT)
        wait_until(is_behind)
        assert controller.client.records(summary.id).total
        filler.unlink()
        wait_until(lambda: not is_behind())
        controller.kill()
        controller.start()
        assert controller.job(job).settings["filter"] == ONLY_INPUT
        assert controller.client.get_comparison(summary.id) == summary


def test_a_disk_that_turns_read_only_keeps_its_steps_and_takes_no_new_capture(host, servers, tmp_path):
    with Controller(host.path(tmp_path / "dumps"), log=tmp_path / "log") as controller:
        job, ranks = servers.replica(controller)
        host.mount(volume := tmp_path / "dumps" / job)
        controller.client.enable()
        serve(ranks, 1, 2)
        wait_for_steps(controller.folder / job / "c1", 2, ranks=2)
        host.run(f"mount -o remount,ro {volume}")
        serve(ranks, 3)

        state = controller.client.disable()
        capture = controller.finished(job)
        assert (state.jobs[0].enabled, inputs(capture, rank=1), capture.status) == (False, [1, 2], "incomplete")
        assert "Read-only file system" in controller.job(job).warnings[0]
        with pytest.raises(ConflictError, match="Read-only file system"):
            controller.client.enable()


def test_one_rank_with_a_read_only_spool_keeps_its_whole_replica_from_capturing(
    host, own_controller, servers, tmp_path
):
    spool = host.mount(tmp_path / "node")
    host.run(f"mount -o remount,ro {tmp_path / 'node'}")
    job, (sound, stuck) = new_job(), servers.take(2)
    sound.join(own_controller.address, job, 0, 2)
    stuck.join(own_controller.address, job, 1, 2, DUMPD_SPOOL="true", DUMPD_DIR=spool)
    wait_until(lambda: own_controller.live_ranks(job) == 2)

    with pytest.raises(ConflictError, match=r"rank 1: .* Read-only file system. Set its DUMPD_DIR"):
        own_controller.client.enable()
    serve([sound, stuck], 1)
    assert list((own_controller.folder / job).iterdir()) == []
