"""The private parts of torch.distributed that tell what a rank waits for. None of them talks to another rank."""

import json
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from dumpd.agent.topology import in_process_group
from dumpd.protocol.topics import Call


@dataclass(frozen=True)
class Registered:
    """One back end of one process group."""

    name: str
    description: str
    backend: str
    members: list[int]
    counter: int | None


def place_in_world() -> tuple[int | None, int | None]:
    return (dist.get_rank(), dist.get_world_size()) if in_process_group() else (None, None)


def registered_groups() -> list[Registered]:
    """The recorder's own `pg_config` is of no use: gloo files all its groups there under one empty name."""
    found: dict[tuple[str, str], Registered] = {}
    world = dist.distributed_c10d._world
    for group, ranks in list(world.pg_group_ranks.items()) if in_process_group() else ():
        for pair in world.pg_backend_config.get(group, "").split(","):
            device, _, backend = pair.partition(":")
            if backend and (group.group_name, backend) not in found:
                found[group.group_name, backend] = Registered(
                    group.group_name, group.group_desc, backend, list(ranks), _counter(group, device)
                )
    return list(found.values())


def _counter(group: Any, device: str) -> int | None:
    try:
        return int(group._get_backend(torch.device(device))._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):
        return None


def dump_recorder(backend: str) -> dict[str, Any] | None:
    """NCCL and XCCL each have a recorder of their own, and the other back ends share one. None if torch has none."""
    bindings = torch._C._distributed_c10d
    dump = getattr(bindings, f"_dump_{backend}_trace_json", None) or getattr(bindings, "_dump_fr_trace_json", None)
    # Its `onlyActive` would leave out nothing of gloo's, whose entries never count as completed.
    return None if dump is None else dict(json.loads(dump(True, False)))


def call_in(frame: FrameType) -> Call | None:
    """What the frame does, if it is one of torch.distributed's own."""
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
    return Call(
        op=frame.f_code.co_name,
        group=group.group_name,
        peer=peer,
        tag=tag if isinstance(tag, int) else 0,
        dtype=str(tensor.dtype).removeprefix("torch.") if isinstance(tensor, torch.Tensor) else None,
    )
