"""`dumpd.compare`, and `assert_matches` on top of it."""

import pickle
from pathlib import Path

import pytest
import torch

import dumpd
from tests.support.captures import recorded
from tests.support.models import mlp
from tests.support.processes import run_dumpd


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two good runs, and one whose second linear is wrong."""
    models, x = [mlp(), mlp(), mlp()], torch.ones(3, 4)
    models[2][2].bias.data += 1
    return [recorded(tmp_path_factory.mktemp("run"), model, x) for model in models]


def test_it_gives_the_summary_and_prints_as_the_command_does(runs, tmp_path):
    good, again, bad = runs
    assert dumpd.compare(good, str(again.path)).verdict == "match"
    summary = dumpd.compare(good.path, bad, noise=again, html=tmp_path / "out/report.html")
    assert (summary.verdict, summary.cause.module) == ("diverged", "2")
    printed = run_dumpd("compare", good.path, bad.path, "--noise", again.path, COLUMNS="120").stdout
    assert str(summary).split() == printed.split()
    assert "2.bias" in (tmp_path / "out/report.html").read_text()
    assert pickle.loads(pickle.dumps(summary)).cause == summary.cause


def test_keywords_win_over_the_config_file(runs, tmp_path):
    (config := tmp_path / "options.yaml").write_text("allow_failed_pattern: '.*'\n")
    assert dumpd.compare(runs[0], runs[2], config=config).verdict == "match"
    assert dumpd.compare(runs[0], runs[2], config=config, allow_failed_pattern="x").verdict == "diverged"


def test_a_mistake_is_an_error_and_no_verdict(runs):
    for arguments, options, message in [
        (runs[:2], {"filtr": "x"}, "Did you mean 'filter'"),
        ((runs[0], runs[0].path), {}, "the same capture"),
        ((runs[0], torch.ones(1)), {}, "is no capture"),
        ((runs[0], ""), {}, "is no capture"),
        ((runs[0], Path("s3://key:secret@bucket/x")), {}, "^s3:/bucket/x is not"),
    ]:
        with pytest.raises(dumpd.DumpdError, match=message):
            dumpd.testing.assert_matches(*arguments, **options)


def test_only_a_match_passes_the_assertion(runs):
    good, again, bad = runs
    assert dumpd.testing.assert_matches(good, again).verdict == "match"
    with pytest.raises(AssertionError, match=r"(?s)^diverged at 2: .*evidence"):
        dumpd.testing.assert_matches(good, bad)
    with pytest.raises(AssertionError, match=r"^incomplete"):
        dumpd.testing.assert_matches(good, again, filter="no such name")
