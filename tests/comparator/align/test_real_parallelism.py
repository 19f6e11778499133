"""Real gloo runs against a single rank, with no annotation."""

import pytest
import torch

import dumpd
from tests.support import sharded_weights
from tests.support.captures import compared, new_folder, on_a_mesh, recorded
from tests.support.forks import run_ranks
from tests.support.models import llama, mlp
from tests.support.parallel_styles import BATCH, BROKEN, SIZE, STYLES
from tests.support.weights import Judged

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return run_ranks("parallel_styles", SIZE, tmp_path_factory.mktemp("styles"))


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("one-rank"), llama(), BATCH)


@pytest.mark.parametrize("style", [style.__name__ for style in STYLES])
def test_it_matches_one_rank_and_every_other_style_until_a_rank_is_wrong(runs, one_rank, style):
    clean, broken = (dumpd.load(runs / style / state) for state in ("clean", "broken"))
    others = [dumpd.load(runs / other.__name__ / "clean") for other in STYLES]
    for baseline in (one_rank, *others):
        report = compared(baseline, clean)
        assert (report.verdict, report.problems, report.cause) == ("match", [], None), baseline.path
        cause = compared(baseline, broken).cause
        assert (cause.module, cause.ranks) == (BROKEN, [1]), baseline.path


@pytest.mark.parametrize("style", [style.__name__ for style in STYLES])
def test_its_weights_are_put_together_and_the_wrong_rank_is_named(runs, one_rank, style):
    clean, broken = (dumpd.load(runs / style / state) for state in ("clean", "broken"))
    others = [dumpd.load(runs / other.__name__ / "clean") for other in STYLES]
    for baseline in (one_rank, *others):
        assert Judged(baseline, clean).all_agree, baseline.path
        found = Judged(baseline, broken).difference
        assert (found.module, found.ranks) == (BROKEN, [1]), baseline.path


def test_weights_under_fsdp_are_put_together_from_their_placements(tmp_path):
    run_ranks("sharded_weights", sharded_weights.SIZE, tmp_path)
    whole = recorded(tmp_path, sharded_weights.network(), torch.ones(2, 8))
    clean = [dumpd.load(tmp_path / style / "clean") for style in sharded_weights.STYLES]
    for style, target in zip(sharded_weights.STYLES, clean, strict=True):
        for baseline in (whole, *clean):
            assert Judged(baseline, target).all_agree, (baseline.path, style)
            found = Judged(baseline, dumpd.load(tmp_path / style / "broken")).difference
            assert (found.name, found.ranks) == ("0.weight", [1]), (baseline.path, style)


def test_stages_that_look_alike_are_told_by_what_they_hand_on(tmp_path):
    model, given, folder = torch.nn.Sequential(mlp(), mlp()), torch.randn(5, 4), new_folder(tmp_path)
    baseline = recorded(tmp_path, model, given)
    for rank in range(2):
        with dumpd.record(folder, stage := torch.nn.Sequential(model[rank]), parallel={"node": (rank, 2)}):
            given = stage(given)
    report = compared(baseline, dumpd.load(folder))
    assert (report.verdict, report.of("1.2.output").target.ranks) == ("match", [1])


def test_dumps_that_each_stage_numbers_from_zero_get_a_message(tmp_path):
    layers = torch.randn(2, 4, 8)
    baseline = on_a_mesh(tmp_path, {}, lambda: [dumpd.dump("h", layers[n], layer_id=n) for n in range(2)])
    local, counted_on = (
        on_a_mesh(tmp_path, {"pp": 2}, lambda pp, k=k: dumpd.dump("h", layers[pp], layer_id=pp * k)) for k in (0, 1)
    )
    assert compared(baseline, counted_on).verdict == "match"
    assert "Give dumpd.dump the global layer number" in compared(baseline, local).gaps
