"""Dumps that the real msprobe wrote, against each other and against dumpd's own captures."""

import json
import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import dumpd
from dumpd.analysis.scan.scan import scan
from dumpd.cli.transfer import push
from dumpd.comparator.measure.statistics.distance import TensorStatistics, distance
from dumpd.store.format.records import Entry
from dumpd.store.format.statistics import statistics_of
from dumpd.store.readers.msprobe.values import statistics_in
from dumpd_client import DumpClient
from tests.support import msprobe_runs
from tests.support.captures import new_folder
from tests.support.msprobe_runs import Model, run_step
from tests.support.processes import run_dumpd
from tests.support.programs import TOOLS

pytestmark = pytest.mark.engines
BLOCK = "layers.1"
BUT_THE_RESULT = {"allow_skipped_pattern": "output"}


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    if not (TOOLS / "msprobe").is_dir():
        pytest.skip("needs msprobe, which `make test-engines` installs")
    command = [sys.executable, msprobe_runs.__file__, folder := tmp_path_factory.mktemp("msprobe")]
    environment = os.environ | {"PYTHONPATH": str(TOOLS / "msprobe"), "PYTHONSAFEPATH": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


def captured(parent, model=None, steps=1, **settings):
    with dumpd.record(folder := new_folder(parent), model := model or Model(), **settings):
        for step in range(steps):
            run_step(model, step, backward=settings.get("grads", False))
    return folder


def copied(dump, parent):
    return shutil.copytree(dump, parent / "copy")


def blind_spots(run):
    return ["permuted result"] * run.startswith("statistics") + ["own result"] * run.endswith("L0")


def assert_only_gaps(summary, gaps):
    assert (summary.verdict, len(summary.problems)) == ("incomplete" if gaps else "match", len(gaps)), str(summary)
    assert all(gap in problem for gap, problem in zip(gaps, summary.problems, strict=True))


@pytest.mark.parametrize("run", msprobe_runs.PLAIN)
def test_two_dumps_compare(dumps, tmp_path, run):
    good, level = dumps / run, run.partition("-")[2]
    module, name = {
        "L0": (BLOCK, f"{BLOCK}.down.input.0"),
        "mix": (BLOCK, f"{BLOCK}.op.Tensor.__mul__.output"),
        "L1": (None, "Tensor.__mul__.1.input.1"),
    }[level]
    assert_only_gaps(dumpd.compare(good, copied(good, tmp_path)), blind_spots(run))
    cause = dumpd.compare(good, dumps / f"{run}-bug").cause
    assert (cause.module, cause.name) == (module, name)
    assert ("F.silu(self.up(self.norm(x))) * self.scale" in cause.evidence) == (level != "L0")


@pytest.mark.parametrize("mode", ["tensors", "stats"])
@pytest.mark.parametrize("run", ["tensor-L0", "tensor-mix", "statistics-L0", "statistics-mix"])
def test_a_dump_compares_with_a_capture_on_either_side(dumps, tmp_path, run, mode):
    ours = captured(tmp_path, mode=mode)
    for order in (1, -1):
        assert_only_gaps(dumpd.compare(*(ours, dumps / run)[::order]), blind_spots(run))
        assert dumpd.compare(*(ours, dumps / f"{run}-bug")[::order]).cause.module == BLOCK


def test_a_dump_pairs_by_value_with_a_model_that_has_other_names(dumps, tmp_path):
    other = captured(tmp_path, torch.nn.Sequential(Model()))
    for sides in ((other, dumps / "tensor-L0-held"), (dumps / "tensor-L0-held", other)):
        assert_only_gaps(summary := dumpd.compare(*sides), [])
        assert summary.pairs.found == summary.pairs.total > 0
    assert dumpd.compare(other, dumps / "tensor-L0-bug").cause.module == BLOCK


def test_what_the_root_computes_itself_is_a_gap(dumps, tmp_path):
    (model := Model()).temperature = 2.0
    assert_only_gaps(dumpd.compare(dumps / "tensor-mix", captured(tmp_path, model)), ["(output)"])
    assert_only_gaps(dumpd.compare(captured(tmp_path), dumps / "tensor-mix-root"), ["own result"])
    assert dumpd.compare(dumps / "tensor-mix", dumps / "tensor-mix-root").verdict != "match"


def test_a_model_that_is_held_as_the_gap_advises_has_its_root_checked(dumps, tmp_path):
    dumpd.testing.assert_matches(ours := captured(tmp_path), dumps / "tensor-L0-held")
    for baseline in (ours, dumps / "tensor-L0-held"):
        cause = dumpd.compare(baseline, dumps / "tensor-L0-held-root").cause
        assert (cause.module, cause.name) == ("", "output")


def test_the_result_is_no_gap_where_it_is_allowed_or_filtered_out(dumps, tmp_path):
    ours = captured(tmp_path)
    dumpd.testing.assert_matches(ours, dumps / "tensor-L0", filter="layers")
    assert "permuted result" in str(dumpd.testing.assert_matches(ours, dumps / "statistics-L0", **BUT_THE_RESULT))
    assert_only_gaps(dumpd.compare(ours, dumps / "statistics-L0", filter="layers"), ["permuted result"])


def test_gradients_pair_with_dumpds(dumps, tmp_path):
    ours = captured(tmp_path, grads=True, params=True)
    dumpd.testing.assert_matches(ours, dumps / "tensor-L0-backward", allow_skipped_pattern=r"output|.*hidden\.grad")
    for baseline in (ours, dumps / "tensor-L0-backward"):
        assert dumpd.compare(baseline, dumps / "tensor-L0-backward-bug").cause.name == f"{BLOCK}.up.weight.grad"


def test_ranks_are_put_together_and_ddp_adds_nothing_to_a_name(dumps, tmp_path):
    ours = captured(tmp_path)
    dumpd.testing.assert_matches(ours, dumps / "tensor-L0-split", **BUT_THE_RESULT)
    dumpd.testing.assert_matches(ours, dumps / "tensor-L0-ddp")
    cause = dumpd.compare(ours, dumps / "tensor-L0-split-bug").cause
    assert (cause.module, cause.ranks) == (BLOCK, [1])


@pytest.mark.parametrize("run", ["bare-alone", "listed"])
def test_a_dump_without_its_callers_or_of_one_layer_still_locates(dumps, tmp_path, run):
    assert dumpd.compare(captured(tmp_path), dumps / f"tensor-L0-{run}-bug").cause.module == BLOCK


def test_sums_that_msprobe_rounded_are_no_difference():
    """Release 8.3 notes the norm of integers, in float32."""
    ids = np.arange(6)
    noted = {"dtype": "torch.int64", "shape": [6], "Min": 0, "Max": 5, "Mean": 2.5, "Norm": 7.41619825}
    entry = Entry("ids", "input", 0, dtype="int64", shape=ids.shape)
    ours, theirs = (TensorStatistics.of(entry, each) for each in (statistics_of(ids), statistics_in(noted)))
    assert distance(ours, theirs).error == 0
    assert distance(ours, TensorStatistics.of(entry, statistics_in({**noted, "Norm": 7.5}))).error == math.inf


def test_nan_shows_in_statistics(dumps):
    cause = dumpd.compare(dumps / "statistics-L0", dumps / "statistics-L0-nan").cause
    assert (cause.module, cause.kind) == (BLOCK, "non_finite")
    assert list(scan(dumpd.load(dumps / "statistics-L0-nan"), lambda fraction: None))[-1].cause.module == BLOCK


def test_a_step_a_rank_and_its_file_open_too(dumps, tmp_path):
    dumpd.testing.assert_matches(captured(tmp_path, steps=2), dumps / "tensor-L0-twice", **BUT_THE_RESULT)
    rank = next((dumps / "tensor-L0-twice/step1").iterdir())
    for path in (rank.parent, rank, rank / "dump.json"):
        assert torch.equal(dumpd.load(path).tensor("head.output", step=1), Model()(torch.arange(1, 7)[None]))
    push(str(rank / "dump.json"), url := f"file://{tmp_path}/pushed")
    assert dumpd.load(url).tensor("head.output").shape == (1, 6, 16)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


@pytest.mark.parametrize(
    "damage", [lambda file: torch.save(Trap(), file), lambda file: file.write_bytes(b"PK"), os.unlink]
)
def test_a_bad_tensor_file_is_named_and_never_unpickled(dumps, tmp_path, damage):
    damage(file := next(copied(dumps / "tensor-L0", tmp_path).glob("step0/*/*/*head*output.0.pt")))
    summary = dumpd.compare(dumps / "tensor-L0", tmp_path / "copy", **BUT_THE_RESULT)
    assert (summary.verdict, str(file) in " ".join(summary.problems)) == ("incomplete", True)


@pytest.mark.parametrize(
    "content",
    [
        '{"task": "tensor", "data": {"Mod',
        "[]",
        '{"name": "another tool"}',
        '{"task": "tensor", "framework": "mindspore", "data": {}}',
        json.dumps({"task": "tensor", "data": {"Module.a.Linear.forward.0": {"output": 3}}}),
    ],
)
def test_a_bad_dump_json_is_named(dumps, tmp_path, content):
    copy = copied(dumps / "statistics-L0", tmp_path)
    whole = shutil.copytree(copy, tmp_path / "whole")
    for each in (copy, whole):
        shutil.copytree(each / "step0", each / "step1")
    (second := next(copy.glob("step1/*/dump.json"))).write_text(content)
    summary = dumpd.compare(whole, copy, **BUT_THE_RESULT)
    assert (summary.verdict, str(second) in " ".join(summary.problems)) == ("incomplete", True)
    (first := next(copy.glob("step0/*/dump.json"))).write_text(content)
    with pytest.raises(dumpd.DumpdError, match=f"^{first} "):
        dumpd.load(copy)


def test_two_runs_in_one_folder_are_refused(dumps, tmp_path):
    shutil.copytree(dumps / "tensor-L0-bug", copy := copied(dumps / "tensor-L0", tmp_path), dirs_exist_ok=True)
    with pytest.raises(dumpd.DumpdError, match="mixes the dumps of several runs"):
        dumpd.load(copy)


def test_the_commands_and_the_controller_read_them(dumps, tmp_path, controller):
    good, bad = dumps / "statistics-mix", dumps / "statistics-mix-bug"
    assert run_dumpd("compare", good, bad, "--html", tmp_path / "report.html").returncode == 1
    assert f"{BLOCK}.up.output" in run_dumpd("show", good, "--filter", "layer_id == 1").stdout
    assert f"{BLOCK}.up.output" in run_dumpd("export", good).stdout
    for name, path in (("good", good), ("bad", bad)):
        assert run_dumpd("push", path, f"msprobe/{name}", "--url", controller.url).returncode == 0
    assert DumpClient(controller.url).compare("msprobe/good", "msprobe/bad").cause.module == BLOCK
