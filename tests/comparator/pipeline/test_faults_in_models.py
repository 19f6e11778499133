"""Faults of the kinds that are reported against real engines, in small models of real families."""

import copy
import math

import pytest
import torch
import transformers
from torch import nn

from dumpd.analysis.replay.replay import replay
from dumpd.comparator.model.options import Options
from tests.support.captures import Report, compared, during, recorded
from tests.support.models import Function
from tests.support.processes import run_dumpd

pytestmark = pytest.mark.models

BF16 = torch.bfloat16
IDS = torch.randint(3, 200, (1, 48), generator=torch.Generator().manual_seed(1))
UNFINGERPRINTED = {"fingerprints": False}
_SIZES = {"vocab_size": 200, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 4}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 128**-0.5}
DEEPSEEK = {"n_routed_experts": 32, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
DEEPSEEK |= {"moe_intermediate_size": 32, "q_lora_rank": 64, "kv_lora_rank": 32, "v_head_dim": 32}
DEEPSEEK |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16}


def built(family="llama", dtype=BF16, attention="sdpa", **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES | config)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().to(dtype)
    return model


def decoding(first, between=lambda model: None):
    def run(model):
        cache = None
        for chunk in IDS.split([first, *[1] * (IDS.shape[1] - first)], 1):
            cache = model(chunk, cache=cache).cache
            between(model)

    return run


@pytest.mark.parametrize(("layers", "head"), [(4, 8), (24, 32)])
def test_a_depth_near_the_size_of_a_head_makes_no_mixture_of_a_dense_model(tmp_path, layers, head):
    sizes = {"num_hidden_layers": layers, "head_dim": head}
    baseline = recorded(tmp_path, built(dtype=torch.float32, **sizes), IDS, settings=UNFINGERPRINTED)
    model = built(**sizes)
    assert compared(baseline, recorded(tmp_path, model, IDS)).verdict == "match"
    model.model.layers[1].mlp.down_proj.weight.data *= 2
    cause = compared(baseline, recorded(tmp_path, model, IDS)).cause
    assert (cause.module, cause.kind) == ("model.layers.1.mlp.down_proj", "constant_scale")


@pytest.mark.parametrize("first", [48, 24])
def test_a_window_that_only_the_last_tokens_feel(tmp_path, first):
    baseline, model = recorded(tmp_path, built(attention="eager"), IDS), built()

    def windowed(module, args, kwargs):
        end = int(kwargs["position_ids"].max()) + 1
        back = kwargs["position_ids"][0, :, None] - torch.arange(end)
        return args, kwargs | {"attention_mask": ((back >= 0) & (back < 40))[None, None]}

    model.model.layers[2].self_attn.register_forward_pre_hook(windowed, with_kwargs=True)
    cause = compared(baseline, during(tmp_path, model, decoding(first))).cause
    assert (cause.module, min(cause.tokens) >= 40) == ("model.layers.2.self_attn", True)


def with_router_biases(dtype, attention="sdpa", mean=0.0, spread=0.3, held_in=torch.float32):
    model = built("deepseek_v3", dtype, attention, **DEEPSEEK)
    for number, layer in enumerate(model.model.layers[1:]):
        bias = mean + spread * torch.rand(32, generator=torch.Generator().manual_seed(number))
        layer.mlp.gate.e_score_correction_bias = bias.to(held_in)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_a_router_that_loses_its_bias_in_decoding_is_no_tie(tmp_path, dtype):
    def forget(model):
        model.model.layers[2].mlp.gate.e_score_correction_bias.zero_()

    baseline = during(tmp_path, with_router_biases(dtype, "eager"), decoding(39))
    assert compared(baseline, during(tmp_path, with_router_biases(dtype), decoding(39))).verdict == "match"
    cause = compared(baseline, during(tmp_path, with_router_biases(dtype), decoding(39, forget))).cause
    assert (cause.module, cause.kind) == ("model.layers.2.mlp.gate", "changed_routing")


