"""Training on one rank: transformers' models that must match, and mistakes that must be located."""

import functools

import pytest
import torch
import transformers
from torch import nn

import dumpd
from dumpd.analysis.replay.replay import replay
from dumpd.comparator.model.options import Options
from dumpd.demo.small_llama import SmallLlama
from tests.support.captures import compared, new_folder
from tests.support.models import Function
from tests.support.training_styles import Leaky

pytestmark = pytest.mark.models

BATCHES = torch.randint(1, 256, (6, 2, 24), generator=torch.Generator().manual_seed(1))
_SIZES = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_CONFIGS = {
    "llama": {"intermediate_size": 96, "tie_word_embeddings": True},
    "gpt2": {"n_positions": 64, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "bert": {"intermediate_size": 96, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "mixtral": {"intermediate_size": 96, "num_key_value_heads": 2, "num_local_experts": 4},
}


def build(kind="llama", attention="sdpa", dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **_SIZES, **_CONFIGS[kind])
    maker = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    return maker.from_config(config, attn_implementation=attention).to(dtype).train()


def trained(parent, model, *, steps=3, parts=1, divides=True, autocast=False, clip=0.1, optimizer=None, **settings):
    """`parts` micro-batches make one step of the optimizer."""
    optimizer = (optimizer or torch.optim.AdamW)(model.parameters())
    with dumpd.record(folder := new_folder(parent), model, **(settings or {"grads": True, "params": True})):
        for batch in BATCHES[:steps]:
            for part in batch.chunk(parts):
                with torch.autocast("cpu", enabled=autocast):
                    logits = model(input_ids=part)["logits"]
                loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), part.flatten())
                (loss / (parts if divides else 1)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
    return dumpd.load(folder)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("baseline"), build(attention="eager"))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("kind", _CONFIGS)
def test_two_attention_back_ends_train_alike(tmp_path, kind, precision):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    target = trained(tmp_path, build(kind, "eager", dtype), steps=2, autocast=precision == "autocast")
    report = compared(trained(tmp_path, build(kind, dtype=dtype), steps=2), target)
    assert (report.verdict, report.problems, report.cause) == ("match", [], None)
    assert any(note.startswith("In a typical gradient") for note in report.notes)


@pytest.mark.parametrize("settings", [{"grads": True}, {"params": True}])
def test_weights_may_drift_where_only_some_of_training_is_captured(tmp_path, settings):
    runs = [trained(tmp_path, build("gpt2", attention), steps=6, **settings) for attention in ("sdpa", "eager")]
    assert compared(*runs).verdict == "match"


@pytest.mark.parametrize(
    ("kind", "optimizer", "rate"),
    [("llama", "RMSprop", 0.1), ("llama", "RMSprop", 0.4), ("gpt2", "RMSprop", 0.16), ("bert", "Adam", 0.13)],
)
def test_runs_that_blow_up_are_not_called_wrong(tmp_path, kind, optimizer, rate):
    unstable = functools.partial(getattr(torch.optim, optimizer), lr=rate)
    runs = [trained(tmp_path, build(kind, each), steps=4, optimizer=unstable) for each in ("sdpa", "eager")]
    assert compared(*runs).cause is None


def _before(path, change):
    return lambda model: model.get_submodule(path).register_forward_pre_hook(lambda _, given: change(*given))


def _after(path, change):
    return lambda model: model.get_submodule(path).register_forward_hook(lambda _, given, result: change(result))


_UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("plant", "module", "words"),
    [
        (_before("model.layers.0.mlp.act_fn", Leaky.apply), "model.layers.0.mlp.act_fn", "backward is wrong"),
        (_after("model.layers.1.mlp", Leaky.apply), "model.layers.1.mlp", "this module's own code"),
        (_after("model.embed_tokens", Leaky.apply), "model.embed_tokens", "tied to lm_head.weight"),
        (_before("model.layers.1.mlp", torch.Tensor.detach), "model.layers.1.mlp", "look for a detach"),
        (lambda model: model.get_submodule(_UP).weight.register_hook(lambda each: each * 1.05), _UP, "is computed"),
        (lambda model: model.get_submodule(_UP).requires_grad_(False), _UP, "in the baseline only"),
    ],
)
def test_a_mistake_in_the_backward_pass_is_located_though_gradients_are_clipped(
    tmp_path, baseline, plant, module, words
):
    plant(model := build())
    cause = compared(baseline, trained(tmp_path, model, steps=1), end_step=0).cause
    assert (cause.module, cause.step, words in cause.evidence) == (module, 0, True), cause


@pytest.mark.parametrize(
    ("change", "name", "step"),
    [
        ({"lr": 1.05e-3}, "model.embed_tokens.weight", 1),
        ({"weight_decay": 0}, "model.embed_tokens.weight", 1),
        ({"betas": (0.9, 0.95)}, "lm_head.weight.optimizer.exp_avg_sq", 0),
    ],
)
def test_another_optimizer_is_no_drift(tmp_path, baseline, change, name, step):
    target = trained(tmp_path, build(), steps=2, optimizer=functools.partial(torch.optim.AdamW, **change))
    cause = compared(baseline, target, end_step=1).cause
    assert (cause.name, cause.step) == (name, step), cause


