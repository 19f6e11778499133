import json
import shutil
import subprocess

import pytest
import torch

import dumpd
from tests.support.models import Function, llama, mlp, prompt
from tests.support.processes import wait_until


def serve(model, *values):
    for value in values:
        model(torch.full((4,), float(value)))


def inputs_of(capture):
    return [capture.tensor("input.0", step=step)[0].item() for step in range(capture.steps)]


@pytest.mark.skipif(shutil.which("curl") is None, reason="needs curl")
def test_curl_with_no_header(controller):
    job = controller.attach(model := llama())
    body = '{"enable": true, "filter": "layer_id < 2"}'
    command = ["curl", "-sf", "--noproxy", "*", "-X", "POST", f"{controller.url}/configure", "-d", body]
    state = next(each for each in json.loads(subprocess.check_output(command))["jobs"] if each["job"] == job)
    model(prompt())
    controller.client.disable()

    assert (state["enabled"], state["capture"], state["warnings"]) == (True, f"{job}/c1", [])
    assert {tags["layer_id"] for tags in controller.finished(job).tags()} == {None, 0, 1}


def test_an_idle_servers_very_next_request_is_captured(controller):
    job = controller.attach(model := mlp())
    for round_ in range(3):
        serve(model, -1)
        controller.client.step(2, job=job)
        serve(model, round_, 10)
        capture = controller.finished(job)
        assert (capture.status, inputs_of(capture)) == ("complete", [round_, 10])
        assert not controller.job(job).enabled


def test_capture_works_again_after_a_reset(controller):
    job = controller.attach(model := mlp())
    controller.client.enable(job=job, filter='kind == "input"', max_seconds=500)
    serve(model, 1)
    controller.client.reset(job=job)
    state = controller.job(job)
    assert (state.enabled, state.capture, state.settings["filter"], state.settings["max_seconds"]) == (
        False,
        None,
        "",
        None,
    )

    serve(model, 2)
    with controller.client.capture(job=job) as second:
        serve(model, 3)
    assert second.id == f"{job}/c2"
    assert [inputs_of(controller.finished(f"{job}/{name}")) for name in ("c1", "c2")] == [[1], [3]]
    assert "output" in controller.finished(job).names()


def test_a_changed_filter_begins_another_capture_and_a_repeated_command_does_not(controller):
    job = controller.attach(model := mlp())
    for _ in range(2):
        controller.client.enable(job=job, name="first", steps=50, max_seconds=500)
        serve(model, 1)
    controller.client.configure(job=job, filter='name == "input.0"')
    serve(model, 2)
    settings = controller.job(job).settings
    controller.client.disable(job=job)

    assert (settings["name"], settings["steps"], settings["max_seconds"]) == (None, None, 500)
    assert inputs_of(controller.finished(f"{job}/first")) == [1, 1]
    assert controller.finished(f"{job}/c1").names() == ["input.0"]


@pytest.mark.parametrize("requests", [0, 1], ids=["before its step", "just after it"])
def test_enabling_around_a_counted_capture_begins_one_that_goes_on(controller, requests):
    job = controller.attach(model := mlp())
    controller.client.step(job=job)
    serve(model, *range(requests))
    with controller.client.capture(job=job) as capture:
        serve(model, 1, 2, 3)
    assert (capture.id, capture.steps) == (f"{job}/c2", 3)


def test_ranks_that_ran_different_steps_are_a_problem(controller):
    first, second = mlp(), mlp()
    job = controller.attach(first, parallel={"tp": (0, 2)})
    controller.attach(second, job, parallel={"tp": (1, 2)})
    with controller.client.capture(job=job) as capture:
        serve(first, 1, 2)
        journal = wait_until(lambda: next((controller.folder / capture.id).glob("*.rank0/journal.jsonl"), None))
        wait_until(lambda: journal.read_text().count("finishes_step") == 2)
    assert "rank 0 ran 2 steps, rank 1 ran 0 steps" in capture.problems[0]


