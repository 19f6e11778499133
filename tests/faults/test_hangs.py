"""Each diagnosis, from a real fault on three gloo ranks."""

import json
import os
import signal

import pytest

from tests.support import hangs
from tests.support.gloo_jobs import Replica
from tests.support.processes import Controller, freeze, run_dumpd, wait_until

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module")
def controller(tmp_path_factory):
    with Controller(tmp_path_factory.mktemp("hangs"), "--rank-timeout", "4") as running:
        yield running


@pytest.fixture
def replica(controller, tmp_path):
    made = []

    def start(**options):
        made.append(Replica(options.pop("controller", controller), tmp_path, **options))
        return made[-1]

    yield start
    for each in made:
        each.kill()


def diagnosis(controller, job, **limits):
    [found] = controller.client.diagnose(job=job, **{"stuck_after": 1, **limits}).jobs
    return found


def finding(controller, job):
    """The first verdict that is not `healthy`, so one that is wrong on the way to the fault fails the test."""
    return wait_until(lambda: found if (found := diagnosis(controller, job)).verdict != "healthy" else None)


@pytest.mark.parametrize(
    ("program", "arguments", "verdict", "ranks", "evidence"),
    [
        (hangs.no_tokens, {}, "never_joined", [1], "all_reduce #4 of group 0 (default_pg) for rank 1"),
        (hangs.no_tokens, {"then": "asks on the same group"}, "never_joined", [1], "broadcast of int64 [1] in its"),
        (hangs.no_tokens, {"then": "asks on another group"}, "never_joined", [1], "in next_request (hangs.py"),
        (hangs.no_tokens, {"then": "asks on another group", "empty": 0}, "never_joined", [0], "after step 4"),
        (hangs.no_tokens, {"then": "serves on"}, "never_joined", [1], "all_reduce #4"),
        (hangs.stalls_behind_another, {}, "never_joined", [2], "(pair12) for rank 2. Rank 2 is inside step 1"),
        (hangs.misses_a_monitored_barrier, {}, "never_joined", [1], "in monitored_barrier of group 0"),
        (hangs.misses_a_broadcast, {}, "never_joined", [2], "broadcast #1"),
        (hangs.differs, {"aspect": "operation"}, "mismatch", [1], "rank 1 issued broadcast of float32 [4]"),
        (hangs.differs, {"aspect": "dtype"}, "mismatch", [1], "rank 1 issued all_reduce of int32 [4]"),
        (hangs.differs, {"aspect": "size"}, "mismatch", [1], "rank 1 issued broadcast of float32 [8]"),
        (hangs.differs, {"aspect": "root"}, "mismatch", [1], "root (1 against 2)"),
        (hangs.ring_of_groups, {}, "deadlock", [0, 1, 2], "(pair02) for rank 0"),
        (hangs.groups_out_of_order, {}, "deadlock", [0, 1], "wait for each other"),
        (hangs.transfers, {"how": "recv"}, "deadlock", [0, 2], "recv from rank 0"),
        (hangs.transfers, {"how": "send"}, "deadlock", [0, 2], "send to rank 2"),
        (hangs.transfers, {"how": "both recv"}, "deadlock", [0, 2], "wait for each other"),
        (hangs.transfers, {"how": "tags"}, "deadlock", [0, 2], "with tag 2"),
        (hangs.transfers, {"how": "irecv"}, "deadlock", [2], "wait() for a send or recv"),
        (hangs.transfers, {"how": "any source"}, "deadlock", [2], "recv from any rank"),
        (hangs.recv_between_steps, {}, "deadlock", [0, 2], "in recv_between_steps (hangs.py"),
        (hangs.skips_its_transfers, {}, "deadlock", [0, 1], "Rank 2 is inside step 1, in wait"),
        (hangs.skips_a_new_group, {}, "unknown", [], "Rank 1 is outside the model, after step 0, in wait"),
        (hangs.stands_after_the_model, {}, "unknown", [], "Ranks 0, 1, 2 are outside the model, after step 3, in wait"),
        (hangs.stands_while_others_idle, {}, "unknown", [], "Rank 0 made no progress"),
        (hangs.stands_beside_a_heartbeat, {}, "unknown", [], "< stands_beside_a_heartbeat (hangs.py"),
        (hangs.stands_in_the_model, {}, "unknown", [], "Ranks 0, 1, 2 stood in one module's call"),
    ],
    ids=lambda value: (
        getattr(value, "__name__", None) or ("-".join(map(str, value.values())) if isinstance(value, dict) else "")
    ),
)
def test_a_hang_is_traced_to_its_ranks(controller, replica, program, arguments, verdict, ranks, evidence):
    job = replica()
    job.start(program, **arguments)
    finding(controller, job.job)
    found = diagnosis(controller, job.job)  # By now every rank has come to its place.
    assert (found.verdict, found.ranks) == (verdict, ranks)
    assert evidence in found.evidence
    assert {each.verdict for each in found.findings} == {verdict}


