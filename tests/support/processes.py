"""Real controllers and ranks, as child processes that end with the test run."""

import contextlib
import itertools
import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

import dumpd
from dumpd_client import DumpClient, JobState
from tests.support.forks import Pipe, fork
from tests.support.launching import Launcher

ROOT = Path(__file__).parents[2]
_job_numbers = itertools.count()
_commands = Launcher(
    "dumpd.cli.main",
    "dumpd.controller.api.server",
    "dumpd.comparator.pipeline.comparison",
    # A controller imports these only as it starts.
    "pydantic.v1",
    "uvicorn.protocols.http.h11_impl",
)
with_torch = Launcher("torch", "dumpd.agent.control.agent")


def wait_until(condition, timeout=180):
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, "the condition never held"
        # Asking takes CPU time from the process that is waited for, so a long wait asks less often.
        time.sleep(min(0.01 + waited / 20, 0.25))
    return result


def has_ended(process):
    """An orphan stays a zombie where nothing reaps it, as in a container."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def freeze(pid):
    """SIGSTOP takes hold only once one thread has handled it, and until then the others could still answer."""
    process = psutil.Process(pid)
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)


def new_job():
    return f"job{next(_job_numbers)}"


def start_dumpd(*arguments):
    return _commands.start("dumpd", *arguments, environment=os.environ)


def run_dumpd(*arguments, cwd=None, **environment):
    launcher = with_torch if {"replay", "repro"}.intersection(arguments[:1]) else _commands
    return _run(launcher, ("dumpd", *arguments), cwd, environment)


def run_with_torch(code, **environment):
    """As `run_python`, but in a fork of a process that has imported torch and the agent."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(code)
        done = _run(with_torch, ["program"], folder, environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _run(launcher, arguments, cwd, environment):
    with tempfile.TemporaryFile("w+") as errors:
        process = launcher.start(*arguments, environment=os.environ | environment, cwd=cwd, stderr=errors)
        try:
            # The command may diagnose this very thread, which passes for an idle server's while it is in `readline`.
            output, code = "".join(iter(process.stdout.readline, "")), process.wait()
        finally:
            process.kill()
            process.stdin.close()
            process.stdout.close()
        errors.seek(0)
        return subprocess.CompletedProcess(arguments, code, output, errors.read())


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env={**os.environ, **environment})
    assert done.returncode == 0, done.stderr
    return done.stdout


class Controller:
    def __init__(self, folder, *flags, log=None, tls=None, mounts=None, **environment):
        """`log` is a file for its stderr, `tls` the clients' SSLContext, and `mounts` a `Host`'s pid."""
        self.folder, self._flags, self._mounts, self._agents = folder, flags, mounts, []
        self.environment, self.log, self._tls = environment, log, tls
        self._ports = ("0", "0")
        self.start()

    def start(self):
        """On the same ports as before, if it has run before."""
        ports = ("--port", self._ports[0], "--agent-port", self._ports[1])
        command = ["dumpd.core.parent_watchdog", "dumpd", "serve", "--dir", self.folder, *ports, *self._flags]
        with self.log.open("a") if self.log else contextlib.nullcontext() as log:
            environment = os.environ | self.environment
            self.process = _commands.start(*command, environment=environment, mounts=self._mounts, stderr=log)
        started = r"(https?://\S+) .* (tcp://[^,]+),"
        line = wait_until(lambda: self.logged(started)) if "json" in self._flags else self.process.stdout.readline()
        self.url, self.address = re.search(started, line).groups()
        self._ports = (self.url.rpartition(":")[2], self.address.rpartition(":")[2])
        token = self.environment.get("DUMPD_TOKEN")
        self.client = DumpClient(self.url, token=token, tls=self._tls)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        # Loading the default certificates takes longer than most tests do, and plain HTTP needs none.
        tls = self._tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60, headers=headers, verify=tls)

    def logged(self, pattern):
        return next((line for line in self.log.read_text().splitlines() if re.search(pattern, line)), None)

    def kill(self):
        self.client.close()
        self.http.close()
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.detach_all()
        self.kill()

    def attach(self, model, job=None, **options):
        """Attach a model in this process, and wait until the controller knows it. Returns the job's name."""
        job = job or new_job()
        known = self.live_ranks(job)
        self._agents.append((dumpd.attach(model, job=job, controller=self.address, **options), model))
        wait_until(lambda: self.live_ranks(job) > known)
        return job

    def detach_all(self):
        had_agents = bool(self._agents)
        while self._agents:
            self._agents.pop()[0].detach()
        if had_agents and self.process.poll() is None:
            wait_until(lambda: not any(rank.alive for job in self.client.state().jobs for rank in job.ranks))

    def job(self, name):
        """Asks for that job alone, since a shared controller comes to know hundreds."""
        state = self.http.get("/state", params={"job": name}).raise_for_status().json()
        return next(map(JobState.model_validate, state["jobs"]), None)

    def live_ranks(self, name):
        return sum(rank.alive for rank in job.ranks) if (job := self.job(name)) else 0

    def finished(self, capture):
        """A capture, or a job's newest, opened once it has ended."""
        info = self.client.get_capture(capture, wait=60)
        assert info.status != "recording"
        with dumpd.load(self.folder / info.id) as opened:  # Closed, so that the test may go on to delete it.
            return opened

    def copy_of(self, capture):
        """The id of a copy, in a job of its own. No capture may be compared with itself."""
        copy = f"{new_job()}/copy"
        shutil.copytree(self.finished(capture).path, self.folder / copy)
        return copy


class Ranks:
    """Gloo ranks that run the functions of tests/support/rank.py on request."""

    def __init__(self, size, folder):
        self._forks, self._pipes = [], []
        for rank in range(size):
            ours, theirs = Pipe()
            self._forks.append(fork(_serve_rank, theirs, f"{folder}/rendezvous", size, rank))
            self._pipes.append(ours)
            theirs.close()
        self.processes = [psutil.Process(each.pid) for each in self._forks]

    def call(self, function, only=None, **arguments):
        chosen = self._pipes if only is None else [self._pipes[rank] for rank in only]
        for pipe in chosen:
            pipe.send(json.dumps([function, arguments], default=str))
        return [json.loads(pipe.recv()) for pipe in chosen]

    def attach(self, controller, **options):
        job = new_job()
        self.call("attach", job=job, controller=controller.address, **options)
        wait_until(lambda: controller.live_ranks(job) == len(self.processes))
        return job

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process, pipe in zip(self._forks, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()


def _serve_rank(*arguments):
    from tests.support.rank import serve  # It loads torch, which tests without ranks need not.

    serve(*arguments)
