"""The routes for captures and comparisons."""

import os

import psutil
import pytest
import torch

import dumpd
from dumpd_client import ConflictError, NotFoundError
from tests.support.models import mlp
from tests.support.processes import has_ended, new_job, wait_until


@pytest.fixture
def jobs(controller):
    """Two jobs, of which the second has a wrong bias, with a step of each on its way to the disk."""
    models = [mlp(), mlp()]
    models[1][2].bias.data += 1
    names = [controller.attach(model) for model in models]
    controller.client.step()
    for model in models:
        model(torch.arange(4.0))
    return names


@pytest.fixture
def stuck(controller):
    """Two captures, whose reader waits for ever on a pipe where a journal should be."""
    job = new_job()
    for name in ("c1", "c2"):
        with dumpd.record(folder := controller.folder / job / name):
            dumpd.dump("x", 1)
    (journal,) = folder.rglob("journal.jsonl")
    journal.unlink()
    os.mkfifo(journal)
    yield {"baseline": f"{job}/c1", "target": f"{job}/c2"}
    journal.unlink()


def workers(controller):
    """Those that are comparing. Each is a fork of one of the controller's children."""
    processes = psutil.Process(controller.process.pid)
    return list(set(processes.children(recursive=True)) - set(processes.children()))


def test_compare_right_after_the_last_request(controller, jobs):
    answer = controller.http.post("/compare", content=f'{{"baseline": "{jobs[0]}", "target": "{jobs[1]}/c1"}}')
    summary = answer.json()

    assert (answer.status_code, summary["type"], summary["verdict"]) == (200, "summary", "diverged")
    assert (summary["cause"]["module"], summary["problems"], summary["baseline"]) == ("2", [], f"{jobs[0]}/c1")
    assert controller.http.get(f"/compare/{summary['id']}").json() == summary
    failed = controller.client.records(summary["id"], status="failed", offset=1)
    assert (failed.total, [record["name"] for record in failed.records]) == (3, ["2.output", "output"])
    lenient = controller.client.compare(*jobs, diff_threshold=2)
    assert (lenient.verdict, "Weights differ, first 2.bias" in " ".join(lenient.notes)) == ("match", True)

    listed = controller.client.comparisons(search=f"{jobs[1]}/c1")
    assert [(each.id, each.kind, each.status, list(each.options)) for each in listed.comparisons] == [
        (lenient.id, "compare", "match", ["diff_threshold"]),
        (summary["id"], "compare", "diverged", []),
    ]
    assert listed.comparisons[1].scope == summary["scope"] is not None
    older = controller.client.comparisons(search=f"{jobs[1]}/c1", offset=1, limit=1)
    assert (older.total, [each.cause.module for each in older.comparisons]) == (2, ["2"])
    assert controller.client.comparisons(search=f"{jobs[1]}/c1 DIVERGED").total == 1


def test_a_long_comparison_answers_202_blocks_no_command_and_can_be_cancelled(controller, stuck):
    answer = controller.http.post("/compare", json={**stuck, "wait": 0})
    assert (answer.status_code, answer.json()["type"]) == (202, "progress")
    (worker,) = wait_until(lambda: workers(controller))

    assert controller.client.enable(job=controller.attach(mlp())).jobs
    assert controller.http.get(answer.headers["Location"]).status_code == 202
    assert controller.client.comparisons(limit=1).comparisons[0].status == "running"
    assert controller.http.delete(answer.headers["Location"]).status_code == 200
    assert (workers(controller), controller.http.get(answer.headers["Location"]).status_code) == ([], 404)
    wait_until(lambda: has_ended(worker))


def test_a_crashed_worker_fails_only_its_own_comparison(controller, stuck, jobs):
    with pytest.raises(TimeoutError, match="goes on") as pending:
        controller.client.compare(**stuck, timeout=0)
    (worker,) = wait_until(lambda: workers(controller))
    parent = worker.parent()
    worker.kill()
    with pytest.raises(ConflictError, match="worker exited with code -9"):
        controller.client.get_comparison(str(pending.value).split()[1], wait=60)

    children = psutil.Process(controller.process.pid).children
    before = set(children())
    assert controller.client.compare(*jobs).verdict == "diverged"
    assert parent in set(children()) <= before, "The worker that was there serves it."
    parent.kill()
    wait_until(lambda: parent not in children())
    assert controller.client.compare(*jobs).verdict == "diverged"


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"baseline": "a"}, 400, "'target' is required"),
        ({"baseline": "nobody", "target": "nobody"}, 404, "No capture fits 'nobody'"),
        ({"baseline": "../x", "target": "a"}, 400, "cannot be a job name"),
        ({"baseline": "a/../..", "target": "a"}, 400, "cannot be a capture name"),
        ({"baseline": "a", "target": "a", "filter": "("}, 400, "regex"),
        ({"baseline": "a", "target": "a", "start_step": 2, "end_step": 1}, 400, "before the start"),
    ],
)
def test_bad_comparisons(controller, body, status, cause):
    answer = controller.http.post("/compare", json=body)
    assert (answer.status_code, cause in answer.json()["detail"]) == (status, True)


def test_a_capture_and_its_tensors(controller, jobs):
    info = controller.client.get_capture(jobs[0], wait=60)
    assert (info.id, info.status, info.steps, info.tensors, info.dropped) == (f"{jobs[0]}/c1", "complete", 1, 8, 0)
    assert info.bytes == sum(file.stat().st_size for file in (controller.folder / info.id).rglob("*.safetensors"))

    first = controller.client.tensors(info.id, limit=1).tensors[0]
    assert (first.name, first.shape, first.dtype, first.min, first.max, first.mean) == (
        "input.0",
        [4],
        "float32",
        0,
        3,
        1.5,
    )
    page = controller.client.tensors(info.id, filter='kind == "output"', offset=1, limit=2)
    assert (page.total, [tensor.name for tensor in page.tensors]) == (4, ["1.output", "2.output"])
    assert "'limit' cannot be '0'" in controller.http.get(f"/captures/{info.id}/tensors?limit=0").json()["detail"]


def test_a_capture_is_deleted_only_once_it_has_ended_and_its_name_is_not_reused(controller):
    job = controller.attach(mlp())
    controller.client.enable(job=job)
    assert controller.client.get_capture(job).status == "recording"
    with pytest.raises(ConflictError, match="still recording"):
        controller.client.delete_capture(f"{job}/c1")

    controller.client.disable(job=job)
    controller.client.delete_capture(f"{job}/c1")
    assert not list((controller.folder / job).iterdir())
    with pytest.raises(NotFoundError):
        controller.client.get_capture(f"{job}/c1")
    controller.client.enable(job=job)
    assert controller.job(job).capture == f"{job}/c2"
