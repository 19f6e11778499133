import json
import math
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dumpd
from dumpd.analysis.scan.scan import scan
from dumpd_client import NotFoundError
from tests.support import examples, nans
from tests.support.captures import Report, dumped, during, new_folder, recorded
from tests.support.gloo_jobs import Replica
from tests.support.models import Function, llama, mlp, prompt
from tests.support.processes import Controller, run_dumpd, wait_until

in_both_modes = pytest.mark.parametrize("mode", ["tensors", "stats"])
SIGNED = torch.tensor([[1.0, -1.0], [2.0, 3.0]])


def scanned(capture):
    return Report(list(scan(capture)))


def chain(*functions):
    return nn.Sequential(*map(Function, functions))


def trained(parent, model, loss=torch.sum, given=SIGNED, **settings):
    with dumpd.record(folder := new_folder(parent), model, grads=True, **settings):
        loss(model(given.clone().requires_grad_())).backward()
    return scanned(dumpd.load(folder))


@in_both_modes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_names_the_first_module_and_step(tmp_path, mode, dtype):
    def run(model):
        for step in range(4):
            model.model.layers[2].mlp.up_proj.weight[3, 3] = math.nan if step > 1 else 0
            model(prompt())

    report = scanned(during(tmp_path, llama(dtype=dtype), run, mode=mode))
    cause = report.cause
    assert (report.verdict, report.other_causes, cause.downstream) == ("diverged", [], report.failed - 1)
    assert (cause.module, cause.kind, cause.step, cause.ranks) == ("model.layers.2.mlp.up_proj", "non_finite", 2, [0])
    assert "inputs are finite" in cause.evidence


@in_both_modes
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2, torch.cfloat])
def test_it_reads_every_kind_of_float(tmp_path, mode, dtype):
    model = chain(lambda x: x.to(dtype), lambda x: x[:0], lambda x: SIGNED.sqrt().to(dtype))
    assert scanned(recorded(tmp_path, model, SIGNED, settings={"mode": mode})).cause.module == "2"


def test_it_tells_a_weight_an_input_and_a_parents_own_code_apart(tmp_path):
    def cause(model, given=SIGNED, **settings):
        return scanned(recorded(tmp_path, model, given, settings=settings)).cause

    parent = Function(lambda x: parent.child(x.sqrt()), child=nn.ReLU())
    assert (cause(nn.Sequential(parent)).module, cause(nn.Sequential(parent)).name) == ("0", "0.child.input.0")
    assert "before the model ran" in cause(chain(torch.neg), SIGNED.sqrt()).evidence
    (broken := mlp())[2].bias.data[0] = math.inf
    assert cause(broken, torch.ones(4), params=True).name == "2.bias"
    assert "the filter left out" in cause(chain(torch.sqrt, torch.neg, torch.neg), filter="module == '2'").evidence


@pytest.mark.parametrize("value", [math.nan, math.inf, [1.0, math.nan], {"a": [math.inf]}, torch.tensor(math.nan)])
def test_a_dumped_number_counts(tmp_path, value):
    assert scanned(dumped(tmp_path, {"rate": 0.1, "loss": value})).cause.name.startswith("loss")


@in_both_modes
@pytest.mark.parametrize("ops", [False, True])
def test_a_mask_is_no_fault_and_hides_none(tmp_path, mode, ops):
    def attend(x, mask):
        return model.after(model.softmax(model.scores(x) + mask))

    def report(mask, after=torch.neg):
        model.after.function = after
        return scanned(recorded(tmp_path, model, SIGNED, mask, settings={"mode": mode, "ops": ops}))

    model = Function(attend, scores=nn.Linear(2, 2), softmax=nn.Softmax(-1), after=Function(None))
    causal = torch.full((2, 2), -math.inf).triu(1)
    assert (report(causal).verdict, report(causal).failed) == ("match", 0)
    assert "taken for a mask" in " ".join(report(causal).notes)
    assert report(causal, torch.reciprocal).cause.module == "after"
    assert report(torch.full((2, 2), -math.inf).triu()).cause.module == "softmax"


