"""`dumpd repro`, and the script that it writes."""

import importlib
import json
import os
import runpy
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import dumpd
from dumpd.analysis.repro import folder
from dumpd.comparator.model.options import Options
from dumpd.core.errors import InvalidValueError
from tests.support.captures import compared, during
from tests.support.continuous import PROMPTS, generate_together
from tests.support.models import Function, llama, prompt
from tests.support.processes import new_job, run_dumpd

OWN_MODEL = """
import torch
from torch import nn

class Cache:
    def __init__(self):
        self.keys, self.length = {}, 0

class Attention(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.key = number, nn.Linear(16, 16)
        self.register_buffer("gain", torch.full((16,), GAIN), persistent=False)

    def forward(self, x, cache):
        keys = cache.keys.setdefault(self.number, torch.zeros(1, 32, 16))
        keys[:, cache.length : cache.length + x.shape[1]] = self.key(x)
        seen = keys[:, : cache.length + x.shape[1]]
        scores = (x @ seen.mT).masked_fill(torch.ones(x.shape[1], seen.shape[1]).triu(cache.length + 1) > 0, -1e9)
        return scores.softmax(-1) @ seen * self.gain * (STRIDED if not x.is_contiguous() and cache.length else 1)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(256, 32), nn.ModuleList(map(Attention, range(2)))

    def forward(self, input_ids, cache):
        hidden = self.embed(input_ids)[..., ::2]
        for layer in self.layers:
            hidden = layer(hidden, cache)
        cache.length += input_ids.shape[1]
        return hidden

def make():
    torch.manual_seed(0)
    model = Model()
    model.layers[1].key.weight.data[3] *= WEIGHT
    model.layers[1].key.bias.data *= BIAS
    return model.eval()
"""
GOOD = {"GAIN": "1.0", "STRIDED": "1.0", "WEIGHT": "1.0", "BIAS": "1.0"}
IS_BROKEN = SimpleNamespace(now=True)


@pytest.fixture(autouse=True)
def _scripts_run_in_this_process(monkeypatch):
    """A new process would take seconds to import torch and transformers."""
    monkeypatch.setattr(folder, "subprocess", SimpleNamespace(run=lambda command, **_: ran(command[1].parent)))


def ran(out):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["repro.py"])
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(out / "repro.py"), run_name="__main__")
    return subprocess.CompletedProcess([], ended.value.code, "", "")


def written(tmp_path, baseline, target, model):
    summary = compared(baseline, target).records[-1]
    return folder.write_repro(baseline, target, summary, str(model), Options(), tmp_path / "out")


