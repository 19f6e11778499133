"""`probe` against real servers, agents and a controller."""

import asyncio
import json
import os
import signal
import threading

import httpx
import pytest
import torch

import dumpd
from dumpd.agent.runtime.tags import current_request
from dumpd.cli.main import app
from dumpd_client import AsyncDumpClient, ConflictError, DumpClientError, InvalidRequestError, NotFoundError
from tests.support import vllm_shaped
from tests.support.models import llama
from tests.support.probes import probe_here
from tests.support.processes import run_dumpd, start_dumpd, wait_until

KEY = "sk-hunter2/secret"
SHORT = {"prompt": "Twelve bytes", "max_tokens": 3}


def too_loud(module, inputs, output):
    return output * 1.01


def loud_when_decoding(module, inputs, output):
    return output * 1.01 if output.shape[1] == 1 else output


def line_in(function):
    return f"{__file__}:{function.__code__.co_firstlineno + 1}"


def with_bug(path, hook=too_loud, layers=2, dtype=torch.float32):
    model = llama("transformers", dtype, layers=layers)
    model.get_submodule(path).register_forward_hook(hook)
    return model


def probed(controller, target, baseline, **options):
    return probe_here(controller, target.url, SHORT["prompt"], baseline=baseline.url, **options)


def state_of(controller, server):
    job = controller.job(server.job)
    captures = [each.id for each in controller.client.captures(job=server.job)]
    assert job.capture == (captures[-1] if captures else None)
    return job.enabled, job.settings, captures


def test_the_command_finds_the_line_on_a_busy_server_and_shows_and_stores_no_key(controller, serve, tmp_path):
    good, bad, bystander = serve(key=KEY), serve(with_bug("model.layers.1.mlp"), key=KEY), serve()
    controller.client.configure(job=bad.job, filter="layer_id == 0", mode="stats", name="mine", grads=True)
    controller.client.enable(job=bystander.job)
    before, stop = state_of(controller, bad), threading.Event()

    def other_user():
        with httpx.Client(headers={"Authorization": f"Bearer {KEY}", "X-Request-Id": "other"}, trust_env=False) as http:
            while not stop.wait(0.2):
                http.post(f"{bad.url}/v1/completions", json={"prompt": "~" * 9, "max_tokens": 1})

    (traffic := threading.Thread(target=other_user)).start()
    files = "--html", tmp_path / "report.html", "--report-path", tmp_path / "report.jsonl"
    try:
        done = run_dumpd(
            "probe", bad.url, "--baseline", f"{good.url}/v1", "--max-tokens", 2, "--url", controller.url, *files,
            OPENAI_API_KEY=KEY,
        )  # fmt: skip
    finally:
        stop.set()
        traffic.join()

    cause = json.loads((tmp_path / "report.jsonl").read_text().splitlines()[-1])["cause"]
    assert done.returncode == 1, done.stdout + done.stderr
    assert (cause["module"], cause["ranks"], cause["tags"]) == ("model.layers.1.mlp", [0], {})
    assert (cause["source"], cause["code"]) == (line_in(too_loud), "return output * 1.01")
    assert done.stdout.startswith("diverged at model.layers.1.mlp")
    assert all(line_in(too_loud) in text for text in (done.stdout, (tmp_path / "report.html").read_text()))
    assert f"The target is the job {bad.job}." in done.stderr
    is_enabled, settings, (kept,) = state_of(controller, bad)
    assert (is_enabled, settings, controller.job(bystander.job).enabled) == (*before[:2], True)
    capture = controller.finished(kept)
    assert (capture.steps, ord("~") in capture.tensor("input.0", step=0)) == (2, False)
    written = (path.read_bytes() for top in (controller.folder, tmp_path) for path in top.rglob("*") if path.is_file())
    assert not any(b"hunter2" in each for each in (*written, done.stdout.encode(), done.stderr.encode()))


def test_a_fault_in_decoding_is_found_behind_a_prefix_cache_by_the_async_client(controller, serve):
    good, bad = (serve(model, caches_prefixes=True) for model in (None, with_bug("model.norm", loud_when_decoding)))

    async def main():
        async with AsyncDumpClient(controller.url) as client:
            return await client.probe(bad.url, baseline=good.url, **SHORT)

    cause = (summary := asyncio.run(main())).cause
    assert [each.id for each in controller.client.comparisons(search=bad.job).comparisons] == [summary.id]
    assert (cause.module, cause.step, cause.tokens[0]) == ("model.norm", 1, 12)
    assert len(bad.requests[-1][1]["prompt"]) == len(SHORT["prompt"]) + 10
    assert cause.source == line_in(loud_when_decoding)
    assert bad.requests[-1][1]["prompt"] == good.requests[-1][1]["prompt"] != SHORT["prompt"]


