"""The diagnosis on made-up recorders: NCCL's, as its source fills it, and schedules that are too many to run."""

import itertools
import json
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dumpd.agent.control.probes.flight_recorder import groups_in, read_groups
from dumpd.agent.runtime import torch_distributed
from dumpd.agent.runtime.torch_distributed import RegisteredGroup
from dumpd.analysis.hangs.diagnosis import Limits, Witness, diagnose
from dumpd.protocol.topics import BlockingCall, GroupRecords, RankActivity, Thread

GROUPS = {"0": [0, 1, 2], "1": [0, 1], "2": [1, 2], "3": [0, 2], "4": [0, 1, 2]}
STATES = {"open": ("scheduled", False), "done": ("completed", True), "timed out": ("started", True)}


class Recorder:
    """One rank's."""

    def __init__(self, rank, backend="nccl"):
        self.rank, self.backend, self.entries, self.call = rank, backend, [], None
        self.counts = {name: [0, 0] for name, members in GROUPS.items() if rank in members}

    def issue(self, op="all_reduce", group="0", state="open", at=0.0, sizes=([4],), counts=True):
        is_p2p = op.startswith(("send", "recv", "coalesced"))
        self.counts[group][is_p2p] += counts
        name, retired = STATES[state]
        self.entries.append(
            {
                "record_id": len(self.entries),
                "pg_id": int(group),
                "process_group": [group, "undefined"],
                "collective_seq_id": self.counts[group][0],
                "p2p_seq_id": self.counts[group][1],
                "is_p2p": is_p2p,
                "profiling_name": f"{self.backend}:{op}",
                "input_sizes": list(sizes),
                "output_sizes": list(sizes),
                "input_dtypes": ["BFloat16"] * len(sizes),
                "output_dtypes": ["BFloat16"] * len(sizes),
                "state": "scheduled" if self.backend == "gloo" else name,
                "retired": retired,
                "time_created_ns": int(at * 1e9),
                "thread_id": "7",
            }
        )
        return self

    def batch(self, *ops, state):
        for index, op in enumerate(ops):
            self.issue(op, counts=not index)
        return self.issue("coalesced", state=state, sizes=(), counts=False)

    def witness(self, at, keep=2000, ahead=0.0, error=0.0, in_model=True):
        registered = [
            RegisteredGroup(name, "", self.backend, GROUPS[name], count[0]) for name, count in self.counts.items()
        ]
        look = RankActivity(
            at=at + ahead,
            step=1,
            in_model=in_model,
            world_rank=self.rank,
            world_size=3,
            groups=groups_in(self.backend, {"entries": self.entries[-keep:]}, registered, 2000),
            threads=[Thread(id=7, name="MainThread", frames=[], call=self.call)],
        )
        return Witness("a", self.rank, 3, f"n{self.rank}", look, clock_ahead=(ahead - error, ahead + error))


def recorders(backend="nccl"):
    return [Recorder(rank, backend) for rank in range(3)]


def verdicts(ranks, times=(10, 16), **options):
    diagnosis = diagnose([[rank.witness(at, **options) for rank in ranks] for at in times], Limits())
    assert diagnosis.is_settled
    return [(finding.verdict, finding.ranks) for finding in diagnosis.findings]


@pytest.mark.parametrize("state", ["open", "timed out"])
def test_a_rank_that_never_joined(state):
    ranks = [rank.issue(state="done") for rank in recorders()]
    for rank in ranks[:2]:
        rank.issue(state=state).issue(state=state)
    assert verdicts(ranks, times=(10, 10.3)) == [("never_joined", [2])]


def counted_only(counts, role="working", call=None):
    """The verdicts where NCCL's recorder is not read."""

    def witness(rank, at):
        group = GroupRecords(name="0", description="", backend="nccl", members=[0, 1, 2], is_unread=True)
        group = group.model_copy(update={"reached": counts[rank], "counter": counts[rank]})
        is_ahead = counts[rank] > min(counts)
        thread = Thread(id=7, name="", frames=[], role="working" if is_ahead else role, call=call if is_ahead else None)
        look = RankActivity(
            at=at, step=1, in_model=False, world_rank=rank, world_size=3, groups=[group], threads=[thread]
        )
        return Witness("a", rank, 3, "n", look)

    diagnosis = diagnose([[witness(rank, at) for rank in range(3)] for at in (10, 16)], Limits())
    assert "2.14.1" in diagnosis.notes[0]
    return [(finding.verdict, finding.ranks) for finding in diagnosis.findings]


