"""Planted bugs are located and named, and runs without one raise no alarm."""

import pytest
import torch
from torch import nn

from dumpd.core.errors import DumpdError
from tests.support.architectures import RANDOM
from tests.support.bugs import TOKEN, fitting_kinds
from tests.support.captures import compared, during, in_steps, recorded
from tests.support.deployments import Deployment
from tests.support.models import Function, llama, prompt
from tests.support.trials import Bench, Trial, bug_trials, clean_trials

pytestmark = pytest.mark.models

MODELS = {"llama": RANDOM["llama"].with_layers(3), "mixtral": RANDOM["mixtral"]}
"""Mixtral needs its four layers for a near-tie in routing."""
BELOW_BFLOAT16_NOISE = ("norm epsilon, middle layer", "rope theta x 1.1", "decode positions + 1")
PLANTED = [
    ("llama", each)
    for dtype in ("float32", "bfloat16")
    for each in bug_trials(MODELS["llama"], dtype, 3)
    if dtype == "float32" or each.bug not in BELOW_BFLOAT16_NOISE
]
PLANTED += [
    ("mixtral", each)
    for dtype in ("float32", "bfloat16")
    for each in bug_trials(MODELS["mixtral"], dtype, 4)
    if "router" in each.bug
]
CLEAN = [(name, each) for name in RANDOM for each in clean_trials(RANDOM[name]) if each.target.dtype == "bfloat16"]
PLACES = {
    "one token zeroed": [TOKEN],
    "a stale token": [TOKEN],
    "decode positions + 1": [46],
    "zigzag reassembly": list(range(12, 48)),
}
IN_ATTENTION_SCORES = ("rope theta / 10", "rope theta x 1.1", "softmax scale x 1.15")
ON_THE_SECOND_RANK = ("one value head x 1.01", "one rank's norm differs", "a stage's own layer numbers")

torch.manual_seed(0)
HIDDEN = torch.randn(64, 32)


@pytest.fixture(scope="module")
def benches(tmp_path_factory):
    return {name: Bench(tmp_path_factory.mktemp(name), parts) for name, parts in MODELS.items()}


def named(value):
    return f"{value.label}, {value.target.dtype}" if isinstance(value, Trial) else None


@pytest.mark.parametrize(("model", "trial"), PLANTED, ids=named)
def test_a_planted_bug_is_the_one_cause(benches, model, trial):
    bench = benches[model]
    report = bench.judged(trial, bench.target(trial))
    cause = report.cause
    assert (cause.module, report.other_causes, cause.downstream) == (bench.culprit(trial), [], report.failed - 1)
    assert cause.kind in fitting_kinds(trial.bug)
    assert cause.ranks == ([1] if trial.bug in ON_THE_SECOND_RANK else [0, 1] if trial.target.is_sharded else [0])
    if trial.bug in IN_ATTENTION_SCORES:
        assert 0 not in cause.tokens, "the first token attends only to itself, whatever its score"
    elif trial.bug == "router logits rounded":
        assert 0 < len(cause.tokens) < 48, "rounding changes the choice of only some tokens"
    else:
        assert cause.tokens == PLACES.get(trial.bug, [])


@pytest.mark.parametrize(("model", "trial"), CLEAN, ids=named)
def test_a_clean_pair_matches_and_states_its_limit(benches, model, trial):
    report = benches[model].judged(trial, benches[model].target(trial))
    assert (report.verdict, report.cause) == ("match", None)
    assert 0.004 < report.detection_limit.typical <= report.detection_limit.worst
    assert report.notes[0].startswith("Detection limit")


def test_near_ties_in_routing_are_reported_as_such(benches):
    trial = Trial("", Deployment(), Deployment("bfloat16"))
    report = benches["mixtral"].judged(trial, benches["mixtral"].target(trial))
    assert (report.verdict, report.near_ties[0].name.rpartition(".mlp.")[2]) == ("match", "gate.output.2")
    assert "which is no bug" in report.notes[1]


def test_a_near_tie_whose_choice_was_not_captured(tmp_path):
    scores, experts = torch.randn(64, 8), torch.randn(8, 32, 32)
    scores[5, :2] = 9.0

    def mixture(nudge, broken=()):
        gate = Function(lambda x: scores + nudge * torch.eye(8)[0])
        route = Function(
            lambda x: (x[:, None] @ experts[gate(x).argmax(1)])[:, 0].index_fill(0, torch.tensor(broken).long(), 0),
            gate=gate,
        )
        return recorded(tmp_path, nn.Sequential(route, nn.Tanh()), HIDDEN)

    report = compared(mixture(1e-6), mixture(-1e-6))
    assert (report.verdict, report.near_ties[0].tokens) == ("match", [5])
    assert compared(mixture(1e-6), mixture(-1e-6, [9])).cause.module == "0"


