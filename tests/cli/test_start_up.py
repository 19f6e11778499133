"""A command loads only what it needs."""

import pytest
import torch

from tests.support.captures import dumped
from tests.support.processes import run_dumpd


def imported_by(*arguments, exit_code=0, **environment):
    done = run_dumpd(*arguments, PYTHONPROFILEIMPORTTIME="1", **environment)
    assert done.returncode == exit_code, done.stderr
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "dumpd.cli.main" in modules
    return modules


def test_help_and_status_load_neither_torch_nor_numpy(controller):
    assert not {"torch", "numpy"} & (imported_by("--help") | imported_by("status", DUMPD_URL=controller.url))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_comparing_loads_no_slow_library(tmp_path, dtype):
    values = torch.linspace(-1, 1, 2**15).reshape(32, -1)
    sides = (values, values * (1 + torch.finfo(dtype).eps / 8 * values.flip(0)))
    folders = [dumped(tmp_path, {"x": side.to(dtype)}).path for side in sides]
    command = "compare", *folders, "--html", tmp_path / "report.html"  # The pictures read each tensor again.
    assert not {"torch", "ml_dtypes", "distributed"} & imported_by(*command)


def test_explaining_a_divergence_loads_no_slow_library(tmp_path):
    values = torch.linspace(-1, 1, 2**10).reshape(32, -1)
    folders = [dumped(tmp_path, {"x": side}).path for side in (values, values + values.flip(0) ** 2)]
    assert not {"torch", "ml_dtypes", "distributed"} & imported_by("compare", *folders, exit_code=1)