def test_counters_alone_show_who_never_joined_and_are_no_sign_of_health():
    assert counted_only([5, 4, 5]) == [("never_joined", [1])]
    assert counted_only([5, 5, 5]) == [("unknown", [])]
    assert counted_only([5, 5, 5], "idle") == []
    assert counted_only([4, 5, 5], "idle", BlockingCall(op="broadcast_object_list", group="0", peer=0)) == []


@pytest.fixture
def nccl(monkeypatch):
    """Stands in for torch's side of one group that was asked for as "nccl"."""

    def install(version, name, **recorders):
        backend = SimpleNamespace(name=lambda: name, _get_sequence_number_for_group=lambda: 2)
        group = type("GroupRecords", (), {"group_name": "0", "group_desc": "", "_get_backend": lambda *_: backend})()
        world = SimpleNamespace(pg_group_ranks={group: [0, 1, 2]}, pg_backend_config={group: "cuda:nccl"})
        monkeypatch.setattr(torch, "__version__", version)
        monkeypatch.setattr(torch.distributed.distributed_c10d, "_world", world)
        monkeypatch.setattr(torch_distributed, "in_process_group", lambda: True)
        for binding, dump in recorders.items():
            monkeypatch.setattr(torch._C._distributed_c10d, binding, dump, raising=False)
        return read_groups(10)

    return install


def dump_of(backend):
    return json.dumps({"entries": Recorder(0, backend).issue(state="done").issue().entries, "pg_config": {"0": {}}})


@pytest.mark.parametrize(("version", "is_read"), [("2.13.0+cu130", False), ("2.14.0", False), ("2.14.1+cu130", True)])
def test_nccls_recorder_is_read_only_where_that_cannot_crash_the_rank(nccl, version, is_read):
    calls = []
    [group], blind_spots = nccl(version, "nccl", _dump_nccl_trace_json=lambda *_: calls.append(1) or dump_of("nccl"))
    assert (len(calls), len(group.entries), group.reached, blind_spots) == (is_read, 2 * is_read, 2, [])


def test_nccl2_is_read_from_its_own_recorder_under_the_name_of_nccl(nccl):
    [group], blind_spots = nccl("2.15.0", "nccl2", _dump_fr_trace_json=lambda *_, backend: dump_of(backend))
    assert [(entry.op, entry.state) for entry in group.entries] == [
        ("all_reduce", "finished"),
        ("all_reduce", "unfinished"),
    ]
    assert (group.reached, blind_spots) == (2, [])


def test_a_first_collective_that_waits_for_its_connection_has_no_entry():
    ranks = recorders()
    for rank in ranks[:2]:
        rank.counts["0"][0], rank.call = 1, BlockingCall(op="all_reduce", group="0")
    assert verdicts(ranks) == [("never_joined", [2])]


def test_kernels_queued_in_opposite_orders_deadlock_though_every_rank_has_issued_both():
    ranks = recorders()
    for rank, order in zip(ranks, ("04", "40", "04"), strict=True):
        for group in order:
            rank.issue(group=group)
    assert verdicts(ranks) == [("deadlock", [0, 1, 2])]


def test_a_long_queue_that_moves_is_healthy_and_one_that_stands_blames_nobody():
    ranks = [rank.issue().issue() for rank in recorders()]
    first = [rank.witness(20) for rank in ranks]
    assert not diagnose([first, [rank.witness(20.3) for rank in ranks]], Limits()).is_settled
    assert verdicts(ranks) == [("unknown", [])]
    for rank in ranks:
        rank.entries[0]["state"] = "completed"  # The watchdog retires it later.
    moved = diagnose([first, [rank.witness(26) for rank in ranks]], Limits())
    assert (moved.findings, moved.is_settled) == ([], True)


def test_a_transfer_names_its_peer_by_its_place_in_the_group():
    ranks = recorders()
    ranks[1].issue("send 0->1", "2", "done").issue("send 0->1", "2")
    ranks[2].issue("recv 1<-0", "2", "done")
    assert verdicts(ranks) == [("deadlock", [1, 2])]
    ranks[2].issue("recv 1<-0", "2", sizes=[[8]])
    assert verdicts(ranks) == [("mismatch", [1, 2])]


