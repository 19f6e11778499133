"""A report's log-probs, KL and top tokens are those that torch gives from the two runs' own logits."""

import json
import math
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

import dumpd
from dumpd.analysis.replay.replay import replay
from dumpd.comparator.measure.distributions import distances
from dumpd.comparator.model.options import Options
from dumpd.report.wording import outputs_line
from tests.support import serving, vllm_shaped
from tests.support.captures import compared, dumped, during, in_steps, on_a_mesh, recorded
from tests.support.log_probs import assert_outputs
from tests.support.models import Function, llama, mlp, prompt
from tests.support.processes import run_dumpd
from tests.support.rewritten_llama import Rewritten

IDS = torch.tensor([5, 17, 3, 44, 9, 28])
NEXT = [*IDS[1:].tolist(), -1]


def two_runs(noise=0.3, rows=6, width=50, dtype=torch.float32):
    random = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(rows, width, generator=random) - 20
    return logits.to(dtype), (logits + noise * torch.randn(rows, width, generator=random)).to(dtype)


def of_logits(folder, logits):
    return dumped(folder, {"input_ids": IDS, "logits": logits})


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize(
    ("noise", "dtype"),
    [(1e-5, torch.float32), (0.1, torch.bfloat16), (2, torch.float16), (60, torch.float32), (0.1, torch.float64)],
)
def test_the_figures_hold_from_the_last_bit_to_unrelated_logits(tmp_path, noise, dtype):
    runs = two_runs(noise, width=3001, dtype=dtype)
    assert_outputs(compared(*(of_logits(tmp_path, each) for each in runs)), *runs, NEXT, rel=1e-3)


