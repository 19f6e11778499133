"""vLLM against transformers, on a small model of vLLM's shape."""

import json

import pytest
import torch

import dumpd
from dumpd.analysis.replay.replay import replay
from dumpd.comparator.model.options import Options
from tests.support.captures import compared, during, recorded
from tests.support.vllm_shaped import like_vllms, prefill, reference
from tests.support.weights import quantized

TOKENS = torch.arange(11) * 37 % 100


def summaries(folder, theirs, bug=None, **settings):
    """Of the comparison in both directions, and of the replay."""
    model = like_vllms(theirs)
    if bug:
        bug(model.model.layers[1])
    capture = during(folder, model, lambda _: prefill(model, TOKENS), **settings)
    baseline = recorded(folder, theirs, TOKENS[None], settings=settings)
    return compared(baseline, capture), compared(capture, baseline), list(replay(capture, theirs, Options()))[-1]


@pytest.mark.parametrize(
    ("family", "dtype", "settings"),
    [
        ("Llama", torch.bfloat16, {}),
        ("Llama", torch.float32, {"filter": "kind == 'input'"}),
        ("Mistral", torch.float32, {"filter": "layer_id == 0"}),
        ("Qwen2", torch.float32, {"params": True}),
        ("Qwen3", torch.float32, {"filter": "kind == 'output'"}),
        ("Gemma2", torch.float32, {}),
    ],
)
def test_a_correct_model_matches(tmp_path, family, dtype, settings):
    found = summaries(tmp_path, reference(family, dtype), **settings)
    assert [(each.verdict, each.problems) for each in found] == [("match", [])] * 3


def wrong_keys(layer):
    layer.self_attn.qkv_proj.weight.data[32:40] *= 1.3


def wrong_rotation(layer):
    layer.self_attn.rotary_emb.rates *= 1.1


def wrong_activation(layer):
    layer.mlp.act_fn.activate = torch.relu


def wrong_after_the_last_child(layer):
    layer.mlp.register_forward_hook(lambda module, given, made: made * 1.01)


@pytest.mark.parametrize(
    ("family", "bug", "module"),
    [
        ("Llama", wrong_keys, "self_attn.k_proj"),
        ("Qwen3", wrong_rotation, "self_attn"),
        ("Gemma2", wrong_activation, "mlp"),
        ("Llama", wrong_after_the_last_child, "mlp"),
    ],
)
def test_a_bug_is_located(tmp_path, family, bug, module):
    assert {each.cause.module for each in summaries(tmp_path, reference(family), bug)} == {f"model.layers.1.{module}"}


def test_a_value_with_no_counterpart_is_a_gap_if_nothing_that_it_feeds_was_kept(tmp_path):
    found = summaries(tmp_path, reference(), wrong_activation, filter="search('act_fn|up_proj|gate_proj', name)")
    assert [each.verdict for each in found[:2]] == ["incomplete"] * 2
    assert "the filter left out what it feeds" in found[0].gaps
    assert found[2].cause.module == "model.layers.1.mlp"  # The reference has the counterpart that was filtered out.


@pytest.mark.parametrize(("is_kept", "verdict"), [(False, "incomplete"), (True, "match")])
def test_hidden_states_as_wide_as_the_vocabulary_are_not_taken_for_logits(tmp_path, monkeypatch, is_kept, verdict):
    monkeypatch.setattr("tests.support.vllm_shaped.VOCABULARY", 48)
    ids = torch.arange(20)
    kept = "layer_id == 0 or module == ''" + " or module == 'logits_processor'" * is_kept
    capture = during(tmp_path, like_vllms(theirs := reference()), lambda model: prefill(model, ids), filter=kept)
    assert compared(recorded(tmp_path, theirs, ids[None]), capture).verdict == verdict
    assert list(replay(capture, theirs, Options()))[-1].verdict == "match"
    theirs.model.norm.weight.data[:8] *= 1.05
    assert list(replay(capture, theirs, Options()))[-1].verdict == "diverged"


def test_the_engine_is_recorded_and_not_guessed_from_a_modules_name(tmp_path):
    theirs, own = reference(), torch.nn.Sequential()
    own.add_module("logits_processor", torch.nn.Embedding(100, 4))
    captures = [
        during(tmp_path, like_vllms(theirs), lambda model: prefill(model, TOKENS)),
        recorded(tmp_path, torch.nn.Sequential(theirs), TOKENS[None]),
        recorded(tmp_path, own, TOKENS),
    ]
    assert [each.replicas[0].ranks[0].manifest.engine for each in captures] == ["vllm", "transformers", "torch"]


def test_a_capture_of_the_first_release_names_no_engine_and_still_matches(tmp_path):
    folder = during(tmp_path, like_vllms(theirs := reference()), lambda model: prefill(model, TOKENS)).path
    (file,) = folder.glob("*/manifest.json")
    file.write_text(json.dumps({key: value for key, value in json.loads(file.read_text()).items() if key != "engine"}))
    assert compared(recorded(tmp_path, theirs, TOKENS[None]), dumpd.load(folder)).verdict == "match"


def against(folder, theirs, own, **options):
    return compared(
        recorded(folder, theirs, TOKENS[None]), during(folder, own, lambda _: prefill(own, TOKENS)), **options
    )


def test_fused_weights_are_compared_row_by_row(tmp_path):
    own = like_vllms(theirs := reference("Qwen2")).bfloat16()
    assert against(tmp_path, theirs, own).verdict == "match"
    own.model.layers[1].self_attn.qkv_proj.weight.data[32:40] *= 1.02
    cause = against(tmp_path, theirs, own).cause
    assert (cause.name, cause.kind) == ("model.layers.1.self_attn.k_proj.weight", "different_weights")
    assert "rows 0 to 7" in cause.evidence


def test_a_quantized_model_matches(tmp_path):
    own = like_vllms(quantized(theirs := reference(), "int8", "row"))
    assert against(tmp_path, theirs, own, quantized=True).verdict == "match"
    assert against(tmp_path, theirs, own).verdict == "diverged"


def test_another_family_goes_by_its_own_names_unless_the_preset_is_given(tmp_path):
    own = like_vllms(theirs := reference())
    own.__class__ = type("Other", (type(own),), {})
    wrong_keys(own.model.layers[1])
    modules = [against(tmp_path, theirs, own, preset=each).cause.module for each in ("sglang_dev", "vllm_transformers")]
    assert modules == ["model.layers.1.self_attn.qkv_proj", "model.layers.1.self_attn.k_proj"]