def test_the_parts_of_a_batch_never_retire_and_take_its_state():
    ranks = recorders()
    ranks[0].batch("send 0->1", "recv 0<-2", state="done")
    ranks[1].batch("recv 1<-0", state="done")
    ranks[2].batch("send 2->0", state="done")
    assert verdicts(ranks) == []
    ranks[0].batch("send 0->1", "recv 0<-2", state="open")
    ranks[1].batch("recv 1<-0", state="done")
    assert verdicts(ranks) == [("deadlock", [0])]


def test_the_time_that_a_server_was_idle_does_not_count_once_it_wakes():
    ranks = recorders("gloo")
    for rank in ranks[1:]:
        rank.issue("broadcast")

    def look(at, is_awake):
        return [rank.witness(at, in_model=is_awake and rank.rank == 0) for rank in ranks]

    rounds = [look(3600, False), look(3610, True), look(3611, True)]
    assert diagnose(rounds, Limits()).findings == []
    assert [each.ranks for each in diagnose([*rounds, look(3616, True)], Limits()).findings] == [[0]]


def test_a_mismatch_long_past_yields_to_a_hang():
    ranks = [rank.issue(state="done", sizes=[[4 + (rank.rank == 0)]]).issue(state="done") for rank in recorders("gloo")]
    ranks[0].issue(group="3")
    assert verdicts(ranks) == [("never_joined", [2]), ("mismatch", [0])]


def test_two_ranks_that_disagree_are_both_named():
    ranks = recorders()
    ranks[0].issue("all_reduce", "1")
    ranks[1].issue("_all_gather_base", "1")
    assert verdicts(ranks) == [("mismatch", [0, 1])]


def test_a_rank_whose_entry_was_overwritten_is_not_taken_for_absent():
    ranks = [rank.issue(group="4") for rank in recorders("gloo")]
    for rank in ranks[1:]:
        for _ in range(8):
            rank.issue(group="2", state="done")
    assert verdicts(ranks, keep=4) == [("unknown", [])]


@pytest.mark.parametrize(
    ("ahead", "late", "error", "at", "blamed"),
    [(3, 0, 0.001, 12, []), (-3, 0.3, 0.001, 12, [[1]]), (0, 0.3, 0.2, 12, []), (0, 0.3, 0.001, 100, [])],
    ids=["a clock that is ahead", "late behind a slow clock", "within the clocks' error", "long ago"],
)
def test_lateness_is_judged_on_a_common_clock(ahead, late, error, at, blamed):
    ranks = recorders()
    for step, rank in itertools.product(range(10), ranks):
        rank.issue(state="done", at=step + (ahead + late) * (rank.rank == 1))
    witnesses = [rank.witness(at, ahead=ahead * (rank.rank == 1), error=error) for rank in ranks]
    assert [finding.ranks for finding in diagnose([witnesses], Limits()).findings] == blamed


def run(program, backend, length, stalled=None):
    """Each rank gets as far as it can into the first `length` collectives. The stalled one issues none of them."""
    ranks, waiting = recorders(backend), {stalled} - {None}
    for group in program[:length]:
        members = set(GROUPS[group])
        for rank in members - waiting:
            ranks[rank].issue(group=group, state="open" if members & waiting else "done")
        waiting |= members if members & waiting else set()
    return ranks, waiting


PROGRAMS = st.lists(st.sampled_from(sorted(GROUPS)), min_size=1, max_size=12)
BACKENDS = st.sampled_from(["gloo", "nccl"])


@given(PROGRAMS, BACKENDS, st.integers(0, 2), st.integers(1, 12))
def test_only_the_stalled_rank_is_blamed_in_any_program(program, backend, stalled, keep):
    ranks, waiting = run(program, backend, len(program), stalled)
    assert verdicts(ranks, keep=keep) == ([("never_joined", [stalled])] if len(waiting) > 1 else [])


@given(PROGRAMS, BACKENDS, st.lists(st.integers(0, 12), min_size=6, max_size=6), st.integers(1, 12))
def test_a_correct_program_is_healthy_at_whatever_moments_its_ranks_are_looked_at(program, backend, moments, keep):
    early, late = sorted(moments)[:3], sorted(moments)[3:]
    rounds = [
        [run(program, backend, length)[0][rank].witness(at, keep) for rank, length in enumerate(lengths)]
        for at, lengths in ((100, early), (106, late[::-1]))
    ]
    assert diagnose(rounds, Limits()).findings == []
