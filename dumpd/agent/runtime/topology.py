"""Works out which rank of which replica this process is, without any collective."""

import math
import os
import socket
import uuid
from collections.abc import Mapping

import torch.distributed as dist
from torch import nn

from dumpd.agent.runtime import adapters, torch_private
from dumpd.agent.runtime.agreement import Agreement
from dumpd.agent.runtime.meshes import mesh_places
from dumpd.core.errors import InvalidValueError
from dumpd.protocol.messages import Identity

Parallel = dict[str, tuple[int, int]]


def check_parallel(parallel: Mapping[str, tuple[int, int]] | None) -> Parallel | None:
    if parallel is None:
        return None
    try:
        checked = {str(axis): (int(index), int(size)) for axis, (index, size) in parallel.items()}
        if all(0 <= index < size for index, size in checked.values()):
            return checked
    except (AttributeError, TypeError, ValueError):
        pass
    raise InvalidValueError(
        f'parallel={parallel!r} is not valid. Give (rank, size) for each axis, with rank < size: {{"tp": (0, 2)}}.'
    )


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.group.WORLD not in _inherited_groups


def _disown_parents_group() -> None:
    """A forked child is not its parent's rank, and must not talk over its parent's connection to the store."""
    if in_process_group():
        _inherited_groups.append(dist.group.WORLD)


_inherited_groups: list[object] = []
os.register_at_fork(after_in_child=_disown_parents_group)


def identify(model: nn.Module | None, job: str, parallel: Parallel | None, named_replica: str | None) -> Identity:
    """Describes this rank. Its replica is `named_replica` or else "local", until `derive_replica` has named it."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if in_process_group() else (0, 1)
    part = adapters.ask(lambda engine: engine.part_of_world())
    is_described = parallel is not None or part is not None
    if parallel is None:
        parallel = _mesh_axes(model) | _engine_axes(model)
        parallel = parallel or ({"world": (rank, size)} if size > 1 and part is None else {})
    ranks_in_axes = math.prod(axis_size for _, axis_size in parallel.values())
    # The axes alone describe a replica that has no process group, or that is a named part of one.
    if is_described and (size == 1 or ((named_replica or part) and ranks_in_axes < size)):
        rank, size = 0, ranks_in_axes
        for _, (index, axis_size) in sorted(parallel.items()):
            rank = rank * axis_size + index
    replica, host = named_replica or "local", socket.gethostname()
    return Identity(job=job, replica=replica, rank=rank, size=size, parallel=parallel, host=host, pid=os.getpid())


def derive_replica(identity: Identity, ordinal: int, named: str | None) -> str:
    """Gives a name that only the ranks which step together share. `ordinal` counts the job's agents in this process."""
    part = adapters.ask(lambda engine: engine.part_of_world())
    return (named or _shared_name(identity, ordinal)) + (f"-{part}" if part else "")


def _shared_name(identity: Identity, ordinal: int) -> str:
    suffix = f"-{ordinal}" if ordinal else ""
    if identity.size == 1:
        return f"{identity.host}-{identity.pid}{suffix}"
    if not in_process_group() or dist.get_world_size() == 1:
        return identity.host
    proposal = f"{identity.host}-{uuid.uuid4().hex[:6]}"
    return Agreement(f"dumpd/{identity.job}{suffix}").propose(proposal.encode()).decode()


def shares_requests(identity: Identity) -> bool:
    """Whether every rank of the replica is given the same requests."""
    return all(size == 1 or axis.endswith(("tp", "pp", "cp", "ep")) for axis, (_, size) in identity.parallel.items())


def _engine_axes(model: nn.Module | None) -> Parallel:
    axes = adapters.ask(lambda engine: check_parallel(engine.parallel(model))) or {}
    return {axis: place for axis, place in axes.items() if place[1] > 1}


def _mesh_axes(model: nn.Module | None) -> Parallel:
    axes: Parallel = {}
    parameters = [weight for _, weight in model.named_parameters()] if model is not None else []
    for mesh in {getattr(weight, "device_mesh", None) for weight in parameters if torch_private.is_dtensor(weight)}:
        axes.update(mesh_places(mesh))
    return dict(sorted(axes.items()))
