"""Programs for the ranks of gloo_jobs.py, in which NaN arises on one rank and collectives carry it to the others."""

import itertools
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional_collectives
from torch.distributed.device_mesh import init_device_mesh

import dumpd
from dumpd.demo.tensor_parallel import shard
from tests.support.models import Function, llama, mlp, prompt

NAN_AT = "model.layers.1.mlp.act_fn"


def _summed(part):
    dist.all_reduce(total := part.clone())
    return total


def _gathered(part):
    dist.all_gather(parts := [torch.empty_like(part) for _ in range(dist.get_world_size())], part)
    return torch.cat(parts)


def _exchanged(part):
    dist.all_to_all_single(received := torch.empty_like(part), part)
    return received


def _broadcast(part):
    dist.broadcast(copy := part.clone(), src=1)
    return copy


def _passed_round(part):
    rank, size, received = dist.get_rank(), dist.get_world_size(), torch.empty_like(part)
    sending = dist.isend(part, (rank + 1) % size)
    dist.recv(received, (rank - 1) % size)
    sending.wait()
    return received


def _functional(part):
    return functional_collectives.all_reduce(part, "sum", dist.group.WORLD) + 0


COLLECTIVES = {
    each.__name__[1:]: each for each in (_summed, _gathered, _exchanged, _broadcast, _passed_round, _functional)
}


def spread(rank, _, path, collective, within_one_module=False, **settings):
    """Only rank 1 takes the root of a negative number."""
    share = COLLECTIVES[collective]
    parts = [lambda x: share(x.sqrt())] if within_one_module else [torch.sqrt, share]
    model = nn.Sequential(Function(torch.neg), *map(Function, parts), Function(_summed))
    with dumpd.record(path, model, **settings):
        model(torch.full((6,), 1.0 if rank == 1 else -1.0))


def overflow(rank, _, path):
    with dumpd.record(path, model := nn.Sequential(Function(_summed)), ops=True):
        model(torch.full((4,), 3e38))


def experts(rank, _, path):
    """Each rank has an expert of its own, and rank 2 runs more modules before its NaN than the others do in all."""
    expert = nn.Sequential(*(nn.Identity() for _ in range(5 * rank)), Function(lambda x: (x * (1 - rank)).sqrt()))
    mixture = Function(lambda x: _summed(expert(x)), experts=nn.ModuleDict({str(rank): expert}))
    with dumpd.record(path, model := nn.Sequential(mixture, nn.ReLU())):
        model(torch.ones(3))


def pipeline(rank, _, path, is_declared, **settings):
    """The stages run against the order of the ranks where that is declared, and the middle one makes NaN."""
    order = [2, 1, 0] if is_declared else [0, 1, 2]
    stage, given = order.index(rank), torch.ones(2, 4)
    model = nn.Sequential(nn.Linear(4, 4), Function(lambda x: (-x.exp()).sqrt() if stage == 1 else x + 1))
    with torch.no_grad(), dumpd.record(path, model, parallel={"pp": (stage, 3)} if is_declared else None, **settings):
        if stage:
            dist.recv(given, order[stage - 1])
        result = model(given)
        if stage < 2:
            dist.send(result, order[stage + 1])


def data_parallel(rank, _, path, **settings):
    """On rank 2 the second step takes the root of 0, which is finite and has no finite gradient."""
    factors = iter([1, rank != 2, 1])
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(mlp(), Function(lambda x: (x.square() * next(factors)).sqrt()), nn.Linear(4, 1))
    )
    optimizer = torch.optim.Adam(model.parameters())
    with dumpd.record(path, model, **settings):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(5, 4)).sum().backward()
            optimizer.step()


def serve_until_told(rank, model, flags, nan_rank, nan_step):
    """A sharded Llama whose first token counts its steps. NaN comes `nan_step` steps after the file `armed` does."""
    served, since = llama(layers=2), 0
    shard(served, init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",)))
    plain = (activation := served.get_submodule(NAN_AT)).forward
    activation.forward = lambda x: plain(x) * (torch.nan if (rank, since) == (nan_rank, nan_step) else 1)
    model.served, model.function = served, served
    (flags / f"ready{rank}").touch()
    for step in itertools.count():
        with torch.no_grad():
            model((prompt() + step) % 256)
        armed, done = _summed(torch.tensor([float((flags / name).exists()) for name in ("armed", "done")]))
        since += bool(armed)
        if done:
            return
        if not 0 < since <= nan_step:
            time.sleep(0.05)  # The test is waiting for the controller, which needs the cores.
