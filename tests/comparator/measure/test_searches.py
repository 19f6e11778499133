"""A round's layout searches run together and learn from earlier ones, and each tensor still gets its own layout."""

import pytest
import torch

from tests.support.captures import compared, dumped

X = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))


def test_layers_whose_shards_have_one_shape_each_get_their_own_layout(tmp_path):
    wholes = [X + layer for layer in range(5)]
    parts = [(wholes[0],) * 2, (wholes[1] / 4, wholes[1] * 0.75), (wholes[2],) * 2, (wholes[3] * 2, -wholes[3])]
    parts.append((wholes[4] * 1.1,) * 2)
    names = [f"layers.{layer}.x" for layer in range(5)]
    ranks = [dict(zip(names, own, strict=True)) for own in zip(*parts, strict=True)]
    report = compared(dumped(tmp_path, dict(zip(names, wholes, strict=True))), dumped(tmp_path, *ranks))
    assert [each.target.layout for each in report.comparisons] == ["replicated", "summed"] * 2 + ["replicated"]
    assert [each.diff.rel_l2 > 0.05 for each in report.comparisons] == [False] * 4 + [True]
    assert [each.target.stats.mean for each in report.comparisons[:4]] == pytest.approx(
        [float(each.mean()) for each in wholes[:4]], abs=1e-5
    )


@pytest.mark.parametrize(("fillers", "verdict"), [((0, 7.5), "match"), ((7.5, 0), "incomplete")])
def test_only_an_earlier_tensor_can_show_that_a_surplus_is_padding(tmp_path, fillers, verdict):
    wholes = {name: X[:, :15] + at for at, name in enumerate("ab")}
    padded = {
        name: torch.cat([whole, X[:, :1] * filler], 1)
        for (name, whole), filler in zip(wholes.items(), fillers, strict=True)
    }
    ranks = [{name: each.chunk(2, 1)[rank] for name, each in padded.items()} for rank in range(2)]
    assert compared(dumped(tmp_path, wholes), dumped(tmp_path, *ranks)).verdict == verdict