@pytest.fixture
def own(tmp_path, monkeypatch):
    """A model in a file of its own, which `edit` rewrites."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    name = f"model_of_{new_job()}"

    def edit(**changes):
        text = OWN_MODEL
        for word, value in (GOOD | changes).items():
            text = text.replace(word, value)
        (tmp_path / f"{name}.py").write_text(text)
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    def captured(settings=None, **changes):
        def decode(model):
            cache = module.Cache()
            for ids in prompt(8).split([6, 1, 1], dim=1):
                model(ids, cache)

        module = edit(**changes)
        return during(tmp_path, module.make(), decode, **(settings or {}))

    return SimpleNamespace(edit=edit, captured=captured, factory=f"{name}:make")


def test_the_command_writes_a_script_that_needs_no_dumpd_and_passes_once_the_code_is_mended(tmp_path, own):
    good, bad = own.captured(), own.captured(STRIDED="1.01")
    done = run_dumpd("repro", good.path, bad.path, "--model", own.factory, "--out", "out", cwd=tmp_path)
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["The fault shows."]), done.stderr
    assert "layers.0 differs from the baseline" in done.stdout
    assert "overwrites nothing" in run_dumpd("repro", "a", "b", "--model", "m", "--out", "out", cwd=tmp_path).stderr

    for capture in (good, bad):
        shutil.rmtree(capture.path)
    moved = (tmp_path / "out").rename(tmp_path / "elsewhere")
    (moved / "dumpd.py").write_text("raise ImportError")
    own.edit(STRIDED="1")
    mended = subprocess.run([sys.executable, moved / "repro.py"], cwd=os.sep, capture_output=True, text=True)
    assert (mended.returncode, "layers.0 agrees" in mended.stdout) == (0, True), mended.stderr


@pytest.mark.parametrize("fault", [{"GAIN": "1.001"}, {"WEIGHT": "1.1", "BIAS": "1.5"}])
def test_a_wrong_buffer_or_weight_is_mended_in_the_model(tmp_path, own, fault):
    assert written(tmp_path, own.captured(), own.captured(**fault), own.factory).shows_the_fault
    own.edit()
    assert ran(tmp_path / "out").returncode == 0


def test_weights_that_only_the_target_has_must_be_captured(tmp_path, own):
    good, bad, whole = own.captured(), own.captured(WEIGHT="1.1"), own.captured({"params": True}, WEIGHT="1.1")
    own.edit()
    outcome = written(tmp_path, good, bad, own.factory)
    assert (outcome.shows_the_fault, "--params" in outcome.advice) == (False, True)
    assert written(tmp_path, good, whole, own.factory).shows_the_fault
    own.edit(WEIGHT="-3.0")
    outcome = written(tmp_path, good, bad, own.factory)
    assert (outcome.shows_the_fault, "neither" in outcome.advice) == (False, True)


def test_a_port_is_checked_against_a_baseline_with_other_names(tmp_path, own):
    names = {
        "layers": "blocks",
        "self.key,": "self.k,",
        "self.key(": "self.k(",
        "self.key =": "self.k =",
        "].key.": "].k.",
    }
    good, bad = own.captured(), own.captured(**names, STRIDED="1.01")
    assert written(tmp_path, good, bad, own.factory).shows_the_fault
    own.edit(**names)
    assert ran(tmp_path / "out").returncode == 0


def with_a_stale_cache(dtype=torch.float32):
    """One attention writes wrong values into its cache, which shows only when a later step reads them."""

    def damage(module, args, kwargs, output):
        if IS_BROKEN.now and output[0].shape[1] > 1 and (cache := kwargs["cache"]) is not None:
            cache.layers[module.layer_idx].values[:, :, :4] *= -1

    model = llama("transformers", dtype, layers=3)
    model.model.layers[2].self_attn.register_forward_hook(damage, with_kwargs=True)
    return model


def generated(tmp_path, model):
    return during(tmp_path, model, lambda _: model.generate(prompt(), max_new_tokens=3, pad_token_id=255))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_attention_fills_its_cache_again_and_is_checked_against_one_whole_pass(tmp_path, monkeypatch, dtype):
    bad = generated(tmp_path, with_a_stale_cache(dtype))
    tokens = torch.cat([bad.tensor("input.input_ids", step=step) for step in range(3)], 1)
    good = during(tmp_path, llama("transformers", layers=3), lambda model: model(tokens))

    assert written(tmp_path, good, bad, f"{__name__}:with_a_stale_cache").shows_the_fault
    calls = torch.load(tmp_path / "out/calls.pt", weights_only=False)
    assert [call["step"] for call in calls] == [0, 1]
    assert calls[0]["kwargs"]["cache"].layers[0].keys.untyped_storage().nbytes() <= 4, "no other layer's keys are kept"
    monkeypatch.setattr(IS_BROKEN, "now", False)
    assert ran(tmp_path / "out").returncode == 0


def test_a_padded_batch_is_called_as_it_was_captured(tmp_path, monkeypatch):
    def run(model):
        mask = torch.tensor([[1] * 12, [0] * 3 + [1] * 9])
        model.generate(torch.cat([prompt(), prompt() + 1]), attention_mask=mask, max_new_tokens=2, pad_token_id=0)

    good, bad = (during(tmp_path, model, run) for model in (llama("transformers", layers=3), with_a_stale_cache()))
    assert written(tmp_path, good, bad, f"{__name__}:with_a_stale_cache").shows_the_fault
    monkeypatch.setattr(IS_BROKEN, "now", False)
    assert ran(tmp_path / "out").returncode == 0


def loud_past_the_prompts():
    def damage(module, args, kwargs, output):
        is_loud = (kwargs["position_ids"] == 7) & (IS_BROKEN.now and output[0].shape[1] < 8)
        return (output[0] * (1 + 0.1 * is_loud)[..., None], *output[1:])

    model = llama("transformers", layers=2)
    model.model.layers[1].self_attn.register_forward_hook(damage, with_kwargs=True)
    return model


def served(tmp_path, model):
    return during(tmp_path, model, lambda _: generate_together(model, dict.fromkeys(PROMPTS, 2)))


def test_one_request_of_an_engines_batch_is_decoded_again_alone(tmp_path, monkeypatch):
    good, bad = served(tmp_path, llama("transformers", layers=2)), served(tmp_path, loud_past_the_prompts())
    assert written(tmp_path, good, bad, f"{__name__}:loud_past_the_prompts").shows_the_fault
    calls = torch.load(tmp_path / "out/calls.pt", weights_only=False)
    assert torch.cat([call["kwargs"]["position_ids"][0] for call in calls]).tolist() == list(range(8))
    monkeypatch.setattr(IS_BROKEN, "now", False)
    assert ran(tmp_path / "out").returncode == 0


def test_a_checkpoint_needs_only_its_config(tmp_path):
    model = llama("transformers", layers=2)
    good = generated(tmp_path, model)
    model.config.rms_norm_eps = 1e-3
    model.save_pretrained(checkpoint := tmp_path / "checkpoint")
    assert written(
        tmp_path, good, generated(tmp_path, type(model).from_pretrained(checkpoint)), checkpoint
    ).shows_the_fault

    shutil.rmtree(checkpoint)
    out = tmp_path / "out"
    assert ran(out).returncode == 1
    assert sum(file.stat().st_size for file in out.iterdir()) < 50_000
    config = json.loads((out / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 1e-6}))
    assert ran(out).returncode == 0


@pytest.mark.parametrize("window", [12, 14])
def test_a_wrong_sliding_window_goes_with_its_fix(tmp_path, window):
    from transformers import MistralConfig, MistralForCausalLM

    def saved(window):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
        model = MistralForCausalLM(MistralConfig(vocab_size=256, num_hidden_layers=1, sliding_window=window, **sizes))
        model.save_pretrained(tmp_path / "checkpoint")
        return model.eval()

    good, bad = (generated(tmp_path, saved(each)) for each in (13, window))
    assert written(tmp_path, good, bad, tmp_path / "checkpoint").shows_the_fault
    saved(13)
    assert ran(tmp_path / "out").returncode == 0


def test_where_it_cannot_be_built_it_says_what_to_capture_and_writes_nothing(tmp_path, own):
    def refused(words, baseline, target, model=own.factory):
        with pytest.raises(InvalidValueError, match=words):
            written(tmp_path, baseline, target, model)
        assert list(tmp_path.glob("out/*")) == []

    refused("match, so no module", own.captured(), own.captured())
    for settings, words in (({"mode": "stats"}, '"mode": "tensors"'), ({"filter": "kind == 'output'"}, "--filter")):
        refused(words, own.captured(settings), own.captured(settings, STRIDED="1.1"))
    refused("has no module layers.0", own.captured(), own.captured(STRIDED="1.1"), "tests.support.models:mlp")

    def from_the_middle(model):
        with torch.no_grad():
            cache = model(prompt()).cache
        return during(tmp_path, model, lambda _: model(prompt(5), cache=cache, position_ids=12 + torch.arange(5)[None]))

    captures = map(from_the_middle, (llama("transformers", layers=3), with_a_stale_cache()))
    refused("Start the capture before the request", *captures, f"{__name__}:with_a_stale_cache")


def test_for_a_fault_in_the_backward_pass_it_gives_a_check_that_shows_the_fault(tmp_path):
    def trained(gain):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), Function(lambda x: gain * x - (gain - 1) * x.detach()))
        with dumpd.record(path := tmp_path / str(gain), model, grads=True):
            model(torch.randn(4, 8)).square().sum().backward()
        return model, dumpd.load(path)

    (_, good), (model, bad) = trained(1), trained(2)
    with pytest.raises(InvalidValueError, match=r"step=0: .* 1.input.\*, pass 1.output.grad .* with 1.input.0.grad\."):
        written(tmp_path, good, bad, "unused:factory")
    given = good.tensor("1.input.0", step=0).requires_grad_()
    model[1](given).backward(good.tensor("1.output.grad", step=0))
    torch.testing.assert_close(given.grad, 2 * good.tensor("1.input.0.grad", step=0))
