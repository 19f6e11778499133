"""Jobs of gloo ranks that a test may leave hung or dead."""

import tempfile

import torch.distributed as dist

import dumpd
from tests.support.forks import Pipe, fork
from tests.support.models import Function
from tests.support.processes import new_job, wait_until


def _serve(pipe, rendezvous, rank, size, options):
    """Runs each program that it is sent. A program takes the rank, and a model that calls what it is given."""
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
            ours, theirs = Pipe()
            options = {"job": self.job, "controller": controller.address, **options}
            self.processes.append(fork(_serve, theirs, rendezvous, rank, size, options, **environment | variables))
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
