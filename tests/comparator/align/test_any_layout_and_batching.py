"""Random tensors, sharded and batched at random on both sides."""

import itertools
import shutil

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import dumpd
from tests.support.captures import compared, in_steps, on_a_mesh, zigzag
from tests.support.examples import examples

torch.manual_seed(0)
SEQUENCES = [torch.randperm(1000)[:length] for length in (8, 12, 4)]
TABLE = torch.randn(1000, 12)


@st.composite
def deployments(draw):
    """Axes, whether dims are given, and for each step and data-parallel rank its runs of (sequence, start, stop)."""
    axes = {"cp": draw(st.sampled_from([1, 1, 2])), "dp": draw(st.integers(1, 2)), "tp": draw(st.integers(1, 3))}
    unit, steps = 4 if axes["cp"] > 1 else 1, [[[] for _ in range(axes["dp"])] for _ in range(3)]
    for number in draw(st.permutations(range(3))):
        lane, units = draw(st.integers(0, axes["dp"] - 1)), len(SEQUENCES[number]) // unit
        cuts = sorted(draw(st.integers(0, units)) * unit for _ in range(2))
        for step, (start, stop) in zip(steps, itertools.pairwise([0, *cuts, units * unit]), strict=True):
            step[lane] += [(number, start, stop)] * (start < stop)
    return axes, draw(st.booleans()), draw(st.booleans()), [step for step in steps if any(step)]


def run(tmp_path, deployment, wrong=None):
    axes, is_declared, is_replicated, steps = deployment
    dims = "t[cp:zigzag] h # tp:replicated" if is_replicated else "t[cp:zigzag] h[tp]"

    def dump(cp, dp, tp):
        def own(values):
            parts = [values(number)[start:stop] for number, start, stop in runs] or [values(0)[:0]]
            return torch.cat([zigzag(part, cp, 2) if axes["cp"] > 1 and len(part) else part for part in parts])

        for runs in (step[dp] for step in steps):
            ids = own(SEQUENCES.__getitem__)
            dumpd.dump("input_ids", ids)
            dumpd.dump("positions", own(lambda number: torch.arange(12)))
            dumpd.dump("seq_lens", torch.tensor([stop - start for _, start, stop in runs], dtype=torch.long))
            dumpd.dump("rids", [f"{tmp_path}{number}" for number, _, _ in runs])
            hidden = (TABLE if wrong is None else wrong)[ids]
            dumpd.dump(
                "x", hidden if is_replicated else hidden.chunk(axes["tp"], 1)[tp], dims=dims if is_declared else None
            )
            dumpd.step()

    return on_a_mesh(tmp_path, axes, dump)


@settings(max_examples=examples(40), phases=[Phase.generate])  # Shrinking would write thousands of captures.
@given(left=deployments(), right=deployments(), data=st.data())
def test_they_match_until_an_element_changes_or_a_shard_goes(tmp_path, left, right, data):
    baseline, target = run(tmp_path, left), run(tmp_path, right)
    report = compared(baseline, target)
    assert (report.verdict, report.problems, report.tokens.target_compared) == ("match", [], 24)

    wrong, token = TABLE.clone(), data.draw(st.sampled_from(torch.cat(SEQUENCES).tolist()))
    wrong[token, data.draw(st.integers(0, 11))] += 0.1
    assert compared(baseline, run(tmp_path, right, wrong)).verdict == "diverged"

    if len(ranks := sorted(target.path.iterdir())) > 1:
        shutil.rmtree(data.draw(st.sampled_from(ranks)))
        assert compared(baseline, dumpd.load(target.path)).verdict == "incomplete"


def chunks(tmp_path, sizes, dims=None):
    hidden = TABLE[: sum(sizes)] if dims is None else TABLE[: 2 * sum(sizes)].view(-1, 2, 12).transpose(0, 1)
    return in_steps(tmp_path, *({"x": part} for part in hidden.split(sizes, -2)), dims={"x": dims})


cuts = st.lists(st.integers(1, 9), min_size=1, max_size=4)


