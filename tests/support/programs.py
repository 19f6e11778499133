"""Programs that know nothing of dumpd, started by `dumpd run`."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

from tests.support.launching import Launcher
from tests.support.processes import ROOT, run_dumpd, wait_until

TOOLS = ROOT / ".tools"


def needs_tool(name):
    is_missing = not (TOOLS / name / "installed").exists()
    return pytest.mark.skipif(is_missing, reason=f"needs {name}, which `make test-engines` installs")


class Program:
    """In a process group of its own, which ends with the block."""

    def __init__(self, command, controller, job, *flags, log=None, **environment):
        own = [sys.executable, "-m", "dumpd", "run", "--job", job, "--controller", controller.address, *flags, "--"]
        self.log = log
        with log.open("w") if log else contextlib.nullcontext() as file:
            streams = {"stdin": -1, "stdout": file or -1, "stderr": file, "text": True}
            self.process = subprocess.Popen(
                [*own, *map(str, command)], env=os.environ | environment, start_new_session=True, **streams
            )

    def expect(self, line):
        assert self.process.stdout.readline() == f"{line}\n"

    def ask(self):
        print(file=self.process.stdin, flush=True)
        self.expect("done")

    def finish(self):
        self.process.stdin.close()
        output = self.process.stdout.read()
        assert self.process.wait() == 0
        return output

    def wait_for_http(self, url):
        def answers():
            assert self.process.poll() is None, self.log.read_text()[-4000:]
            with contextlib.suppress(httpx.TransportError):
                return client.get(url).is_success

        with httpx.Client(trust_env=False) as client:
            wait_until(answers, timeout=1200)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.__exit__(None, None, None)


def launcher_under_dumpd(*imports):
    return Launcher(*imports, under=["env", "HF_HUB_OFFLINE=1", sys.executable, "-m", "dumpd", "run", "--"])


class ForkedProgram(Program):
    """A script that is spared its imports, as a fork of a `launcher_under_dumpd`. Its log holds only stderr."""

    def __init__(self, launcher, command, controller, job, *flags, log=None):
        (script, *arguments), self.log = command, log
        variables = variables_of_dumpd_run(controller, job, *flags)
        del variables["PYTHONPATH"]  # The launcher has started with it.
        with log.open("w") if log else contextlib.nullcontext() as file:
            options = {"environment": os.environ | variables, "cwd": script.parent, "stderr": file}
            self.process = launcher.start(script.stem, *arguments, **options)

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()


def variables_of_dumpd_run(controller, job, *flags):
    printed = run_dumpd("run", "--print-env", "--job", job, "--controller", controller.address, *flags).stdout
    return dict(word.split("=", 1) for word in shlex.split(printed))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
