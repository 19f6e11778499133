"""A command loads only what it needs."""

import torch

from tests.support.captures import dumped
from tests.support.processes import run_dumpd


def imported_by(*arguments, **environment):
    done = run_dumpd(*arguments, PYTHONPROFILEIMPORTTIME="1", **environment)
    assert done.returncode == 0, done.stderr
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "dumpd.cli.main" in modules
    return modules


def test_help_and_status_load_neither_torch_nor_numpy(controller):
    assert not {"torch", "numpy"} & (imported_by("--help") | imported_by("status", DUMPD_URL=controller.url))


def test_comparing_float32_loads_no_slow_library(tmp_path):
    folders = [dumped(tmp_path, {"x": torch.arange(8.0) * factor}).path for factor in (1, 1 + 1e-7)]
    assert not {"torch", "ml_dtypes", "distributed"} & imported_by("compare", *folders)
