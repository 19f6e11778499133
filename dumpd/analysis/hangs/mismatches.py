"""Finds collectives that the members of a group issued differently. gloo hangs on some, and lets others through."""

import math
from collections.abc import Iterator

from dumpd.analysis.hangs.findings import (
    Fault,
    World,
    by_seq,
    has_left_step_of,
    key_of,
    ranks_in_words,
    sentence,
    title_of,
    views_by_group,
    whereabouts,
)
from dumpd.analysis.hangs.waits import Wait, counterpart
from dumpd.core.wording import counted
from dumpd.protocol.topics import FlightRecord, GroupRecords

_EQUAL_INPUTS = ("allreduce", "sparseallreduce", "allgather", "broadcast", "reduce", "gather", "send", "recv")
"""How the names begin, without their underscores, of the operations to which every rank gives as many elements."""

Row = dict[int, FlightRecord]


def find_mismatches(world: World, stuck: list[Wait]) -> Iterator[Fault]:
    """Roots and transfers have no number that pairs them, and are compared only while they stand still."""
    for key, views in views_by_group(world).items():
        group, rows = next(iter(views.values())), [row for row in by_seq(views).values() if len(row) > 1]
        roots = {
            (wait.rank, wait.seq): wait.peer
            for wait in stuck
            if key_of(wait.group) == key and wait.kind == "collective"
        }
        odd = [(row, *found) for row in rows if (found := _difference(row, group, roots))]
        live = [each for each in odd if each[0] is rows[-1] or any(e.state != "finished" for e in each[0].values())]
        if odd:
            row, aspect, sides = (live or odd)[0]
            fault = _skipped(row, sides, group, world) or _mismatch(row, aspect, sides, group)
            first = next(iter(odd[0][0].values())).seq
            history = f" In all, {counted(len(odd), 'collective')} there differ, from #{first} on." * (len(odd) > 1)
            yield Fault(fault.kind, fault.ranks, fault.evidence + history, is_past=not live)
    yield from _unequal_transfers([wait for wait in stuck if wait.kind == "p2p"])


def _difference(
    row: Row, group: GroupRecords, roots: dict[tuple[int, int | None], int | None]
) -> tuple[str, list[list[int]]] | None:
    """The first aspect in which the ranks differ, and those that agree in it, the most first."""
    aspects: dict[str, dict[int, object]] = {
        "operation": {rank: entry.op for rank, entry in row.items()},
        "dtype": {rank: entry.dtype for rank, entry in row.items() if _has_equal_dtype(entry, group)},
        "size": {rank: _elements(entry, group) for rank, entry in row.items()},
        "root": {rank: root for rank, entry in row.items() if (root := roots.get((rank, entry.seq))) is not None},
    }
    for aspect, values in aspects.items():
        sides: dict[object, list[int]] = {}
        for rank, value in values.items():
            sides.setdefault(value, []).append(rank)
        if len(sides) > 1:
            named = f"root ({' against '.join(map(str, sides))})" if aspect == "root" else aspect
            return named, sorted(sides.values(), key=len, reverse=True)
    return None


def _shared_sizes(entry: FlightRecord, group: GroupRecords) -> list[list[int]] | None:
    if entry.op == "scatter":  # NCCL notes a placeholder for it on all ranks but the root.
        return entry.output_sizes if group.backend == "gloo" else None
    return entry.input_sizes if entry.op.replace("_", "").startswith(_EQUAL_INPUTS) else None


def _elements(entry: FlightRecord, group: GroupRecords) -> tuple[int, ...]:
    """Shapes may differ, since a collective sees only the elements."""
    return tuple(map(math.prod, _shared_sizes(entry, group) or ()))


def _has_equal_dtype(entry: FlightRecord, group: GroupRecords) -> bool:
    return entry.dtype is not None and (entry.op.startswith("all_to_all") or _shared_sizes(entry, group) is not None)


def _issued(ranks: list[int], entry: FlightRecord) -> str:
    sizes = entry.input_sizes or entry.output_sizes
    tensors = f" of {entry.dtype} {sizes[0] if len(sizes) == 1 else str(sizes)[:200]}" if sizes else ""
    return f"{ranks_in_words(ranks)} issued {entry.op}{tensors}"


def _mismatch(row: Row, aspect: str, sides: list[list[int]], group: GroupRecords) -> Fault:
    has_majority = len(sides[0]) > len(sides[1])
    accounts = "; ".join(_issued(side, row[side[0]]) for side in sides[:4])
    evidence = f"Collective #{row[sides[0][0]].seq} of {title_of(group)} differs in its {aspect}: {accounts}."
    if not has_majority:
        evidence += " No side has a majority, so all are named."
    return Fault("mismatch", frozenset(rank for side in sides[has_majority:] for rank in side), evidence)


def _skipped(row: Row, sides: list[list[int]], group: GroupRecords, world: World) -> Fault | None:
    """A rank that returns before a collective issues its next one under that number."""
    if group.backend != "gloo" or any(entry.state != "unfinished" for entry in row.values()):
        return None
    for inside in sides:
        gone = sorted(row.keys() - set(inside))
        if all(has_left_step_of(world[rank], world[waiter]) for rank in gone for waiter in inside):
            waited, instead = row[inside[0]], row[gone[0]]
            evidence = (
                sentence(
                    f"in step {world[inside[0]].step}, {_issued(inside, waited)} as #{waited.seq} of {title_of(group)}"
                ),
                sentence(f"having left that step without it, {_issued(gone, instead)} in its place"),
                sentence(f"rank {gone[0]} is {whereabouts(world[gone[0]])}"),
            )
            return Fault("never_joined", frozenset(gone), " ".join(evidence))
    return None


def _unequal_transfers(waits: list[Wait]) -> Iterator[Fault]:
    for send in (wait for wait in waits if wait.op == "send"):
        recv = counterpart(send, waits)
        # Of several between the same ranks, it is not known which belong together.
        is_only = sum(wait.op == "send" and (wait.rank, wait.peer) == (send.rank, send.peer) for wait in waits) == 1
        if is_only and recv and send.entry and recv.entry:
            sent, expected = ((each.dtype, _elements(each, send.group)) for each in (send.entry, recv.entry))
            if sent != expected:
                accounts = f"{_issued([send.rank], send.entry)}; {_issued([recv.rank], recv.entry)}"
                evidence = f"A send and its recv differ in {title_of(send.group)}: {accounts}."
                yield Fault("mismatch", frozenset({send.rank, recv.rank}), evidence)