def test_settings_made_while_idle_hold_for_the_next_capture(controller):
    job = controller.attach(model := mlp())
    controller.client.configure(job=job, name="later", steps=1)
    serve(model, 1)
    controller.client.enable(job=job)
    serve(model, 2, 3)
    assert inputs_of(controller.finished(f"{job}/later")) == [2]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/configure", {"filter": "layer_id <"}, 400, "'layer_id <' is not valid"),
        ("/configure", {"filtr": "x"}, 400, "Did you mean 'filter'"),
        ("/configure", {"name": "used"}, 409, "already used"),
        ("/configure", {"name": "../up"}, 400, "cannot be a capture name"),
        ("/configure", {"name": "/abs"}, 400, "cannot be a capture name"),
        ("/configure", {"name": ""}, 400, "cannot be a capture name"),
        ("/configure", {"enable": "no"}, 400, "'enable' cannot be 'no'"),
        ("/configure", {"steps": 0}, 400, "'steps' cannot be 0"),
        ("/configure", {"ranks": [3]}, 400, "no rank 3"),
        ("/configure", {"job": "nobody", "enable": False}, 404, "no job 'nobody'"),
        ("/step", {"count": -1}, 400, "'count' cannot be -1"),
        ("/step", {"enable": False}, 400, "starts a capture"),
        ("/reset", {"all": True}, 400, "Unknown key 'all'"),
        ("/reset?job=other", {}, 400, "in the JSON body"),
        ("/configure", b"{enable: false}", 400, "not valid JSON"),
        ("/configure", b'{"filter": "\\ud800"}', 400, "not valid JSON"),
        ("/configure", b'{"max_seconds": NaN}', 400, "finite"),
        ("/configure", b"[]", 400, "JSON object"),
        ("/configure", b"\xff", 400, "not valid JSON"),
        ("/configure", '{"steps": 0}'.encode("utf-8-sig"), 400, "'steps' cannot be 0"),
        pytest.param("/configure", b"[" * 60_000, 400, "not valid JSON: recursion limit", id="deep"),
        pytest.param(
            "/configure", b'{"ranks":' + b"[" * 190 + b"]" * 190 + b"}", 400, "'ranks.0' cannot be", id="nested"
        ),
        pytest.param("/configure", b" " * 70_000, 413, "larger than 65,536 bytes", id="large"),
        ("/configure", {"filter": 'search("(a{1000}){1000}", name)'}, 400, "repeats too often"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(controller, path, body, status, cause):
    job = controller.attach(mlp())
    (controller.folder / job / "used").mkdir(parents=True)
    controller.client.enable(job=job, filter="layer_id < 2")
    before = controller.job(job)

    answer = controller.http.post(path, content=body if isinstance(body, bytes) else json.dumps(body))

    assert answer.status_code == status
    assert cause in answer.json()["detail"]
    assert controller.job(job) == before


def test_the_state_can_be_asked_for_one_job(controller):
    jobs = [controller.attach(mlp()) for _ in range(2)]
    answers = [controller.http.get("/state", params={"job": job}).json()["jobs"] for job in (jobs[0], "unknown")]
    assert [[each["job"] for each in answer] for answer in answers] == [jobs[:1], []]


def test_a_job_with_no_ranks(controller):
    job = controller.attach(mlp())
    controller.detach_all()
    for body, cause in (({"job": job}, f"'{job}' has no live ranks"), ({}, "No job has live ranks")):
        answer = controller.http.post("/configure", json={"enable": True, **body})
        assert (answer.status_code, cause in answer.json()["detail"]) == (409, True)
    assert controller.http.post("/reset").status_code == 200


def test_a_filter_that_matches_nothing_warns_in_the_answer_and_the_capture(controller):
    job = controller.attach(model := mlp())
    with controller.client.capture(job=job, filter="layer_id > 99") as capture:
        assert "matches nothing" in controller.job(job).warnings[0]
        serve(model, 1)
    assert capture.problems == ["The filter 'layer_id > 99' matched nothing."]


def test_a_filter_on_operators_says_that_it_needs_ops(controller):
    job = controller.attach(mlp())
    for ops in (False, True):
        controller.client.enable(job=job, filter='op == "aten.addmm"', ops=ops)
        assert ('needs "ops": true' in str(controller.job(job).warnings)) != ops


def test_a_command_goes_to_one_job_or_to_all(controller):
    jobs = [controller.attach(mlp()) for _ in range(2)]
    controller.client.enable(job=jobs[0])
    assert [controller.job(job).enabled for job in jobs] == [True, False]
    controller.client.enable()
    assert [controller.job(job).capture for job in jobs] == [f"{job}/c1" for job in jobs]


def test_when_one_job_fails_the_answer_says_which_applied_it(controller):
    whole, half = controller.attach(mlp()), controller.attach(mlp(), parallel={"tp": (0, 2)})
    answer = controller.http.post("/configure", json={"enable": True})

    assert answer.status_code == 409
    assert "rank 1 of 2 is not attached" in answer.json()["detail"]
    assert answer.json()["detail"].endswith(f"applied to: {whole}.")
    assert [controller.job(job).enabled for job in (whole, half)] == [True, False]
    assert controller.client.captures(job=half) == []


def test_each_replica_is_sealed_by_itself(controller, monkeypatch):
    models, job = {"a": mlp(), "b": mlp()}, None
    for replica, model in models.items():
        monkeypatch.setenv("DUMPD_REPLICA", replica)
        job = controller.attach(model, job)
    serve(models["a"], *range(100))
    controller.client.step(job=job)
    serve(models["a"], 1)
    serve(models["b"], 2)

    capture = controller.finished(job)
    assert capture.status == "complete"
    assert [capture.tensor("input.0", replica=replica)[0].item() for replica in models] == [1, 2]


def test_ranks_that_attached_at_different_points_are_refused(controller):
    first, second = mlp(), mlp()
    job = controller.attach(first, parallel={"tp": (0, 2)})
    controller.attach(second, job, parallel={"tp": (1, 2)})
    serve(first, 0)

    answer = controller.http.post("/step", json={"job": job})
    assert answer.status_code == 409
    assert "rank 0 is at step 1, rank 1 is at step 0" in answer.json()["detail"]
    assert not list((controller.folder / job).iterdir())


@pytest.mark.parametrize("limit", [{"max_seconds": 0.3}, {"max_bytes": 5000}], ids=str)
def test_a_limit_ends_the_capture_and_says_so(controller, limit):
    job = controller.attach(model := mlp())
    controller.client.enable(job=job, **limit)
    wait_until(lambda: serve(model, 1) or not controller.job(job).enabled)
    assert f"reached {next(iter(limit))}" in controller.job(job).warnings[0]


def test_manual_steps_on_a_live_model(controller):
    job = controller.attach(model := Function(lambda x: x), auto_step=False)
    serve(model, 0)
    controller.client.step(job=job)
    serve(model, 0)
    dumpd.step()
    serve(model, 1, 2)
    dumpd.step()

    capture = controller.finished(job)
    assert [capture.tensor("output", call=tags["call"])[0].item() for tags in capture.tags("output")] == [1, 2]


def test_the_api_documents_itself(controller):
    paths = controller.http.get("/openapi.json").json()["paths"]
    assert "filter" in paths["/configure"]["post"]["requestBody"]["content"]["application/json"]["schema"]["properties"]
    assert {"/step", "/reset", "/state", "/captures", "/compare", "/healthz"} < set(paths)
    assert controller.http.get("/docs").status_code == 200
