"""A comparison is refused where its captures cannot be the ones that were meant."""

import os
import shutil

import pytest
import torch

import dumpd
from dumpd.library.references import captures_to_judge
from dumpd_client import ConflictError, InvalidRequestError
from tests.support.models import mlp
from tests.support.processes import new_job, run_dumpd, wait_until


class Deployment:
    def __init__(self, controller):
        self.controller, self.job, self.model = controller, new_job(), mlp()
        self.start()

    def start(self):
        self.agent = dumpd.attach(self.model, job=self.job, controller=self.controller.address)
        wait_until(lambda: self.controller.live_ranks(self.job))

    def stop(self):
        self.agent.detach()
        wait_until(lambda: not self.controller.live_ranks(self.job))

    def serve(self):
        self.model(torch.ones(4))
        self.controller.finished(self.job)


@pytest.fixture
def deploy(controller):
    started = []
    yield lambda: started.append(Deployment(controller)) or started[-1]
    for each in started:
        each.stop()


def step(controller, *serving, job=None):
    controller.client.step(job=job)
    for each in serving:
        each.serve()


def assert_accepted(controller, baseline, target):
    for prefix in (controller.folder, f"{controller.url}/captures"):
        with captures_to_judge(f"{prefix}/{target}", f"{prefix}/{baseline}"):
            pass
    assert controller.client.compare(baseline, target).verdict == "match"


def assert_refused(controller, baseline, target, cause):
    for prefix in (controller.folder, f"{controller.url}/captures"):
        with (
            pytest.raises(dumpd.DumpdError, match=cause),
            captures_to_judge(f"{prefix}/{target}", f"{prefix}/{baseline}"),
        ):
            pass
    with pytest.raises((ConflictError, InvalidRequestError), match=cause):
        controller.client.compare(baseline, target)


def test_a_job_that_missed_a_step_is_not_compared_by_its_name_until_it_takes_one(controller, deploy):
    stable, canary = deploy(), deploy()
    step(controller, stable, canary)
    canary.stop()
    step(controller, stable)
    canary.start()
    step(controller, stable, job=stable.job)

    for pair in ((stable.job, canary.job), (canary.job, stable.job)):
        assert_refused(controller, *pair, f"missed a command.*{canary.job}/c1")
    assert_accepted(controller, stable.job, f"{canary.job}/c1")
    with pytest.raises(ConflictError, match="missed"):
        controller.client.compare(f"{stable.job}/c1", stable.job, noise=canary.job)
    with pytest.raises(ConflictError, match="missed"):
        controller.client.scan(canary.job)
    assert "missed a command" in run_dumpd("scan", controller.folder / canary.job).stderr
    step(controller, canary, job=canary.job)
    assert_accepted(controller, stable.job, canary.job)


def test_a_step_that_was_refused_for_want_of_ranks_is_missed_too(controller, deploy):
    stable, canary = deploy(), deploy()
    step(controller, stable, canary)
    canary.stop()
    step(controller, stable, job=stable.job)
    assert_accepted(controller, stable.job, canary.job)
    with pytest.raises(ConflictError, match="no live ranks"):
        controller.client.step(job=canary.job)
    assert_refused(controller, stable.job, canary.job, "missed")


def test_jobs_that_run_one_after_the_other_are_compared_by_name(controller, deploy):
    step(controller, first := deploy())
    first.stop()
    step(controller, second := deploy())
    assert_accepted(controller, first.job, second.job)


def test_a_capture_is_not_compared_with_itself_under_any_name(controller, deploy, tmp_path):
    step(controller, only := deploy())
    capture = f"{only.job}/c1"
    assert_refused(controller, only.job, capture, "the same capture")
    with pytest.raises(InvalidRequestError, match="The noise and the target"):
        controller.client.compare(copy := controller.copy_of(capture), capture, noise=only.job)
    assert_accepted(controller, copy, capture)

    folder, url = controller.folder / capture, f"{controller.url}/captures/{capture}"
    (tmp_path / "link").symlink_to(folder)
    shutil.copytree(folder, tmp_path / "links", copy_function=os.symlink)
    spellings = (f"{folder}/../c1/", tmp_path / "link", tmp_path / "links", url, url.replace("127.0.0.1", "localhost"))
    for spelling in spellings:
        with pytest.raises(dumpd.DumpdError, match="the same capture"), captures_to_judge(str(folder), str(spelling)):
            pass
    for arguments in ((folder.parent, folder), (controller.folder / copy, folder, "--noise", url)):
        done = run_dumpd("compare", *arguments)
        assert (done.returncode, "the same capture" in done.stderr) == (2, True)
