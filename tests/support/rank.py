"""One gloo rank. Each message on its pipe names a method of `Rank`, and is answered with the result."""

import hashlib
import json
import threading

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional_collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import dumpd
from dumpd.demo.tensor_parallel import plant_bug, shard
from tests.support.models import Function, llama, prompt


class Rank:
    def __init__(self):
        self.mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",))
        self.agent = self.model = self.spinner = self.spun = None
        self.stopping = False

    def build(self, kind="built-in", dtype="float32"):
        self.model = llama(kind, getattr(torch, dtype))
        shard(self.model, self.mesh)

    def build_counter(self):
        """A model whose input says which step it is, and whose all-reduce keeps the ranks together."""

        def reduce(numbers):
            dist.all_reduce(total := numbers.clone())
            return total

        self.model = Function(reduce)

    def build_compiled_counter(self, is_in_a_function):
        """Either the model calls a compiled part, or a compiled function calls the model."""
        self.build_counter()
        inner, reduce, self.eager = Function(lambda x: x + torch.compiler.is_compiling()), self.model, []
        part = torch.compile((lambda x: inner(x)) if is_in_a_function else inner, backend="eager")

        def run(numbers):
            self.was_eager = not part(torch.zeros(()))
            self.eager += [int(numbers[0])] * self.was_eager
            return reduce(numbers)

        self.model = inner if is_in_a_function else Function(run, part=part, reduce=reduce)
        self.spun = run if is_in_a_function else self.model
        self.spun(torch.zeros(2))

    def build_trainer(self, wrong=None):
        from tests.support.training_styles import DataParallelTrainer

        trainer = DataParallelTrainer(wrong)
        self.model, self.train = trainer.model, trainer.train

    def runs_eagerly(self):
        return self.was_eager

    def eager_steps(self):
        return self.eager

    def attach(self, **options):
        self.agent = dumpd.attach(self.model, **options)

    def detach(self):
        self.agent.detach()

    def forward(self, tokens=None):
        with torch.no_grad():
            return hashlib.sha256(
                self.model(prompt() if tokens is None else torch.tensor(tokens))["logits"].float().numpy().tobytes()
            ).hexdigest()

    def record(self, path, tokens=None):
        with dumpd.record(path, self.model):
            return self.forward(tokens)

    def plant_bug(self):
        return plant_bug(self.model)

    def scale_weight(self, path, factor):
        self.model.get_submodule(path).weight.data.to_local().mul_(factor)

    def spin(self):
        def loop():
            step = 0
            while not (self.spun or self.model)(torch.tensor([float(step), self.stopping]))[1]:
                step += 1

        self.stopping, self.spinner = False, threading.Thread(target=loop, daemon=True)
        self.spinner.start()

    def plant_nan(self):
        """In whichever step comes next."""
        reduce = self.model.function
        self.model.function = lambda numbers: reduce(numbers * torch.tensor([torch.nan, 1]))

    def stop_spinning(self):
        self.stopping = True
        self.spinner.join()

    def record_collectives(self, path, rounds):
        """Each result is changed in place right after the model waits for it, and one is never waited for."""

        def reduce(value):
            return functional_collectives.all_reduce(torch.full((512, 512), value), "sum", dist.group.WORLD)

        with dumpd.record(path, model := Function(reduce)):
            for value in range(rounds):
                result = model(float(value))
                was_pending = not result.completed
                result.add_(1000)
            unused = model(float(rounds))
        return [was_pending, unused.wait()[0, 0].item(), "dumpd" in type(unused).wait.__module__]

    def record_dtensors(self, path):
        whole = torch.arange(35.0).reshape(5, 7)
        part = whole * (1.0 if dist.get_rank() == 0 else 0.0) + (dist.get_rank() - (dist.get_world_size() - 1) / 2)
        with dumpd.record(path):
            for name, placement in (("rows", Shard(0)), ("columns", Shard(1)), ("everywhere", Replicate())):
                dumpd.dump(name, distribute_tensor(whole, self.mesh, [placement], src_data_rank=None))
            dumpd.dump("partial", DTensor.from_local(part, self.mesh, [Partial()]))


def serve(pipe, rendezvous, size, number):
    dist.init_process_group("gloo", f"file://{rendezvous}", world_size=size, rank=number)
    rank = Rank()
    while True:
        name, arguments = json.loads(pipe.recv())
        pipe.send(json.dumps(getattr(rank, name)(**arguments)))
