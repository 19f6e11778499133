"""Programs that know nothing of dumpd, started by `dumpd run`."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

from tests.support.processes import ROOT, wait_until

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
        output, _ = self.process.communicate()
        assert self.process.returncode == 0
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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
