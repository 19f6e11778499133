"""`dumpd.compare`, `assert_matches`, and the pytest fixture."""

import pickle
import re
from pathlib import Path

import pytest
import torch

import dumpd
from dumpd.testing.baselines import Baselines
from tests.support.captures import recorded
from tests.support.models import mlp
from tests.support.processes import run_dumpd

pytest_plugins = ["pytester"]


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


def test_an_update_that_is_interrupted_keeps_the_old_baseline(runs, tmp_path, monkeypatch):
    def rename(path, to):
        if path.name == "new":
            raise KeyboardInterrupt
        path.replace(to)

    Baselines(tmp_path / "kept", tmp_path, rewrites=True).check(runs[0])
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        Baselines(tmp_path / "kept", tmp_path, rewrites=True).check(runs[2])
    Baselines(tmp_path / "kept", tmp_path, rewrites=False).check(runs[1])


USERS_TESTS = """
import os, numpy, pytest, torch
from tests.support.models import mlp

@pytest.mark.parametrize("prompt", ["a/b", "a?b", "A/b"])
def test_model(dumpd_baseline, prompt):
    model = mlp()
    if os.environ["BUG"] == prompt:
        model[0].bias.data += 1
    model[2].bias.data *= float("nan") if os.environ["BUG"] == "nan" else 1
    for rows in (2, 3):
        with dumpd_baseline.record(model, filter=os.environ.get("FILTER", "")):
            model(torch.full((rows, 4), sum(map(ord, prompt)) / 300))

class TestPort:
    def test_arrays(self, dumpd_baseline, tmp_path):
        numpy.savez(tmp_path / "port.npz", x=numpy.ones(4))
        dumpd_baseline.check(tmp_path / "port.npz")
"""


def test_the_fixture_keeps_a_baseline_for_each_check_and_only_the_flag_writes_it(pytester, monkeypatch):
    def run(*flags, bug=""):
        monkeypatch.setenv("BUG", bug)
        plugins = "-p", "dumpd.testing.plugin"
        return pytester.inline_run(*plugins, *flags).listoutcomes()[::2]

    def kept():
        return {path: path.read_bytes() for path in pytester.path.glob("dumpd_baselines/**/*") if path.is_file()}

    # pytester unloads whatever the inner run imports, and torch cannot be loaded twice.
    dumpd.compare(*(recorded(pytester.path, mlp(), torch.ones(4)) for _ in range(2)))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    pytester.makepyfile(test_users=USERS_TESTS)
    passed, failed = run()
    assert (passed, len(failed), kept()) == ([], 4, {})
    assert "Run pytest with --dumpd-update" in failed[0].longreprtext

    assert len(run("--dumpd-update")[0]) == 4
    assert len(list(pytester.path.glob("dumpd_baselines/test_users/*"))) == 7
    before = kept()
    passed, failed = run(bug="a?b")
    assert (len(passed), [each.head_line for each in failed]) == (3, ["test_model[a?b]"])
    assert re.search(r"AssertionError: diverged at 0: ", failed[0].longreprtext)

    with monkeypatch.context() as patch:
        patch.setenv("FILTER", "layer_id == 99")
        assert "is no baseline" in run("--dumpd-update", "-k", "test_model")[1][0].longreprtext
    assert "NaN in both runs" in run("--dumpd-update", "-k", "test_model", bug="nan")[1][0].longreprtext
    assert kept() == before
    run("--dumpd-update", "-k", "test_model", bug="a?b")
    assert len(run(bug="a?b")[0]) == 4
