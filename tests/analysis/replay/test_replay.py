"""A capture is judged against a reference model, with no baseline run."""

import json
import shutil

import pytest
import torch
from torch import nn

from dumpd.analysis.replay.replay import replay
from dumpd.comparator.model.options import Options
from dumpd.core.errors import InvalidValueError
from dumpd_client import DumpClientError
from tests.support.architectures import RANDOM
from tests.support.bugs import fitting_kinds
from tests.support.captures import Report, during, in_steps, recorded
from tests.support.deployments import Deployment
from tests.support.forks import run_module
from tests.support.models import Function, llama, mlp, prompt
from tests.support.processes import ROOT, Controller
from tests.support.trials import Bench, Trial, bug_trials

pytestmark = pytest.mark.models

FACTORY = "tests.support.models:llama"
SUBTLE = (
    "norm epsilon, first layer",
    "one value head x 1.01",
    "decode positions + 1",
    "no all-reduce",
    "NaN from padding",
)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("bench"), RANDOM["llama"])


def replayed(capture, reference, sensitivity="auto", **options):
    return Report(list(replay(capture, reference, Options(**options), sensitivity=sensitivity)))


def broken_llama(*factors):
    model = llama()
    for layer, factor in enumerate(factors):
        getattr(model.model.layers[layer].mlp, ("gate_proj", "up_proj")[layer]).weight.data *= factor
    return model


@pytest.mark.parametrize(
    "deployment",
    [Deployment(feed="stages"), Deployment("bfloat16", "eager", True, "decode"), Deployment("float16", feed="batch")],
    ids=["stages", "sharded and decoding", "padded"],
)
def test_a_clean_capture_matches(bench, deployment):
    trial = Trial("", deployment, deployment)
    report = bench.judged(trial, bench.target(trial), "replay")
    assert (report.verdict, report.cause, report.problems) == ("match", None, [])
    assert report.tokens.target_compared == report.tokens.target_total


@pytest.mark.parametrize(
    "trial", [t for t in bug_trials(RANDOM["llama"], "bfloat16", 4) if t.bug in SUBTLE], ids=lambda t: t.bug
)
def test_a_bug_is_located_in_bfloat16(bench, trial):
    report = bench.judged(trial, bench.target(trial), "replay")
    assert (report.cause.module, report.other_causes) == (bench.culprit(trial), [])
    assert report.cause.kind in fitting_kinds(trial.bug)


def test_each_module_is_judged_on_its_own_error(tmp_path):
    report = replayed(recorded(tmp_path, broken_llama(2, 1.001), prompt()), FACTORY)
    modules = [cause.module for cause in (report.cause, *report.other_causes)]
    assert (modules, report.failed) == (["model.layers.0.mlp.gate_proj", "model.layers.1.mlp.up_proj"], 4)


def test_a_filtered_capture_with_other_names(tmp_path):
    served = llama()
    served = Function(lambda ids, inner=served: inner(ids), net=served)
    capture = recorded(tmp_path, served, prompt(), settings={"filter": "layer_id == 2"})
    assert replayed(capture, FACTORY).verdict == "match"
    with pytest.raises(InvalidValueError, match=r"lacks 13 of the capture's 13 modules.*--rename-target"):
        replayed(capture, FACTORY, preset="raw")
    assert (
        replayed(capture, FACTORY, renames=[{"match": r"^net\.", "replacement": "", "side": "target"}]).verdict
        == "match"
    )


def test_a_model_without_tokens_is_given_its_inputs_again(tmp_path):
    capture = during(tmp_path, mlp().bfloat16(), lambda model: [model(torch.randn(n, 4).bfloat16()) for n in (3, 5)])
    assert replayed(capture, "tests.support.models:mlp").verdict == "match"


@pytest.mark.parametrize("sensitivity", ["perturb", "rerun"])
def test_an_unstable_module_is_listed_and_not_blamed(tmp_path, sensitivity):
    def model():
        return nn.Sequential(nn.Tanh(), Function(lambda x: (x * 300).sin()), nn.Tanh())

    torch.manual_seed(0)
    capture = recorded(tmp_path, model(), torch.randn(32, 32).half())
    capture.replicas[0].ranks[0].manifest.setup["dtypes"] = ["float16"]
    assert replayed(capture, model(), "none").cause.module == "1"
    report = replayed(capture, model(), sensitivity)
    assert (report.verdict, [each.module for each in report.unstable]) == ("match", ["1"])


