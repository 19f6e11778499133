"""Starts and steers the model servers of tests/support/server.py."""

import json
import os
import signal

from tests.support.processes import ROOT, new_job, wait_until, with_torch


class Server:
    def __init__(self, mounts=None, environment=None):
        environment = environment or os.environ
        self.process = with_torch.start("tests.support.server", environment=environment, mounts=mounts, cwd=ROOT)

    def call(self, method, **arguments):
        print(json.dumps([method, arguments], default=str), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def join(self, address, job, rank=0, size=1, **environment):
        variables = {"DUMPD_CONTROLLER": address, "DUMPD_JOB": job, "DUMPD_REPLICA": "a", **environment}
        self.call("attach", environment=variables, parallel={"tp": (rank, size)})

    def logged(self, text):
        return any(text in message for message in self.call("log"))

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self.process.stdout.close()
        self.process.stdin.close()


class Servers:
    """A process is used until a test kills it."""

    def __init__(self):
        self._idle, self._lent = [], []

    def take(self, count):
        self._idle += (Server() for _ in range(count - len(self._idle)))
        taken, self._idle = self._idle[:count], self._idle[count:]
        self._lent += taken
        return taken

    def replica(self, controller, size=2, address=None, **environment):
        """A new job's name, and its ranks once the controller knows them."""
        job, ranks = new_job(), self.take(size)
        for number, rank in enumerate(ranks):
            rank.join(address or controller.address, job, number, size, **environment)
        wait_until(lambda: controller.live_ranks(job) == size)
        return job, ranks

    def take_back(self):
        while self._lent:
            server = self._lent.pop()
            if server.process.poll() is None:
                server.signal(signal.SIGCONT)
                server.call("detach")
                self._idle.append(server)
            else:
                server.__exit__()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for server in (*self._idle, *self._lent):
            server.__exit__()


def serve(ranks, *values, width=4):
    for rank in ranks:
        rank.call("serve", values=values, width=width)


def inputs(capture, rank=0, steps=None):
    """The request of each step, as that rank recorded it."""
    return [capture.tensor("input.0", step=step, rank=rank)[0].item() for step in range(steps or capture.steps)]


def wait_for_steps(folder, count, ranks):
    """Until so many ranks' journals in that capture's folder each have `count` finished steps."""

    def finished():
        return [file.read_text().count("finishes_step") >= count for file in folder.glob("*/journal.jsonl")]

    wait_until(lambda: sum(finished()) >= ranks)
