"""Tokens pair by sequence and order, however a run was served. Positions are data."""

import copy

import pytest
import torch

import dumpd
from tests.support.captures import compared, during
from tests.support.serving import causal, decoded, generated, padded, prompt, scaled

pytestmark = pytest.mark.models

IDS, OTHER = prompt(24), prompt(17, seed=1)
MLP = "model.layers.1.mlp"


@pytest.fixture(scope="module")
def model():
    return causal("llama")


@pytest.fixture(scope="module")
def one_pass(model, tmp_path_factory):
    return during(tmp_path_factory.mktemp("one-pass"), model, lambda model: model(IDS[None]))


def alone(*sequences):
    return lambda model: [model(ids[None]) for ids in sequences]


def both_ways(baseline, target):
    """The report with and without --common-tokens, which must come to the same."""
    reports = [compared(baseline, target, common_tokens=each) for each in (False, True)]
    assert (reports[0].verdict, reports[0].cause) == (reports[1].verdict, reports[1].cause)
    return reports[0]


WRONG_POSITIONS = {
    "one step far ahead": (lambda own: own + 40 * (own == 22), 22),
    "one step at 0": (lambda own: own * (own != 22), 22),
    "one too low": (lambda own: own - 1 * (own >= 21), 21),
    "one too high in the last step": (lambda own: own + (own == 23), 23),
    "always 0": (lambda own: own * (own < 21), 21),
    "stuck": (lambda own: own.clamp(max=21), 22),
}


@pytest.mark.parametrize("case", WRONG_POSITIONS)
def test_a_decoded_token_at_a_wrong_position_is_paired_and_is_the_cause(tmp_path, model, one_pass, case):
    positions, first = WRONG_POSITIONS[case]
    report = both_ways(one_pass, during(tmp_path, model, decoded(IDS, 21, positions)))
    assert (report.cause.name.rpartition(".")[2], report.cause.step) == ("position_ids", first - 20)
    assert (report.cause.tokens, report.tokens.target_compared) == ([first], len(IDS))


def test_a_jump_of_the_positions_inside_a_prompt_is_the_cause(tmp_path, model, one_pass):
    positions = torch.arange(24) + 5 * (torch.arange(24) >= 16)
    mask = {"attention_mask": torch.ones(1, 1, 24, 24).tril().log()}
    report = both_ways(
        one_pass, during(tmp_path, model, lambda it: it(IDS[None], position_ids=positions[None], **mask))
    )
    assert (report.cause.name.rpartition(".")[2], report.tokens.target_compared) == ("position_ids", 24)


@pytest.mark.parametrize(("kind", "verdict"), [("llama", "match"), ("gpt2", "diverged")])
@pytest.mark.parametrize("shift", ["by padding", "by a constant"])
def test_a_shift_is_a_difference_in_setup_only_where_the_results_show_that(tmp_path, kind, verdict, shift):
    model = causal(kind)
    runs = {
        "by padding": lambda model: model(**padded(IDS, OTHER)),
        "by a constant": lambda model: [decoded(ids, 15, lambda own: own + 7)(model) for ids in (IDS, OTHER)],
    }
    report = both_ways(during(tmp_path, model, alone(IDS, OTHER)), during(tmp_path, model, runs[shift]))
    assert report.verdict == verdict
    if verdict == "match":
        assert any("shifted by a constant" in line for line in report.setup_differences)
    else:
        assert (report.cause.kind, report.cause.name) == ("shifted_positions", "transformer.wpe.input.0")


def test_a_harmless_shift_is_not_blamed_for_a_bug(tmp_path, model):
    baseline = during(tmp_path, model, alone(IDS, OTHER))
    with scaled(model, "model.layers.0.self_attn.v_proj"):
        target = during(tmp_path, model, lambda model: model(**padded(IDS, OTHER)))
    assert compared(baseline, target).cause.module == "model.layers.0.self_attn.v_proj"


def test_a_prefill_that_counts_padding_before_a_decode_that_does_not(tmp_path, model):
    def run(model, counts_padding):
        inputs = padded(IDS, OTHER)
        positions, cache = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0), None
        for start, end in ((0, 12), (12, 22), (22, 23), (23, 24)):
            given = torch.arange(start, end)[None] if counts_padding and end < 23 else positions[:, start:end]
            ids, mask = inputs["input_ids"][:, start:end], inputs["attention_mask"][:, :end]
            cache = model(ids, mask, given, cache).cache

    cause = both_ways(*(during(tmp_path, model, lambda it, how=how: run(it, how)) for how in (False, True))).cause
    assert (cause.name, cause.step, set(cause.sequences)) == ("input.2", 0, {1})