@pytest.mark.parametrize("engines", [("own", "own"), ("sglang", "vllm")])
def test_where_the_tokens_part_both_go_on_with_the_targets(controller, serve, engines):
    def late(module, inputs, output):
        return output * 1.01 if output.shape[1] == 1 and seen[-1] >= 14 else output

    def second_best_at_first(logits, tokens):
        return int(logits.topk(2).indices[int(len(tokens) == 12)])

    good, bad, seen = serve(engine=engines[0]), serve(with_bug("model.norm", late), engine=engines[1]), []
    bad.model.model.rotary_emb.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(int(kwargs["position_ids"].max())), with_kwargs=True
    )
    bad.choose = second_best_at_first
    cause = probed(controller, bad, good, max_tokens=4).cause

    assert (cause.module, cause.tokens) == ("model.norm", [14])
    sent = [server.requests[-1][1] for server in (good, bad)]
    prompts = [body.get("input_ids") or body["prompt"] for body in sent]
    assert (prompts[0], len(prompts[0]), type(prompts[0])) == (prompts[1], 13, str if "own" in engines else list)
    assert all("cache_salt" in body for body in sent) == ("vllm" in engines)


def test_two_good_replicas_of_one_job_match_over_chat(controller, serve, monkeypatch):
    servers = []
    for replica in "ab":
        monkeypatch.setenv("DUMPD_REPLICA", replica)
        servers.append(serve(job=servers[0].job if servers else None, routes=["/v1/chat/completions"]))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    summary = probed(controller, *servers)
    assert (summary.verdict, summary.problems, summary.tokens["target_compared"]) == ("match", [], 14)
    assert not any("Authorization" in headers for headers, _ in servers[0].requests)


def test_servers_that_tokenize_differently_do_not_match(controller, serve):
    good, bad = serve(), serve()
    bad.encode = lambda text: list(text.replace("y", "Y").encode("latin-1"))
    summary = probed(controller, bad, good)
    assert (summary.verdict, "different tokens" in summary.problems[0]) == ("incomplete", True)


@pytest.mark.parametrize("has_baseline", [True, False])
def test_a_sampler_that_is_not_greedy_is_no_match(controller, serve, has_baseline):
    bad = serve()
    bad.choose = lambda logits, tokens: int(logits.topk(2).indices[int(len(tokens) == 13)])
    other = {"baseline": serve().url} if has_baseline else {"reference": f"{__name__}:reference"}
    summary = probe_here(controller, bad.url, SHORT["prompt"], **other)
    assert summary.verdict == "incomplete"
    assert "for position 13, although its logit" in summary.problems[-1]


def test_with_a_reference_the_last_token_that_was_asked_for_is_checked_too(controller, serve):
    bad = serve()
    bad.choose = lambda logits, tokens: int(logits.argmin() if len(tokens) == 12 else logits.argmax())
    summary = probe_here(controller, bad.url, SHORT["prompt"], reference=f"{__name__}:reference", max_tokens=1)
    assert (summary.verdict, "for position 12, although its logit" in summary.problems[-1]) == ("incomplete", True)


def test_another_last_token_from_the_same_logits_is_no_match(controller, serve):
    good, bad = serve(), serve()
    bad.choose = lambda logits, tokens: int(logits.argmin())
    summary = probed(controller, bad, good, max_tokens=1)
    assert (summary.verdict, "no tie in their logits" in summary.problems[0]) == ("incomplete", True)


@pytest.mark.models
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_inductor", [True, False])
def test_a_compiled_server_is_probed_as_it_runs_and_eagerly_only_to_see_more(controller, serve, is_inductor):
    def backend(graph, inputs):
        return graph.forward

    def loud(module, inputs, output):
        return output * (gains[0] if torch.compiler.is_compiling() else 1) * gains[1]

    def ran_eagerly(summary):
        return any("ran this request eagerly" in note for note in summary.notes)

    gains, model = torch.ones(2), llama("transformers", layers=2)
    (mlp := model.model.layers[1].mlp).act_fn.register_forward_hook(loud)
    mlp.compile(backend="inductor" if is_inductor else backend, dynamic=True)
    good, bad = serve(), serve(model)
    clean = probed(controller, bad, good, max_tokens=2)
    assert (clean.verdict, ran_eagerly(clean)) == ("match", not is_inductor)

    gains[0] = 1.01
    found = probed(controller, bad, good, max_tokens=1, max_bytes=300_000 if is_inductor else None)
    assert (found.cause.module, found.cause.source, ran_eagerly(found)) == ("model.layers.1.mlp", None, False)
    assert "only the compiled code" in found.notes[0]
    assert state_of(controller, bad)[2][-1] == found.target

    if is_inductor:
        gains[1] = 1.01
        cause = probed(controller, bad, good, max_tokens=1).cause
        assert (cause.module, cause.source) == ("model.layers.1.mlp.act_fn", line_in(loud))