@in_both_modes
@pytest.mark.parametrize("ops", [False, True])
def test_an_overflow_downwards_is_no_mask(tmp_path, mode, ops):
    model = nn.Sequential(
        *chain(lambda x: (x * 6e4).half() - 6e4 * (x < 0).half(), torch.clone), nn.LayerNorm(2).half()
    )
    cause = scanned(recorded(tmp_path, model, SIGNED.clamp(max=1), settings={"mode": mode, "ops": ops})).cause
    assert (cause.module, "no mask" in cause.evidence) == ("0", True)


def test_operators_give_the_line_and_pass_over_what_is_thrown_away(tmp_path):
    def guarded(x):
        scratch = torch.empty(4096).fill_(math.nan)
        return torch.where(x > 0, x.log(), 0) + scratch.zero_()[0]

    assert scanned(recorded(tmp_path, chain(guarded), SIGNED, settings={"ops": True})).verdict == "match"
    model = chain(guarded, lambda x: (x - 1).sqrt() + 1)
    cause = scanned(recorded(tmp_path, model, SIGNED, settings={"ops": True})).cause
    assert (cause.name, "(x - 1).sqrt()" in cause.evidence) == ("1.op.aten.sqrt.output", True)


def test_a_nan_that_is_thrown_away_is_not_blamed_for_a_later_one_of_its_module(tmp_path):
    model = chain(lambda x: (torch.where(x > 0, x.log(), 0) - 1).sqrt())
    assert scanned(recorded(tmp_path, model, SIGNED, settings={"ops": True})).cause.name == "0.op.aten.sqrt.output"


def test_nan_in_padding_is_blamed_on_what_spreads_it(tmp_path):
    def forward(input_ids, attention_mask):
        return model.scale(model.pad(torch.ones(*input_ids.shape, 4), attention_mask))

    def run(*scales):
        def steps(model):
            for model.scale.function in scales:
                model(prompt(3), attention_mask=torch.tensor([[0, 1, 1]]))

        return scanned(during(tmp_path, model, steps)).cause

    def spread(x):
        return x / x.amax()

    model = Function(forward, pad=Function(lambda x, mask: x * mask[..., None] / mask[..., None]), scale=Function(None))
    assert (run(torch.neg).module, "only in padding" in run(torch.neg).evidence) == ("pad", True)
    assert run(spread).module == "scale"
    assert (run(torch.neg, spread).module, run(torch.neg, spread).step) == ("scale", 1)


@in_both_modes
def test_a_finite_forward_pass_is_followed_backward(tmp_path, mode):
    def root_of_zero(x):
        return (x * 0).sqrt()

    def cause(model, **options):
        return trained(tmp_path, model, mode=mode, **options).cause

    assert cause(chain(torch.neg, torch.sin)) is None
    assert cause(chain(torch.neg, root_of_zero, torch.sin)).module == "1"
    assert "from the loss" in cause(chain(torch.neg, torch.sin), loss=lambda y: root_of_zero(y).sum()).evidence
    parent = Function(lambda x: parent.b(root_of_zero(parent.a(x))), a=nn.Tanh(), b=nn.Tanh())
    assert cause(nn.Sequential(nn.Tanh(), parent)).module == "1"
    residual = Function(lambda x: x + residual.a(x) + residual.b(x), a=Function(root_of_zero), b=nn.Tanh())
    assert cause(nn.Sequential(nn.Tanh(), residual)).module == "1.a"
    saving = Function(lambda x: checkpoint(saving.a, x, use_reentrant=True), a=chain(torch.neg, root_of_zero))
    assert cause(nn.Sequential(nn.Tanh(), saving)).module == "1.a.1"


