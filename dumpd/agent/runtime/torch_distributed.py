"""The private parts of torch.distributed that tell what a rank waits for. None of them talks to another rank."""

import json
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion

from dumpd.agent.runtime.topology import in_process_group
from dumpd.protocol.topics import BlockingCall

_ON_DEVICES = ("nccl", "xccl")
SELF_RECORDING = ("gloo", *_ON_DEVICES)


@dataclass(frozen=True)
class RegisteredGroup:
    """One back end of one process group."""

    name: str
    description: str
    backend: str
    members: list[int]
    counter: int | None


def place_in_world() -> tuple[int | None, int | None]:
    return (dist.get_rank(), dist.get_world_size()) if in_process_group() else (None, None)


def registered_groups() -> list[RegisteredGroup]:
    """Lists the process groups from torch's own registry.

    The flight recorder's `pg_config` will not do, since gloo files all its groups there under one empty name.
    """
    found: dict[tuple[str, str], RegisteredGroup] = {}
    world = dist.distributed_c10d._world
    for group, ranks in list(world.pg_group_ranks.items()) if in_process_group() else ():
        for pair in world.pg_backend_config.get(group, "").split(","):
            device, _, asked_for = pair.partition(":")
            if asked_for:
                backend, counter = _backend_of(group, device, asked_for)
                registered = RegisteredGroup(group.group_name, group.group_desc, backend, list(ranks), counter)
                found.setdefault((group.group_name, backend), registered)
    return list(found.values())


def _backend_of(group: Any, device: str, asked_for: str) -> tuple[str, int | None]:
    """Gives the back end's real name and its count of operations.

    A group that asked for "nccl" may have got "nccl2", which has another recorder.
    """
    name = asked_for
    try:
        backend = group._get_backend(torch.device(device))
        name = backend.name().lower() if asked_for.startswith("nccl") else asked_for
        # torch numbers the other back ends' entries by itself, and not by their counters.
        return name, int(backend._get_sequence_number_for_group()) if name in SELF_RECORDING else None
    except (RuntimeError, AttributeError):
        return name, None


def is_safe_to_read(backend: str) -> bool:
    """Whether reading the recorder cannot crash.

    Earlier releases query a device's events after they have released the lock that keeps those events alive.
    """
    return backend not in _ON_DEVICES or TorchVersion(torch.__version__) >= "2.14.1"


def dump_recorder(backend: str) -> dict[str, Any] | None:
    """Reads a back end's flight recorder. Returns None if torch has none for it, or none that is safe to read."""
    name = f"_dump_{backend if backend in _ON_DEVICES else 'fr'}_trace_json"
    if not is_safe_to_read(backend) or (dump := getattr(torch._C._distributed_c10d, name, None)) is None:
        return None
    # The second argument, `onlyActive`, would leave out none of gloo's entries, since they never count as completed.
    if backend in SELF_RECORDING:
        return dict(json.loads(dump(True, False)))
    try:
        return dict(json.loads(dump(True, False, backend=backend)))
    # Before torch 2.15, other back ends share gloo's recorder, whose list of groups does not include theirs.
    except TypeError:
        return {"entries": json.loads(dump(True, False)).get("entries", [])}


def call_in(frame: FrameType) -> BlockingCall | None:
    """Describes the call that a frame is making, if the frame is one of torch.distributed's own."""
    if not in_process_group() or frame.f_globals is not vars(dist.distributed_c10d):
        return None
    # Reading locals keeps them alive until the frame ends, so it is never done to the user's frames.
    names = dict(frame.f_locals)
    group = names.get("group") or dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        return None
    members = list(dist.distributed_c10d._world.pg_group_ranks.get(group, ()))
    peer, index = (
        next((names[key] for key in keys if isinstance(names.get(key), int)), None)
        for keys in (("src", "dst"), ("group_src", "group_dst"))
    )
    if index is not None and 0 <= index < len(members):
        peer = members[index]
    tensor, tag = names.get("tensor"), names.get("tag")
    return BlockingCall(
        op=frame.f_code.co_name,
        group=group.group_name,
        peer=peer,
        tag=tag if isinstance(tag, int) else 0,
        dtype=str(tensor.dtype).removeprefix("torch.") if isinstance(tensor, torch.Tensor) else None,
    )
