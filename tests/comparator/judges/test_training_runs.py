"""Real gloo training runs against a single rank."""

import pytest
import torch

import dumpd
from tests.support import training_styles as styles
from tests.support.captures import compared, recorded
from tests.support.forks import run_ranks
from tests.support.models import Function
from tests.support.processes import Ranks

models = pytest.mark.models


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = run_ranks("training_styles", styles.SIZE, tmp_path_factory.mktemp("training"))
    for dtype in ("float32", "bfloat16"):
        styles.train(folder / dtype, dtype=dtype)
    styles.split_tokens(folder / "whole")
    styles.padded(folder / "masked", pads_with=0, masks=True)
    return lambda *parts: dumpd.load(folder.joinpath(*parts))


@models
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("style", styles.STYLES)
def test_clean_training_matches_one_rank(run, style, dtype):
    report = compared(run(dtype), run(style, dtype))
    assert (report.verdict, report.problems, report.cause) == ("match", [], None)
    assert report.of("lm_head.weight.optimizer.exp_avg").status == "passed"


@models
@pytest.mark.parametrize("style", ["mixed", "by hand"])
def test_mixed_precision_and_plain_shards_match_one_rank(run, style):
    report = compared(run("float32"), run(style))
    assert (report.verdict, report.problems, report.cause) == ("match", [], None)


@models
@pytest.mark.parametrize(("baseline", "module"), [("float32", "mlp.up_proj"), ("by hand", "mlp")])
def test_an_all_reduce_that_the_backward_pass_lacks(run, baseline, module):
    cause = compared(run(baseline), run("forgetful"), end_step=1).cause
    assert (cause.module, cause.kind, cause.step) == (f"model.layers.1.{module}", "missing_reduction", 0), cause


@models
def test_live_ranks_switch_gradients_on_and_the_one_with_a_wrong_backward_is_named(controller, tmp_path):
    captures = []
    with Ranks(2, tmp_path) as ranks:
        bare = ranks.call("build_trainer") and ranks.call("train", steps=4)
        for wrong in (None, styles.WRONG_BACKWARD[0]):
            ranks.call("build_trainer", wrong=wrong)
            job = ranks.attach(controller)
            ranks.call("train", steps=1)
            controller.client.step(2, job=job, grads=True, params=True, ops=True, filter="layer_id == 1")
            assert (ranks.call("train", steps=3) == bare) == (wrong is None)
            captures.append(controller.finished(job))
            ranks.call("detach")
    assert [(each.steps, each.problems) for each in captures] == [(2, [])] * 2
    cause = compared(*captures).cause
    assert (cause.module, cause.step, cause.ranks) == (styles.WRONG_BACKWARD[0], 0, [1]), cause


@models
@pytest.mark.parametrize("module", styles.WRONG_BACKWARD)
@pytest.mark.parametrize("style", styles.STYLES)
def test_a_wrong_backward_behind_a_right_forward_is_located(run, style, module):
    cause = compared(run("float32"), run(style, module), end_step=1).cause
    assert (cause.module, cause.step) == (module, 0), cause


@models
@pytest.mark.parametrize("baseline", ["whole", "reduced"])
def test_a_replicated_weights_gradient_that_is_not_reduced(run, baseline):
    assert compared(run(baseline), run("reduced")).verdict == "match"
    cause = compared(run(baseline), run("unreduced")).cause
    assert (cause.name, cause.kind) == ("0.weight.grad", "replicas_disagree"), cause


@models
def test_gradients_that_are_still_accumulating_at_the_end_are_a_gap(run):
    capture = run("data", "float32")
    report = compared(capture, capture, end_step=2)
    assert (report.verdict, "still accumulating" in report.gaps) == ("incomplete", True)
    assert compared(capture, capture, end_step=2, filter="output").verdict == "match"


@models
def test_nan_in_padding_is_blamed_on_the_module_that_spreads_it(run):
    cause = compared(run("masked"), run("padded")).cause
    assert (cause.module, cause.kind, cause.ranks) == ("scale", "non_finite", [1])


@models
def test_a_collective_has_each_ranks_part_and_the_sum(run):
    capture, name = run("operators"), "model.layers.0.mlp.op._c10d_functional.all_reduce"
    assert capture.problems == []
    total = sum(capture.tensor(f"{name}.input", rank=rank) for rank in range(styles.SIZE))
    assert torch.allclose(capture.tensor(f"{name}.output", rank=0), total, atol=1e-6)


@models
def test_ranks_that_record_save_the_same_steps_when_one_fires(run):
    capture = run("watched")
    assert (capture.problems, capture.fired.rank, capture.fired.watched_step) == ([], 2, 6)
    assert {int(capture.tensor("input.0", step=0, rank=rank)[0]) for rank in range(styles.SIZE)} == {3}


def test_the_evidence_gives_the_line_of_the_first_operator_that_differs(tmp_path):
    def run_with(factor):
        def work(x):
            bent = x.sin()
            return (bent * factor).tanh()

        model = torch.nn.Sequential(Function(work))
        return recorded(tmp_path, model, torch.arange(64.0).view(2, 32), settings={"ops": True})

    assert compared(run_with(1.0), run_with(1.0)).verdict == "match"
    cause = compared(run_with(1.0), run_with(1.1)).cause
    assert (cause.module, cause.name) == ("0", "0.op.aten.mul.output")
    assert "return (bent * factor).tanh()" in cause.evidence
    assert (cause.source.partition(":")[0], cause.code) == (__file__, "return (bent * factor).tanh()")


@pytest.mark.parametrize(
    ("work", "code"),
    [
        (lambda x: x.view(-1).view(2, 32).sin().abs(), "Only the target runs aten.abs"),
        (lambda x: x.tanh(), "Only the target runs aten.tanh"),
        (lambda x: x, "Only the baseline runs aten.sin"),
    ],
)
def test_an_operator_that_only_one_run_has_is_blamed_unless_it_is_a_view(tmp_path, work, code):
    def run_with(function):
        model = torch.nn.Sequential(Function(lambda x: function(x).exp()))
        return recorded(tmp_path, model, torch.arange(64.0).view(2, 32) / 9, settings={"ops": True})

    cause = compared(run_with(lambda x: x.sin()), run_with(work)).cause
    assert (code in cause.evidence, cause.source.partition(":")[0]) == (True, __file__)


def test_a_root_with_weights_of_its_own(tmp_path):
    with dumpd.record(tmp_path, model := torch.nn.Linear(4, 4), params=True):
        model(torch.ones(4)).sum().backward()
    assert compared(dumpd.load(tmp_path), dumpd.load(tmp_path)).of("bias.grad").status == "passed"