@in_both_modes
def test_a_gradient_is_never_a_mask(tmp_path, mode):
    report = trained(tmp_path, chain(torch.clone, lambda x: -x.sqrt()), given=torch.zeros(3), mode=mode)
    assert (report.cause.module, "3 Inf" in report.cause.evidence) == ("1", True)


def test_what_was_not_seen_is_never_called_finite(tmp_path):
    ones = {"x": torch.ones(4096)}
    assert scanned(dumped(tmp_path, ones, ones)).verdict == "match"
    lacking = {
        "wrote nothing": dumped(tmp_path, ones, ones, skip=[1]),
        "max_bytes": recorded(tmp_path, chain(torch.neg), ones["x"], settings={"max_bytes": 20_000}),
        "matched nothing": recorded(tmp_path, mlp(), torch.ones(4), settings={"filter": "layer_id == 9"}),
        "never fired": recorded(tmp_path, mlp(), torch.ones(4), settings={"trigger": "nan"}),
        "did not finish": dumped(tmp_path, ones),
        "checksum": dumped(tmp_path, ones),
        "cannot look into": recorded(tmp_path, chain(lambda x: Box(x.sqrt())), SIGNED),
    }
    journal = next(lacking["did not finish"].path.glob("*/journal.jsonl"))
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:-1]))
    file = next(lacking["checksum"].path.glob("*/*.safetensors"))
    file.write_bytes(file.read_bytes()[:-8] + bytes(8))
    for words, capture in lacking.items():
        report = scanned(dumpd.load(capture.path))
        assert (report.verdict, words in report.gaps) == ("incomplete", True), (words, report.gaps)


def test_a_watch_that_still_runs_is_not_said_to_have_seen_no_step(controller):
    job = controller.attach(model := mlp())
    with controller.client.capture(job=job, trigger="nan") as capture:
        model(torch.ones(4))
        problems = wait_until(
            lambda: "trigger" in (found := str(controller.client.scan(capture.id).problems)) and found
        )
    assert ("has not fired" in problems, "No step ran" in problems) == (True, False)


def test_an_overflow_in_both_directions_is_counted_in_full(tmp_path):
    report = scanned(dumped(tmp_path, {"x": torch.tensor([1.0, -1.0, -1.0]) * torch.inf}))
    assert "It holds 1 Inf and 2 -inf among 3 values" in report.cause.evidence


class Box:
    def __init__(self, held):
        self.held = held


def test_a_cause_says_what_it_could_not_see(tmp_path):
    report = scanned(dumped(tmp_path, {"x": SIGNED.sqrt()}, {}, skip=[1]))
    assert (report.verdict, "A rank that the capture lacks" in report.cause.evidence) == ("diverged", True)


def test_the_command_exits_by_its_verdict(tmp_path):
    done = run_dumpd("scan", recorded(tmp_path, chain(torch.neg), SIGNED).path)
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "match: no NaN or Inf arose")
    done = run_dumpd("scan", recorded(tmp_path, chain(torch.sqrt), SIGNED).path, "--output-format", "json")
    summary = json.loads(done.stdout.splitlines()[-1], parse_constant=pytest.fail)
    assert (done.returncode, summary["type"], summary["cause"]["module"]) == (1, "summary", "0")
    done = run_dumpd("scan", tmp_path / "nothing")
    assert (done.returncode, "Traceback" in done.stderr, "nothing" in done.stderr) == (2, False, True)


def test_the_route_and_the_client(controller):
    job = controller.attach(model := chain(torch.neg, torch.sqrt))
    with controller.client.capture(job=job, mode="stats") as capture:
        model(SIGNED)
    summary = controller.client.scan(capture.id)
    assert (summary.verdict, summary.cause.module) == ("diverged", "1")
    assert "1.output" in controller.http.get(f"/compare/{summary.id}/records").text
    assert controller.http.get(f"/compare/{summary.id}/report.html").status_code == 200
    assert "'capture'" in controller.http.post("/scan", json={"captur": job}).json()["detail"]
    with pytest.raises(NotFoundError, match="absent"):
        controller.client.scan(f"{job}/absent")


