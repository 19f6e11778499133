import math
from dataclasses import replace

import pytest
import torch

import dumpd
from tests.support.architectures import RANDOM
from tests.support.captures import compared, during, new_folder, recorded, zigzag
from tests.support.deployments import Deployment
from tests.support.models import llama, mlp, prompt
from tests.support.processes import run_dumpd
from tests.support.training_styles import Leaky
from tests.support.trials import Bench, Trial, bug_trials, clean_trials

STATS = {"mode": "stats"}
X = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
DTYPES = ("float32", "float16", "bfloat16")


def summarized(parent, *ranks, size=None, dims=None):
    folder, size = new_folder(parent), size or len(ranks)
    for rank, value in enumerate(ranks):
        with dumpd.record(folder, parallel={"tp": (rank, size)} if size > 1 else None, **STATS):
            dumpd.dump("x", value, dims=dims)
    return dumpd.load(folder)


def with_one(tensor, value):
    changed = tensor.clone()
    changed.view(-1)[5] = value
    return changed


@pytest.mark.parametrize("modes", [("stats", "stats"), ("tensors", "stats"), ("stats", "tensors")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_equal_runs_match_and_a_small_change_is_located(tmp_path, modes, dtype):
    model, broken = llama(dtype=dtype, layers=2), llama(dtype=dtype, layers=2)
    broken.model.layers[1].mlp.up_proj.weight.data *= 1.03
    baseline, clean, wrong = (
        recorded(tmp_path, each, prompt(), settings={"mode": mode})
        for each, mode in ((model, modes[0]), (model, modes[1]), (broken, modes[1]))
    )
    report = compared(baseline, clean)
    assert (report.verdict, "Only statistics were compared" in report.notes[0]) == ("match", True)
    assert compared(baseline, wrong).cause.module == "model.layers.1.mlp.up_proj"


MASK = torch.ones(8, 16).triu(9).bool()
BIG = torch.arange(128) + 2**40
UNLIKE = {
    "rows swapped": (X, X.roll(1, 0)),
    "transposed": (X[:, :8], X[:, :8].T),
    "negated": (X - X.mean(), X.mean() - X),
    "one element": (X, with_one(X, X.view(-1)[5] + 0.1)),
    "one NaN": (X, with_one(X, math.nan)),
    "NaN elsewhere": (with_one(X, math.nan), with_one(X.flip(0), math.nan).flip(0)),
    "Inf for -inf": (with_one(X, math.inf), with_one(X, -math.inf)),
    "a mask moved over zeros": (with_one(0 * X, -math.inf), with_one(0 * X, -math.inf).flip(0)),
    "negated under a mask": (X.masked_fill(MASK, -1e30), (-X).masked_fill(MASK, -1e30)),
    "negated under -inf": (X.masked_fill(MASK, -math.inf), (-X).masked_fill(MASK, -math.inf)),
    "float64": (X.double(), X.double() * (1 + 1e-9)),
    "conjugate": (torch.complex(X, X), torch.complex(X, -X)),
    "one bool moved": (MASK, MASK.roll(1, 0)),
    "one id of many": (torch.arange(50_000), with_one(torch.arange(50_000), 6)),
    "two ids swapped": (torch.arange(50_000), torch.cat([torch.tensor([1, 0]), torch.arange(2, 50_000)])),
    "a large id": (BIG, with_one(BIG, BIG[5] + 1)),
    "another shape": (X, X.view(16, 8)),
    "a number": (1, 2),
}


@pytest.mark.parametrize("case", UNLIKE)
def test_unlike_tensors_never_match(tmp_path, case):
    baseline, target = (summarized(tmp_path, each) for each in UNLIKE[case])
    assert compared(baseline, target).verdict != "match"


@pytest.mark.parametrize(
    "value", [X[:0], X * 0, with_one(X, -math.inf), X.double() * 1e300, MASK, X.to(torch.float8_e5m2)]
)
def test_odd_tensors_match_themselves_in_either_mode(tmp_path, value):
    with dumpd.record(whole := new_folder(tmp_path)):
        dumpd.dump("x", value)
    for baseline in (summarized(tmp_path, value), dumpd.load(whole)):
        assert compared(baseline, summarized(tmp_path, value)).verdict == "match"


def test_shards_earn_only_what_their_statistics_show(tmp_path):
    def verdict(*ranks, **options):
        return compared(summarized(tmp_path, X), summarized(tmp_path, *ranks, **options)).verdict

    assert (verdict(X, X), verdict(X, X * 1.01), verdict(X[:4], X[4:] * 1.01)) == ("match", "diverged", "diverged")
    assert verdict(X, size=2) == verdict(X[:4], X[4:]) == verdict(X[4:], X[:4]) == "incomplete"
    assert verdict(X / 4, X * 0.75) == verdict(zigzag(X, 0, 2), zigzag(X, 1, 2)) == "incomplete"
    report = compared(summarized(tmp_path, X[:4], X[4:]), summarized(tmp_path, X[4:], X[:4]))
    assert report.verdict == "diverged"


def test_every_nth_step_is_compared_and_a_lacking_step_is_a_gap(tmp_path):
    def capture(steps, wrong=None):
        def run(model):
            for step in range(steps):
                model[2].bias.fill_(step == wrong)
                model(X[:, :4] + step)

        return during(tmp_path, mlp(), run, filter="step % 5 == 0", **STATS)

    baseline = capture(12)
    assert [compared(baseline, capture(steps)).verdict for steps in (12, 8)] == ["match", "incomplete"]
    cause = compared(baseline, capture(12, wrong=10)).cause
    assert (cause.module, cause.step) == ("2", 10)


def test_a_wrong_backward_is_located(tmp_path):
    def capture(attention="sdpa", is_wrong=False):
        model = llama("transformers", attention=attention, layers=2).train()
        optimizer, norm = torch.optim.SGD(model.parameters(), 0.01, 0.9), model.model.layers[1].input_layernorm
        if is_wrong:
            norm.forward = lambda x, plain=norm.forward: plain(Leaky.apply(x))
        with dumpd.record(folder := new_folder(tmp_path), model, grads=True, params=True, **STATS):
            for _ in range(2):
                optimizer.zero_grad()
                model(prompt(), labels=prompt(), use_cache=False).loss.backward()
                optimizer.step()
        return dumpd.load(folder)

    baseline = capture("eager")
    assert compared(baseline, capture()).verdict == "match"
    assert compared(baseline, capture(is_wrong=True)).cause.module == "model.layers.1.input_layernorm"


def test_rounding_in_16_bits_matches_only_by_a_rule_of_the_users(tmp_path):
    wide, narrow = (recorded(tmp_path, llama(dtype=each), prompt(), settings=STATS) for each in (None, torch.bfloat16))
    report = compared(wide, narrow)
    assert (report.verdict, report.failed, len(report.problems)) == ("incomplete", 0, 1)
    assert "--diff-threshold '.*' 'rel_l2 <= 0.1'" in report.gaps
    assert run_dumpd("compare", wide.path, narrow.path, "--diff-threshold", ".*", "rel_l2 <= 0.1").returncode == 0
    with pytest.raises(dumpd.DumpdError, match="Use rel, rel_l2 or cosine"):
        compared(wide, narrow, diff_threshold=[{"match": ".*", "predicate": "max_abs <= 1"}])


@pytest.fixture(scope="module")
def benches(tmp_path_factory):
    return {name: Bench(tmp_path_factory.mktemp(name), parts.with_layers(2), **STATS) for name, parts in RANDOM.items()}


def fed_alike(trial):
    """Statistics cannot be cut by token."""
    feed = "one" if trial.target.feed == "stages" else trial.target.feed
    return replace(trial, baseline=replace(trial.baseline, feed=feed))


@pytest.mark.models
@pytest.mark.parametrize("name", RANDOM)
def test_clean_pairs_raise_no_alarm(benches, name):
    padded = [
        Trial("padded", Deployment(each, "eager", feed="batch"), Deployment(each, feed="batch")) for each in DTYPES
    ]
    for trial in (*clean_trials(RANDOM[name]), *padded):
        report = benches[name].judged(trial, benches[name].target(trial))
        is_plain = trial.target.dtype == "float32" and trial.label in ("sharded", "eager")
        assert report.verdict in (("match",) if is_plain else ("match", "incomplete")), (trial, report.cause)
        assert ("batched differently" in report.gaps) == (trial.label in ("batched", "decoding"))


@pytest.mark.models
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", RANDOM)
def test_no_planted_bug_matches_and_float32_locates_them(benches, name, dtype):
    bench = benches[name]
    for trial in map(fed_alike, bug_trials(RANDOM[name], dtype, bench.layers)):
        report = bench.judged(trial, bench.target(trial))
        outcome = bench.outcome(trial, report)
        assert (outcome, report.verdict) != ("missed", "match"), trial
        if outcome == "wrong place":
            assert "It may start earlier" in report.cause.evidence, trial
        if dtype == "float32" and trial.bug not in ("swapped shards", "norm epsilon, middle layer"):
            assert outcome == "located", trial


def test_a_tensor_has_one_record_with_the_statistics_of_all_steps_when_step_is_skipped(tmp_path):
    def captured(*steps):
        with dumpd.record(folder := new_folder(tmp_path), **STATS):
            for value in steps:
                dumpd.dump("x", value)
                dumpd.step()
        return dumpd.load(folder)

    target = [X, 4 * X + 1, X]
    sides = captured(X, 2 * X + 0.5, X), captured(*target)
    (record,) = compared(*sides, grouping_skip_keys=["rank", "step"], token_aligner="per_step").comparisons
    whole, stats = torch.cat(target), record.target.stats
    assert (record.status, record.location.step, record.target.shape) == ("failed", 1, whole.shape)
    assert (stats.mean, stats.std, stats.max) == pytest.approx(
        tuple(map(float, (whole.mean(), whole.std(correction=0), whole.max()))), 1e-4
    )
    alone = compared(*sides).comparisons[1].estimate.rel_l2
    assert record.estimate.rel_l2 == pytest.approx(alone * float(target[1].norm() / whole.norm()), 1e-4)
