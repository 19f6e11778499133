"""Arrays that numpy and safetensors saved are captures."""

import io
import pickle
import re
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import dumpd
from dumpd.store.folders import find_capture
from dumpd.store.readers.arrays.order import layer_of
from dumpd_client import DumpClient
from tests.support.captures import compared, dumped, recorded
from tests.support.processes import run_dumpd

KINDS = ["npz", "compressed", "safetensors", "folder"]


def saved(path, arrays, kind="npz"):
    if kind == "folder":
        for name, array in arrays.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            np.save(path / f"{name}.npy", array)
    elif kind == "safetensors":
        safetensors.numpy.save_file(arrays, path := path.with_suffix(".safetensors"))
    else:
        (np.savez if kind == "npz" else np.savez_compressed)(path := path.with_suffix(".npz"), **arrays)
    return path


def run(wrong_layer=None, dtype=np.float32, factor=1.5):
    """A model of 12 layers in numpy, whose names do not sort into the order of execution."""
    random = np.random.default_rng(0)
    arrays = {"input_ids": random.integers(50, size=(1, 6))}
    arrays["wte"] = hidden = random.normal(size=(50, 64)).astype(dtype)[arrays["input_ids"]]
    for layer in range(12):
        weight = (random.normal(size=(64, 64)) / 16).astype(dtype)
        mixed = arrays[f"h.{layer}.mlp"] = np.tanh(hidden @ weight).astype(dtype)
        mixed[:, 4] *= dtype(factor if layer == wrong_layer else 1)
        arrays[f"h.{layer}"] = hidden = hidden + mixed
    return {**arrays, "final_norm": hidden / dtype(3), "logits": hidden[..., :50].copy()}


def verdict(folder, baseline, target, kinds=("npz", "npz")):
    paths = map(saved, (folder / "baseline", folder / "target"), (baseline, target), kinds)
    return compared(*map(dumpd.load, paths))


@pytest.mark.parametrize("kind", KINDS)
def test_the_cause_names_the_first_array_and_its_token(tmp_path, kind):
    report = verdict(tmp_path, run(), run(wrong_layer=2), (kind, kind))
    assert (report.cause.name, report.cause.module, report.cause.tags) == ("h.2.mlp", None, {})
    assert report.cause.tokens == [4]
    assert ("may start in another that differs: h.2." in report.cause.evidence) == (kind in KINDS[2:])


@pytest.mark.parametrize("kind", KINDS)
def test_float64_matches_float32_in_any_kind_of_file(tmp_path, kind):
    report = verdict(tmp_path, run(dtype=np.float64), run(), ("npz", kind))
    assert (report.verdict, report.passed) == ("match", 28)


@pytest.mark.parametrize("kinds", [("npz", "folder"), ("folder", "npz")])
def test_the_order_is_that_of_the_side_which_has_one(tmp_path, kinds):
    x = np.random.default_rng(0).normal(size=(4, 32))
    report = verdict(tmp_path, {"c": x, "b": x, "a": x}, {"c": x, "b": 2 * x, "a": 2 * x}, kinds)
    assert report.cause.name == "b"


def test_arrays_compare_with_a_capture_in_its_order(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh(), torch.nn.Linear(32, 32))
    capture = recorded(tmp_path, model, torch.randn(5, 32))
    arrays = {name: capture.tensor(name).numpy() for name in reversed(capture.names())}
    assert compared(capture, dumpd.load(saved(tmp_path / "same", arrays))).verdict == "match"
    wrong = {name: array * (2 if name[0] in "2o" or name == "1.output" else 1) for name, array in arrays.items()}
    assert compared(capture, dumpd.load(saved(tmp_path / "wrong", wrong))).cause.name == "1.output"


def test_an_array_that_one_side_lacks_is_a_gap(tmp_path):
    report = verdict(tmp_path, run(), {name: array for name, array in run().items() if name != "logits"})
    assert (report.verdict, "logits" in report.gaps) == ("incomplete", True)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_a_16_bit_run_that_was_widened_has_that_rounding_and_no_more(tmp_path, dtype):
    def widened(**bug):
        arrays = run(dtype=dtype, **bug)
        return {name: array if name == "input_ids" else array.astype(np.float32) for name, array in arrays.items()}

    assert verdict(tmp_path, run(), widened()).verdict == "match"
    assert verdict(tmp_path, run(), widened(wrong_layer=3, factor=3)).cause.name == "h.3.mlp"


