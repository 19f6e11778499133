"""What the packages export, import and ship."""

import shutil
import subprocess
import sys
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
        ("from dumpd import attach, record", "fastapi httpx dumpd.controller dumpd.compare"),
        ("import dumpd.cli.main", "torch fastapi numpy"),
        ("import dumpd.controller.server, dumpd.controller.worker", "torch"),
    ],
)
def test_imports_stay_light(statement, absent):
    assert run_python(f"{statement}; import sys; print(set({absent.split()}) & set(sys.modules))") == "set()\n"


def test_the_public_surface():
    """Each name here is a promise to every later release."""
    assert " ".join(dumpd.__all__) == "AsyncDumpClient DumpClient DumpdError attach context dump load record step"
    assert " ".join(dumpd_client.__all__) == (
        "AsyncDumpClient CaptureInfo Cause Collectives ConflictError ControllerError Diagnosis DumpClient "
        "DumpClientError InvalidRequestError JobState NotFoundError PendingComparison Preview RankState RecordPage "
        "Stacks State Summary TensorInfo TensorPage TimedOutError UnreachableError"
    )
    assert all(callable(getattr(package, name)) for package in (dumpd, dumpd_client) for name in package.__all__)


@pytest.mark.parametrize(("project", "packages"), [(".", {"dumpd", "dumpd_client"}), ("client", {"dumpd_client"})])
def test_each_wheel_holds_its_packages_and_nothing_else(tmp_path, project, packages):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "dumps", "*.egg-info")
    )
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source / project]
    subprocess.run(command, check=True, capture_output=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = wheel.namelist()
        metadata = wheel.read(next(name for name in names if name.endswith("METADATA"))).decode()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == packages
    assert {f"{package}/py.typed" for package in packages} < set(names)
    assert ("Requires-Dist: torch" in metadata) == (project == ".")
