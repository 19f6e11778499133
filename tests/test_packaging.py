"""What the packages export, import and ship."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

import dumpd
import dumpd_client
from tests.support.processes import ROOT, run_python


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import dumpd", "torch fastapi httpx numpy zmq"),
        ("from dumpd import DumpClient", "torch fastapi numpy zmq"),
        ("import dumpd_client", "dumpd torch fastapi numpy zmq msgspec"),
        ("from dumpd import attach, record", "fastapi httpx dumpd.controller dumpd.comparator"),
        ("import dumpd.testing.plugin", "torch numpy pydantic httpx"),
        ("import dumpd.cli.main", "torch fastapi numpy"),
        ("import dumpd.controller.api.server, dumpd.controller.comparisons.worker", "torch"),
    ],
)
def test_imports_stay_light(statement, absent):
    assert run_python(f"{statement}; import sys; print(set({absent.split()}) & set(sys.modules))") == "set()\n"


def test_the_public_surface():
    """Each name here is a promise to every later release."""
    assert (
        " ".join(dumpd.__all__) == "AsyncDumpClient DumpClient DumpdError attach compare context dump load record step"
    )
    assert " ".join(dumpd_client.__all__) == (
        "AsyncDumpClient CaptureInfo Cause Collectives ComparisonInfo ComparisonPage ConflictError ControllerError "
        "Diagnosis DumpClient DumpClientError InvalidRequestError JobState NotFoundError PendingComparison Preview "
        "RankState RecordPage Stacks State Summary TensorInfo TensorPage TimedOutError UnreachableError"
    )
    assert all(callable(getattr(package, name)) for package in (dumpd, dumpd_client) for name in package.__all__)


def built_wheel(folder, project=".", **environment):
    """From the source archive, so that it too must hold every file."""
    left_out = shutil.ignore_patterns(".*", "__pycache__", "build", "dumps", "*.egg-info")
    source = shutil.copytree(ROOT, folder / "source", ignore=left_out)
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source / project]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def fast_math_wheel(tmp_path_factory):
    """Compiling takes seconds, so the test of the wheel's files uses this one too."""
    flags = "-Ofast -ffast-math -funsafe-math-optimizations -ffinite-math-only"
    return built_wheel(tmp_path_factory.mktemp("wheel"), CFLAGS=flags)


@pytest.mark.parametrize(("project", "packages"), [(".", {"dumpd", "dumpd_client"}), ("client", {"dumpd_client"})])
def test_each_wheel_holds_its_packages_and_nothing_else(tmp_path, fast_math_wheel, project, packages):
    with zipfile.ZipFile(fast_math_wheel if project == "." else built_wheel(tmp_path, project)) as wheel:
        names = wheel.namelist()
        metadata = wheel.read(next(name for name in names if name.endswith("METADATA"))).decode()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == packages
    assert {f"{package}/py.typed" for package in packages} < set(names)
    assert ("Requires-Dist: torch" in metadata) == (project == ".")
    assert sum(name.endswith(".so") for name in names) == (4 if project == "." else 0)
    served = ("page/vendor/preact.js", "page/vendor/LICENSE-preact", "routes/docs.html")
    assert {f"dumpd/controller/api/{name}" in names for name in served} == {project == "."}


def printed_with(file, folder, code):
    with zipfile.ZipFile(file) as wheel:
        wheel.extractall(folder / "site")
    # -S leaves out the editable install, whose finder would supply its own kernels.
    path = os.pathsep.join([str(folder / "site"), sysconfig.get_path("purelib")])
    return subprocess.check_output([sys.executable, "-S", "-c", code], cwd=folder, env={"PYTHONPATH": path}, text=True)


def test_it_installs_and_imports_with_no_c_compiler(tmp_path):
    code = "import dumpd.comparator.measure.metrics, dumpd.kernels as it; print(it.pair_sums, it.summary_sums)"
    assert printed_with(built_wheel(tmp_path, CC="false"), tmp_path, code) == "None None\n"


def test_fast_math_in_the_builders_flags_hides_no_nan_and_flushes_no_subnormal(tmp_path, fast_math_wheel):
    code = (
        "import numpy as np; from dumpd.kernels import pair_sums; nan, tiny = np.float32([[np.nan], [1e-40]]); "
        "print(pair_sums(tiny, 0, nan, 0, np.zeros(9)), (tiny + tiny).view(np.uint32).all())"
    )
    assert printed_with(fast_math_wheel, tmp_path, code) == "None True\n"