def test_neither_one_stray_cast_nor_round_numbers_widen_the_limit(tmp_path):
    cast = {**run(), "logits": run()["logits"].astype(ml_dtypes.bfloat16).astype(np.float32)}
    assert verdict(tmp_path, run(), cast).cause.name == "logits"
    halves = np.arange(128, dtype=np.float32).reshape(4, 32) % 9 / 2
    assert verdict(tmp_path, {"x": halves}, {"x": halves + (halves == 4) / 64}).verdict == "diverged"


def test_what_both_runs_took_from_a_16_bit_checkpoint_widens_no_limit(tmp_path):
    x, w = np.random.default_rng(0).normal(size=(2, 32, 32)).astype(ml_dtypes.bfloat16).astype(np.float32)
    good, bad = ({"x": x, "w": w, "y": x @ w * np.float32(scale)} for scale in (1, 1.02))
    assert verdict(tmp_path, good, bad).cause.name == "y"
    assert compared(dumped(tmp_path, good), dumpd.load(tmp_path / "target.npz")).cause.name == "y"


def test_a_folder_hides_none_of_its_files_of_arrays(tmp_path):
    folders = [saved(tmp_path / name, {"x": np.ones(4)}, "folder") for name in ("good", "bad")]
    for scale, folder in enumerate(folders, 1):
        saved(folder / "head", {"logits": scale * np.arange(8.0)})
    assert compared(*map(dumpd.load, folders)).cause.name == "head/logits"


@pytest.mark.parametrize("kind", ["npz", "compressed", "folder"])
def test_every_layout_reads_as_it_was_saved(tmp_path, kind):
    grid = np.arange(6).reshape(2, 3)
    arrays = {
        "columns": np.asfortranarray(grid.astype(np.float32)),
        "big-endian": grid.astype(">f8"),
        "block/naïve name": grid > 2,
        "complex": grid * 1j,
        "empty": np.zeros((0, 3), np.uint16),
        "scalar": np.float16(2.5),
        "bfloat16": grid.T.astype(ml_dtypes.bfloat16),
    }
    capture = dumpd.load(saved(tmp_path / "all", {**arrays, "prompt": np.array("hé")}, kind))
    for name, array in arrays.items():
        tensor = capture.tensor(name)
        assert (tensor.dtype, tensor.tolist()) == (getattr(torch, array.dtype.name), array.tolist()), name
    assert capture.tensor("prompt") == "hé"


def test_safetensors_of_every_dtype_read_as_they_were_saved(tmp_path):
    dtypes = ["bool", "uint8", "int16", "int64", "float8_e4m3fn", "bfloat16", "float16", "float64", "complex64"]
    tensors = {dtype: torch.arange(6).reshape(2, 3).to(getattr(torch, dtype)) for dtype in dtypes}
    safetensors.torch.save_file(tensors, path := tmp_path / "all.safetensors", {"by": "a port"})
    capture = dumpd.load(path)
    for name, tensor in tensors.items():
        assert (capture.tensor(name).dtype, capture.tensor(name).tolist()) == (tensor.dtype, tensor.tolist())


class Trap:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


def test_objects_are_a_gap_and_are_never_unpickled(tmp_path):
    arrays = {"x": np.ones(3), "state": np.array([Trap()])}
    report = verdict(tmp_path, arrays, arrays)
    assert (report.verdict, "does not unpickle" in report.gaps) == ("incomplete", True)


