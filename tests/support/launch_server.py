"""Imports the modules that its arguments name, and then forks a `python -m MODULE` for each request on stdin.

launching.py starts it. Its stdin is a socket, and a request brings a socket for the answers and the three streams.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import runpy
import socket
import sys
from pathlib import Path

_PYTHONS_OWN_THRESHOLD = 700


def serve():
    """Returns only in a new child, with its request."""
    requests = socket.socket(fileno=os.dup(0))
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, 2**20, 4)
        if not request:
            os._exit(0)
        if not os.fork():
            requests.close()
            asked = json.loads(request)
            for namespace in asked["namespaces"]:
                enter(Path(namespace))
            fork_and_report(*descriptors)
            return asked
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def enter(namespace):
    """Only another namespace than this process's own needs privilege."""
    if not namespace.samefile(f"/proc/self/ns/{namespace.name}"):
        with namespace.open() as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")


def fork_and_report(answers, *streams):
    """The test is not the child's parent, so the parent stays to tell it the child's id and exit code."""
    if not (child := os.fork()):
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
    for stream in streams:
        os.close(stream)
    if child:
        try:
            os.write(answers, b"%d" % child)
            os.write(answers, b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        finally:
            os._exit(0)
    os.close(answers)


if __name__ == "__main__":
    gc.disable()
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()
    asked = serve()
    gc.set_threshold(_PYTHONS_OWN_THRESHOLD)
    gc.enable()
    os.chdir(asked["cwd"])
    os.environ.clear()
    os.environ.update(asked["environment"])
    sys.path[0], sys.argv[:] = asked["cwd"], asked["arguments"]
    sys.modules.pop(sys.argv[0], None)  # runpy warns of a module that has been imported already.
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