def test_the_verdict_outlives_a_failed_capture_of_the_operators(controller, serve):
    good, bad = serve(), serve(with_bug("model.norm"))
    bad.before_answer = lambda body: len(bad.requests) == 3 and (503, {"error": "overloaded"})
    summary = probed(controller, bad, good, max_tokens=1)
    assert (summary.cause.module, "overloaded" in summary.notes[0]) == ("model.norm", True)
    assert state_of(controller, bad)[::2] == (False, [summary.target])


def reference():
    return llama("transformers", layers=2)


def test_a_reference_takes_the_place_of_a_baseline(controller, serve, capsys, monkeypatch):
    bad = serve(with_bug("model.layers.0.mlp"))
    arguments = ["probe", bad.url, "--reference", f"{__name__}:reference", "--max-tokens", "2", "--json"]
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # The command runs here, where transformers is imported.
    assert app([*arguments, "--url", controller.url], standalone_mode=False) == 1
    cause = json.loads(capsys.readouterr().out.splitlines()[-1])["cause"]
    assert (cause["module"], cause["source"]) == ("model.layers.0.mlp", line_in(too_loud))


def test_in_another_implementation_the_line_is_the_one_that_makes_the_wrong_tensor(controller, serve):
    def loud(module, inputs, output):
        return output[0] * 1.01, output[1]

    good = serve(vllm_shaped.reference())
    model = vllm_shaped.like_vllms(good.model)
    model.model.layers[1].mlp.down_proj.register_forward_hook(loud)
    (bad := serve(model)).forward = lambda ids, cache: (vllm_shaped.prefill(model, ids[0], current_request())[-1], None)
    good.encode = bad.encode = lambda text: [byte % vllm_shaped.VOCABULARY for byte in text.encode()]
    summary = probed(controller, bad, good, max_tokens=1)
    assert (summary.cause.module, summary.cause.source) == ("model.layers.1.mlp.down_proj", line_in(loud))
    assert "That line makes the tensor" in summary.notes[0]


def test_someone_elses_capture_is_never_ended(controller, serve):
    good, bad = serve(), serve()

    def start_one_on(server, at):
        def start(body):
            if body["max_tokens"] == at:
                controller.client.enable(job=server.job, name=f"theirs{len(bad.requests)}")

        return start

    # It starts before the probe has found the job, just before the probe's own, and in the middle of that.
    for server, at in ((good, 1), (good, 3), (bad, 3)):
        bad.before_answer = start_one_on(server, at)
        with pytest.raises(ConflictError, match=r"left running|Someone else's"):
            probed(controller, bad, good)
        job = controller.job(server.job)
        assert (job.enabled, "/theirs" in job.capture) == (True, True)
        controller.client.disable(job=server.job)
    assert not any("probe" in capture for server in (good, bad) for capture in state_of(controller, server)[2])


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_the_jobs_as_they_were(controller, serve, ending):
    good, bad, arrived, may_answer = serve(), serve(), threading.Event(), threading.Event()
    controller.client.configure(job=good.job, filter="layer_id == 0")
    before = [state_of(controller, server) for server in (good, bad)]
    good.before_answer = lambda body: body["max_tokens"] > 1 and (arrived.set(), may_answer.wait())[0]
    process = start_dumpd("probe", bad.url, "--baseline", good.url, "--url", controller.url)
    try:
        wait_until(lambda: arrived.is_set() or process.poll() is not None)
        assert controller.job(good.job).enabled
        os.kill(process.pid, ending)
        assert process.wait() == 130
    finally:
        may_answer.set()
        process.kill()
    assert [state_of(controller, server) for server in (good, bad)] == before


