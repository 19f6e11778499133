"""`request_id` and padding, on transformers' continuous batching and on an adapter of our own."""

import pytest
import torch
from torch import nn

import dumpd
from dumpd.engines import Adapter, EngineStep, Packing
from tests.support.captures import compared, during, recorded
from tests.support.continuous import PROMPTS, generate_together
from tests.support.models import Function, llama, mlp


def test_one_request_of_a_continuous_batch_is_captured_alone_and_matches_a_plain_pass(controller, tmp_path):
    model, new_tokens = llama("transformers"), {"before": 6, "probe": 3, "after": 6}
    expected = generate_together(model, new_tokens)
    job = controller.attach(model)
    with controller.client.capture(job=job, request_id="probe"):
        assert generate_together(model, new_tokens) == expected

    capture, tokens = controller.finished(job), PROMPTS["probe"] + expected["probe"][:-1]
    steps = [capture.tensor("input.input_ids", step=step)[0].tolist() for step in range(capture.steps)]
    assert capture.problems == []
    assert [token for step in steps for token in step] == tokens
    assert len(steps[0]) < len(PROMPTS["probe"]), "the prompt should have shared its first step"
    assert all(steps)
    report = compared(recorded(tmp_path, llama("transformers"), torch.tensor([tokens])), capture)
    assert (report.verdict, report.problems) == ("match", [])
    assert report.of("output.logits").status == "passed"


def test_the_pass_that_sizes_a_continuous_batchs_cache_is_no_step(tmp_path):
    with dumpd.record(tmp_path, model := llama("transformers"), filter="module == ''"):
        generate_together(model, dict.fromkeys(PROMPTS, 1))
    capture = dumpd.load(tmp_path)
    tokens = [token for step in range(capture.steps) for token in capture.tensor("input.input_ids", step=step)[0]]
    assert sorted(tokens) == sorted(token for prompt in PROMPTS.values() for token in prompt)


def serve(model, requests, padding=0):
    """An engine in a few lines. A request's tokens all have its number."""
    ids = torch.tensor([number for number, length in requests.items() for _ in range(length)] + [0] * padding)
    names = [f"r{number}" for number in requests]
    with Adapter("ours").step(model, EngineStep(names, lambda: Packing(names, list(requests.values()), ids))):
        return model(ids)


def embedding(**extras):
    def run(ids):
        hidden = ids[:, None].float().expand(-1, 4)
        for name, child in model.named_children():
            child(extras[name](hidden))
        return hidden

    model = Function(run, **{name: nn.Identity() for name in extras})
    return model


def test_only_steps_that_hold_the_request_count(controller):
    job = controller.attach(model := embedding())
    controller.client.step(2, job=job, request_id="r2")
    for requests in ({1: 3}, {1: 1, 2: 2, 3: 1}, {1: 1}, {3: 1, 2: 1}, {2: 1}):
        serve(model, requests, padding=2)

    capture = controller.finished(job)
    assert (capture.steps, capture.problems) == (2, [])
    assert [capture.tensor("output", step=step).tolist() for step in (0, 1)] == [[[2] * 4] * 2, [[2] * 4]]


def test_what_cannot_be_told_apart_is_left_out_and_counted(tmp_path):
    model = embedding(summed=lambda x: x.sum(0), turned=lambda x: x.T, listed=lambda x: x[:, 0].tolist(), same=abs)
    capture = during(tmp_path, model, lambda _: serve(model, {77: 3, 2: 2}), request_id="r2")

    kept = ["turned.input.0", "turned.output", "same.input.0", "same.output"]
    assert capture.names() == ["input.0", "cu_seqlens_q", "request_ids", *kept, "output"]
    assert capture.tensor("turned.output").tolist() == [[2, 2]] * 4
    assert "dropped 4 tensors: the request's rows could not be told" in capture.problems[0]
    stored = b"".join(path.read_bytes() for path in capture.path.rglob("*.safetensors"))
    assert not any(secret in stored for secret in (b"77.0", b"r77", torch.tensor(77.0).numpy().tobytes()))


def test_without_a_request_padding_is_cut_off_and_the_rest_is_kept(tmp_path):
    model = embedding(summed=lambda x: x.sum(0))
    capture = during(tmp_path, model, lambda _: serve(model, {1: 1, 2: 2}, padding=5))
    assert capture.problems == []
    assert (capture.tensor("input.0").tolist(), capture.tensor("summed.output").shape) == ([1, 2, 2], (4,))
    assert (capture.tensor("cu_seqlens_q"), capture.tensor("request_ids")) == ([0, 1, 3], ["r1", "r2"])


