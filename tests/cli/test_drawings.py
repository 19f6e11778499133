import base64
import gzip
import json
import re

import pytest
import torch

from dumpd.comparator.explain.figures import FigureCollector
from dumpd.comparator.model.options import Options
from dumpd.comparator.pipeline.comparison import compare
from dumpd.controller.comparisons.results import read_report
from dumpd.report.json_lines import json_line
from tests.support.captures import dumped
from tests.support.processes import run_dumpd

NAME = "../$\\frac{$/x"


@pytest.fixture
def pair(tmp_path):
    wrong = torch.ones(4, 8)
    wrong[2, 3], wrong[1, 1] = 1.05, torch.nan
    return [dumped(tmp_path, {NAME: each, "same": torch.ones(3)}) for each in (torch.ones(4, 8), wrong)]


def test_figures_hold_the_worst_elements_and_each_tokens_error(pair):
    list(compare(*pair, Options(), figure_collector=(figure_collector := FigureCollector(2**20))))
    (tensor,) = figure_collector.figures.elements
    assert tensor.worst == [([1, 1], "1", "nan"), ([2, 3], "1", "1.04999995")]
    assert tensor.histogram == [30, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 1]
    assert figure_collector.figures.errors[NAME] == {0: 0, 1: 1e9, 2: 0.018, 3: 0}


def test_figures_of_the_first_release_still_open(pair, tmp_path):
    (records := tmp_path / "records").write_bytes(b"".join(map(json_line, compare(*pair, Options()))))
    place = {"name": NAME, "step": 0, "replica": "local", "call": 0}
    elements = [{**place, "has_failed": True, "histogram": [0] * 13, "worst": [[[1, 1], "1", "nan"]]}]
    old = {"elements": elements, "tokens": [[0, 0, 1, ""]], "errors": {NAME: {0: 1e9}}, "tokens_left_out": 0}
    (figures := tmp_path / "figures").write_text(json.dumps(old))
    packed = re.search('octet-stream">(.*?)<', read_report(records, figures, ("a", "b")))[1]
    data = json.loads(gzip.decompress(base64.b64decode(packed)))
    assert (data["elements"]["0"][1], data["heat"]) == (elements[0]["worst"], [[NAME, {"0": [None, None, False]}]])


def test_sglangs_flags_write_png_files_inside_their_folder(pair, tmp_path):
    flags = ["--viz-bundle-details", "--viz-output-dir", "out/viz", "--visualize-per-token", "out/tokens.png"]
    done = run_dumpd("compare", pair[0].path, pair[1].path, *flags, cwd=tmp_path)
    files = sorted(tmp_path.rglob("*.png"))
    assert done.returncode == 1, done.stderr
    names = ["out/tokens.png", "out/viz/000-step0-.._frac_x.png", "out/viz/001-step0-same.png"]
    assert [str(file.relative_to(tmp_path)) for file in files] == names
    assert all(file.read_bytes().startswith(b"\x89PNG") for file in files)


def test_a_report_is_never_written_into_a_capture(pair):
    done = run_dumpd("compare", pair[0].path, pair[1].path, "--html", pair[0].path / "report.html")
    assert (done.returncode, done.stdout, "never writes into a capture" in done.stderr) == (2, "", True)


@pytest.mark.parametrize("command", ["compare", "scan"])
def test_commands_that_give_a_verdict_take_the_same_output_flags(pair, tmp_path, command):
    captures = [each.path for each in pair[command == "scan" :]]
    done = run_dumpd(command, *captures, "--json", "--html", file := tmp_path / "report.html")
    assert json.loads(done.stdout.splitlines()[-1])["cause"]["kind"] == "non_finite"
    assert "<strong>Diverged</strong>" in file.read_text()


def test_a_command_that_fails_leaves_no_empty_report(pair, tmp_path):
    done = run_dumpd("replay", pair[0].path, "--reference", "json:absent", "--json", "--html", tmp_path / "r.html")
    assert (done.stderr[:7], (tmp_path / "r.html").exists()) == ("dumpd: ", False)