def test_a_second_independent_cause_is_listed_and_the_same_one_in_each_layer_is_not(tmp_path):
    broken = llama()
    for layer in broken.model.layers[1:]:
        layer.self_attn.v_proj.weight.data *= 1.0001
    broken.model.layers[3].mlp.up_proj.weight.data *= 1.2
    report = compared(recorded(tmp_path, llama(), prompt()), recorded(tmp_path, broken, prompt()))
    modules = [cause.module for cause in (report.cause, *report.other_causes)]
    assert modules == ["model.layers.1.self_attn.v_proj", "model.layers.3.mlp.up_proj"]


def test_with_params_the_cause_is_the_weights(tmp_path):
    broken, settings = llama(dtype=torch.bfloat16), {"params": True}
    baseline = recorded(tmp_path, llama(), prompt(), settings=settings)
    assert compared(baseline, recorded(tmp_path, broken, prompt(), settings=settings)).verdict == "match"
    broken.model.layers[2].mlp.up_proj.weight.data[7] *= 1.02
    cause = compared(baseline, recorded(tmp_path, broken, prompt(), settings=settings)).cause
    assert (cause.name, cause.kind) == ("model.layers.2.mlp.up_proj.weight", "different_weights")


@pytest.mark.parametrize(
    ("change", "kind", "said"),
    [
        (lambda x: x * 0.5, "constant_scale", "times 0.5"),
        (lambda x: x + 0.25, "constant_offset", "plus 0.25"),
        (lambda x: x + HIDDEN[0], "constant_offset", "the same vector"),
        (lambda x: torch.cat([x[:1], x[:-1]]), "shifted_positions", "1 token earlier"),
        (lambda x: x.flip(0), "permuted_tokens", "row 0 holds row 63's"),
        (lambda x: x.half().float(), "lost_precision", "fits in float16"),
        (lambda x: x.log(), "non_finite", "NaN"),
        (lambda x: x + HIDDEN.flip(0, 1), "different_values", "median token"),
    ],
)
def test_each_pattern_is_named(tmp_path, change, kind, said):
    cause = compared(in_steps(tmp_path, {"x": HIDDEN}), in_steps(tmp_path, {"x": change(HIDDEN)})).cause
    assert (cause.kind, said in cause.evidence) == (kind, True)


def test_a_clean_run_widens_the_limit_for_a_noisy_kernel_and_narrows_it_for_a_quiet_one(tmp_path):
    def run(noisy, quiet, seed):
        torch.manual_seed(seed)
        values = {"noisy": noisy, "quiet": quiet}
        model = nn.ModuleDict(
            {
                key: Function(lambda x, size=size: (x.flip(1) + size * torch.randn_like(x)).bfloat16())
                for key, size in values.items()
            }
        )
        return during(tmp_path, Function(lambda x: [each(x) for each in model.values()], **model), lambda m: m(HIDDEN))

    baseline, clean = run(0, 0, 0), run(0.1, 0.004, 1)
    assert compared(baseline, run(0.1, 0.004, 2)).cause.module == "noisy"
    assert compared(baseline, run(0.1, 0.004, 2), noise=clean).verdict == "match"
    assert compared(baseline, run(0, 0.02, 2)).verdict == "match"
    assert compared(baseline, run(0, 0.02, 2), noise=clean).cause.module == "quiet"
    assert "calibrated nothing" in " ".join(compared(baseline, baseline, noise=baseline).notes)


def test_one_token_of_1024_in_bfloat16(tmp_path):
    bench = Bench(tmp_path, RANDOM["llama"].with_layers(2), length=1024)
    trial = Trial("", Deployment(), Deployment("bfloat16"), "one token zeroed", 1)
    cause = bench.judged(trial, bench.target(trial)).cause
    assert (cause.module, cause.tokens) == ("model.layers.1.mlp", [TOKEN])


def test_a_wrong_router_does_not_excuse_its_own_rerouting(tmp_path):
    model, ids = RANDOM["mixtral"].build(torch.bfloat16), prompt(64)
    baseline = recorded(tmp_path, model, ids)
    model.model.layers[1].mlp.gate.weight.data[0] *= 1.3
    assert compared(baseline, recorded(tmp_path, model, ids)).cause.module == "model.layers.1.mlp.gate"


def test_a_stray_cast_in_a_float32_model_is_lost_precision(tmp_path):
    broken = llama()
    broken.model.layers[1].mlp.register_forward_hook(lambda module, args, out: out.bfloat16())
    cause = compared(recorded(tmp_path, llama(), prompt()), recorded(tmp_path, broken, prompt())).cause
    assert (cause.module, cause.kind) == ("model.layers.1.mlp", "lost_precision")


def test_a_norm_that_takes_off_a_large_mean_raises_no_alarm(tmp_path):
    sides = (
        recorded(tmp_path, nn.Sequential(nn.LayerNorm(32)).to(each), (HIDDEN + 8).to(each))
        for each in (torch.float32, torch.bfloat16)
    )
    assert compared(*sides).verdict == "match"


def test_a_run_with_a_bug_is_refused_as_noise(tmp_path):
    broken = llama()
    broken.lm_head.weight.data *= 1.01
    baseline, target = (recorded(tmp_path, model, prompt()) for model in (llama(), broken))
    with pytest.raises(DumpdError, match=r"is not a clean run: at lm_head\.weight"):
        compared(baseline, target, noise=target)
