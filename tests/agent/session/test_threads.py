"""Which step gets what a threaded server does between its forward passes."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import dumpd
from dumpd.agent.runtime.packing import EngineStep
from dumpd.agent.session.tracker import trackers_of
from tests.agent.session.test_outside_the_root import rest
from tests.support.models import Function
from tests.support.processes import wait_until

ONE = torch.ones(1)


@pytest.fixture
def threads():
    """Two functions, each of which makes a call on a lasting thread of its own."""
    with ThreadPoolExecutor(1, "serve") as first, ThreadPoolExecutor(1, "serve") as second:
        yield [lambda *call, pool=pool: pool.submit(*call).result() for pool in (first, second)]


@pytest.fixture
def model():
    body = nn.Identity()
    return Function(body, body=body, encoder=nn.Identity(), head=nn.Identity())


def steps_of(capture, name):
    return [row["step"] for row in capture.tags() if row["name"] == name]


def in_request(request, function, *arguments):
    with dumpd.context(request_id=request):
        return function(*arguments)


def test_a_late_dump_or_call_goes_to_the_step_of_its_own_thread(controller, model, threads):
    job, (first, second) = controller.attach(model), threads
    controller.client.step(3, job=job)
    first(model, ONE)
    second(model, ONE)
    rest()
    first(dumpd.dump, "sampled", 7)
    first(model.head, ONE)
    second(model, ONE)

    capture = controller.finished(job)
    assert (capture.status, steps_of(capture, "sampled"), steps_of(capture, "head.output")) == ("complete", [0], [0])


def test_a_late_dump_of_an_uncaptured_step_goes_to_no_other(controller, model, threads):
    job, (first, second) = controller.attach(model), threads
    first(model, ONE)
    controller.client.step(2, job=job)
    second(model, ONE)
    rest()
    first(dumpd.dump, "sampled", 7)
    second(model, ONE)
    assert steps_of(controller.finished(job), "sampled") == []


def test_a_thread_that_only_warmed_the_model_up_joins_the_latest_step(controller, model, threads):
    job = controller.attach(model)
    model(ONE)
    controller.client.step(2, job=job)
    rest()
    for number in range(2):
        threads[0](model, ONE)
        dumpd.dump("sampled", number)
    assert steps_of(controller.finished(job), "sampled") == [0, 1]


@pytest.mark.parametrize("what", ["the dump 'sampled'", "a call of head"])
def test_what_is_too_late_is_counted_though_other_threads_have_gone_on(controller, model, threads, what):
    job, (first, second) = controller.attach(model), threads
    controller.client.step(job=job)
    first(model, ONE)
    second(model, ONE)
    controller.finished(job)
    second(model, ONE)
    second(dumpd.dump, "of another step", 1)
    second(model.encoder, ONE)

    first(*((model.head, ONE) if "head" in what else (dumpd.dump, "sampled", 7)))
    (problem,) = wait_until(lambda: controller.finished(job).problems)
    assert f"{what} came after its step had been closed" in problem

    controller.client.step(job=job)
    first(model, ONE)
    second(model, ONE)
    rest()
    first(dumpd.dump, "sampled", 8)
    assert controller.finished(job).tensor("sampled") == 8


def test_no_hook_waits_for_ever_for_a_thread_that_rests(controller, model, threads, monkeypatch):
    job, (first, second), before = controller.attach(model), threads, dict(vars(model.head))
    controller.client.step(job=job)
    first(model, ONE)
    controller.finished(job)
    monkeypatch.setattr("dumpd.agent.session.captures._MAX_LAST_STEP_TIMEOUT", 0)
    second(model, ONE)
    assert vars(model.head) == before


def test_what_a_request_runs_before_the_root_joins_its_first_step(controller, model, threads):
    job, (first, second) = controller.attach(model), threads
    controller.client.step(job=job, request_id="mine")
    first(in_request, "mine", dumpd.dump, "prompt", "hello")
    first(in_request, "mine", model.encoder, 2 * ONE)
    for call in ((dumpd.dump, "secret", "theirs"), (model.encoder, 9 * ONE), (model, 9 * ONE)):
        second(in_request, "theirs", *call)
    first(in_request, "mine", model, 2 * ONE)

    capture = controller.finished(job)
    assert (capture.status, capture.steps, steps_of(capture, "secret")) == ("complete", 1, [])
    assert [capture.tensor(name) for name in ("prompt", "encoder.output", "output")] == ["hello", 2, 2]


def test_a_requests_dump_finds_its_step_from_any_thread(controller, model, threads):
    job = controller.attach(model)
    controller.client.step(2, job=job, request_id="mine")
    for number in range(2):
        for request in ("mine", "theirs"):
            threads[0](in_request, request, model, ONE)
        if number:
            assert steps_of(controller.finished(job), "sampled") == [0]
        in_request("mine", dumpd.dump, "sampled", number)
    assert "a dump came after" in wait_until(lambda: controller.finished(job).problems)[0]


@pytest.mark.parametrize("reason", ["it lies in a cache", "a step that held other requests"])
def test_an_early_value_that_may_be_anothers_is_dropped_and_counted(controller, reason):
    job, cache = controller.attach(model := Function(lambda x, kv_cache: x)), torch.full((2, 3, 4), 777.0)
    controller.client.step(job=job, request_id="mine", filter='kind == "manual"')
    with dumpd.context(request_id="mine"), contextlib.ExitStack() as stack:
        dumpd.dump("early", cache[1])
        if "cache" not in reason:
            (tracker,) = trackers_of(model)
            tracker.enter_pass(EngineStep(("mine", "theirs")))
            stack.callback(tracker.leave_pass)
        model(ONE, kv_cache=cache)

    capture = controller.finished(job)
    assert any(reason in problem for problem in capture.problems), capture.problems
    marker = cache[0, 0].numpy().tobytes()
    assert not any(marker in file.read_bytes() for file in capture.path.rglob("*") if file.is_file())


def test_a_request_that_never_reaches_the_root_leaves_no_bytes_held(controller, model):
    job = controller.attach(model)
    with controller.client.capture(job=job, request_id="mine") as capture:
        in_request("mine", dumpd.dump, "prompt", ONE)
    assert "no step held the request" in capture.problems[0]
    wait_until(lambda: trackers_of(model)[0].captures.budget.used == 0)
