"""The routes that ask the ranks, on models in this process. tests/faults/test_hangs.py has the hangs."""

import asyncio
import gc
import threading
import weakref

import pytest
import torch
from torch import nn

from dumpd.agent.control.probes import answers
from dumpd.agent.runtime.link import ControllerLink
from dumpd_client import AsyncDumpClient, InvalidRequestError, NotFoundError
from tests.support.models import Function, mlp
from tests.support.processes import new_job, run_dumpd, wait_until


def layers(*numbers):
    return Function(lambda x: x, layers=nn.ModuleDict({str(number): nn.Linear(2, 2) for number in numbers}))


def test_a_preview_names_the_modules_of_every_stage_and_arms_nothing(controller, monkeypatch):
    monkeypatch.setenv("DUMPD_REPLICA", "a")
    job = controller.attach(layers(0, 1), parallel={"pp": (0, 2)})
    controller.attach(layers(2, 3), job, parallel={"pp": (1, 2)})
    [preview] = controller.client.preview("layer_id in (1, 2)", job=job).jobs
    assert [(each.path, each.module_class, each.ranks) for each in preview.modules] == [
        ("layers.1", "Linear", [0]),
        ("layers.2", "Linear", [1]),
    ]
    assert (preview.total, preview.out_of, preview.warnings) == (2, 5, [])
    [page] = controller.client.preview(job=job, offset=1, limit=2).jobs
    assert (page.total, [each.layer_id for each in page.modules]) == (5, [0, 1])
    assert (controller.job(job).capture, controller.job(job).settings["filter"]) == (None, "")


@pytest.mark.parametrize("text", ["layer_id > 99", "layerid < 2", "layer_id == 0"])
def test_a_preview_agrees_with_arming_and_with_the_capture(controller, text):
    job = controller.attach(model := mlp())
    [preview] = controller.client.preview(text, job=job).jobs
    controller.client.step(job=job, filter=text)
    assert preview.warnings == controller.job(job).warnings
    assert bool(preview.warnings) == (not preview.modules)
    model(torch.ones(4))
    captured = {name.partition(".")[0] for name in controller.finished(job).names()}
    assert captured == {each.path for each in preview.modules}


def test_a_preview_takes_the_other_settings_from_the_job(controller):
    job = controller.attach(mlp())
    controller.client.configure(job=job, request_id="abc")
    [preview] = controller.client.preview(job=job).jobs
    controller.client.enable(job=job)
    assert preview.warnings == controller.job(job).warnings


def test_a_stuck_model_shows_its_stack_and_keeps_nothing_alive(controller):
    entered, release, tensors = threading.Event(), threading.Event(), []

    def stuck_here():
        tensors.append(weakref.ref(activation := torch.ones(4)))
        entered.set()
        release.wait()
        return activation.sum()

    job = controller.attach(model := Function(stuck_here))
    (serving := threading.Thread(target=model, name="serving", daemon=True)).start()
    entered.wait()

    async def ask():
        async with AsyncDumpClient(controller.url) as client:
            return await asyncio.gather(*(client.stacks(job=job) for _ in range(12)), client.collectives(job=job))

    gc.disable()
    try:
        *stacks, collectives = asyncio.run(ask())
        release.set()
        serving.join()
        assert tensors[0]() is None
    finally:
        gc.enable()
    for each in stacks:
        [thread] = (thread for thread in each.jobs[0].ranks[0].threads if thread.name == "serving")
        assert "stuck_here" in [frame.function for frame in thread.frames]
    assert collectives.jobs[0].ranks[0].groups == []
    wait_until(lambda: "dumpd-answer" not in [thread.name for thread in threading.enumerate()])


def test_an_answer_that_is_lost_is_sent_again(controller, monkeypatch):
    job, send, lost = controller.attach(mlp()), ControllerLink.send, []

    def lossy(link, *frames):
        if len(frames) == 2 and not lost:
            lost.append(frames)
            return True
        return send(link, *frames)

    monkeypatch.setattr(ControllerLink, "send", lossy)
    assert controller.client.stacks(job=job).jobs[0].ranks[0].threads
    assert lost


def test_a_recorder_that_blocks_or_fails_holds_up_nothing_else(controller, monkeypatch):
    job, entered, release = controller.attach(mlp()), threading.Event(), threading.Event()

    def broken(limit):
        entered.set()
        release.wait()
        raise KeyError("entries")

    monkeypatch.setattr(answers, "read_groups", broken)
    found = []
    (asking := threading.Thread(target=lambda: found.extend(controller.client.diagnose(job=job).jobs))).start()
    entered.wait()
    assert controller.client.stacks(job=job).jobs[0].ranks[0].threads
    assert controller.client.step(job=job)
    release.set()
    asking.join()
    assert (found[0].verdict, found[0].ranks) == ("unknown", [])
    assert "KeyError: 'entries'" in found[0].evidence


def test_the_command_on_an_idle_server_and_on_one_that_has_left(controller):
    job = controller.attach(mlp())
    done = run_dumpd("diagnose", "--url", controller.url, "--job", job, "--late-after", "0.5")
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, f"{job}: healthy")
    controller.detach_all()
    assert job not in [each.job for each in controller.client.diagnose().jobs]
    done = run_dumpd("diagnose", "--url", controller.url, "--job", job)
    assert (done.returncode, "has no live ranks" in done.stderr) == (2, True)


def test_a_rank_that_never_attached_is_named(controller):
    job = controller.attach(mlp(), parallel={"tp": (1, 2)})
    [stacks] = controller.client.stacks(job=job).jobs
    assert [(rank.rank, bool(rank.threads)) for rank in stacks.ranks] == [(0, False), (1, True)]
    assert "dumpd.attach" in stacks.ranks[0].error


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda client: client.diagnose(job=new_job()), NotFoundError, "There is no job"),
        (lambda client: client.diagnose(late_after={"tp": -1}), InvalidRequestError, "'tp=-1'. Give seconds above 0"),
        (lambda client: client.diagnose(late_after=float("nan")), InvalidRequestError, "Give seconds above 0"),
        (lambda client: client.diagnose(stuck_after=float("nan")), InvalidRequestError, "'stuck_after' cannot be"),
        (lambda client: client.collectives(limit=-1), InvalidRequestError, "'limit' cannot be"),
        (lambda client: client.preview("layer_id <"), InvalidRequestError, "filter"),
    ],
)
def test_bad_input_is_explained(controller, call, error, cause):
    with pytest.raises(error, match=cause):
        call(controller.client)