def test_a_rank_that_is_still_at_work_with_others_is_not_blamed(controller, replica):
    job = replica()
    job.start(hangs.finishes_early)
    found = finding(controller, job.job)
    assert (found.verdict, found.ranks) == ("unknown", [])
    assert "still at work" in found.evidence


def test_a_collective_that_timed_out_still_names_who_was_missing(controller, replica):
    job = replica()
    assert [result is None for result in job.run(hangs.times_out)] == [False, True, False]
    found = diagnosis(controller, job.job)
    assert (found.verdict, found.ranks) == ("never_joined", [1])
    assert "ended or timed out without rank 1" in found.evidence


def test_a_mismatch_that_aborts_a_rank_is_named_before_its_death(controller, replica):
    job = replica()
    job.start(hangs.differs, aspect="fatal size")
    wait_until(lambda: controller.live_ranks(job.job) < 3)
    found = diagnosis(controller, job.job)
    survivors = [rank for rank, process in enumerate(job.processes) if process.is_alive()]
    # gloo aborts those that are sent more than they expect, which can be both.
    expected = ["mismatch", "rank_unresponsive"] if len(survivors) == 2 else ["rank_unresponsive"]
    assert [each.verdict for each in found.findings] == expected
    assert found.findings[-1].ranks == sorted({0, 1, 2}.difference(survivors))


def test_a_recorder_that_has_wrapped_around(controller, replica):
    job = replica(TORCH_FR_BUFFER_SIZE="16")
    job.start(hangs.floods_the_recorder)
    job.results(2)
    found = finding(controller, job.job)
    assert (found.verdict, found.ranks) == ("never_joined", [2])
    assert "#51" in found.evidence


def test_groups_that_torch_wraps_for_debugging(controller, replica):
    job = replica(TORCH_DISTRIBUTED_DEBUG="DETAIL")
    job.start(hangs.no_tokens)
    found = finding(controller, job.job)
    assert (found.verdict, found.ranks) == ("never_joined", [1])


def test_a_straggler_and_not_the_rank_that_it_holds_up(controller, replica):
    job = replica()
    job.run(hangs.straggles)
    found = diagnosis(controller, job.job)
    assert (found.verdict, found.ranks) == ("straggler", [1])
    assert "(pair01)" in found.evidence
    assert diagnosis(controller, job.job, late_after={"pair01": 1}).verdict == "healthy"
    assert diagnosis(controller, job.job, late_after={"*": 1, "pair01": 0.1}).ranks == [1]
    assert "Did you mean 'pair02'?" in diagnosis(controller, job.job, late_after={"pair_02": 1}).notes[0]


def test_a_stage_that_waited_for_its_input_is_not_blamed(controller, replica):
    job = replica()
    job.run(hangs.waits_for_an_earlier_stage)
    found = diagnosis(controller, job.job)
    assert (found.verdict, found.ranks, "waited for another stage" in found.evidence) == ("unknown", [], True)


@pytest.mark.parametrize(
    "program", [hangs.under_load, hangs.slow_steps, hangs.slow_transfers, hangs.leaves_a_barrier_open]
)
def test_a_job_that_moves_is_healthy(controller, replica, program, pytestconfig):
    job = replica()
    job.start(program)
    for _ in range(3 if pytestconfig.getoption("--short") else 8):
        assert diagnosis(controller, job.job, stuck_after=2).findings == []
    assert all(rank.step for rank in controller.job(job.job).ranks)


@pytest.mark.parametrize("program", [hangs.waits_for_requests, hangs.idle_pipeline])
def test_ranks_that_wait_for_their_next_request_are_healthy(controller, replica, program):
    job = replica()
    job.start(program)
    job.results(0)
    wait_until(lambda: "idle server" in str(diagnosis(controller, job.job).notes))
    assert diagnosis(controller, job.job, stuck_after=0.5).verdict == "healthy"


def test_ranks_at_rest_are_healthy_and_asking_issues_no_collective(controller, replica, tmp_path):
    job = replica()
    assert diagnosis(controller, job.job).verdict == "healthy"
    assert job.run(hangs.every_kind) == [None] * 3
    before = controller.client.collectives(job=job.job)
    assert diagnosis(controller, job.job).verdict == "healthy"
    controller.client.stacks(job=job.job)
    assert controller.client.collectives(job=job.job) == before
    ranks = before.jobs[0].ranks
    assert [[(group.description, group.members) for group in rank.groups[1:]] for rank in ranks] == [
        [("ends", [0, 2])],
        [],
        [("ends", [0, 2])],
    ]
    assert [each.dtype for each in ranks[2].groups[1].past] == ["bfloat16"]

    assert job.run(hangs.starts_afresh, rendezvous=tmp_path / "again") == [None] * 3
    assert diagnosis(controller, job.job).verdict == "healthy"
    assert [len(group.past) for group in controller.client.collectives(job=job.job).jobs[0].ranks[0].groups] == [1, 0]


