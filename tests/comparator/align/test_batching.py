"""A real Llama's tokens line up however they were batched."""

import pytest
import torch

from tests.support.captures import compared, during
from tests.support.models import llama

pytestmark = pytest.mark.models

FIRST, SECOND, THIRD = (torch.arange(length) * stride % 251 + 1 for length, stride in ((12, 37), (7, 11), (9, 53)))


@pytest.fixture(scope="module", params=["sdpa", "eager"])
def model(request):
    return llama("transformers", attention=request.param, layers=2)


def in_chunks(ids, *sizes, shift=0):
    def run(model):
        cache, start = {}, 0
        for chunk in ids.reshape(-1, ids.shape[-1]).split(sizes, 1):
            positions = (
                {"position_ids": (torch.arange(chunk.shape[1]) + start + shift)[None]} if shift and start else {}
            )
            output = model(chunk, **cache, **positions)
            cache, start = {key: output[key] for key in output if key != "logits"}, start + chunk.shape[1]

    return run


def one_by_one(*sequences):
    return lambda model: [model(ids[None]) for ids in sequences]


def padded_inputs(sequences, side):
    ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def padded(*sequences, side="left", counts_padding=False):
    inputs = padded_inputs(sequences, side)
    if not counts_padding:
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    return lambda model: model(**inputs)


def packed(*sequences):
    positions = torch.cat([torch.arange(len(ids)) for ids in sequences])
    return lambda model: model(torch.cat(sequences)[None], position_ids=positions[None], use_cache=False)


SAME_TOKENS = {
    "decode": (one_by_one(FIRST), in_chunks(FIRST, 9, 1, 1, 1)),
    "chunked prefill": (in_chunks(FIRST, 4, 4, 4), in_chunks(FIRST, 5, 7)),
    "another order of requests": (one_by_one(FIRST, SECOND), one_by_one(SECOND, FIRST)),
    "another order in a batch": (padded(FIRST, SECOND, THIRD), padded(THIRD, FIRST, SECOND)),
    "left padding": (one_by_one(FIRST, SECOND), padded(FIRST, SECOND)),
    "positions that count padding": (one_by_one(FIRST, SECOND), padded(FIRST, SECOND, counts_padding=True)),
    "right padding against packing": (padded(FIRST, SECOND, side="right"), packed(SECOND, FIRST)),
    "a batch that decodes": (one_by_one(FIRST[:7], SECOND), in_chunks(torch.stack([SECOND, FIRST[:7]]), 5, 1, 1)),
}


@pytest.mark.parametrize("case", SAME_TOKENS)
def test_the_same_tokens_match_and_a_bug_is_still_located(tmp_path, model, case):
    left, right = (during(tmp_path, model, run) for run in SAME_TOKENS[case])
    for report in (compared(left, right), compared(right, left)):
        assert (report.verdict, report.problems, report.cause) == ("match", [], None)
        assert report.tokens.target_compared == report.tokens.baseline_total

    hook = model.model.layers[1].mlp.register_forward_hook(lambda module, args, out: out * 1.01)
    broken = during(tmp_path, model, SAME_TOKENS[case][1])
    hook.remove()
    assert compared(left, broken).cause.module == "model.layers.1.mlp"


def test_generate_against_one_pass_over_its_result(tmp_path, model):
    made = []
    inputs = {**padded_inputs([FIRST, SECOND], "left"), "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    target = during(tmp_path, model, lambda model: made.extend(model.generate(**inputs, eos_token_id=None)))
    report = compared(during(tmp_path, model, one_by_one(made[0][:-1], made[1][5:-1])), target)
    assert (report.verdict, report.tokens.target_compared) == ("match", 12 + 7 + 2 * 3)
    assert any("only for its last tokens" in note for note in report.notes)


@pytest.mark.parametrize("text", ["", "module == 'model.norm'"])
def test_a_wrong_decoded_token_is_named_by_its_position(tmp_path, model, text):
    baseline = during(tmp_path, model, one_by_one(FIRST), filter=text)
    hook = model.model.norm.register_forward_hook(lambda module, args, out: out * (2 if out.shape[1] == 1 else 1))
    target = during(tmp_path, model, in_chunks(FIRST, 10, 1, 1), filter=text)
    hook.remove()
    cause = compared(baseline, target).cause
    assert (cause.module, cause.step, cause.tokens) == ("model.norm", 1, [10])


def test_positions_that_the_caller_shifts_in_decoding_are_a_finding(tmp_path, model):
    sides = (during(tmp_path, model, run) for run in (one_by_one(FIRST), in_chunks(FIRST, 10, 1, 1, shift=1)))
    cause = compared(*sides).cause
    assert (cause.name.rpartition(".")[2], cause.step, cause.tokens) == ("position_ids", 1, [10])


def test_other_traffic_is_a_gap_unless_only_common_tokens_are_asked_for(tmp_path, model):
    sides = [during(tmp_path, model, run) for run in (one_by_one(THIRD, FIRST), padded(SECOND, FIRST))]
    report = compared(*sides)
    assert (report.verdict, report.failed, report.tokens.target_compared) == ("incomplete", 0, 12)
    assert compared(*sides, common_tokens=True).verdict == "match"


def test_sampled_tokens_that_part_ways_are_compared_up_to_there(tmp_path, model):
    other = torch.cat([FIRST[:10], SECOND[1:3]])
    sides = [during(tmp_path, model, in_chunks(ids, 8, 1, 1, 1, 1)) for ids in (FIRST, other)]
    for aligner in ("auto", "concat_steps"):
        report = compared(*sides, token_aligner=aligner)
        assert (report.verdict, report.failed, report.tokens.target_compared) == ("incomplete", 0, 10)
        assert f"position 10 of sequence 0 in step 3: token {FIRST[10]} in the baseline, {SECOND[1]} in" in report.gaps
    assert compared(*sides, token_aligner="per_step").cause.kind == "different_inputs"


def test_a_range_of_steps_is_the_targets(tmp_path, model):
    sides = (during(tmp_path, model, run) for run in SAME_TOKENS["decode"])
    report = compared(*sides, start_step=2, end_step=2)
    assert (report.verdict, {record.location.step for record in report.comparisons}) == ("match", {2})


def test_an_encoders_prefix_is_not_compared(tmp_path):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    bert = BertModel(BertConfig(vocab_size=256, **sizes)).eval()
    runs = one_by_one(FIRST, SECOND), padded(SECOND, FIRST, side="right"), one_by_one(FIRST[:6])
    singly, batched, prefix = (during(tmp_path, bert, run) for run in runs)
    assert [compared(singly, target).verdict for target in (batched, prefix)] == ["match", "incomplete"]


def test_samples_without_tokens_line_up_by_their_values(tmp_path):
    images, net = torch.randn(4, 3, 8, 8), torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten())
    baseline = during(tmp_path, net, lambda net: net(images))
    report = compared(baseline, during(tmp_path, net, lambda net: [net(part) for part in images.flip(0).split([3, 1])]))
    assert (report.verdict, report.tokens.aligner) == ("match", "samples")


def test_one_pass_against_generating_one_token(tmp_path, model):
    target = during(tmp_path, model, lambda model: model.generate(FIRST[None], max_new_tokens=1, pad_token_id=0))
    assert compared(during(tmp_path, model, one_by_one(FIRST)), target).verdict == "match"


def test_the_same_padded_batch_with_positions_that_do_and_do_not_count_padding(tmp_path, model):
    sides = (during(tmp_path, model, padded(FIRST, SECOND, counts_padding=each)) for each in (False, True))
    assert compared(*sides).verdict == "match"