@pytest.mark.parametrize("filler", [0, -math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("ranks", [(1, 4), (4, 4), (2, 4)])
def test_a_vocabulary_may_be_sharded_and_padded_on_either_side(tmp_path, ranks, filler):
    def capture(logits, size):
        shards = nn.functional.pad(logits, (0, 6 * (size > 1)), value=filler).chunk(size, 1)
        return dumped(tmp_path, *({"input_ids": IDS, "lm_head.output": each} for each in shards))

    runs = two_runs()
    assert_outputs(compared(*map(capture, runs, ranks)), *runs, NEXT)


@pytest.mark.parametrize("is_gathered", [False, True])
def test_each_token_counts_once_under_data_and_tensor_parallelism(tmp_path, is_gathered):
    def capture(logits):
        def dump(dp, tp):
            own = logits.chunk(2)[dp]
            dumpd.dump("input_ids", IDS.chunk(2)[dp])
            dumpd.dump("logits", own if is_gathered else own.chunk(2, 1)[tp])

        return on_a_mesh(tmp_path, {"dp": 2, "tp": 2}, dump)

    runs = two_runs()
    assert_outputs(compared(*map(capture, runs)), *runs, [17, 3, -1, 9, 28, -1])


def test_an_engines_logits_are_those_of_each_requests_last_token(tmp_path):
    def capture(logits):
        prefill = {"input_ids": IDS[:5], "positions": torch.tensor([0, 1, 2, 0, 1]), "logits": logits[:2]}
        decode = {"input_ids": torch.tensor([7, 8]), "positions": torch.tensor([3, 2]), "logits": logits[2:]}
        return in_steps(tmp_path, prefill, decode)

    runs = two_runs(rows=4)
    report = compared(*map(capture, runs))
    assert_outputs(report, *runs, [7, 8, -1, -1])
    assert {(it.step, it.sequence, it.position, it.next_id) for it in report.outputs.worst[:2]} == {
        (0, 0, 2, 7),
        (0, 1, 1, 8),
    }


@pytest.mark.models
@pytest.mark.parametrize("rollout_is_target", [True, False])
def test_a_padded_rollout_against_a_trainers_one_pass(tmp_path, rollout_is_target):
    engine, trainer = serving.causal("gemma2", dtype=torch.bfloat16), serving.causal("gemma2")
    prompts, seen = serving.padded(serving.prompt(7), serving.prompt(4, 1)), []
    engine.register_forward_hook(lambda module, args, output: seen.append(output.logits[:, -1]))
    rollout = during(tmp_path, engine, lambda model: seen.append(serving.generated(model, 12, **prompts)))
    sequences = [each[each > 0] for each in seen.pop()]
    one_pass = recorded(tmp_path, trainer, **(batch := serving.padded(*sequences, side="right")))
    logits = torch.cat([own[len(ids) - 13 :][:12] for own, ids in zip(trainer(**batch).logits, sequences, strict=True)])

    order = slice(None, None, 1 if rollout_is_target else -1)
    report = compared(*(one_pass, rollout)[order])
    sampled = torch.cat([each[-12:] for each in sequences])
    assert_outputs(report, *(logits, torch.stack(seen, 1).flatten(0, 1))[order], sampled)
    assert (report.outputs.name, report.bitwise.equal < report.bitwise.total) == ("output.logits", True)


@pytest.mark.models
def test_what_fills_the_row_of_a_finished_sequence_is_no_next_token(tmp_path):
    engine, trainer = serving.causal("qwen3", dtype=torch.bfloat16), serving.causal("qwen3")
    rows = torch.stack([serving.prompt(9), serving.prompt(9, 1)])
    rows[1, 6:] = 2
    rollout = during(tmp_path, engine, serving.decoded(rows, 3))
    report = compared(recorded(tmp_path, trainer, **serving.padded(rows[0], rows[1, :7], side="right")), rollout)
    assert (report.outputs.tokens, report.outputs.next_tokens) == (9 + 7, 8 + 6)


@pytest.mark.models
def test_vllms_logits_against_those_of_transformers(tmp_path):
    theirs, ids, seen = vllm_shaped.reference(), serving.prompt(9) % 50, []
    served = vllm_shaped.like_vllms(theirs).bfloat16()
    target = during(tmp_path, served, lambda model: seen.append(vllm_shaped.prefill(model, ids)))
    report = compared(recorded(tmp_path, theirs, ids[None]), target)
    assert_outputs(report, theirs(ids[None]).logits[0, -1:], seen[0], [-1])


@pytest.mark.models
def test_a_ports_logits_are_found_in_either_direction_and_in_a_replay(tmp_path):
    theirs, ids = vllm_shaped.reference(), prompt(24) % 100
    port = Rewritten(theirs).bfloat16()
    captures = recorded(tmp_path, theirs, ids), recorded(tmp_path, port, ids)
    logits, following = theirs(ids).logits[0], [*ids[0, 1:], -1]
    own = port(ids).reshape(24, -1)[:, : logits.shape[1]]
    assert_outputs(compared(*captures), logits, own, following)
    assert_outputs(compared(*captures[::-1]), own, logits, following)
    *_, summary = replay(captures[1], theirs, Options(effects=True))
    # The replay has rounded the weights as the port's are.
    assert_outputs(summary, theirs.float()(ids).logits[0], own, following)
    assert summary.effects


def test_a_plain_result_is_logits_only_if_it_is_as_wide_as_the_vocabulary(tmp_path):
    def model(dtype):
        inner = llama(dtype=dtype, layers=1)
        return Function(lambda ids: inner.lm_head(inner.model(ids)) * 4, body=inner.model, out=inner.lm_head)

    models = model(torch.float32), model(torch.bfloat16)
    report = compared(*(recorded(tmp_path, each, prompt()) for each in models))
    assert_outputs(report, *(each(prompt())[0] for each in models), [*prompt()[0, 1:], -1])
    assert compared(*(recorded(tmp_path, each.body, prompt()) for each in models)).outputs is None
    assert compared(*(recorded(tmp_path, mlp(), torch.ones(3, 4)) for _ in range(2))).outputs is None


def test_a_classifiers_logits_have_no_next_token(tmp_path):
    runs = two_runs(width=4)
    assert_outputs(compared(*(of_logits(tmp_path, each) for each in runs)), *runs, [-1] * 6)


def test_an_images_id_beyond_the_vocabulary_costs_one_next_token(tmp_path):
    runs, ids = two_runs(), torch.tensor([5, 17, 1000, 44, 9, 28])
    report = compared(*(dumped(tmp_path, {"input_ids": ids, "logits": each}) for each in runs))
    assert_outputs(report, *runs, [17, -1, 44, 9, 28, -1])


def test_a_masked_language_model_has_no_next_token(tmp_path):
    models = llama(layers=1), llama(dtype=torch.bfloat16, layers=1)
    for model in models:
        model.model.layers[0].self_attn.is_causal = False
    report = compared(*(recorded(tmp_path, each, prompt()) for each in models))
    assert_outputs(report, *(each(prompt())["logits"][0] for each in models), [-1] * 12)


def test_logits_count_only_while_both_runs_have_one_text(tmp_path):
    runs, other = two_runs(), IDS.index_fill(0, torch.tensor(3), 8)
    report = compared(of_logits(tmp_path, runs[0]), dumped(tmp_path, {"input_ids": other, "logits": runs[1]}))
    assert_outputs(report, *(each[:3] for each in runs), [17, 3, 8])


def test_figures_from_a_head_say_that_they_may_lack_the_models_cap(tmp_path):
    for name, is_said in (("lm_head.output", True), ("logits", False)):
        outputs = compared(*(dumped(tmp_path, {"input_ids": IDS, name: each}) for each in two_runs())).outputs
        assert ("by lm_head.output, which the model may yet cap" in outputs_line(outputs)) == is_said


def test_the_terminal_and_json_tell_of_equal_wrong_and_nan_logits(tmp_path):
    logits, wrong, nan = (two_runs()[0] for _ in range(3))
    wrong[2, IDS[3]] -= 1.5
    nan[4, 0] = math.nan
    baseline, *targets = (of_logits(tmp_path, each).path for each in (logits, logits, wrong, nan))
    said = [" ".join(run_dumpd("compare", baseline, each).stdout.split()) for each in targets]
    assert "outputs the same log-probs at 6 positions" in said[0]
    assert "2 of 2 equal bit for bit" in said[0]
    assert "worst: id 44 after position 2: -1.5" in said[1]
    assert "worst: id 28 after position 4: not finite" in said[2]
    outputs = json.loads(run_dumpd("compare", baseline, targets[2], "--json").stdout.splitlines()[-1])["outputs"]
    assert (outputs["kl_max"], outputs["logprob_max_abs"]) == (None, None)


@pytest.mark.usefixtures("with_and_without_kernels")
def test_memory_holds_a_few_rows_of_a_large_vocabulary():
    baseline, target = (np.broadcast_to(each.numpy(), (24, 150_000)) for each in two_runs(rows=1, width=150_000))
    tracemalloc.start()
    found = distances([baseline], [target], np.zeros(24, int))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (peak < baseline.nbytes, np.ptp(found.kl), found.kl[0] > 0) == (True, 0, True)
