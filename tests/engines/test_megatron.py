import importlib.util

import pytest

import dumpd
from tests.support.forks import fork
from tests.support.megatron import record_on_four_ranks

pytestmark = [
    pytest.mark.engines,
    pytest.mark.timeout(900),
    pytest.mark.skipif(importlib.util.find_spec("megatron") is None, reason="needs megatron-core"),
]


def test_ranks_layer_numbers_and_packed_bounds_are_megatrons_own(tmp_path):
    (job := fork(record_on_four_ranks, tmp_path)).join()
    assert job.exitcode == 0

    for name, other in (("tp-pp", "pp"), ("tp-dp", "dp")):
        capture = dumpd.load(tmp_path / name)
        assert capture.problems == []
        places = [rank.manifest.parallel for rank in capture.replicas[0].ranks]
        assert places == [{"tp": (rank % 2, 2), other: (rank // 2, 2)} for rank in range(4)]
    staged = dumpd.load(tmp_path / "tp-pp")
    layers = {(tags["rank"] // 2, tags["layer_id"]) for tags in staged.tags() if tags["layer_id"] is not None}
    assert layers == {(0, 0), (0, 1), (1, 2), (1, 3)}
    assert staged.tensor("decoder.layers.3.output.0", rank=2).shape == (6, 1, 16)
    assert dumpd.load(tmp_path / "tp-dp-packed").tensor("input.packed_seq_params.cu_seqlens_q", rank=0).tolist() == [
        0,
        2,
        6,
    ]
