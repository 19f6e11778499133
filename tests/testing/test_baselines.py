"""The pytest fixture `dumpd_baseline`."""

import re
from pathlib import Path

import pytest
import torch

import dumpd
from dumpd.testing.baselines import Baselines
from tests.support.captures import recorded
from tests.support.models import mlp

pytest_plugins = ["pytester"]


def test_an_update_that_is_interrupted_keeps_the_old_baseline(tmp_path, monkeypatch):
    def rename(path, to):
        if path.name == "new":
            raise KeyboardInterrupt
        path.replace(to)

    old, new = (recorded(tmp_path, mlp(), torch.full((4,), each)) for each in (1.0, 2.0))
    Baselines(tmp_path / "kept", tmp_path, rewrites=True).check(old)
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        Baselines(tmp_path / "kept", tmp_path, rewrites=True).check(new)
    Baselines(tmp_path / "kept", tmp_path, rewrites=False).check(old)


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
