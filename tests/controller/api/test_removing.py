"""Finding captures, and removing them and finished jobs."""

import pytest
import torch

import dumpd
from dumpd_client import ConflictError, NotFoundError
from tests.support.models import mlp
from tests.support.processes import new_job, run_dumpd


@pytest.fixture
def job(controller):
    job = new_job()
    for name, mode in (("a", "tensors"), ("b", "stats"), ("c", "tensors")):
        with dumpd.record(controller.folder / job / name, mode=mode):
            dumpd.dump("x", torch.ones(2))
    return job


def test_captures_are_searched_and_paged(controller, job):
    def listed(**query):
        page = controller.http.get("/captures", params={"job": job, **query}).json()
        return page["total"], "".join(each["id"][-1] for each in page["captures"])

    assert listed() == (3, "abc")
    assert listed(newest_first=True, offset=1, limit=1) == (3, "b")
    assert listed(search="Tensors complete", offset=1) == (2, "c")
    assert [each.id for each in controller.client.captures(job=job, search="stats")] == [f"{job}/b"]


def test_rm_deletes_what_it_may_and_tells_of_the_rest(controller, job):
    controller.client.pin(f"{job}/b")
    refused = (f"{job}/b", job, f"{job}/none", f"{job}/..", f"{job}/\udcff")
    done = run_dumpd("rm", *refused, f"{job}/a", "--url", controller.url)
    assert (done.returncode, done.stdout) == (2, f"Deleted {job}/a.\n")
    assert all(text in done.stderr for text in ("is pinned", "Name the capture in full", "No capture fits"))
    assert done.stderr.count("cannot be a capture name") == 2
    assert run_dumpd("rm", f"{job}/c", "--url", controller.url).returncode == 0
    assert [each.id for each in controller.client.captures(job=job)] == [f"{job}/b"]


def test_a_removed_job_keeps_its_captures_and_its_numbering_and_still_misses_commands(own_controller):
    own_controller.attach(model := mlp(), "old")
    with own_controller.client.capture():
        model(torch.ones(4))
    own_controller.client.configure(filter="layer_id == 1")
    with pytest.raises(ConflictError, match="has not finished"):
        own_controller.client.remove_job("old")
    own_controller.detach_all()
    own_controller.client.remove_job("old")
    own_controller.kill()
    own_controller.start()
    client = own_controller.client
    assert client.state().jobs == []
    with pytest.raises(NotFoundError):
        client.remove_job("old")

    own_controller.attach(_other := mlp(), "new")
    client.step()
    assert client.get_capture("old/c1").outdated
    own_controller.attach(model, "old")
    (back,) = (each for each in client.step(job="old").jobs if each.job == "old")
    assert (back.capture, back.settings["filter"]) == ("old/c2", "")