def test_another_clipping_is_no_modules_fault(tmp_path, baseline):
    cause = compared(baseline, trained(tmp_path, build(), clip=0.2)).cause
    assert (cause.module, cause.kind, "clipped" in cause.evidence) == ("", "constant_scale", True)


def scaled(parent, scale, *, fused=False, unscales=True, **settings):
    """In float16, unless the scale is 1."""
    optimizer = torch.optim.AdamW((model := SmallLlama(1)).parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", scale, enabled=scale != 1)
    with dumpd.record(folder := new_folder(parent), model, grads=True, **settings):
        for batch in BATCHES[:2]:
            for part in batch.chunk(2):
                with torch.autocast("cpu", torch.float16, enabled=scale != 1):
                    logits = model(input_ids=part)["logits"]
                scaler.scale(nn.functional.cross_entropy(logits.flatten(0, 1).float(), part.flatten())).backward()
            if unscales:
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
            optimizer.zero_grad()
    return dumpd.load(folder)


def test_a_scaled_loss_matches_only_where_the_weights_gradients_show_it_undone(tmp_path):
    wide = scaled(tmp_path, 1, params=True)
    for fused in (False, True):
        report = compared(wide, scaled(tmp_path, 1024, fused=fused, params=True))
        assert (report.verdict, report.cause) == ("match", None)
    cause = compared(wide, scaled(tmp_path, 1024, unscales=False, params=True)).cause
    assert (cause.module, "how the loss is scaled" in cause.evidence) == ("", True)
    assert '"params": true' in compared(scaled(tmp_path, 1), scaled(tmp_path, 1024)).cause.evidence


def test_gradients_that_are_never_cleared_are_no_modules_fault(tmp_path, baseline):
    class Forgetful(torch.optim.AdamW):
        def zero_grad(self):
            pass

    cause = compared(baseline, trained(tmp_path, build(), optimizer=Forgetful)).cause
    assert (cause.module, cause.step, "cleared between steps" in cause.evidence) == ("", 1, True), cause


def test_a_weight_that_the_optimizer_lacks(tmp_path):
    def without_the_norm(weights):
        return torch.optim.AdamW(each for each in weights if each is not model.model.norm.weight)

    runs = trained(tmp_path, build(), steps=2), trained(tmp_path, model := build(), steps=2, optimizer=without_the_norm)
    cause = compared(*runs).cause
    assert (cause.name, "float8" in cause.evidence) == ("model.norm.weight", False)
    assert "has not been updated since in the target" in cause.evidence


def test_weights_gradients_alone_cannot_place_a_wrong_backward(tmp_path):
    _before("model.layers.1.mlp.act_fn", Leaky.apply)(model := build())
    cause = compared(*(trained(tmp_path, each, steps=1, params=True) for each in (build(), model))).cause
    assert 'capture with "grads": true' in cause.evidence


def test_a_small_bug_still_shows_after_the_weights_have_drifted(tmp_path, baseline):
    factors = iter([1, 1, 1.001])
    _after("model.layers.0.mlp.act_fn", lambda result: result * next(factors))(model := build())
    cause = compared(baseline, trained(tmp_path, model)).cause
    assert (cause.module, cause.step) == ("model.layers.0.mlp.act_fn", 2)


def test_accumulated_gradients_match_those_of_one_batch(tmp_path):
    whole, halves = (trained(tmp_path, SmallLlama(1), steps=2, parts=parts) for parts in (1, 2))
    for report in (compared(whole, halves), compared(halves, whole)):
        assert (report.verdict, report.of("lm_head.weight.grad").status) == ("match", "passed"), report.problems
    cause = compared(whole, trained(tmp_path, SmallLlama(1), steps=2, parts=2, divides=False)).cause
    assert (cause.module, "the loss differs" in cause.evidence) == ("", True)


def test_a_gradient_that_sums_over_the_batch_is_a_gap_where_batches_differ(tmp_path):
    runs = [trained(tmp_path, build("gpt2"), steps=1, parts=parts) for parts in (1, 2)]
    assert "wpe.output.grad" in compared(*runs).gaps
    assert compared(*runs, allow_skipped_pattern=r".*wpe.output.grad").verdict == "match"


def test_operators_under_autocast_may_round_as_it_does(tmp_path):
    runs = [trained(tmp_path, build(), steps=1, autocast=each, ops=True) for each in (False, True)]
    assert compared(*runs).cause is None


def test_operators_of_another_implementation_are_no_cause(tmp_path):
    def run_with(function):
        with dumpd.record(folder := new_folder(tmp_path), model := nn.Sequential(Function(function)), ops=True):
            model(torch.arange(64.0).view(2, 32))
        return dumpd.load(folder)

    report = compared(
        run_with(lambda x: (x * 2).sin() * 3),
        run_with(lambda x: (x + x).sin() * 3),
    )
    assert (report.verdict, report.failed, report.of("0.output").status) == ("incomplete", 0, "passed")


def test_a_replay_checks_the_forward_pass_and_says_what_it_left_out(tmp_path):
    capture = trained(tmp_path, build(), steps=2, grads=True, params=True, ops=True)
    first, both = (list(replay(capture, build(), Options(end_step=end)))[-1] for end in (0, 1))
    assert (first.verdict, "no gradient, optimizer or operator" in " ".join(first.notes)) == ("match", True)
    assert (both.cause.kind, "--end-step" in both.notes[-1]) == ("different_weights", True)