def test_a_routers_bias_that_bfloat16_cannot_hold(tmp_path):
    def run(attention, held_in):
        return recorded(tmp_path, with_router_biases(BF16, attention, 6.82, 0.24, held_in), IDS)

    baseline = run("eager", torch.float32)
    clean, cause = compared(baseline, run("sdpa", torch.float32)), compared(baseline, run("sdpa", BF16)).cause
    assert (clean.verdict, clean.scope.tokens_checked < 1, clean.scope.left_out[-1]) == ("match", True, "tied tokens")
    assert (cause.module, cause.kind) == ("model.layers.1.mlp.gate", "changed_routing")
    assert "e_score_correction_bias has lost" in cause.evidence


def test_a_tie_excuses_neither_the_tokens_before_it_nor_its_own_in_later_modules(tmp_path):
    baseline, model = recorded(tmp_path, with_router_biases(torch.float32), IDS), with_router_biases(BF16)
    tied = compared(baseline, recorded(tmp_path, model, IDS)).near_ties[0].tokens[0]
    model.model.layers[3].input_layernorm.register_forward_hook(
        lambda module, args, out: out.index_copy(1, torch.tensor([tied]), -out[:, tied : tied + 1])
    )
    assert compared(baseline, recorded(tmp_path, model, IDS)).verdict != "match"


def test_integers_that_pick_nothing_are_no_tie(tmp_path):
    def run(dtype, distance):
        torch.manual_seed(0)
        config = transformers.T5Config(vocab_size=200, d_model=64, d_kv=16, d_ff=64, num_layers=2, num_heads=4)
        model = transformers.T5EncoderModel(config).to(dtype).eval()
        model.encoder.block[0].layer[0].SelfAttention.relative_attention_max_distance = distance
        return recorded(tmp_path, model, IDS)

    report = compared(run(torch.float32, 128), run(BF16, 32))
    assert report.cause.module == "encoder.block.0.layer.0.SelfAttention"
    assert "relative_attention_max_distance is 128 in the baseline, 32 in the target" in report.cause.evidence
    assert report.setup_differences[0].startswith(f"{report.cause.module}.relative_attention_max_distance: 128")


@pytest.mark.parametrize("layer", [0, 3])
def test_an_adapter_with_the_wrong_scale_that_moves_its_layer_by_two_percent(tmp_path, layer):
    def run(attention, scale):
        model = built(attention=attention)
        base, down, up = (
            model.model.layers[layer].self_attn.v_proj,
            nn.Linear(128, 16, False),
            nn.Linear(16, 128, False),
        )
        nn.init.normal_(down.weight, std=128**-0.5), nn.init.normal_(up.weight, std=0.025 / 32)
        adapted = Function(lambda x: base(x) + up(down(x)) * scale, base=base, down=down, up=up).to(BF16)
        model.model.layers[layer].self_attn.v_proj = adapted
        return recorded(tmp_path, model, IDS)

    baseline = run("eager", 32 / math.sqrt(16))
    assert compared(baseline, run("sdpa", 32 / math.sqrt(16))).verdict == "match"
    assert compared(baseline, run("sdpa", 32 / 16)).cause.module == f"model.layers.{layer}.self_attn.v_proj"


def test_a_dropped_bias_and_a_trip_through_float8_are_named(tmp_path):
    def run(attention, change=None):
        model = built(attention=attention, attention_bias=True)
        projection = model.model.layers[3].self_attn.o_proj
        projection.bias.data.normal_(0, 0.1)
        projection.register_forward_hook(lambda module, args, out: change(module, out) if change else out)
        return recorded(tmp_path, model, IDS)

    changes = lambda module, out: out - module.bias, lambda module, out: out.to(torch.float8_e4m3fn).to(out)
    baseline = run("eager")
    causes = [compared(baseline, run("sdpa", change)).cause for change in changes]
    assert [each.kind for each in causes] == ["constant_offset", "lost_precision"]
    assert {each.module for each in causes} == {"model.layers.3.self_attn.o_proj"}


