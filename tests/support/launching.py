"""Runs `python -m MODULE` as a fork of a process that has done its imports, which saves a second or two each time."""

import contextlib
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

_READ_AT_START = ("PYTHON", "MALLOC_", "LD_", "OMP_", "OPENBLAS_", "MKL_", "CUDA_", "LANG", "LC_")
"""How the names of variables begin that a fork would be given too late."""
_usual_environment = {}
_usual_start = {}


def note_usual_environment():
    """From now on, a process is a fork unless it needs something else that is fixed as a process starts."""
    _usual_environment.update(os.environ)
    _usual_start.update(_fixed_at_start(os.environ))


def _fixed_at_start(environment):
    """A fork would have its server's limit on open files, and not the one that the test has set."""
    variables = {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}
    return {**variables, "open files": resource.getrlimit(resource.RLIMIT_NOFILE)}


class Launcher:
    """Starts its server when it is first needed. The server ends when this process does."""

    def __init__(self, *imports, under=()):
        """`under` is a command that starts the server."""
        self._imports, self._under, self._server, self._lock = imports, under, None, threading.Lock()

    def start(self, *arguments, environment, mounts=None, cwd=None, stderr=None):
        """Gives a process with text pipes as its stdin and stdout. `stderr` is a file.

        It has this thread's network. If `mounts` is a process id, it sees that process's mounts.
        """
        arguments, cwd = list(map(str, arguments)), str(Path(cwd or ".").absolute())
        environment = {name: os.fspath(value) for name, value in environment.items()}
        if _fixed_at_start(environment) != _usual_start:
            prefix = ["nsenter", f"--target={mounts}", "--mount", f"--wd={cwd}"] if mounts else []
            command = [*prefix, sys.executable, "-m", *arguments]
            return subprocess.Popen(command, stdin=-1, stdout=-1, stderr=stderr, text=True, cwd=cwd, env=environment)
        namespaces = [f"/proc/{threading.get_native_id()}/ns/net", *[f"/proc/{mounts}/ns/mnt"] * bool(mounts)]
        request = {"arguments": arguments, "cwd": cwd, "environment": environment, "namespaces": namespaces}
        (their_input, our_input), (our_output, their_output), (answers, theirs) = os.pipe(), os.pipe(), _messages()
        with theirs:
            streams = [their_input, their_output, stderr.fileno() if stderr else 2]
            socket.send_fds(self._requests(), [json.dumps(request).encode()], [theirs.fileno(), *streams])
        os.close(their_input)
        os.close(their_output)
        return Launched(answers, os.fdopen(our_input, "w"), os.fdopen(our_output))

    def _requests(self):
        with self._lock:
            if self._server is None:
                self._socket, theirs = _messages()
                command = [*self._under, sys.executable, "-m", "tests.support.launch_server", *self._imports]
                with theirs:
                    options = {"cwd": Path(__file__).parents[2], "env": _usual_environment}
                    self._server = subprocess.Popen(command, stdin=theirs, stdout=-1, **options)
        return self._socket


def _messages():
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class Launched:
    """Has what the tests use of `subprocess.Popen`."""

    def __init__(self, answers, stdin, stdout):
        self._answers, self.stdin, self.stdout = answers, stdin, stdout
        self.pid, self.returncode = int(answers.recv(32)), None

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            waiting = select.poll()
            waiting.register(self._answers, select.POLLIN)
            if not waiting.poll(None if timeout is None else timeout * 1000):
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            with self._answers:
                self.returncode = int(self._answers.recv(32))
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
