"""The pytest plugin: the fixture `dumpd_baseline`, and the flag that rewrites its baselines."""

# Any pytest loads this, and releases before 7 lack these annotations' names.
from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from dumpd.testing.baselines import Baselines


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("dumpd").addoption(
        "--dumpd-update", action="store_true", help="rewrite the baselines of the tests that use dumpd_baseline"
    )
    parser.addini("dumpd_baselines", "the folder of dumpd's baselines. Default: dumpd_baselines beside each test file")


@pytest.fixture
def dumpd_baseline(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Baselines:
    """Compares what a test captures with the baseline that is kept for that test."""
    from dumpd.testing.baselines import Baselines, folder_name

    config, file = request.config, request.path.with_suffix("")
    if chosen := config.getini("dumpd_baselines"):
        within = file.relative_to(config.rootpath if file.is_relative_to(config.rootpath) else file.anchor)
        folder = Path(config.rootpath, chosen, within)
    else:
        folder = file.parent / "dumpd_baselines" / file.name
    # The node's id would do, but pytest-xdist adds its group to that.
    classes = [each.name for each in request.node.listchain() if isinstance(each, pytest.Class)]
    name = folder_name(".".join([*classes, request.node.name]))
    return Baselines(folder / name, tmp_path_factory.mktemp("dumpd"), rewrites=config.getoption("--dumpd-update"))
