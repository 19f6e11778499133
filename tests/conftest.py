import gc
import logging
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from dumpd import kernels
from tests.support import examples
from tests.support.launching import note_usual_environment
from tests.support.processes import Controller
from tests.support.servers import Servers

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--short", action="store_true", help="fewer rounds and random examples, as in CI")
    parser.addoption("--strict-skips", action="store_true", help="fail a test that skips, unless a marker allows it")


def pytest_configure(config):
    examples.is_short = config.getoption("--short")


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()


@pytest.fixture(autouse=True, scope="module")
def _survivors_frozen():
    """What earlier files' tests have left is imports and caches, which each later collection would scan again."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _failed_if_skipped((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _failed_if_skipped((yield), item)


def _failed_if_skipped(report, node):
    """A missing tool would otherwise switch its tests off, and leave CI green."""
    is_expected = hasattr(report, "wasxfail") or node.get_closest_marker("cuda") or node.get_closest_marker("may_skip")
    if report.skipped and node.config.getoption("--strict-skips") and not is_expected:
        report.outcome, report.longrepr = "failed", f"--strict-skips allows no skip here. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    """pytest gives this logger its handlers, and torch would then print every graph that it compiles."""
    logging.getLogger("torch.__trace").handlers.clear()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def _own_environment(tmp_path_factory):
    """No test reaches a controller that it did not start, whatever runs on this machine."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("DUMPD_")]:
            patch.delenv(name)
        patch.setenv("DUMPD_CONTROLLER", f"ipc://{tmp_path_factory.mktemp('n')}/none")
        patch.setenv("DUMPD_URL", "unset://")
        patch.setenv("DUMPD_MIN_FREE_BYTES", "1MiB")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        note_usual_environment()
        yield


@pytest.fixture(autouse=True)
def _nothing_stays_compiled():
    """An agent warns of compiled code anywhere in its process."""
    yield
    if "torch._dynamo" in sys.modules:
        from dumpd.agent.runtime.torch_private import has_compiled_anything

        if has_compiled_anything():
            sys.modules["torch._dynamo"].reset()


@pytest.fixture(params=["compiled", "numpy"])
def with_and_without_kernels(request, monkeypatch):
    assert kernels.pair_sums is not None, "The kernels are not built. Install a C compiler, and then dumpd again."
    if request.param == "numpy":
        monkeypatch.setattr(kernels, "pair_sums", None)
        monkeypatch.setattr(kernels, "summary_sums", None)
        monkeypatch.setattr(kernels, "softmax_sums", None)


@pytest.fixture
def simulated_gpu():
    from tests.support.gpu.devices import SimulatedGpu

    with SimulatedGpu().installed() as device:
        yield device


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request):
    from tests.support.gpu.devices import RealGpu

    if request.param == "real":
        gc.collect()  # Freeing an earlier test's graph would spoil a graph that is being captured.
    return RealGpu() if request.param == "real" else request.getfixturevalue("simulated_gpu")


@pytest.fixture(scope="session")
def shared_controller(tmp_path_factory):
    with Controller(tmp_path_factory.mktemp("shared")) as running:
        yield running


@pytest.fixture
def controller(shared_controller):
    """One process serves many tests. Each test's jobs have their own names, and leave when it ends."""
    yield shared_controller
    shared_controller.detach_all()


@pytest.fixture
def own_controller(tmp_path):
    with Controller(tmp_path / "dumps", "--rank-timeout", "2") as running:
        yield running


@pytest.fixture(scope="session")
def server_pool():
    with Servers() as pool:
        yield pool


@pytest.fixture
def servers(server_pool):
    """Model servers in processes of their own. Those that a test leaves alive serve the next."""
    yield server_pool
    server_pool.take_back()
