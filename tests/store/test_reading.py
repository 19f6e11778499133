import json
import shutil
import stat
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import dumpd
from tests.support.captures import compared, dumped, recorded, sharded
from tests.support.models import llama, mlp, prompt

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


def test_a_capture_of_format_1_opens_whole():
    capture = dumpd.load(FORMAT_1)
    assert (capture.status, capture.steps) == ("complete", 2)
    assert capture.names() == ["input.0", "scale.input.0", "scale.output", "half", "note", "output"]
    assert capture.tensor("scale.output", step=1, rank=1).tolist() == [[4.0, 6.0]]
    assert capture.tensor("half", step=0, rank=0, layer_id=3, phase="decode").dtype == torch.bfloat16
    assert capture.tensor("note", step=0, rank=0) == ["text", 1]
    assert compared(capture, capture).verdict == "match"


def test_a_training_capture_of_format_1_opens_whole():
    capture = dumpd.load(FORMAT_1.with_name("format-1-training"))
    assert (capture.status, len(capture.names())) == ("complete", 12)
    assert capture.tensor("scale.op.aten.mul.output").tolist() == [[2.0, 6.0]]
    assert capture.tensor("scale.input.0.grad").tolist() == [[2.0, 3.0]]
    assert capture.tensor("scale.weight").tolist() == [2.0, 3.0]
    assert capture.tensor("scale.weight.grad").tolist() == [1.0, 2.0]
    assert capture.tensor("scale.weight.optimizer.momentum_buffer").tolist() == [1.0, 2.0]
    assert compared(capture, capture).verdict == "match"


def test_a_watch_of_format_1_opens_whole():
    capture = dumpd.load(FORMAT_1.with_name("format-1-watch"))
    assert (capture.status, capture.steps, len(capture.names())) == ("complete", 2, 4)
    assert (capture.fired.name, capture.fired.step, capture.fired.watched_step) == ("scale.output", 1, 3)
    before, after = (capture.stats("scale.output", step=step) for step in (0, 1))
    assert (before.max, before.zeros, after.inf) == (8.0, 0.5, 1)


def test_the_safetensors_library_opens_every_file(tmp_path):
    values = {"a": torch.ones(3, dtype=torch.int8), "b": torch.rand(5, 1).double(), "c": torch.rand(2).bfloat16()}
    (file,) = dumped(tmp_path, {**values, "z": torch.tensor([1j]), "empty": torch.ones(0, 2)}).path.rglob(
        "*.safetensors"
    )
    with safe_open(file, "pt") as opened:
        assert all(torch.equal(opened.get_tensor(name), value) for name, value in values.items())
        assert len(json.loads(opened.metadata()["dumpd.entries"])) == 5


def test_an_output_that_is_the_next_input_is_stored_once(tmp_path):
    capture = recorded(tmp_path, mlp(), torch.ones(4))
    with safe_open(next(capture.path.rglob("*.safetensors")), "pt") as opened:
        assert (len(opened.keys()), len(capture.names())) == (4, 8)


def test_the_manifest_describes_the_run(tmp_path):
    (file,) = recorded(tmp_path, llama("transformers"), prompt()).path.rglob("manifest.json")
    manifest = json.loads(file.read_text())
    assert manifest["format"] == 1
    assert manifest["setup"].items() >= {"torch": torch.__version__, "attention": "sdpa", "dtypes": ["float32"]}.items()
    norm = {"path": "model.norm", "module_class": "LlamaRMSNorm", "parent": "model", "weights": {"weight": [96]}}
    assert {**norm, "attributes": {"training": False, "variance_epsilon": 1e-6}} in manifest["modules"]
    assert not file.stat().st_mode & stat.S_IRWXO


def test_damage_inside_a_file_is_caught_and_names_it(tmp_path):
    capture = dumped(tmp_path, {"x": torch.rand(2**14)})
    (file,) = capture.path.rglob("*.safetensors")
    data = bytearray(file.read_bytes())
    data[20_000:24_096] = bytes(4096)
    file.write_bytes(data)
    with pytest.raises(dumpd.DumpdError, match=f"{file.name} cannot be read.*checksum"):
        dumpd.load(capture.path).tensor("x")


@pytest.mark.parametrize("damage", [lambda file: file.write_bytes(file.read_bytes()[:-9]), Path.unlink])
def test_a_cut_or_missing_file_makes_the_capture_incomplete(tmp_path, damage):
    capture = dumped(tmp_path, {"x": torch.rand(9)}, steps=2)
    damage(file := next(capture.path.rglob("step000001*")))
    capture = dumpd.load(capture.path)
    assert capture.tensor("x", step=0).shape == (9,)
    assert file.name in capture.problems[0]


def test_the_finished_steps_of_a_killed_rank_open(tmp_path):
    capture = dumped(tmp_path, {"x": torch.ones(2)}, steps=3)
    (journal,) = capture.path.rglob("journal.jsonl")
    lines = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(lines[:2]) + lines[2][:10])

    capture = dumpd.load(capture.path)
    assert (capture.steps, capture.tensor("x", step=1).tolist()) == (2, [1, 1])
    assert "did not finish" in capture.problems[0]


def test_a_missing_rank_is_named(tmp_path):
    assert sharded(tmp_path, torch.ones(3), skip=[1]).problems == ["rank 1 of 3 wrote nothing here."]


def test_tensor_parallel_ranks_must_see_the_same_tokens(tmp_path):
    capture = dumped(tmp_path, {"input_ids": torch.tensor([1])}, {"input_ids": torch.tensor([2])})
    assert "saw different token ids in step 0" in capture.problems[0]


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "copy")
    (folder / "capture.json").write_text('{"format": 2}')
    with pytest.raises(dumpd.DumpdError, match=r"format 2.*Upgrade dumpd"):
        dumpd.load(folder)


def test_wrong_folders_and_names_get_a_way_forward(tmp_path):
    with pytest.raises(dumpd.DumpdError, match="holds no capture"):
        dumpd.load(tmp_path)
    capture = dumped(tmp_path, {"router_logits": 1})
    with pytest.raises(dumpd.DumpdError, match=f"Choose one of: {capture.path}"):
        dumpd.load(tmp_path)
    with pytest.raises(dumpd.DumpdError, match="Did you mean 'router_logits'"):
        capture.tensor("router_logit")
