"""Reads torch's flight recorder, and evens out how gloo and NCCL fill it."""

import contextlib
import itertools
import re
from collections.abc import Mapping
from typing import Any, Literal

import torch

from dumpd.agent.runtime import torch_distributed
from dumpd.agent.runtime.torch_distributed import SELF_RECORDING, RegisteredGroup
from dumpd.agent.staging.cuda import gate
from dumpd.protocol.topics import FlightRecord, GroupRecords

Raw = Mapping[str, Any]

_MAX_UNFINISHED = 2000
_TITLE = re.compile(r"(?:[\w-]+:)?(?P<op>\S*)(?: \d+(?:->|<-)(?P<peer>\d+))?")
_DTYPES = {
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "ComplexHalf": "complex32",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_OFF = (
    "torch's flight recorder is off, so collectives leave no record. Start the ranks with TORCH_FR_BUFFER_SIZE=2000, "
    "or with TORCH_NCCL_TRACE_BUFFER_SIZE=2000 if their torch is older than 2.8."
)


def read_groups(limit: int) -> tuple[list[GroupRecords], list[str]]:
    """Lists each group with its unfinished and last `limit` finished operations, and says why any leave no record."""
    before = torch_distributed.registered_groups()
    backends = {each.backend for each in before}
    dumps = _dumps_of(backends)
    # Counters are read after the entries, so that they are never behind them.
    after = torch_distributed.registered_groups()
    groups: list[GroupRecords] = []
    blind_spots: list[str] = []
    for backend in sorted(backends):
        own = [each for each in after if each.backend == backend]
        if backend not in dumps:
            groups += (GroupRecords(**vars(each), reached=each.counter, is_unread=True) for each in own)
            continue
        dump = dumps[backend]
        if blind_spot := _blind_spot(backend, dump, [each for each in before if each.backend == backend]):
            blind_spots.append(blind_spot)
        groups += groups_in(backend, None if blind_spot else dump, own, limit)
    return groups, list(dict.fromkeys(blind_spots))


def _dumps_of(backends: set[str]) -> dict[str, Raw | None]:
    """Leaves out the back ends whose recorder is not safe to read now. Reading NCCL's queries the device's events."""
    dumps: dict[str, Raw | None] = {}
    for backend in filter(torch_distributed.is_safe_to_read, backends):
        outside_graphs = gate.held() if backend.startswith("nccl") else contextlib.nullcontext()
        with contextlib.suppress(gate.GraphCaptureError), outside_graphs:
            dumps[backend] = torch_distributed.dump_recorder(backend)
    return dumps


def _blind_spot(backend: str, dump: Raw | None, registered: list[RegisteredGroup]) -> str | None:
    if all(len(each.members) < 2 for each in registered):
        return None
    if dump is None:
        return f"torch {torch.__version__} keeps no record of {backend}'s collectives. Use a newer one."
    if backend not in SELF_RECORDING and not (dump.get("pg_config") or _entries_of(backend, dump)):
        return (
            f"The {backend} back end has left nothing in torch's flight recorder. "
            "Use torch 2.15 or later, with TORCH_FR_BUFFER_SIZE=2000."
        )
    # The environment variable cannot tell, since torch reads it once and it may have changed since. But gloo records a
    # group when it is made, and NCCL when it is first used.
    is_due = backend == "gloo" or any(each.counter for each in registered)
    return _OFF if is_due and not (dump.get("pg_config") or dump.get("entries")) else None


def _entries_of(backend: str, dump: Raw) -> list[Raw]:
    return [raw for raw in dump.get("entries", ()) if raw["profiling_name"].startswith(f"{backend}:")]


def groups_in(backend: str, dump: Raw | None, registered: list[RegisteredGroup], limit: int) -> list[GroupRecords]:
    has_lost_entries = dump is None or any(raw["record_id"] for raw in dump.get("entries", ())[:1])
    by_name: dict[str, list[Raw]] = {}
    for raw in _entries_of(backend, dump or {}):
        by_name.setdefault(raw["process_group"][0], []).append(raw)
    groups = [_group(each, by_name.pop(each.name, []), has_lost_entries, limit) for each in registered]
    unregistered: dict[int, list[Raw]] = {}
    for raw in itertools.chain(*by_name.values()):
        unregistered.setdefault(raw["pg_id"], []).append(raw)
    for raws in unregistered.values():
        name, description = raws[-1]["process_group"]
        group = _group(RegisteredGroup(name, description, backend, [], None), raws, has_lost_entries, limit)
        # A group with a name has been destroyed. One without was made or wrapped outside torch.distributed.
        if not name or any(entry.state == "unfinished" for entry in group.entries):
            groups.append(group)
    return groups


def _group(group: RegisteredGroup, raws: list[Raw], has_lost_entries: bool, limit: int) -> GroupRecords:
    # After `destroy_process_group` a name is given out again, and the old group's entries stay.
    newest = max((raw["pg_id"] for raw in raws), default=None)
    raws = [raw for raw in raws if raw["pg_id"] == newest]
    if raws and group.counter is not None and raws[-1]["collective_seq_id"] > group.counter:
        raws = []
    raws = _without_batches(raws, has_lost_entries)
    reached = max((raw["collective_seq_id"] for raw in raws), default=group.counter if has_lost_entries else 0)
    if group.backend != "gloo" and group.counter is not None:
        # The counter also includes what a CUDA graph captured, and what still waits for its connection.
        reached = group.counter
    unfinished = [raw for raw in raws if _state(raw) == "unfinished"]
    finished = [raw for raw in raws if _state(raw) != "unfinished"]
    kept = sorted([*unfinished[:_MAX_UNFINISHED], *finished[::-1][:limit]], key=lambda raw: raw["record_id"])
    return GroupRecords(**vars(group), reached=reached, entries=[_entry(raw, group.members) for raw in kept])


def _without_batches(raws: list[Raw], has_lost_entries: bool) -> list[Raw]:
    """Folds NCCL's batches.

    It records a batch as entries that never retire, and then one entry without tensors that has the state of them all.
    """
    kept: list[Raw] = []
    for raw in raws:
        if not raw["profiling_name"].endswith("coalesced") or raw["input_sizes"]:
            kept.append(raw)
        elif kept or not has_lost_entries:
            batch: list[Raw] = []
            while kept and all(kept[-1][key] == raw[key] for key in ("collective_seq_id", "p2p_seq_id")):
                batch.insert(0, kept.pop())
            state = {"state": raw["state"], "retired": raw["retired"]}
            transfers: list[Raw] = [{**part, **state} for part in batch if part["is_p2p"]]
            kept += transfers or [raw]
    return kept


def _state(raw: Raw) -> Literal["unfinished", "finished", "failed"]:
    if raw["state"] == "completed":
        return "finished"
    if not raw["retired"]:
        return "unfinished"
    # Other back ends' entries may stay "scheduled", and retire however they end.
    return "failed" if raw["profiling_name"].startswith(("nccl:", "xccl:")) else "finished"


def _entry(raw: Raw, members: list[int]) -> FlightRecord:
    title = _TITLE.match(raw["profiling_name"])
    assert title is not None
    index = int(title["peer"]) if title["peer"] else len(members)
    dtypes = dict.fromkeys(_DTYPES.get(name, name.lower()) for name in raw["input_dtypes"] or raw["output_dtypes"])
    thread = str(raw.get("thread_id"))
    return FlightRecord(
        order=raw["record_id"],
        seq=raw["p2p_seq_id" if raw["is_p2p"] else "collective_seq_id"],
        op=title["op"],
        is_p2p=raw["is_p2p"],
        peer=members[index] if index < len(members) else None,
        input_sizes=raw["input_sizes"],
        output_sizes=raw["output_sizes"],
        dtype=", ".join(dtypes) or None,
        state=_state(raw),
        issued_at=raw["time_created_ns"] / 1e9,
        duration=raw["duration_ms"] / 1000 if raw.get("duration_ms") else None,
        thread=int(thread) if thread.isdecimal() else None,
    )