def test_a_plain_server_names_its_requests_with_context(controller):
    job = controller.attach(model := mlp())
    with controller.client.capture(job=job, request_id="b"):
        for number, request in enumerate("abc"):
            with dumpd.context(request_id=request):
                model(torch.full((1, 4), float(number)))
    capture = controller.finished(job)
    assert (capture.steps, capture.tensor("input.0").tolist()) == (1, [[1.0] * 4])


def test_a_request_that_never_comes_is_named(controller):
    job = controller.attach(model := embedding())
    with controller.client.capture(job=job, request_id="typo"):
        serve(model, {1: 3})
    assert "no step held the request 'typo'" in controller.finished(job).problems[0]


@pytest.mark.parametrize("request_id", ["", 7, "x" * 257])
def test_a_bad_request_id_is_refused(controller, request_id):
    job = controller.attach(mlp())
    answer = controller.http.post("/step", json={"job": job, "request_id": request_id})
    assert (answer.status_code, "request_id" in answer.json()["detail"]) == (400, True)


def test_a_step_whose_root_never_ran_says_which_modules_were_silent(tmp_path):
    def replay_a_graph(model):
        model(torch.zeros(1, 4))
        with Adapter("ours").step(model, EngineStep(["r1"])):
            pass

    (problem,) = during(tmp_path, mlp(), replay_a_graph).problems
    assert "step 1: 3 selected modules (0, 1, 2) stayed silent" in problem
    assert '"eager": true' in problem


def test_modules_that_were_silent_from_the_first_step_on_are_named_once(tmp_path):
    def replay_a_graph(model):
        with Adapter("ours").step(model, EngineStep(["r1"])):
            pass

    problems = during(tmp_path, mlp(), replay_a_graph, filter='module == "0"').problems
    (problem,) = [each for each in problems if "silent" in each]
    assert "step 0: 1 selected module (0) stayed silent, since a CUDA graph or a compiled one ran in its" in problem


def test_rows_that_only_happen_to_be_as_many_are_left_out(tmp_path):
    def run(ids):
        model.experts(ids)
        return ids

    def serve_with_prompt_logprobs(_):
        serve(model, {77: 3, 2: 2})
        for rows in ([77, 2], [77, 77]):
            model.lm_head(torch.tensor(rows))

    model = Function(run, lm_head=nn.Identity(), experts=Function(lambda ids: dumpd.dump("routed", ids.flip(0))))
    capture = during(tmp_path, model, serve_with_prompt_logprobs, request_id="r2")
    assert (capture.tensor("lm_head.output", call=0).tolist(), "routed" in capture.names()) == ([2], False)
    assert "dropped 3 tensors" in capture.problems[0]


@pytest.mark.parametrize(("request_id", "rows"), [(None, [77, 77, 2]), ("r2", [2])])
def test_padding_that_the_engine_adds_after_describing_the_batch_is_cut_off(tmp_path, request_id, rows):
    class Model(nn.Sequential):
        def forward(self, input_ids):
            return self[0](input_ids[:, None].float())

    def serve_in_a_larger_graph(model):
        ids, names = torch.tensor([77, 77, 2]), ["r77", "r2"]
        with Adapter("ours").step(model, EngineStep(names, lambda: Packing(names, [2, 1], ids))):
            model(nn.functional.pad(ids, (0, 5)))

    capture = during(tmp_path, Model(nn.Identity()), serve_in_a_larger_graph, request_id=request_id)
    assert (capture.problems, capture.tensor("0.output").flatten().tolist()) == ([], rows)


@pytest.mark.parametrize("names_the_others", [True, False])
def test_what_the_next_user_runs_before_the_root_is_not_stored(controller, names_the_others):
    job = controller.attach(model := Function(abs, encoder=nn.Identity()))
    with controller.client.capture(job=job, request_id="probe"):
        for request in ("probe", "secret"):
            with dumpd.context(**{"request_id": request} if names_the_others or request == "probe" else {}):
                dumpd.dump("prompt", request)
                dumpd.dump("answer", model(model.encoder(torch.ones(1))))
    capture = controller.finished(job)
    assert capture.names() == ["prompt", "encoder.input.0", "encoder.output", "input.0", "output", "answer"]
    assert (capture.tensor("prompt"), len(capture.tags())) == ("probe", 6)


def test_a_shared_step_with_no_packing_keeps_no_rows_and_no_text(tmp_path):
    def run(model):
        with Adapter("ours").step(model, EngineStep(["other", "probe"])):
            dumpd.dump("prompts", str(model(torch.tensor([77, 2]))))

    assert during(tmp_path, embedding(), run, request_id="probe").names() == []