def test_collectives_and_stacks_answer_while_the_model_is_stuck(controller, replica):
    job = replica()
    job.start(hangs.queues_up)

    def first_rank():
        answer = controller.http.get("/collectives", params={"job": job.job, "limit": 2})
        return json.loads(answer.text, parse_constant=pytest.fail)["jobs"][0]["ranks"][0]["groups"][0]

    wait_until(lambda: len(first_rank()["pending"]) == 2)
    group = first_rank()
    assert (group["name"], group["description"], group["backend"], group["members"]) == (
        "0",
        "default_pg",
        "gloo",
        [0, 1, 2],
    )
    assert [[each["seq"] for each in group[key]] for key in ("past", "pending")] == [[2, 3], [5, 6]]
    assert [group["current"][key] for key in ("seq", "op", "input_sizes", "dtype")] == [
        4,
        "all_reduce",
        [[2, 1]],
        "float32",
    ]
    main = controller.client.stacks(job=job.job).jobs[0].ranks[0].threads[0]
    assert (main.name, main.frames[-1].function, main.frames[-1].file) == ("MainThread", "queues_up", hangs.__file__)


@pytest.mark.parametrize(
    ("fate", "cause"),
    [("frozen", "has been silent"), ("holds the GIL", "the GIL"), ("killed", "has closed"), ("exits", "exited")],
)
def test_an_unresponsive_rank_is_named_and_the_others_answer(controller, replica, fate, cause):
    job = replica()
    job.start({"holds the GIL": hangs.holds_the_gil, "exits": hangs.survives_an_exit}.get(fate, hangs.no_tokens))
    if fate == "frozen":
        freeze(job.processes[1].pid)
    elif fate == "killed":
        os.kill(job.processes[1].pid, signal.SIGKILL)
    found = finding(controller, job.job)
    assert (found.verdict, found.ranks) == ("rank_unresponsive", [1])
    assert cause in found.evidence
    [stacks], [collectives] = (
        controller.client.stacks(job=job.job).jobs,
        controller.client.collectives(job=job.job).jobs,
    )
    assert [(bool(rank.threads), bool(rank.error)) for rank in stacks.ranks] == [
        (True, False),
        (False, True),
        (True, False),
    ]
    assert [bool(rank.groups) for rank in collectives.ranks] == [True, False, True]
    assert "No answer came from rank 1" in collectives.warnings[0]


def test_a_recorder_that_is_off_is_not_taken_for_health(controller, replica):
    job = replica(TORCH_FR_BUFFER_SIZE="0")
    job.start(hangs.no_tokens)
    done = run_dumpd("diagnose", "--url", controller.url, "--job", job.job, "--stuck-after", 1)
    assert (done.returncode, done.stdout.split()[1]) == (2, "unknown,")
    assert "Start the ranks with TORCH_FR_BUFFER_SIZE=2000" in done.stdout
    assert "TORCH_FR_BUFFER_SIZE" in controller.client.collectives(job=job.job).jobs[0].warnings[0]
    assert all(rank.threads for rank in controller.client.stacks(job=job.job).jobs[0].ranks)


def test_replicas_that_share_one_process_group(controller, replica):
    job = replica(per_rank=lambda rank: ({"DUMPD_REPLICA": f"dp{rank}"}, {"parallel": {"tp": (0, 1)}}))
    job.start(hangs.no_tokens)
    found = finding(controller, job.job)
    assert (found.verdict, found.replica, found.ranks) == ("never_joined", "dp1", [0])


def test_each_job_has_its_verdict_and_only_the_hung_replica_is_blamed(replica, tmp_path):
    with Controller(tmp_path / "dumps", DUMPD_TOKEN="a-token-of-some-length") as own:
        options = {"controller": own, "DUMPD_TOKEN": own.environment["DUMPD_TOKEN"]}
        replica(job="stable", size=2, **options).run(hangs.steps)
        replica(job="canary", DUMPD_REPLICA="a", size=2, **options).run(hangs.steps, count=7)
        replica(job="canary", DUMPD_REPLICA="b", **options).start(hangs.no_tokens)
        finding(own, "canary")

        def command(*flags):
            return run_dumpd("diagnose", *flags, DUMPD_URL=own.url, **own.environment)

        done = command("--output-format", "json", "--stuck-after", 1)
        verdicts = [
            [job[key] for key in ("job", "verdict", "replica", "ranks")] for job in json.loads(done.stdout)["jobs"]
        ]
        assert (done.returncode, verdicts) == (
            1,
            [["canary", "never_joined", "b", [1]], ["stable", "healthy", None, []]],
        )
        assert command("--job", "canary").stdout.startswith(
            "canary: never_joined, rank 1 of replica b\n  Ranks 0, 2 have"
        )
        assert command("--job", "stable").returncode == 0