@pytest.mark.parametrize(
    ("settings", "reference", "said"),
    [
        ({"filter": "module == ''"}, FACTORY, "no tensor of any module below the root.*layer_id < 4"),
        ({}, "tests.support.models:nothing", "cannot be loaded: AttributeError.*package.module:factory"),
        ({}, "tests.support.models:prompt", "returned a Tensor"),
        ({}, "tests.support.models:mlp", "Give the model that was served"),
    ],
)
def test_what_does_not_fit_gets_a_message(tmp_path, settings, reference, said):
    with pytest.raises(InvalidValueError, match=said):
        replayed(recorded(tmp_path, llama(), prompt(), settings=settings), reference)


def test_a_capture_without_inputs_or_modules_gets_a_message(tmp_path):
    with pytest.raises(InvalidValueError, match="neither token ids nor all of the root's inputs"):
        replayed(recorded(tmp_path, mlp(), torch.ones(2, 4), settings={"filter": "layer_id == 0"}), mlp())
    with pytest.raises(InvalidValueError, match="Capture again with no filter"):
        replayed(in_steps(tmp_path, {"x": torch.ones(2)}), FACTORY)


def test_the_command_takes_a_folder_that_transformers_saved(tmp_path):
    (model := llama("transformers")).save_pretrained(tmp_path / "model")
    model.model.layers[1].mlp.up_proj.weight.data *= 1.02
    capture = recorded(tmp_path, model.bfloat16(), prompt())
    words = "replay", capture.path, "--reference", tmp_path / "model", "--output-format", "json"
    code, output = run_module("dumpd", *words)
    cause = json.loads(output.splitlines()[-1])["cause"]
    assert (code, cause["module"], cause["kind"]) == (1, "model.layers.1.mlp.up_proj", "different_weights")


def test_over_http_only_a_declared_reference_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for name, model in (("good", llama()), ("bad", broken_llama(1.01))):
        shutil.copytree(recorded(tmp_path, model, prompt()).path, tmp_path / "dumps" / name / "c1")
    with Controller(tmp_path / "dumps", "--reference", f"small={FACTORY}") as controller:
        client = controller.client
        summary = client.compare(target="bad", reference="small", effects=True)
        assert (summary.baseline, summary.cause.module) == ("small", "model.layers.0.mlp.gate_proj")
        assert "calibrated nothing" in " ".join(client.compare("good", "bad", noise="good").notes)
        exact = client.compare("good", "bad", exact=True)
        assert summary.effects[0]["module"] == exact.inexact[0]["modules"][0] == summary.cause.module
        assert exact.outputs["kl_mean"] == pytest.approx(summary.outputs["kl_mean"])
        refusals = {
            "goes with a replay": {"baseline": "good", "effects": True},
            "The references are: small": {"reference": FACTORY},
            "Give either": {"reference": "small", "baseline": "good"},
            "goes with a baseline": {"reference": "small", "noise": "good"},
        }
        for said, body in refusals.items():
            with pytest.raises(DumpClientError, match=said):
                client.compare(target="bad", **body)


def test_an_in_place_module_still_changes_its_callers_tensor(tmp_path):
    def model():
        first, relu, last = mlp()[0], nn.ReLU(inplace=True), nn.Tanh()
        return Function(lambda x: (relu(hidden := first(x)), last(hidden))[1], first=first, relu=relu, last=last)

    assert replayed(recorded(tmp_path, model(), torch.randn(9, 4)), model()).verdict == "match"


def test_beams_are_a_gap_and_no_bug(tmp_path):
    options = {"num_beams": 3, "max_new_tokens": 4, "pad_token_id": 0}
    capture = during(tmp_path, llama("transformers"), lambda model: model.generate(prompt() + 3, **options))
    report = replayed(capture, llama("transformers"))
    assert (report.verdict, report.tokens.target_compared) == ("incomplete", 3 * 12)


def test_training_mode_and_another_size_get_a_message(tmp_path):
    def model(width):
        return nn.Sequential(nn.Embedding(256, width), nn.Dropout(), nn.Tanh(), nn.Linear(width, width))

    with pytest.raises(InvalidValueError, match=r"Call model\.eval\(\)"):
        replayed(recorded(tmp_path, model(8), prompt()), model(8))
    with pytest.raises(InvalidValueError, match="few of its tensors have shapes that fit"):
        replayed(recorded(tmp_path, model(8).eval(), prompt()), model(16))
