"""A replay's `effects` are held against really swapping each module, and its `outputs` against a free run."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

from dumpd.analysis.replay.replay import replay
from dumpd.comparator.model.options import Options
from dumpd.core.errors import InvalidValueError
from tests.support import serving, vllm_shaped
from tests.support.captures import Report, compared, during, recorded
from tests.support.effects import rank_correlation, rounded, swapped_kl
from tests.support.log_probs import assert_outputs
from tests.support.models import Function, llama, mlp, prompt
from tests.support.processes import ROOT, run_dumpd


def ranked(capture, reference):
    return Report(list(replay(capture, reference, Options(effects=True))))


def quantized(reference):
    """Its linears have from 4 to 7 bits."""
    target = copy.deepcopy(reference)
    linears = {path: each for path, each in target.named_modules() if isinstance(each, nn.Linear) and "layers" in path}
    for number, linear in enumerate(linears.values()):
        linear.weight.data = rounded(linear.weight.data, 4 + number % 4)
    return target, list(linears)


def assert_ranked_as_swaps_show(report, truth):
    found = {each.module: each.kl for each in report.effects}
    estimates, real = np.array([found[path] for path in truth]), np.array(list(truth.values()))
    assert rank_correlation(estimates, real) > 0.9
    assert np.abs(np.log2(estimates / real)).max() < 1
    assert [each.share for each in report.effects] == sorted((each.share for each in report.effects), reverse=True)
    assert sum(each.share for each in report.effects if each.module in truth) == pytest.approx(1)


def test_quantized_modules_rank_as_they_do_when_each_is_swapped_in(tmp_path):
    reference, ids = llama(), prompt(24)
    target, paths = quantized(reference)
    report = ranked(recorded(tmp_path, target, ids), reference)
    assert_ranked_as_swaps_show(report, swapped_kl(reference, target, paths, ids))
    assert_outputs(report, reference(ids)["logits"][0], target(ids)["logits"][0], [*ids[0, 1:], -1], rel=1e-3)


@pytest.mark.models
def test_a_decoded_capture_ranks_as_one_pass_does(tmp_path):
    reference, ids = serving.causal("qwen3"), serving.prompt(16)[None]
    target, paths = quantized(reference)
    report = ranked(during(tmp_path, target, serving.decoded(ids, 6)), reference)
    assert_ranked_as_swaps_show(report, swapped_kl(reference, target, paths, ids))
    assert_outputs(report, reference(ids).logits[0], target(ids).logits[0], [*ids[0, 1:], -1], rel=1e-3)


@pytest.mark.models
def test_a_head_that_is_wrong_for_the_prompts_last_token_alone_is_found(tmp_path):
    target = serving.causal("qwen3")
    with serving.scaled(target, "lm_head", calls=[0]):
        capture = during(tmp_path, target, lambda model: serving.generated(model, 4, serving.prompt(6)[None]))
    report = ranked(capture, serving.causal("qwen3"))
    assert (report.cause.module, report.effects[0].module, report.outputs.worst[0].position) == ("lm_head",) * 2 + (5,)


@pytest.mark.models
def test_the_head_of_a_rollout_is_not_outweighed_by_a_long_prompt(tmp_path):
    reference, target = serving.causal("qwen3"), serving.causal("qwen3")
    target.lm_head.weight.data = rounded(target.lm_head.weight.data, 4)
    capture = during(tmp_path, target, lambda model: serving.generated(model, 4, serving.prompt(60)[None]))
    report = ranked(capture, reference)
    assert (report.effects[0].module, report.effects[0].kl) == (
        "lm_head",
        pytest.approx(report.outputs.kl_mean, rel=0.3),
    )


@pytest.mark.models
def test_the_head_of_an_engine_has_the_kl_of_its_one_row(tmp_path):
    served = vllm_shaped.like_vllms(vllm_shaped.reference())
    served.lm_head.weight.data = rounded(served.lm_head.weight.data, 6)
    capture = during(tmp_path, served, lambda model: vllm_shaped.prefill(model, serving.prompt(30) % 50))
    report = ranked(capture, vllm_shaped.reference())
    assert report.effects[0].kl == pytest.approx(report.outputs.kl_mean, rel=0.4)


@pytest.mark.models
def test_a_missing_cap_is_the_roots_own_error(tmp_path):
    reference, target = (serving.causal("gemma2", final_logit_softcapping=cap) for cap in (4.0, None))
    linear = target.model.layers[0].mlp.up_proj
    linear.weight.data = rounded(linear.weight.data, 8)
    report = ranked(recorded(tmp_path, target, serving.prompt(12)[None]), reference)
    first, second, *_ = report.effects
    assert (first.module, second.module) == ("", "model.layers.0.mlp.up_proj")
    assert first.kl == pytest.approx(report.outputs.kl_mean, rel=0.4)


@pytest.mark.models
def test_a_router_that_picks_other_experts_is_named(tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    reference, target = (serving.causal("qwen3_moe", **sizes) for _ in range(2))
    router = target.model.layers[1].mlp.gate
    router.weight.data = rounded(router.weight.data, 2)
    report = ranked(recorded(tmp_path, target, serving.prompt(12)[None]), reference)
    assert any("the other picks of model.layers.1.mlp.gate do" in each for each in report.notes)


@pytest.mark.models
def test_an_encoder_decoder_is_replayed_in_one_pass_and_not_step_by_step(tmp_path):
    reference, target = serving.t5(), serving.t5()
    linear = target.get_submodule(path := "encoder.block.0.layer.1.DenseReluDense.wi")
    linear.weight.data = rounded(linear.weight.data, 4)
    given = {"input_ids": serving.prompt(7)[None], "labels": serving.prompt(5, 1)[None]}
    report = ranked(recorded(tmp_path, target, **given), reference)
    logits = (each(**given).logits[0] for each in (reference, target))
    assert_outputs(report, *logits, [*given["labels"][0, :-1], -1], rel=1e-3)
    assert report.effects[0].module == path
    with pytest.raises(InvalidValueError, match="decodes step by step"):
        ranked(during(tmp_path, target, lambda model: serving.generated(model, 3, given["input_ids"])), reference)


def test_a_large_error_that_moves_nothing_ranks_below_a_small_one_that_does(tmp_path):
    target = llama()
    target.lm_head.register_forward_hook(lambda module, args, output: output + 5)
    layer = target.model.layers[2].mlp
    layer.forward = lambda x: layer.down_proj(layer.act_fn(layer.gate_proj(x)) * layer.up_proj(x) * 1.02)
    first, *_ = ranked(recorded(tmp_path, target, prompt()), llama()).effects
    assert (first.module, first.share) == ("model.layers.2.mlp", pytest.approx(1, abs=1e-3))


def test_a_model_without_logits_is_ranked_by_its_result(tmp_path):
    reference, target, given = mlp(), mlp(), torch.randn(200, 4, generator=torch.Generator().manual_seed(1))
    reference[1].inplace = target[1].inplace = True
    for at in (0, 2):
        target[at].weight.data = rounded(target[at].weight.data, 5)
    swaps = [nn.Sequential(target[0], *reference[1:]), nn.Sequential(*reference[:2], target[2])]
    sizes = torch.stack([(each(given) - reference(given)).square().sum() for each in swaps]).detach()
    report = ranked(recorded(tmp_path, target, given), reference)
    assert {each.module: each.share for each in report.effects} == pytest.approx(
        dict(zip("02", (sizes / sizes.sum()).tolist(), strict=True)), abs=0.1
    )
    assert (report.outputs, report.effects[0].kl, reference[0].weight.requires_grad) == (None, None, True)


def test_what_cannot_be_ranked_says_why(tmp_path):
    target = mlp()
    target[0].weight.data[0, 0] = torch.nan
    report = ranked(capture := recorded(tmp_path, target, torch.ones(3, 4)), mlp())
    assert (report.verdict, report.effects, "Effects were not estimated" in report.notes[-1]) == (
        "diverged",
        None,
        True,
    )
    with pytest.raises(InvalidValueError, match="goes with a replay"):
        compared(capture, capture, effects=True)
    inner = mlp()
    with pytest.raises(InvalidValueError, match="No gradient reaches"):
        ranked(capture, Function(lambda input: inner(input).detach(), **dict(inner.named_children())))


def test_the_flag_prints_the_ranking(tmp_path):
    capture = recorded(tmp_path, quantized(llama())[0], prompt())
    words = "replay", capture.path, "--reference", "tests.support.models:llama", "--effects"
    said = run_dumpd(*words, "--report-path", file := tmp_path / "records", cwd=ROOT).stdout
    first = json.loads(file.read_text().splitlines()[-1])["effects"][0]
    assert f"effects   {first['module']}: {first['share']:.1%}" in said
