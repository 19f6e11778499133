"""A real Dask scheduler and two workers, on loopback, give the report of a local run."""

import contextlib
import json
import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dumpd.comparator.measure.executors.choice import open_executor
from dumpd.core.errors import DumpdError
from tests.support.launching import Launcher
from tests.support.measuring import report_lines, zero_some_bytes
from tests.support.processes import Controller, freeze, run_dumpd, wait_until

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")
cluster_module = pytest.importorskip("dumpd.comparator.measure.executors.cluster")
worker_module = pytest.importorskip("tests.support.dask_worker")
pytestmark = pytest.mark.faults


_workers = Launcher(worker_module.__name__, cluster_module.__name__)


@contextlib.contextmanager
def dask_cluster(workers=2):
    """With any other settings, Dask listens beyond loopback or probes a public address."""
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set(worker_module.QUIET),
        distributed.LocalCluster(n_workers=0, processes=True, **addresses) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        contextlib.ExitStack() as cleanup,
    ):
        for _ in range(workers):
            worker = _workers.start(worker_module.__name__, cluster.scheduler_address, environment=os.environ)
            for end in (worker.stdout.close, worker.stdin.close, worker.wait, worker.kill):
                cleanup.callback(end)
        client.wait_for_workers(workers)
        yield cluster.scheduler_address, client


@pytest.fixture(scope="module")
def cluster():
    with dask_cluster() as running:
        yield running


def tasks_run(client):
    return list(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def test_the_workers_do_all_the_measuring_and_the_bytes_are_the_same(folders, cluster, run_here):
    expected = report_lines(folders)
    run_here.clear()
    with contextlib.closing(open_executor(cluster[0], folders)) as executor:
        assert report_lines(folders, executor) == expected
    assert not run_here
    assert all(count > 1 for count in tasks_run(cluster[1]))


def test_the_command_and_the_controller_take_a_scheduler(folders, cluster, tmp_path):
    address, client = cluster
    for name, folder in zip(("stable", "canary"), folders, strict=True):
        shutil.copytree(folder, tmp_path / name / "c1")
    zero_some_bytes(next(tmp_path.glob("canary/c1/*rank1/step000001*")))
    arguments = "compare", "stable/c1", "canary/c1", "--output-format", "json"
    local, counts = run_dumpd(*arguments, cwd=tmp_path), [sum(tasks_run(client))]
    remote = run_dumpd(*arguments, "--scheduler", address, cwd=tmp_path)
    counts.append(sum(tasks_run(client)))
    assert (remote.returncode, remote.stdout) == (1, local.stdout)
    with Controller(tmp_path, "--scheduler", address) as controller:
        summary = controller.client.compare("stable/c1", "canary/c1")
        records = controller.http.get(f"/compare/{summary.id}/records", params={"status": "passed", "limit": 1000})
    expected = [each for each in map(json.loads, local.stdout.splitlines()) if each.get("status") == "passed"]
    assert (summary.errored, records.json()["records"]) == (1, expected)
    assert counts[0] + 1 < counts[1] < sum(tasks_run(client)) - 1


def test_a_worker_is_killed_while_it_holds_batches(folders, run_here):
    expected = report_lines(folders)
    run_here.clear()
    with dask_cluster() as (address, client), contextlib.closing(open_executor(address, folders)) as executor:
        worker, pid = next(iter(client.run(os.getpid).items()))
        freeze(pid)  # So that it cannot finish them first.

        def kill_when_it_has_work():
            try:
                wait_until(lambda: client.processing()[worker])
            finally:
                os.kill(pid, signal.SIGKILL)

        with ThreadPoolExecutor() as thread:
            killing = thread.submit(kill_when_it_has_work)
            assert report_lines(folders, executor) == expected
            killing.result()
        assert worker not in client.nthreads()
    assert not run_here


@pytest.mark.parametrize("lost", ["every worker", "the scheduler"])
def test_the_comparison_fails_when_the_cluster_is_lost(folders, run_here, monkeypatch, lost):
    monkeypatch.setattr(cluster_module, "_WORKER_TIMEOUT_SECONDS", 1)
    with dask_cluster(1) as (address, client), contextlib.closing(open_executor(address, folders)) as executor:
        (pid,) = client.run(os.getpid).values()

        def kill_the_worker():
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: not client.nthreads())

        blows = [kill_the_worker if lost == "every worker" else client.cluster.close]

        def strike(fraction):
            if blows:
                blows.pop()()

        with pytest.raises(DumpdError, match=r"The Dask cluster at .* failed: .* leave out --scheduler"):
            report_lines(folders, executor, strike)
    assert not run_here


def test_the_last_worker_is_lost_with_a_result_that_was_ready(folders, monkeypatch):
    monkeypatch.setattr(cluster_module, "_WORKER_TIMEOUT_SECONDS", 1)
    with dask_cluster(1) as (address, client), contextlib.closing(open_executor(address, folders)) as executor:
        (pid,), fetch = client.run(os.getpid).values(), distributed.Future.result

        def kill_and_fetch(future, **options):
            os.kill(pid, signal.SIGKILL)
            return fetch(future, **options)

        collect = executor.start([], 0)
        wait_until(lambda: all(each.status == "finished" for each in list(executor._client.futures.values())))
        monkeypatch.setattr(distributed.Future, "result", kill_and_fetch)
        with pytest.raises(DumpdError, match="it has had no worker for 1 s"):
            collect()


def test_a_cluster_that_cannot_do_the_work_is_refused(cluster, tmp_path, monkeypatch):
    with pytest.raises(DumpdError, match=r"cannot read .*unmounted: No such file.* under the same path"):
        open_executor(cluster[0], [tmp_path / "unmounted"])
    with pytest.raises(DumpdError, match="It is empty there"):
        open_executor(cluster[0], [tmp_path])
    monkeypatch.setattr(cluster_module, "RELEASE", "0.0.1")
    with pytest.raises(DumpdError, match=r"and this process 0\.0\.1\. Install the same release"):
        open_executor(cluster[0], [tmp_path])


def test_a_worker_that_lacks_the_files_is_an_error_and_damage_is_a_gap(folders, cluster, tmp_path, monkeypatch):
    for name, folder in zip("ab", folders, strict=True):
        shutil.copytree(folder, tmp_path / name)
    zero_some_bytes(next(tmp_path.glob("b/*rank1/step000001*")))
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(open_executor(cluster[0], [])) as executor:
        sides = tmp_path / "a", tmp_path / "b"
        assert report_lines(sides, executor) == report_lines(sides)
        elsewhere = Path("/proc/self/cwd")  # It is another folder for a worker.
        with pytest.raises(DumpdError, match=r"failed on a file that is sound here: .* under the same path"):
            report_lines((elsewhere / "a", elsewhere / "b"), executor)


def test_an_address_that_needs_certificates_ends_with_one_line(folders, cluster):
    done = run_dumpd("compare", *folders, "--scheduler", cluster[0].replace("tcp", "tls"))
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "TLS configuration" in done.stderr


@pytest.mark.parametrize("is_listening", [False, True])
def test_a_scheduler_that_is_not_there(monkeypatch, is_listening):
    monkeypatch.setattr(cluster_module, "_TIMEOUT_SECONDS", 0.5)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if is_listening:  # And silent, as a web server is until it has read a line.
            port.listen()
        with pytest.raises(DumpdError, match=r"Cannot reach a Dask scheduler at 127\.0\.0\.1:.* leave out --scheduler"):
            open_executor(f"127.0.0.1:{port.getsockname()[1]}", [])