def torch_file():
    torch.save({"x": torch.ones(3)}, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("name", ["x.npz", "x.safetensors", "x.npy", "x.pt"])
@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs.github.com/spec/v1\n", pickle.dumps(1), torch_file()]
)
def test_a_file_of_another_kind_is_named(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(dumpd.DumpdError, match=f"^{re.escape(str(path))} (cannot be read|is no kind of file)"):
        dumpd.load(path)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_short_is_named(tmp_path, kind):
    path = saved(tmp_path / "cut", run(), kind)
    file = path / "h.3.npy" if kind == "folder" else path
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(dumpd.DumpdError, match=f"{file} cannot be read: it is cut short"):
        dumpd.load(path)


@pytest.mark.parametrize("kind", ["npz", "compressed"])
def test_a_flipped_bit_in_a_large_member_is_damage_and_no_bug(tmp_path, kind):
    arrays = {"x": np.random.default_rng(0).normal(size=(64, 512))}
    good, bad = (saved(tmp_path / name, arrays, kind) for name in ("good", "bad"))
    data = bytearray(bad.read_bytes())
    data[zipfile.ZipFile(bad).start_dir - 1000] ^= 1
    bad.write_bytes(data)
    report = compared(dumpd.load(good), dumpd.load(bad))
    assert (report.verdict, f"{bad} cannot be read" in report.gaps) == ("incomplete", True)


@given(kind=st.sampled_from(KINDS), place=st.integers(0, 400), byte=st.integers(0, 255))
def test_no_damaged_byte_gives_a_traceback(tmp_path, kind, place, byte):
    path = saved(tmp_path / kind, {"x": np.ones((2, 3)), "y": np.arange(3)}, kind)
    data = bytearray((file := path / "x.npy" if kind == "folder" else path).read_bytes())
    data[-place % len(data)] = byte
    file.write_bytes(data)
    try:
        capture = dumpd.load(path)
        outcome = [capture.tensor(name) for name in capture.names()] or capture.tensor("x")
    except dumpd.DumpdError as error:
        outcome = str(file) in str(error)
    assert outcome is not False


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("model.layers.12.mlp.output.0", 12),
        ("/h.3/Add_output_0", 3),
        ("block_7_attn", 7),
        ("output.0", None),
        ("fc1", None),
    ],
)
def test_layers_are_read_from_names(name, layer):
    assert layer_of(name) == layer


def test_stray_arrays_do_not_hide_a_jobs_newest_capture(tmp_path):
    capture = dumped(tmp_path, {"x": torch.ones(3)})
    np.save(tmp_path / "notes.npy", np.ones(3))
    np.savez(tmp_path / "notes.npz", x=np.ones(3))
    assert find_capture(str(tmp_path), tmp_path) == capture.path


def test_the_commands_and_the_controller_take_a_file(tmp_path, controller):
    good, bad = saved(tmp_path / "good", run()), saved(tmp_path / "bad", run(wrong_layer=5), "safetensors")
    done = run_dumpd("compare", good, bad, "--html", tmp_path / "report.html")
    assert (done.returncode, done.stdout.startswith("diverged at h.5.mlp:")) == (1, True), done.stderr
    assert "28 tensors" in run_dumpd("show", good).stdout
    assert run_dumpd("scan", bad).returncode == 0
    assert "the same capture" in run_dumpd("compare", good, good).stderr
    for path in (good, bad):
        assert run_dumpd("push", path, f"arrays/{path.stem}", "--url", controller.url).returncode == 0
    assert DumpClient(controller.url).compare("arrays/good", "arrays/bad").cause.name == "h.5.mlp"


class Foreign:
    """Has DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Pinned(Foreign):
    def __dlpack_device__(self):
        return 3, 0


def test_dump_takes_numpy_and_dlpack(tmp_path):
    row = np.arange(4, dtype=np.float32)
    values = {
        "backwards": Foreign(row[::-1]),
        "bfloat16": Foreign(torch.arange(4).bfloat16()),
        "ml_dtypes": row.astype(ml_dtypes.bfloat16),
        "big-endian": row.astype(">f4"),
        "nested": {"a": Foreign(row)},
        "input_ids": np.arange(4),
    }
    capture = dumped(tmp_path, values)
    assert capture.tensor("backwards").tolist() == [3, 2, 1, 0]
    for name in ("bfloat16", "ml_dtypes", "big-endian", "nested.a"):
        assert capture.tensor(name).tolist() == [0, 1, 2, 3]
    assert capture.tensor("bfloat16").dtype == capture.tensor("ml_dtypes").dtype == torch.bfloat16
    assert compared(capture, dumped(tmp_path, values)).tokens.target_compared == 4


def test_a_negative_stride_on_which_torch_would_abort_is_a_drop(tmp_path):
    capture = dumped(tmp_path, {"x": Pinned(np.arange(4.0)[::-1])})
    assert "negative stride" in capture.problems[0]
