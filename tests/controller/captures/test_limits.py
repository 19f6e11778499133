"""The quota, the retention time, pins, and the limits that agents hold by themselves."""

import copy
import gzip
import io
import re
import shutil
import tarfile

import pytest
import torch

import dumpd
from dumpd.core.environment import read_environment
from dumpd.library.references import local_capture
from dumpd.store.archive import pack
from dumpd_client import ConflictError, NotFoundError
from tests.support.captures import dumped
from tests.support.models import Function, mlp
from tests.support.processes import Controller, run_dumpd, wait_until

MIB = torch.zeros(2**18)


def capture_a_mib(controller, job, model):
    controller.client.step(job=job)
    model(MIB)
    return controller.finished(job).path


def names(controller):
    return [capture.id.partition("/")[2] for capture in controller.client.captures()]


def test_the_quota_deletes_the_oldest_of_its_own_that_nobody_pins_or_reads(tmp_path):
    with Controller(tmp_path / "dumps", "--quota", "4.5MiB") as controller:
        job = controller.attach(model := torch.nn.Identity())
        first, second = (capture_a_mib(controller, job, model) for _ in range(2))
        shutil.copytree(first, first.with_name("copy"))
        assert run_dumpd("pin", f"{job}/c1", "--url", controller.url).stdout == f"{job}/c1 is pinned.\n"
        with local_capture(str(second)):
            for _ in range(2):
                capture_a_mib(controller, job, model)
            wait_until(lambda: sorted(names(controller)) == ["c1", "c2", "c4", "copy"])
            for name, cause in (("c1", "is pinned"), ("c2", "is being read")):
                with pytest.raises(ConflictError, match=cause):
                    controller.client.delete_capture(f"{job}/{name}")

        controller.kill()
        controller.start()
        wait_until(lambda: controller.live_ranks(job))
        assert not controller.client.unpin(f"{job}/c1").pinned
        capture_a_mib(controller, job, model)
        wait_until(lambda: sorted(names(controller)) == ["c2", "c4", "c5", "copy"])


def test_a_capture_that_fills_the_quota_is_stopped_and_kept_until_its_room_is_needed(tmp_path):
    with Controller(tmp_path / "dumps", "--quota", "2MiB") as controller:
        job = controller.attach(model := torch.nn.Identity())
        controller.client.enable()
        for _ in range(4):
            model(MIB)
        assert controller.finished(job).problems == ["It was stopped because the controller's quota was used up."]

        controller.client.pin(job)
        with pytest.raises(ConflictError, match=r"its quota is 2\.0 MiB\. Unpin"):
            controller.client.step()
        assert controller.http.get("/readyz").status_code == 503
        assert "quota" in controller.client.state().warnings[0]
        controller.client.unpin(job)
        capture_a_mib(controller, job, model)
        assert names(controller) == ["c2"]


def tar_of_notes(size):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        (member := tarfile.TarInfo("notes.txt")).size = size
        archive.addfile(member, io.BytesIO(bytes(size)))
    return stream.getvalue()


def test_an_upload_costs_a_capture_only_once_it_is_accepted(tmp_path):
    small, large = (b"".join(pack(dumped(tmp_path, {"x": torch.rand(mib * 2**18)}).path)) for mib in (2, 3))
    with Controller(tmp_path / "dumps", "--quota", "3.5MiB") as controller:
        job = controller.attach(model := torch.nn.Identity())
        for _ in range(2):
            capture_a_mib(controller, job, model)
        controller.client.pin(f"{job}/c1")
        for archive, status, left in [
            (gzip.compress(small), 400, "c2"),
            (large, 413, "c2"),
            (iter([large]), 413, "c2"),
            (tar_of_notes(2**21), 400, "c2"),
            (small[:-4000], 400, "c2"),
            (small[: 2**20] + bytes(8) + small[2**20 + 8 :], 400, "c2"),
            (iter([small]), 201, "new"),
        ]:
            answer = controller.http.put(f"/captures/{job}/new/archive", content=archive)
            assert (answer.status_code, sorted(names(controller))) == (status, ["c1", left])


def test_an_upload_under_way_counts_for_nothing_and_yields_to_a_late_pin(tmp_path):
    archive = b"".join(pack(dumped(tmp_path, {"x": torch.rand(3 * 2**18)}).path))
    with Controller(tmp_path / "dumps", "--quota", "3.5MiB") as controller:
        job = controller.attach(model := torch.nn.Identity())
        for _ in range(2):
            capture_a_mib(controller, job, model)

        def used():
            return re.search(r"\ndumpd_quota_used_bytes (\S+)", controller.client.metrics())[1]

        def slowly():
            yield archive[:-4000]
            wait_until(lambda: sum(file.stat().st_size for file in controller.folder.glob(".incoming-*/*/*")) > 2**20)
            before = used()
            (controller.folder / "sign-of-a-round").write_bytes(bytes(1000))
            wait_until(lambda: used() != before)
            controller.client.pin(f"{job}/c2")
            yield archive[-4000:]

        assert controller.http.put(f"/captures/{job}/new/archive", content=slowly()).status_code == 413
        assert names(controller) == ["c1", "c2"]