def test_an_epsilon_is_the_cause_only_where_it_changes_a_result(tmp_path):
    baseline, model = recorded(tmp_path, built(), IDS), built()
    model.model.layers[1].self_attn.attention_dropout = 0.5
    report = compared(baseline, recorded(tmp_path, model, IDS))
    assert (report.verdict, "attention_dropout: 0.0 in the baseline, 0.5" in report.setup_differences[-1]) == (
        "match",
        True,
    )
    model.model.layers[2].input_layernorm.variance_epsilon = 1e-4
    cause = compared(baseline, recorded(tmp_path, model, IDS)).cause
    assert (cause.module, "variance_epsilon is 1e-06" in cause.evidence) == ("model.layers.2.input_layernorm", True)


def rounded(weight, scheme):
    """With a scale for each row or, for four bits, for each group of 32."""
    groups = weight.float().view(-1, 32) if scheme == "int4" else weight.float()
    scales = groups.abs().amax(1, keepdim=True) / {"fp8": 448, "int8": 127, "int4": 7}[scheme]
    values = (groups / scales).to(torch.float8_e4m3fn).float() if scheme == "fp8" else (groups / scales).round()
    return (values * scales).view_as(weight)


def quantized(model, scheme):
    model = copy.deepcopy(model)
    for linear in (each for each in model.model.modules() if isinstance(each, nn.Linear)):
        linear.weight.data.copy_(rounded(linear.weight.data, scheme))
    return model


@pytest.mark.parametrize("method", ["comparison", "replay"])
@pytest.mark.parametrize("scheme", ["fp8", "int8", "int4"])
def test_quantized_weights_match_and_one_wrong_scale_is_the_cause(tmp_path, scheme, method):
    def judged(target, **options):
        if method == "replay":
            return Report(list(replay(target, built(dtype=torch.float32, num_hidden_layers=3), Options(**options))))
        return compared(baseline, target, **options)

    unquantized = built(num_hidden_layers=3)
    baseline = recorded(tmp_path, unquantized, IDS)
    model, wrong = quantized(unquantized, scheme), "model.layers.2.mlp.down_proj"
    unasked = judged(clean := recorded(tmp_path, model, IDS))
    assert (unasked.cause.kind, "--quantized" in unasked.notes[0]) == ("different_weights", True)
    assert judged(clean, quantized=True).verdict == "match"
    hook = model.get_submodule(wrong).register_forward_hook(lambda module, args, out: out * 2)
    assert judged(recorded(tmp_path, model, IDS), quantized=True).cause.module == wrong
    hook.remove()
    model.get_submodule(wrong).weight.data *= 1.1
    cause = judged(recorded(tmp_path, model, IDS), quantized=True).cause
    assert (cause.module, cause.kind) == (wrong, "different_weights")


def test_quantized_is_a_flag_and_goes_with_stored_weights_and_with_a_filter(tmp_path):
    for settings in ({"params": True}, {"filter": "name == 'model.layers.3.output'"}, UNFINGERPRINTED):
        sides = [recorded(tmp_path, each, IDS, settings=settings) for each in (built(), quantized(built(), "fp8"))]
        assert compared(*sides, quantized=True).verdict == "match", settings
    assert run_dumpd("compare", *(each.path for each in sides), "--quantized").returncode == 0


def test_a_stored_buffer_is_a_weight_unless_it_is_state(tmp_path):
    def run(table, count):
        model = Function(lambda x: (model.calls.add_(1), x * model.table)[1])
        model.register_buffer("table", torch.full((32,), table)), model.register_buffer("calls", torch.tensor([count]))
        return recorded(tmp_path, model.eval(), torch.ones(4, 32), settings={"params": True})

    assert compared(run(1.5, 0.0), run(1.5, 7.0)).verdict == "match"
    cause = compared(run(1.5, 0.0), run(1.6, 0.0)).cause
    assert (cause.name, cause.kind) == ("table", "different_weights")