@pytest.fixture(scope="module")
def replica(tmp_path_factory):
    with Controller(tmp_path_factory.mktemp("dumps")) as running:
        ranks = Replica(running, tmp_path_factory.mktemp("ranks"))
        ranks.controller = running
        yield ranks
        ranks.kill()


@pytest.fixture
def cause(replica, tmp_path):
    def run(program, **arguments):
        path = new_folder(tmp_path)
        assert replica.run(program, path=path, **arguments) == [None] * 3
        report = scanned(dumpd.load(path))
        assert (report.problems, report.other_causes) == ([], [])
        return report.cause

    return run


@pytest.mark.models
class TestAcrossRanks:
    @in_both_modes
    @pytest.mark.parametrize("collective", nans.COLLECTIVES)
    def test_ranks_that_were_sent_it_are_not_blamed(self, cause, mode, collective):
        for settings in ({}, {"ops": True}, {"ops": True, "within_one_module": True}):
            found = cause(nans.spread, collective=collective, mode=mode, **settings)
            assert (found.module, found.ranks, "It reaches ranks 0, 2" in found.evidence) == ("1", [1], True), settings

    @pytest.mark.parametrize("collective", nans.COLLECTIVES)
    def test_without_operators_it_owns_up_to_what_one_module_hides(self, cause, collective):
        found = cause(nans.spread, collective=collective, within_one_module=True)
        assert (found.module, '"ops": true' in found.evidence) == ("1", True)

    def test_a_sum_of_finite_parts_can_overflow(self, cause):
        assert "the reduction may have overflowed" in cause(nans.overflow).evidence

    def test_ranks_may_run_different_modules(self, cause):
        found = cause(nans.experts)
        assert (found.module, found.ranks) == ("0.experts.2.10", [2])

    @in_both_modes
    @pytest.mark.parametrize("is_declared", [True, False])
    def test_a_later_stage_is_not_blamed(self, cause, mode, is_declared):
        found = cause(nans.pipeline, is_declared=is_declared, mode=mode)
        assert (found.module, found.ranks) == ("3", [1])

    @in_both_modes
    @pytest.mark.parametrize("trigger", [None, "nan"])
    def test_one_ranks_gradient_is_found_behind_the_average(self, cause, mode, trigger):
        found = cause(nans.data_parallel, grads=True, params=True, mode=mode, trigger=trigger)
        assert (found.module, found.ranks, found.step) == ("1", [2], 1)

    @pytest.mark.parametrize("seed", range(1 if examples.is_short else 3))
    def test_a_live_jobs_nan_is_caught_with_what_led_to_it(self, replica, tmp_path, seed):
        client, draw = replica.controller.client, random.Random(seed)
        rank, step = draw.randrange(3), draw.randrange(6, 40)
        replica.start(nans.serve_until_told, flags=tmp_path, nan_rank=rank, nan_step=step)
        try:
            wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 3)
            client.enable(job=replica.job, trigger="nan")
            (tmp_path / "armed").touch()
            capture = replica.controller.finished(replica.job)
        finally:
            (tmp_path / "done").touch()
            assert replica.results() == [None] * 3
        assert (capture.problems, capture.steps, capture.fired.rank) == ([], 4, rank)
        counts = [[int(capture.tensor("input.0", step=s, rank=r)[0, 0]) for s in range(4)] for r in range(3)]
        assert counts == [[(counts[0][0] + s) % 256 for s in range(4)]] * 3
        assert capture.tensor(f"served.{nans.NAN_AT}.input.0", step=3, rank=rank).isfinite().all()
        cause = client.scan(replica.job).cause
        assert (cause.module, cause.ranks, cause.step) == (f"served.{nans.NAN_AT}", [rank], 3)