@settings(max_examples=examples(60))
@given(left=cuts, right=cuts, dims=st.sampled_from([None, "b s h"]))
def test_steps_without_ids_are_joined_in_order_and_never_cut_silently(tmp_path, left, right, dims):
    report = compared(chunks(tmp_path, left, dims), chunks(tmp_path, right, dims), preset="sglang_megatron")
    assert (report.verdict, report.total) == ("match" if sum(left) == sum(right) else "incomplete", 1)
    assert report.tokens.target_compared == min(sum(left), sum(right))


def test_the_one_record_of_all_steps_has_the_figures_of_the_whole(tmp_path):
    other = TABLE[:9] + torch.linspace(0, 1, 9)[:, None]
    target = in_steps(tmp_path, *({"x": part} for part in other.split([2, 7])))
    merged = compared(chunks(tmp_path, [5, 4]), target, preset="sglang_megatron").of("x")
    single = compared(chunks(tmp_path, [9]), in_steps(tmp_path, {"x": other})).of("x")

    def figures(record):
        diff, stats = record.diff, record.target.stats
        return torch.tensor([diff.rel_diff, diff.rel_l2, diff.cosine, diff.mean_abs_diff, stats.mean, stats.std])

    torch.testing.assert_close(figures(merged), figures(single))
    assert merged.target.shape == (9, 12)


def test_a_prefix_from_the_cache_pairs_with_the_request_that_computed_it(tmp_path):
    def request(ids, start=0):
        return {"input_ids": ids[start:], "positions": torch.arange(start, len(ids)), "x": TABLE[ids[start:]]}

    first, second = SEQUENCES[1], torch.cat([SEQUENCES[1][:6], SEQUENCES[0]])
    baseline = in_steps(tmp_path, request(first), request(second))
    assert compared(baseline, in_steps(tmp_path, request(first), request(second, 6))).verdict == "match"


def test_what_has_no_token_dimension_is_a_gap_where_it_differs(tmp_path):
    def steps(*sizes):
        parts = SEQUENCES[0].split(sizes)
        return in_steps(tmp_path, *({"input_ids": ids, "weight": TABLE, "mean": TABLE[ids].mean(0)} for ids in parts))

    report = compared(steps(8), steps(5, 3))
    assert (report.verdict, report.of("weight").status, report.of("mean").status) == ("incomplete", "passed", "skipped")


@pytest.mark.parametrize("dims", [None, "b h"])
def test_padding_hides_no_feature(tmp_path, dims):
    batch = {
        "input_ids": TABLE[:2].abs().long() + 1,
        "attention_mask": (torch.arange(12) < torch.tensor([[12], [4]])).long(),
    }
    wrong = TABLE[:2].clone()
    wrong[1, 9] += 50
    sides = (in_steps(tmp_path, {**batch, "pooled": each}, dims={"pooled": dims}) for each in (TABLE[:2], wrong))
    assert compared(*sides).verdict == "diverged"


def test_one_row_for_each_chunk_is_not_taken_for_all_of_them(tmp_path):
    ids = SEQUENCES[1]
    baseline = in_steps(tmp_path, {"input_ids": ids, "h": TABLE[ids]})

    def with_row(row):
        chunks = ({"input_ids": part, "h": TABLE[part[[row]]]} for part in ids.chunk(2))
        return compared(baseline, in_steps(tmp_path, *chunks))

    assert any("rows only for its last tokens" in note for note in with_row(-1).notes)
    assert [with_row(row).verdict == "match" for row in (-1, -2)] == [True, False]


def test_negative_positions_are_real_tokens(tmp_path):
    step = {"input_ids": torch.arange(4), "positions": torch.arange(-1, 3)}
    sides = (in_steps(tmp_path, {**step, "x": x}) for x in (TABLE[:4], TABLE[[9, 1, 2, 3]]))
    assert compared(*sides).cause.tokens == [-1]


def test_lengths_that_count_cached_tokens_still_bound_the_sequences(tmp_path):
    def step(*runs):
        ids = torch.cat([SEQUENCES[number][start:stop] for number, start, stop in runs])
        positions = torch.cat([torch.arange(start, stop) for _, start, stop in runs])
        return {"input_ids": ids, "positions": positions, "seq_lens": [stop for *_, stop in runs], "x": TABLE[ids]}

    target = in_steps(tmp_path, step((0, 0, 4)), step((2, 0, 4), (0, 4, 8)))
    assert compared(in_steps(tmp_path, step((0, 0, 8), (2, 0, 4))), target).verdict == "match"
