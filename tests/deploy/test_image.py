"""The controller's Dockerfile, with a local folder in place of each stage, so that it needs no container engine."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.deploy

NEEDS_THE_NETWORK_OR_ROOT = re.compile(r"apt-get|\$\{TORCH\}|--owner")


def build(folder, compiler):
    """Runs the COPY and RUN lines. Only the build stage has a compiler. Returns the first step that fails."""
    (tools := folder / "bin").mkdir()
    # -S leaves out the editable install, whose finder would supply its own kernels.
    (tools / "python").write_text(
        f'#!/bin/sh\nPYTHONPATH=$PIP_TARGET:{sysconfig.get_path("purelib")} {sys.executable} -S "$@"'
    )
    (tools / "pip").write_text(f'#!/bin/sh\n{sys.executable} -m pip "$@"')
    for tool in tools.iterdir():
        tool.chmod(0o755)
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    environment = {**os.environ, **offline, "PATH": f"{tools}:{os.defpath}", "PIP_TARGET": str(folder / "site")}
    environment |= {"PIP_COMPILE": "0", "CFLAGS": "-g0"}  # Nothing here reads bytecode or debugging symbols.
    for verb, rest in re.findall(r"^(FROM|COPY|RUN) (.*)$", (ROOT / "deploy" / "Dockerfile").read_text(), re.M):
        if verb == "FROM":
            (stage := folder / (rest.partition(" AS ")[2] or "image")).mkdir()
            environment["CC"] = compiler if stage.name == "build" else "false"
        elif verb == "COPY":
            *sources, target = rest.split()
            origin = folder / sources.pop(0).removeprefix("--from=") if rest.startswith("--from=") else ROOT
            for source in sources:
                copy(origin / source.lstrip("/"), stage / target.lstrip("/"))
        elif not NEEDS_THE_NETWORK_OR_ROOT.search(rest):
            command = re.sub(r" /(?=\w)", f" {stage}/", rest)
            if subprocess.run(command, shell=True, cwd=stage, env=environment).returncode:
                return rest
    return None


def copy(source: Path, target: Path):
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    else:
        target.mkdir(exist_ok=True)
        shutil.copy(source, target)


def test_the_image_gets_the_kernels_from_its_build_stage(tmp_path):
    assert build(tmp_path, "cc") is None
    assert len(list(tmp_path.glob("site/dumpd/kernels/*.so"))) == 4
    assert (tmp_path / "site/dumpd/controller/api/page/index.html").is_file()


def test_the_build_fails_if_the_kernels_do_not_compile(tmp_path):
    assert "from dumpd.kernels import" in build(tmp_path, "false")