@pytest.mark.parametrize("has_bug", [False, True])
def test_rejected_drafts_have_no_counterpart_and_accepted_ones_pair(tmp_path, model, has_bug):
    ids, results = torch.cat([IDS[:8], IDS[:6]])[None], []
    draft = copy.deepcopy(model)
    draft.model.layers[1].mlp.down_proj.weight.data *= 0.5
    draft.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    baseline = during(tmp_path, model, lambda model: results.append(generated(model, 14, ids)))
    with scaled(model, "lm_head", calls=[3] * has_bug):
        target = during(tmp_path, model, lambda it: results.append(generated(it, 14, ids, assistant_model=draft)))
    assert torch.equal(*results)
    reports = both_ways(baseline, target), compared(target, baseline)
    for report in reports:
        assert (report.verdict, report.tokens.partings) == ("diverged" if has_bug else "match", [])
        assert "rejected draft tokens" in report.scope.left_out
        assert report.tokens.baseline_compared == 14 + 13
    assert not has_bug or (reports[0].cause.module, reports[0].cause.step) == ("lm_head", 3)


@pytest.mark.parametrize("lost", [0, 2])
@pytest.mark.parametrize("positions", [None, lambda own: own])
def test_a_missing_step_file_loses_that_step_alone(tmp_path, model, lost, positions):
    baseline = during(tmp_path, model, decoded(IDS, 18, positions))
    with scaled(model, MLP, calls=[5]):
        broken = during(tmp_path, model, decoded(IDS, 18, positions))
    reports = []
    for target in (during(tmp_path, model, decoded(IDS, 18, positions)), broken):
        next(target.path.rglob(target.replicas[0].ranks[0].segments[lost][0].file)).unlink()
        reports.append(compared(baseline, dumpd.load(target.path)))
    assert (reports[0].verdict, reports[0].tokens.partings, reports[0].failed) == ("incomplete", [], 0)
    assert reports[0].tokens.target_compared == (23 if lost else 6)
    assert (reports[1].cause.module, reports[1].cause.step) == (MLP, 5)


def test_a_rollout_against_one_pass_over_the_finished_sequences(tmp_path, model):
    made = []
    rollout = during(tmp_path, model, lambda model: made.extend(generated(model, 10, **padded(IDS, OTHER))))
    finished = padded(*(ids[ids > 0] for ids in made), side="right")
    trainer = during(tmp_path, model, lambda model: model(**finished))
    for report in (compared(trainer, rollout), compared(rollout, trainer)):
        assert (report.verdict, report.tokens.target_compared) == ("match", 24 + 17 + 2 * 9)
        assert "a rollout's last token" in report.scope.left_out
    longer = during(tmp_path, model, alone(*(torch.cat([ids[ids > 0], IDS[:1]]) for ids in made)))
    assert compared(longer, rollout).verdict == "incomplete"


def test_a_row_that_generate_keeps_after_its_end(tmp_path, model):
    settings = {"max_new_tokens": 6, "do_sample": False}
    settings["eos_token_id"] = int(generated(model, 2, OTHER[None])[0, -1])
    singly = during(tmp_path, model, lambda model: [model.generate(ids[None], **settings) for ids in (IDS, OTHER)])
    report = compared(singly, during(tmp_path, model, lambda model: model.generate(**padded(IDS, OTHER), **settings)))
    assert (report.verdict, report.tokens.target_compared) == ("match", 24 + 5 + 17 + 1)
    assert "tokens after the end of a sequence" in report.scope.left_out


@pytest.mark.parametrize(("shift", "stale", "cause"), [(0, 1, None), (0, 2, "model.layers.1.self_attn"), (-3, 1, "")])
def test_a_warm_prefix_cache_against_a_cold_one(tmp_path, model, one_pass, shift, stale, cause):
    with torch.no_grad():
        cache = model(IDS[None, :10]).cache
    cache.layers[1].values *= stale
    given = {"cache": cache, "position_ids": torch.arange(10, 24)[None] + shift}
    report = both_ways(one_pass, during(tmp_path, model, lambda model: model(IDS[None, 10:], **given)))
    assert (report.verdict, report.cause and report.cause.module) == ("match" if cause is None else "diverged", cause)
    assert any("not recomputed" in note and "positions 0 to 9" in note for note in report.notes)


def test_a_run_without_a_cache_is_compared_in_every_step(tmp_path, model, one_pass):
    run = alone(IDS[:22], IDS[:23], IDS)
    assert compared(one_pass, during(tmp_path, model, run)).verdict == "match"
    with scaled(model, MLP, calls=[1]):
        cause = both_ways(one_pass, during(tmp_path, model, run)).cause
    assert (cause.module, cause.step) == (MLP, 1)
