"""Lets a rank ask the processes that take its requests, which hold no model and so have no agent.

Under `dumpd run`, a process that serves HTTP listens on one of Linux's abstract sockets, which leave no file behind.
Its name is known to the processes of one command, and only those of the same user are answered.
"""

import contextlib
import hashlib
import json
import os
import socket
import struct
import sys
import threading
import time
from typing import Any

from dumpd.agent.control.probes.event_loops import requests_in_hand
from dumpd.agent.runtime.bytecode import line_at

_MAX_FRONT_ENDS = 64
_MAX_FRAMES = 48
_ANSWER_SECONDS = 1.0
_VARIABLES = ("DUMPD_CONTROLLER", "DUMPD_JOB", "DUMPD_REPLICA")

_listening: dict[int, socket.socket] = {}
"""By its slot, this process's socket."""


def announce() -> None:
    """Says that this process is a front end. It costs a thread that sleeps until a rank asks."""
    if _listening or sys.platform != "linux":
        return
    listener = socket.socket(socket.AF_UNIX)
    for slot in range(_MAX_FRONT_ENDS):
        with contextlib.suppress(OSError):  # Another front end has it.
            listener.bind(_address(slot))
            listener.settimeout(None)
            listener.listen(socket.SOMAXCONN)
            _listening[slot] = listener
            threading.Thread(target=_answer, args=(listener,), name="dumpd-front-end", daemon=True).start()
            return
    listener.close()


def describe_own() -> dict[str, Any]:
    threads = [
        {
            "id": ident,
            "name": _printable(name),
            "frames": [
                {"file": _printable(code.co_filename), "line": line_at(code, at), "function": _printable(code.co_name)}
                for code, at in stack[-_MAX_FRAMES:]
            ],
        }
        for ident, name, stack in requests_in_hand()
    ]
    return {"pid": os.getpid(), "threads": threads}


def ask_others() -> list[dict[str, Any]]:
    """Each as `describe_own` gives it, or else as silent."""
    found: list[dict[str, Any]] = []
    with contextlib.ExitStack() as opened:
        asked = []
        for slot in sorted(set(range(_MAX_FRONT_ENDS)) - set(_listening)) if sys.platform == "linux" else ():
            connection = opened.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            try:
                connection.connect(_address(slot))
            except BlockingIOError:  # It has not taken earlier questions either.
                found.append({"pid": 0, "is_silent": True})
            except OSError:
                connection.close()
            else:
                asked += [connection] * (_peer(connection)[1] == os.getuid())
        deadline = time.monotonic() + _ANSWER_SECONDS
        return [*found, *(_read(connection, deadline) for connection in asked)]


def _read(connection: socket.socket, deadline: float) -> dict[str, Any]:
    connection.settimeout(max(0.01, deadline - time.monotonic()))
    try:
        with connection.makefile("rb") as answer:
            return dict(json.load(answer))
    except (OSError, ValueError):
        return {"pid": _peer(connection)[0], "is_silent": True}


def _answer(listener: socket.socket) -> None:
    while True:
        try:
            connection, _ = listener.accept()
        except OSError:
            return
        with connection, contextlib.suppress(Exception):  # The rank then takes it for silent.
            connection.settimeout(_ANSWER_SECONDS)
            if _peer(connection)[1] == os.getuid():
                connection.sendall(json.dumps(describe_own()).encode(), socket.MSG_NOSIGNAL)


def _address(slot: int) -> str:
    command = [os.getuid(), os.getpgrp(), *map(os.environ.get, _VARIABLES)]
    return f"\0dumpd-front-end-{hashlib.sha256(json.dumps(command).encode()).hexdigest()[:16]}-{slot}"


def _peer(connection: socket.socket) -> tuple[int, ...]:
    """Its process, user and group."""
    return struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII")))


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _after_fork() -> None:
    """The thread did not come along, and the socket is the parent's."""
    while _listening:
        _listening.popitem()[1].close()


os.register_at_fork(after_in_child=_after_fork)
