"""Layouts that `dims` declare, and the same ones with nothing declared."""

import pytest
import torch

import dumpd
from tests.support.captures import compared, in_steps, on_a_mesh, sharded, zigzag

torch.manual_seed(0)
WHOLE = torch.randn(2, 16, 24)
NOISE = torch.randn_like(WHOLE)
PACKED, BOUNDS = torch.randn(24, 8), [0, 8, 24]

CASES = {
    "b s h[tp]": ({"tp": 3}, lambda tp: WHOLE.chunk(3, 2)[tp]),
    "b s h(tp)": ({"tp": 5}, lambda tp: WHOLE.tensor_split(5, 2)[tp]),
    "b s[cp:zigzag] h": ({"cp": 4}, lambda cp: zigzag(WHOLE, cp, 4, 1)),
    "b s[cp:zigzag,sp] h": ({"cp": 2, "sp": 2}, lambda cp, sp: zigzag(WHOLE, cp, 2, 1).chunk(2, 1)[sp]),
    "b s[cp] h[tp]": ({"cp": 2, "tp": 2}, lambda cp, tp: WHOLE.chunk(2, 1)[cp].chunk(2, 2)[tp]),
    "b[ep] s[cp] h[tp]": (
        {"cp": 2, "ep": 2, "tp": 2},
        lambda cp, ep, tp: WHOLE.chunk(2, 0)[ep].chunk(2, 1)[cp].chunk(2, 2)[tp],
    ),
    "b s[ring] h # copies:replicated": ({"copies": 2, "ring": 2}, lambda copies, ring: WHOLE.chunk(2, 1)[ring]),
    "b s heads[tp] d": ({"tp": 2}, lambda tp: WHOLE.unflatten(2, (4, 6)).chunk(2, 2)[tp]),
    "b s (heads*d)[tp]": ({"tp": 4}, lambda tp: WHOLE.chunk(2, 2)[tp // 2]),
    "b s h[tp] # dp:=moe_dp": (
        {"moe_dp": 3, "tp": 2},
        lambda moe_dp, tp: WHOLE.split([1, 0, 1])[moe_dp].chunk(2, 2)[tp],
    ),
}


def whole(tmp_path, value=WHOLE, dims=None):
    return in_steps(tmp_path, {"x": value}, dims={"x": dims})


def meshed(tmp_path, axes, shard, dims=None):
    return on_a_mesh(tmp_path, axes, lambda **place: dumpd.dump("x", shard(**place), dims=dims))


@pytest.mark.parametrize("is_declared", [True, False], ids=["declared", "inferred"])
@pytest.mark.parametrize("dims", CASES)
def test_a_layout_matches_until_one_rank_is_wrong(tmp_path, dims, is_declared):
    axes, shard = CASES[dims]
    last = {axis: size - 1 for axis, size in axes.items()}
    dims = dims if is_declared else None
    report = compared(whole(tmp_path), meshed(tmp_path, axes, shard, dims))
    assert report.verdict == "match"
    assert report.of("x").target.layout_from.startswith("dims" if is_declared else "inferred")

    target = meshed(tmp_path, axes, lambda **place: shard(**place) * (1.01 if place == last else 1), dims)
    assert compared(whole(tmp_path), target).cause.ranks == [target.replicas[0].size - 1]


def test_every_layout_matches_every_other(tmp_path):
    captures = [meshed(tmp_path, *CASES[dims], dims if at % 2 else None) for at, dims in enumerate(CASES)]
    verdicts = {
        (a, b): compared(left, right).verdict for a, left in enumerate(captures) for b, right in enumerate(captures)
    }
    assert [pair for pair, verdict in verdicts.items() if verdict != "match"] == []


def test_names_put_dimensions_in_one_order(tmp_path):
    baseline = whole(tmp_path, WHOLE.unflatten(2, (4, 6)).permute(1, 0, 3, 2), "s b d heads")
    report = compared(baseline, whole(tmp_path, WHOLE.reshape(32, 1, 24), "t 1 (heads*d)"))
    assert (report.verdict, report.of("x").baseline.layout) == ("match", "whole; transposed to [1, 0, 3, 2]")


def test_a_declared_partial_sum_needs_no_proof_and_a_declared_layout_is_not_second_guessed(tmp_path):
    parts = (WHOLE - NOISE, NOISE)
    assert (
        compared(whole(tmp_path), meshed(tmp_path, {"tp": 2}, lambda tp: parts[tp], "b s h[tp:partial]")).verdict
        == "match"
    )
    assert compared(whole(tmp_path), meshed(tmp_path, *CASES["b s[cp:zigzag] h"], "b s[cp] h")).verdict == "diverged"


def test_declared_replicas_are_checked_whatever_the_threshold(tmp_path):
    target = meshed(tmp_path, {"tp": 2}, lambda tp: WHOLE + tp * NOISE / 100, "b s h # tp:replicated")
    assert compared(target, target, diff_threshold=0.5).cause.kind == "replicas_disagree"


@pytest.mark.parametrize("dims", ["t[cp:zigzag] h", None])
def test_zigzag_for_each_packed_sequence(tmp_path, dims):
    ids = torch.arange(24) + 5

    def dump(cp):
        for name, tensor, own in (("input_ids", ids, None), ("x", PACKED, dims)):
            dumpd.dump(name, torch.cat([zigzag(part, cp, 2) for part in tensor.split([8, 16])]), dims=own)
        dumpd.dump("cu_seqlens_q", torch.tensor(BOUNDS))

    baseline = in_steps(tmp_path, {"input_ids": ids, "seq_lens": torch.tensor([8, 16]), "x": PACKED})
    report = compared(baseline, on_a_mesh(tmp_path, {"cp": 2}, dump))
    assert report.verdict == "match"
    assert "in zigzag for each sequence" in report.of("x").target.layout


def test_zigzag_does_not_explain_away_a_tensor_whose_ids_are_in_order(tmp_path):
    def dump(cp):
        dumpd.dump("input_ids", torch.arange(24).chunk(2)[cp])
        dumpd.dump("x", zigzag(PACKED, cp, 2))

    baseline = in_steps(tmp_path, {"input_ids": torch.arange(24), "x": PACKED})
    assert compared(baseline, on_a_mesh(tmp_path, {"cp": 2}, dump)).verdict == "diverged"


@pytest.mark.parametrize("sizes", [(1, 4), (4, 8)])
def test_a_fused_projection_whose_key_value_heads_are_replicated(tmp_path, sizes):
    query, key, value = torch.randn(6, 80).split([64, 8, 8], 1)

    def run(size, scale=1):
        def shard(tp):
            heads = [each.chunk(min(size, 2), 1)[tp * min(size, 2) // size] for each in (key, value)]
            return torch.cat([query.chunk(size, 1)[tp], heads[0], heads[1] * (scale if tp == 3 else 1)], 1)

        return meshed(tmp_path, {"tp": size}, shard)

    assert compared(run(sizes[0]), run(sizes[1])).verdict == "match"
    assert compared(run(sizes[0]), run(sizes[1], 1.1)).cause.ranks == [3]


def padded(parts, length, fill=0.0):
    return [torch.cat([part, torch.full((length - len(part), 8), fill)]) for part in parts]


@pytest.mark.parametrize("split", [torch.chunk, torch.tensor_split], ids=["at the end", "each shard"])
def test_padded_shards(tmp_path, split):
    target = sharded(tmp_path, padded(split(PACKED[:13], 4), 4))
    for baseline in (whole(tmp_path, PACKED[:13]), sharded(tmp_path, padded(split(PACKED[:13], 3), 5))):
        report = compared(baseline, target)
        assert report.verdict == "match"
        assert "Padding was cut off the target's shards of 1 tensor: x." in report.notes


def test_real_rows_are_not_taken_for_padding_unless_declared(tmp_path):
    baseline, target = whole(tmp_path, PACKED[:23]), sharded(tmp_path, PACKED.chunk(2))
    assert "as in h[tp:padded]" in compared(baseline, target).gaps
    assert compared(baseline, target, override_target_dims="x:t[tp:padded] h").verdict == "match"


def test_an_override_mends_wrong_dims_and_one_bad_tensor_stops_no_other(tmp_path):
    capture = in_steps(tmp_path, {"x": WHOLE, "y": WHOLE, "z": WHOLE}, dims={"x": "t h", "y": "b s h[tp"})
    report = compared(capture, capture)
    assert (report.verdict, report.errored, report.passed) == ("incomplete", 2, 1)
    assert "name 2 dimensions, and the tensor has 3" in report.gaps
    assert "not valid at column 5" in report.gaps
    assert compared(capture, capture, overrides=[{"match": "x|y", "dims": "b s h"}]).verdict == "match"


@pytest.mark.parametrize("dims", ["t h[tp]", None])
def test_one_tensors_shard_missing_on_both_sides(tmp_path, dims):
    def dump(tp):
        dumpd.dump("y", PACKED)
        if tp != 2:
            dumpd.dump("x", PACKED.chunk(4, 1)[tp], dims=dims)

    report = compared(*(on_a_mesh(tmp_path, {"tp": 4}, dump) for _ in range(2)))
    assert (report.verdict, report.of("x").status) == ("incomplete", "skipped")


def test_a_skipped_tag_makes_shards_of_one_rank(tmp_path):
    def dump():
        for part, rows in enumerate(PACKED.chunk(2)):
            dumpd.dump("x", rows, microbatch=part)

    sides = whole(tmp_path, PACKED), on_a_mesh(tmp_path, {}, dump)
    assert compared(*sides).verdict == "incomplete"
    assert compared(*sides, grouping_skip_keys=["rank", "microbatch"]).verdict == "match"


@pytest.mark.parametrize("fill", [0.0, 3.0, torch.nan, -torch.inf])
@pytest.mark.parametrize("baseline", [1, 2])
def test_a_rank_that_holds_one_value_throughout_is_no_padding(tmp_path, fill, baseline):
    target = sharded(tmp_path, [PACKED, torch.full_like(PACKED, fill)])
    report = compared(sharded(tmp_path, [PACKED] * baseline), target)
    # Zeros may also be a rank's share of a sum, which nothing here proves.
    assert report.verdict == "incomplete" if fill == 0 else report.cause.ranks == [1]


def test_a_declared_replica_that_is_absent_is_a_gap(tmp_path):
    def dump(tp):
        dumpd.dump("y", PACKED)
        dumpd.dump("x" if tp == 0 else "y", PACKED, dims="t h # tp:replicated")

    assert (
        "replicated over tp=2, and only on rank 0"
        in compared(whole(tmp_path, PACKED), on_a_mesh(tmp_path, {"tp": 2}, dump)).gaps
    )


def test_an_override_that_has_no_effect_is_mentioned(tmp_path):
    sides = whole(tmp_path, PACKED), sharded(tmp_path, PACKED.chunk(2, 1))
    notes = " ".join(compared(*sides, override_target_dims=["x:t h[tpp]", "nothing:t h"]).notes)
    assert "no axis 'tpp'" in notes
    assert "The override for 'nothing' applied to no tensor" in notes