@pytest.mark.parametrize("method", ["POST", "GET"], ids=["before it has an id", "while it runs"])
def test_an_interrupt_leaves_no_comparison_on_the_controller(controller, serve, monkeypatch, method):
    good, bad, client = serve(), serve(), controller.client
    before, send = client.comparisons().total, client._send

    def interrupted(request):
        if request.method != method or not request.path.startswith("/compare"):
            return send(request)
        monkeypatch.undo()
        if method == "POST":
            send(request)
        assert client.comparisons().total == before + 1
        raise KeyboardInterrupt

    monkeypatch.setattr(client, "_send", interrupted)
    with pytest.raises(KeyboardInterrupt):
        client.probe(bad.url, baseline=good.url, **SHORT)
    assert (client.comparisons().total, state_of(controller, bad)[2], state_of(controller, good)[2]) == (before, [], [])


def test_errors_name_the_remedy_and_not_the_key(controller, serve, monkeypatch):
    good, bad = serve(), serve(key=KEY)

    def refused(error, words, **changes):
        with pytest.raises(error, match=words) as raised:
            controller.client.probe(**{"target": bad.url, "baseline": good.url, **SHORT, **changes})
        assert "hunter2" not in f"{raised.value} {raised.value.__cause__}"

    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    refused(DumpClientError, "Put its API key in OPENAI_API_KEY")
    for key, words in (("hunter2", "refuses the key"), ("hunter2\nx", "not one word")):
        monkeypatch.setenv("OPENAI_API_KEY", key)
        refused(DumpClientError, words)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    refused(InvalidRequestError, "password or a query", target="http://me:hunter2@127.0.0.1:1")
    refused(InvalidRequestError, "Give either", baseline=None)
    refused(InvalidRequestError, "1 or more", max_tokens=0)
    refused(InvalidRequestError, "same replica", baseline=bad.url)
    good.models = ["a", "b"]
    refused(InvalidRequestError, "'a, b'. Choose one with --model")
    bad.before_answer = lambda body: body["max_tokens"] > 1 and (500, {"error": f"failed for {KEY}"})
    refused(DumpClientError, r"answered 500.*failed for \*\*\*", model="a")
    assert state_of(controller, bad)[::2] == (False, [])
    monkeypatch.setattr(dumpd, "context", lambda **_: torch.no_grad())
    monkeypatch.setattr("dumpd_client._probe.recording._ATTACH_SECONDS", 0)
    refused(NotFoundError, r"dumpd.context\(request_id", model="a")


def between_layers(model):
    """Makes the model's own loop over its layers change what it hands to the last."""
    layer = model.model.layers[3]

    class Louder(torch.nn.ModuleList):
        def __getitem__(self, at):
            found = list(self)
            found[3] = lambda hidden, **more: layer(hidden * 1.0001, **more)
            return found[at]

    model.model.layers.__class__ = type("ModuleList", (Louder,), {})


@pytest.mark.models
@pytest.mark.parametrize("bug", [None, "model.layers.3.self_attn.k_proj", "model"])
def test_a_model_that_does_not_fit_is_compared_in_pieces_that_miss_nothing(controller, serve, bug):
    model, budget, sizes = llama("transformers"), 300_000, []
    if bug == "model":
        between_layers(model)
    elif bug:  # It is too small to show in any layer's result, so only the pieces inside the layers can find it.
        model.get_submodule(bug).register_forward_hook(lambda module, inputs, output: output * 1.00003)
    good, bad = serve(llama("transformers")), serve(model)
    controller.client.configure(job=bad.job, max_bytes=budget)

    def note(sentence):
        if sentence.startswith("Comparing") and not (made := controller.client.get_capture(bad.job)).settings["ops"]:
            sizes.append(made.bytes)

    summary = probed(controller, bad, good, max_tokens=2, progress=note)
    assert (summary.cause and summary.cause.module) == bug
    assert (len(sizes) > 1, max(sizes) < 1.2 * budget) == (True, True)  # The files' headers come on top.
    assert bug or (summary.verdict, summary.scope["filters"]) == ("match", {})


@pytest.mark.models
def test_a_probe_in_pieces_names_the_line_of_a_fault_in_decoding(controller, serve):
    path, said = "model.layers.2.mlp.act_fn", []
    good, bad = serve(llama("transformers", layers=3)), serve(with_bug(path, loud_when_decoding, layers=3))
    cause = probed(controller, bad, good, max_tokens=2, max_bytes=150_000, progress=said.append).cause
    assert (cause.module, cause.step, cause.source) == (path, 1, line_in(loud_when_decoding))
    assert "Capturing model.layers.2." in said


@pytest.mark.models
def test_a_budget_that_nothing_fits_is_no_match(controller, serve):
    good, bad = (serve(llama("transformers", layers=1)) for _ in range(2))
    summary = probed(controller, bad, good, max_tokens=1, max_bytes=1000)
    assert (summary.verdict, "Raise --max-bytes" in summary.problems[0]) == ("incomplete", True)