def test_a_capture_that_is_refused_costs_neither_the_latest_nor_the_one_of_its_name(tmp_path):
    with Controller(tmp_path / "dumps", "--quota", "1MiB") as controller:
        job = controller.attach(model := Function(lambda x: x, **{"a" * 60: torch.nn.ReLU()}))
        capture_a_mib(controller, job, model)
        slow = {"enable": True, "filter": 'match("(non_intrusive__)?(a|aa)+$", name)'}
        replacing = {**slow, "exp_name": "c1", "cleanup_previous": True}
        for route, body in (("/configure", slow), ("/dumper/configure", replacing)):
            assert "takes too long to match" in controller.http.post(route, json=body).json()["detail"]
            assert controller.finished(f"{job}/c1").tensor("output").shape == MIB.shape
        capture_a_mib(controller, job, model)
        assert names(controller) == ["c2"]


def test_a_capture_stays_while_it_or_a_copy_of_its_object_is_open(controller):
    job = controller.attach(model := torch.nn.Identity())
    folder = capture_a_mib(controller, job, model)
    with dumpd.load(folder) as first:
        assert controller.http.delete(f"/captures/{job}/c1").status_code == 409
        second = copy.deepcopy(first)
    assert controller.http.delete(f"/captures/{job}/c1").status_code == 409
    assert torch.equal(second.tensor("output"), MIB)
    del second
    controller.client.delete_capture(f"{job}/c1")


def test_another_jobs_latest_capture_gives_way_to_one_that_runs(tmp_path):
    with Controller(tmp_path / "dumps", "--quota", "2.5MiB") as controller:
        capture_a_mib(controller, controller.attach(earlier := torch.nn.Identity()), earlier)
        job = controller.attach(model := torch.nn.Identity())
        controller.client.enable(job=job, name="running")
        model(MIB)
        model(MIB)
        wait_until(lambda: names(controller) == ["running"])
        assert controller.job(job).enabled


def test_the_retention_time_spares_what_is_pinned_running_or_not_its_own(tmp_path):
    with Controller(tmp_path / "dumps", "--retention", "1s") as controller:
        job = controller.attach(model := mlp())
        dumped(controller.folder / job, {"x": 1}).path.rename(controller.folder / job / "recorded")
        controller.client.enable(name="pinned")
        controller.client.pin(f"{job}/pinned")
        controller.client.enable(name="old")
        running = controller.attach(mlp())
        controller.client.enable(job=running, name="running")
        model(torch.ones(4))
        comparison = controller.client.compare(f"{job}/recorded", f"{job}/pinned")
        controller.client.disable(job=job)

        wait_until(lambda: controller.http.get(f"/compare/{comparison.id}").status_code == 404)
        wait_until(lambda: names(controller) == ["recorded", "pinned", "running"])
        with pytest.raises(NotFoundError):
            controller.client.get_capture(f"{job}/old")


def test_no_command_can_raise_a_ranks_own_ceiling(controller, monkeypatch):
    monkeypatch.setenv("DUMPD_MAX_BYTES", "2.5Mi")
    job = controller.attach(model := torch.nn.Identity())
    controller.client.enable(job=job, max_bytes=2**40)
    for _ in range(5):
        model(MIB)
    info = controller.client.get_capture(job, wait=60)
    assert (info.steps, info.bytes // 2**20, "reached max_bytes" in info.problems[0]) == (3, 2, True)


def test_a_regex_that_is_slow_on_the_models_names_is_refused_when_arming(controller):
    job = controller.attach(Function(lambda: 0, **{"a" * 60: torch.nn.ReLU()}))
    with pytest.raises(ConflictError, match="takes too long to match"):
        controller.client.enable(job=job, filter='match("(a|aa)+$", name)')
    assert controller.client.captures(job=job) == []


def test_a_regex_that_turns_slow_on_a_tag_ends_the_capture_and_not_the_model(controller):
    job = controller.attach(model := mlp())
    bare = model(torch.ones(4))
    controller.client.enable(job=job, filter="request=(a|aa)+")
    with dumpd.context(request="a" * 80 + "b"):
        assert torch.equal(model(torch.ones(4)), bare)
    assert "stopped because its filter takes too long" in controller.finished(job).problems[0]


@pytest.mark.parametrize(("text", "size"), [("1024", 1024), ("500M", 500_000_000), ("2Gi", 2**31), ("1.5 KiB", 1536)])
def test_sizes_are_read_as_kubernetes_and_people_write_them(monkeypatch, text, size):
    monkeypatch.setenv("DUMPD_QUEUE_BYTES", text)
    assert read_environment().queue_bytes == size


@pytest.mark.parametrize("flag", [("--quota", "1,5GiB"), ("--quota", "0"), ("--retention", "7"), ("--retention", "0d")])
def test_a_limit_that_could_be_misread_is_refused(tmp_path, flag):
    done = run_dumpd("serve", "--dir", tmp_path, "--port", 0, "--agent-port", 0, *flag)
    assert (done.returncode, done.stderr.startswith(f"dumpd: {flag[0]} cannot be '{flag[1]}'. Give")) == (2, True)
