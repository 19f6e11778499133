"""A model server. Each line on stdin names a method of `Server`, and its result goes to stdout."""

import json
import logging
import os
import signal
import sys
import threading
import time
import tracemalloc

import torch
from torch import nn

import dumpd
from tests.support import memory


class Server:
    """Every answer of the served model is checked against that of a twin which dumpd never touches."""

    def __init__(self):
        self.model, self.twin = (nn.Sequential(nn.Tanh(), nn.ReLU()) for _ in range(2))
        self.agent = self.spinner = None
        self.served = 0
        self.messages = []
        self._environment = dict(os.environ)
        handler = logging.Handler()
        handler.emit = lambda record: self.messages.append(record.getMessage())
        logging.getLogger("dumpd").addHandler(handler)

    def attach(self, environment, **options):
        os.environ.update(environment)
        self.agent = dumpd.attach(self.model, **options)

    def detach(self):
        self.stop_spinning()
        tracemalloc.stop()
        if self.agent:
            self.agent.detach()
        os.environ.clear()
        os.environ.update(self._environment)
        self.agent, self.messages = None, []

    def serve(self, values, width=4):
        for value in values:
            request = torch.arange(width) / width + value
            assert torch.equal(self.model(request), self.twin(request))
            self.served += 1
        return self.served

    def spin(self, width=4, pause=0.005):
        def loop():
            while self.spinner:
                self.serve([self.served], width)
                time.sleep(pause)

        self.spinner = threading.Thread(target=loop, daemon=True)
        self.spinner.start()

    def stop_spinning(self):
        spinner, self.spinner = self.spinner, None
        if spinner:
            assert spinner.is_alive(), "serving failed"
            spinner.join()

    def fork(self, values):
        """The child serves `values` and exits as a program does. Returns its exit code."""
        if (child := os.fork()) == 0:
            self.serve(values)
            sys.exit(7)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def exit_on_sigterm(self):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    def log(self):
        return self.messages

    def trace_memory(self):
        memory.trace()

    def footprint(self):
        hooks = sum(len(vars(each)) + len(each._forward_hooks) for each in self.model.modules())
        return {"hooks": hooks, "served": self.served, **memory.in_use()}


if __name__ == "__main__":
    server = Server()
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(getattr(server, name)(**arguments)), flush=True)
