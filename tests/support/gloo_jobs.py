"""Jobs of gloo ranks that a test may leave hung or dead. They are forked from one process that has imported torch."""

import multiprocessing
import os
import tempfile
import threading

import torch.distributed as dist

import dumpd
from tests.support.models import Function
from tests.support.processes import new_job, wait_until

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "tests.support.hangs", "dumpd.agent.control.agent"])


def _serve(pipe, rendezvous, rank, size, environment, options):
    """Runs each program that it is sent. A program takes the rank, and a model that calls what it is given."""
    threading.Thread(target=lambda: (multiprocessing.parent_process().join(), os._exit(0)), daemon=True).start()
    os.environ.update(environment)
    dist.set_debug_level_from_env()
    dist.init_process_group("gloo", f"file://{rendezvous}", world_size=size, rank=rank)
    dumpd.attach(model := Function(lambda work: work()), **options)
    while True:
        program, arguments = pipe.recv()
        try:
            pipe.send(program(rank, model, **arguments))
        except RuntimeError as error:
            pipe.send(str(error))


class Replica:
    def __init__(self, controller, folder, job=None, size=3, per_rank=lambda rank: ({}, {}), **environment):
        """`per_rank` gives each rank's own environment, and its own arguments of `attach`."""
        self.job, self.processes, self._pipes = job or new_job(), [], []
        known, rendezvous = controller.live_ranks(self.job), f"{tempfile.mkdtemp(dir=folder)}/rendezvous"
        for rank in range(size):
            variables, options = per_rank(rank)
            ours, theirs = _context.Pipe()
            options = {"job": self.job, "controller": controller.address, **options}
            arguments = (theirs, rendezvous, rank, size, {**environment, **variables}, options)
            self.processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        wait_until(lambda: controller.live_ranks(self.job) == known + size)

    def start(self, program, **arguments):
        for pipe in self._pipes:
            pipe.send((program, arguments))

    def results(self, *ranks):
        return [self._pipes[rank].recv() for rank in ranks or range(len(self._pipes))]

    def run(self, program, **arguments):
        self.start(program, **arguments)
        return self.results()

    def kill(self):
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
