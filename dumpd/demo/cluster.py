"""Starts and stops the demo's processes: a controller, and the ranks of each job."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from dumpd.core.environment import AGENT_PORT, HTTP_PORT
from dumpd.core.errors import DumpdError

_START_SECONDS = 600.0


class DemoCluster:
    """Runs the demo's child processes, keeps their logs, and ends them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        # The user's own settings would point the demo's ranks at another controller or replica.
        self._environment = {key: value for key, value in os.environ.items() if not key.startswith("DUMPD_")}
        loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
        self._environment.update(GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")

    def start_controller(self, captures: Path) -> str:
        """Starts a controller, on the usual ports if they are free, and returns its URL."""
        ports = ("--port", _if_free(HTTP_PORT), "--agent-port", _if_free(AGENT_PORT))
        self._start("controller", "dumpd", "serve", "--dir", captures, *ports)
        url, agents = self._wait_for("controller", r"(http://\S+) .* (tcp://[^,]+),")
        self._environment["DUMPD_CONTROLLER"] = agents
        return url

    def start_jobs(self, sizes: dict[str, int], model: str | None) -> dict[str, str]:
        """Waits until the jobs serve, and returns each one's URL."""
        self._start("ranks", "dumpd.demo.ranks", json.dumps(sizes), *(("--model", model) if model else ()))
        return {job: self._wait_for("ranks", rf"{job} is ready at (http://[\d.]+:\d+)\.")[0] for job in sizes}

    def check(self) -> None:
        for name, process in self._processes.items():
            if process.poll() is not None:
                tail = "\n".join(self._log(name).read_text(errors="replace").splitlines()[-15:])
                raise DumpdError(f"The demo's process {name} exited with code {process.returncode}:\n{tail}")

    def close(self) -> None:
        for name, process in self._processes.items():
            # The ranks' parent must end them, and wait for them.
            process.send_signal(signal.SIGTERM if name == "ranks" else signal.SIGKILL)
        for process in self._processes.values():
            process.wait()
            process.communicate()

    def _log(self, name: str) -> Path:
        return self._folder / f"{name}.log"

    def _start(self, name: str, *arguments: object) -> None:
        with self._log(name).open("wb") as log:
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-m", "dumpd.core.parent_watchdog", *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self._folder,
                env=self._environment,
                start_new_session=True,
            )

    def _wait_for(self, name: str, pattern: str) -> tuple[str, ...]:
        deadline = time.monotonic() + _START_SECONDS
        while not (found := re.search(pattern, self._log(name).read_text(errors="replace"))):
            self.check()
            if time.monotonic() > deadline:
                raise DumpdError(f"The demo's process {name} did not start within {_START_SECONDS:.0f} s.")
            time.sleep(0.1)
        return found.groups()


def _if_free(port: int) -> int:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return 0
    return port
