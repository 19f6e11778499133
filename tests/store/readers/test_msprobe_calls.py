"""msprobe's files as they are parsed, in cases that need no run of msprobe."""

import json

import dumpd

TENSOR = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [2], "Max": 1, "Min": 0, "Mean": 0.5, "Norm": 1}


def test_a_module_that_calls_itself_is_not_its_own_parent(tmp_path):
    inner, outer = (f"Module.layers.0.Block.forward.{number}" for number in (1, 0))
    (folder := tmp_path / "step0/rank0").mkdir(parents=True)
    calls = {key: {"input_args": [TENSOR], "output": [TENSOR]} for key in (inner, outer)}
    (folder / "dump.json").write_text(json.dumps({"task": "statistics", "data": calls}))
    (folder / "construct.json").write_text(json.dumps({outer: None, inner: outer}))
    modules = dumpd.load(tmp_path).replicas[0].ranks[0].manifest.modules
    assert {each.path: each.parent for each in modules} == {"": None, "layers.0": ""}
