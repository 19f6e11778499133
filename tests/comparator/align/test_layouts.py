"""Layouts are inferred, and inference never explains a bug away."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dumpd
from tests.support.captures import compared, dumped, new_folder, sharded
from tests.support.examples import examples
from tests.support.models import Function

torch.manual_seed(0)
WHOLE = torch.randn(2, 12, 24)


def fused(tensor, blocks, ranks):
    parts = tensor.split([tensor.shape[-1] * block // sum(blocks) for block in blocks], -1)
    return [torch.cat([part.chunk(ranks, -1)[rank] for part in parts], -1) for rank in range(ranks)]


LAYOUTS = {
    "replicated": [WHOLE] * 3,
    "concatenated along dim 2": WHOLE.chunk(3, 2),
    "concatenated along dim 1": WHOLE.chunk(4, 1),
    "concatenated along dim 0": WHOLE.chunk(2, 0),
    "concatenated along dim 2, held 2 times": [WHOLE.chunk(2, 2)[rank // 2] for rank in range(4)],
    "concatenated along dim 1, held 2 times": [WHOLE.chunk(2, 1)[rank % 2] for rank in range(4)],
    "concatenated along dim 2 in blocks of 1:1": fused(WHOLE, (1, 1), 2),
    "concatenated along dim 2 in blocks of 1:1:1": fused(WHOLE, (1, 1, 1), 4),
    "concatenated along dim 2 in blocks of 4:1:1": fused(WHOLE, (4, 1, 1), 2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_found_and_named(tmp_path, layout):
    report = compared(sharded(tmp_path, [WHOLE]), sharded(tmp_path, LAYOUTS[layout]))
    assert (report.verdict, report.of("x").target.layout) == ("match", layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_wrong_rank_is_named_in_each_layout(tmp_path, layout):
    shards = [shard * 1.01 if rank == 1 else shard for rank, shard in enumerate(LAYOUTS[layout])]
    for baseline in ([WHOLE], LAYOUTS[layout]):
        assert compared(sharded(tmp_path, baseline), sharded(tmp_path, shards)).cause.ranks == [1]


splits = st.tuples(st.integers(1, 5), st.sampled_from([None, 1, 2]))


@settings(max_examples=examples(60))
@given(left=splits, right=splits, data=st.data())
def test_any_two_splits_match_until_an_element_changes_or_a_shard_goes(tmp_path, left, right, data):
    def split(ranks, dim):
        return [shard.clone() for shard in ([WHOLE] * ranks if dim is None else WHOLE.tensor_split(ranks, dim))]

    baseline, shards = sharded(tmp_path, split(*left)), split(*right)
    assert compared(baseline, sharded(tmp_path, shards)).verdict == "match"

    rank = data.draw(st.integers(0, len(shards) - 1))
    if len(shards) > 1:
        assert compared(baseline, sharded(tmp_path, shards, skip=[rank])).verdict == "incomplete"
    shards[rank].view(-1)[data.draw(st.integers(0, shards[rank].numel() - 1))] += 0.1
    assert compared(baseline, sharded(tmp_path, shards)).verdict == "diverged"


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_swapped_shards_diverge(tmp_path, ranks):
    baseline = sharded(tmp_path, WHOLE.chunk(ranks, 2))
    assert compared(baseline, sharded(tmp_path, WHOLE.chunk(2, 2)[::-1])).verdict == "diverged"


def test_disagreeing_replicas_are_the_cause(tmp_path):
    report = compared(sharded(tmp_path, [WHOLE]), sharded(tmp_path, [WHOLE, WHOLE, WHOLE + 1]))
    assert (report.cause.kind, report.cause.ranks) == ("replicas_disagree", [2])
    assert [check.passed for check in report.of("x").replicated_checks] == [False]


def block(tmp_path, parts, *, reduces, ranks=None, filter=""):
    """A residual block whose `down` returns partial sums. The block itself reduces them, or forgets to."""
    folder = new_folder(tmp_path)
    for rank, part in enumerate(parts):
        down = Function(lambda x, part=part: part)

        def forward(x, down=down):
            own = down(x)
            return x + (sum(each.float() for each in parts).to(x.dtype) if reduces else own)

        model = torch.nn.Sequential(Function(forward, down=down), torch.nn.Tanh())
        with dumpd.record(folder, model, parallel={"tp": (rank, len(parts))}, ranks=ranks, filter=filter):
            model(WHOLE.to(part.dtype))
    return dumpd.load(folder)


PARTS = [torch.randn_like(WHOLE) for _ in range(3)]


def test_a_partial_sum_that_the_parent_reduces_is_fine(tmp_path):
    report = compared(block(tmp_path, [sum(PARTS)], reduces=True), block(tmp_path, PARTS, reduces=True))
    assert (report.verdict, report.of("0.down.output").target.layout) == ("match", "summed")


@pytest.mark.parametrize("baseline", [[sum(PARTS)], [sum(PARTS)] * 3], ids=["one rank", "as many ranks"])
def test_a_partial_sum_that_nothing_reduces_is_the_cause(tmp_path, baseline):
    cause = compared(block(tmp_path, baseline, reduces=False), block(tmp_path, PARTS, reduces=False)).cause
    assert (cause.module, cause.kind, cause.ranks) == ("0.down", "missing_reduction", [0, 1, 2])


def test_a_missing_reduction_that_the_residual_hides(tmp_path):
    parts = [(part / 400).bfloat16() for part in PARTS]
    report = compared(block(tmp_path, [sum(parts)], reduces=False), block(tmp_path, parts, reduces=False))
    assert (report.of("0.output").status, report.cause.module) == ("passed", "0.down")


@pytest.mark.parametrize(("reduces", "verdict"), [(True, "match"), (False, "diverged")])
def test_partial_sums_on_both_sides(tmp_path, reduces, verdict):
    sides = (block(tmp_path, parts, reduces=reduces) for parts in ([PARTS[0], PARTS[1] + PARTS[2]], PARTS))
    assert compared(*sides).verdict == verdict


@pytest.mark.parametrize("reduces", [True, False])
def test_a_partial_sum_alone_proves_nothing(tmp_path, reduces):
    sides = (block(tmp_path, parts, reduces=reduces, filter='module == "0.down"') for parts in ([sum(PARTS)], PARTS))
    report = compared(*sides)
    assert report.verdict == "incomplete"
    assert "Capture the enclosing module's output too" in report.gaps


def test_one_ranks_part_of_a_sum_is_no_false_alarm(tmp_path):
    report = compared(block(tmp_path, [sum(PARTS)], reduces=True), block(tmp_path, PARTS, reduces=True, ranks=[0]))
    assert (report.verdict, report.of("0.down.output").status) == ("incomplete", "skipped")


def test_partial_sums_are_added_wide(tmp_path):
    parts = [torch.full_like(WHOLE, value).half() for value in (60_000, 50_000, -60_000)]
    baseline = block(tmp_path, [torch.full_like(WHOLE, 50_000).half()], reduces=True)
    assert compared(baseline, block(tmp_path, parts, reduces=True)).verdict == "match"


def test_shapes_that_no_layout_joins(tmp_path):
    report = compared(dumped(tmp_path, {"x": WHOLE}), sharded(tmp_path, [WHOLE[..., :5], WHOLE[..., 5:10]]))
    assert report.verdict == "incomplete"
    assert "[2, 12, 24] with the target's [2, 12, 5] on ranks 0, 1" in report.gaps
