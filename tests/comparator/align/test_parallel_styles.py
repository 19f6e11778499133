"""Hand-written tensor parallelism, in which some of what a rank computes is its own affair."""

import pytest
import torch
from torch.nn import Sequential, Tanh

import dumpd
from dumpd.analysis.replay.replay import replay
from dumpd.comparator.model.options import Options
from tests.support.captures import compared, new_folder
from tests.support.models import Function

torch.manual_seed(0)
HIDDEN, BIAS, TABLE = torch.randn(6, 32), torch.randn(32), torch.randn(8, 32)
IDS = torch.tensor([0, 5, 2, 7, 4, 1])
PARTS = [torch.randn(6, 32) for _ in range(2)]


def run(tmp_path, build, size, given=HIDDEN):
    folder = new_folder(tmp_path)
    for rank in range(size):
        with dumpd.record(folder, model := build(rank, size), parallel={"tp": (rank, size)}):
            model(given)
    return dumpd.load(folder)


def against_one_rank(tmp_path, build, given=HIDDEN):
    return compared(run(tmp_path, build, 1, given), run(tmp_path, build, 2, given))


def part(rank, size, scale=1):
    return scale * (sum(PARTS) if size == 1 else PARTS[rank])


def vocabulary_parallel_embedding(rank, size):
    rows = TABLE.chunk(size)[rank]
    table = Function(lambda ids: rows[ids])
    if size == 1:
        return Function(lambda ids: table(ids), table=table)
    return Function(lambda ids: (table((ids - rank * len(rows)).clamp(0, len(rows) - 1)), TABLE[ids])[1], table=table)


def bias_added_by_the_parent(rank, size):
    linear = Function(lambda x: part(rank, size) + (BIAS if size == 1 else 0))
    return Function(lambda x: linear(x) if size == 1 else (linear(x), sum(PARTS) + BIAS)[1], linear=linear)


def own_number_of_heads(rank, size):
    attention = Function(lambda x, heads: x * 2)
    return Function(lambda x: attention(x, 8 // size), attention=attention)


@pytest.mark.parametrize("build", [vocabulary_parallel_embedding, bias_added_by_the_parent, own_number_of_heads])
def test_a_ranks_own_working_is_a_gap_and_no_false_alarm(tmp_path, build):
    report = against_one_rank(tmp_path, build, given := IDS if build is vocabulary_parallel_embedding else HIDDEN)
    assert (report.verdict, report.of("output").status) == ("incomplete", "passed")
    assert "each rank's own working" in report.gaps
    *_, replayed = replay(run(tmp_path, build, 2, given), build(0, 1), Options())
    assert (replayed.verdict, "each rank's own working" in replayed.problems[0]) == ("incomplete", True)


def test_in_a_replay_a_wrong_part_of_a_sum_is_not_taken_for_a_ranks_own_working(tmp_path):
    def build(rank, size):
        linear = Function(lambda x: part(rank, size, 1.1 if rank else 1))
        return Function(lambda x: linear(x) if size == 1 else (linear(x), PARTS[0] + 1.1 * PARTS[1])[1], linear=linear)

    *_, summary = replay(run(tmp_path, build, 2), build(0, 1), Options())
    assert (summary.verdict, summary.cause.module) == ("diverged", "linear")


def test_in_a_replay_a_wrong_part_is_blamed_though_the_reference_is_put_right_before_the_enclosing_output(tmp_path):
    def build(rank, size):
        def layer(x):
            own = linear(x)
            return last(1e5 * x + (own if size == 1 else PARTS[0] + 1.1 * PARTS[1]))

        linear, last = Function(lambda x: part(rank, size, 1.1 if rank else 1)), Function(torch.neg)
        return Function(layer, linear=linear, last=last)

    *_, summary = replay(run(tmp_path, build, 2), build(0, 1), Options())
    assert (summary.verdict, summary.cause.module) == ("diverged", "linear")


@pytest.mark.parametrize("wrong_ranks", [[0, 1], [1]], ids=str)
def test_a_bug_that_the_residual_hides_is_not_taken_for_a_ranks_own_working(tmp_path, wrong_ranks):
    def build(rank, size):
        branch = Function(lambda x: PARTS[size > 1 and rank in wrong_ranks].bfloat16())
        return Function(lambda x: x + branch(x) / 100, branch=branch)

    report = against_one_rank(tmp_path, build, HIDDEN.bfloat16())
    assert (report.of("output").status, report.cause.module, report.cause.ranks) == ("passed", "branch", wrong_ranks)


@pytest.mark.parametrize("forgotten", ["first", "second"])
def test_of_two_partial_sums_the_unreduced_one_is_blamed(tmp_path, forgotten):
    def build(rank, size):
        branches = {
            "first": Function(lambda x: part(rank, size)),
            "second": Function(lambda x: part(rank, size).flip(0)),
        }
        sums = {"first": sum(PARTS), "second": sum(PARTS).flip(0)}

        def forward(x):
            own = {name: branch(x * (2 + index)) for index, (name, branch) in enumerate(branches.items())}
            return x + sum({**sums, forgotten: own[forgotten]}.values())

        return Sequential(Function(forward, **branches), Tanh())

    assert against_one_rank(tmp_path, build).cause.module == f"0.{forgotten}"


def test_a_sum_that_is_passed_on_unreduced_is_blamed_on_its_maker(tmp_path):
    def build(rank, size):
        gather = Function(lambda x: part(0, size).tanh())
        return Sequential(Function(lambda x: part(rank, size)), Function(lambda x: x * x.abs().sqrt()), gather)

    cause = against_one_rank(tmp_path, build).cause
    assert (cause.module, cause.kind) == ("0", "missing_reduction")


def test_a_missing_reduction_in_a_linear_with_a_bias(tmp_path):
    def build(rank, size):
        return Sequential(Function(lambda x: part(rank, size) + BIAS / 10), Tanh())

    cause = against_one_rank(tmp_path, build).cause
    assert (cause.module, cause.kind) == ("0", "missing_reduction")


def test_a_result_that_is_left_sharded(tmp_path):
    whole = run(tmp_path, lambda rank, size: Function(lambda x: x), 2)
    single, split = (run(tmp_path, lambda rank, size: Function(lambda x: x.chunk(size, 1)[rank]), n) for n in (1, 2))
    assert "Is an all-gather missing?" in compared(whole, split).gaps
    assert "The target's ranks each return only a shard of 1 tensor: output." in compared(single, split).notes


def test_ranks_that_were_not_seen_are_mentioned(tmp_path):
    def build(rank, size):
        return Function(lambda x: None if rank else x)

    assert "Only some of the target's ranks hold 1 tensor: output." in against_one_rank(tmp_path, build).notes
    with dumpd.record(tmp_path / "one", model := build(0, 2), parallel={"tp": (0, 2)}, ranks=[0]):
        model(HIDDEN)
    assert "The target holds only rank 0 of 2." in compared(run(tmp_path, build, 1), dumpd.load(tmp_path / "one")).notes
