"""Folders in the format of SGLang's dumper."""

import runpy
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

import dumpd
from dumpd.cli.main import app
from dumpd.core.errors import DumpdError
from dumpd.store.folders import find_capture
from tests.support.captures import compared, in_steps, new_folder, recorded
from tests.support.models import Function
from tests.support.processes import ROOT

SHARED = ROOT.parent / "shared" / "sglang"
torch.manual_seed(0)
HIDDEN = torch.randn(64, 32)


def write(folder, name, value, *, step=0, rank=0, meta=None, **tags):
    folder.mkdir(parents=True, exist_ok=True)
    tags = {"step": step, "rank": rank, "dump_index": len(list(folder.iterdir())), "name": name, **tags}
    path = folder / ("___".join(f"{key}={value}" for key, value in tags.items()) + ".pt")
    path.parent.mkdir(exist_ok=True)
    torch.save({"value": value, "meta": {**tags, **(meta or {})}}, path)
    return path


def dumps(tmp_path, *files):
    folder = new_folder(tmp_path)
    for name, value, keywords in files:
        write(folder, name, value, **keywords)
    return dumpd.load(folder)


def on_axis(axis, rank, size, dims=None):
    info = {f"{axis}_rank": rank, f"{axis}_size": size}
    return {
        "rank": rank,
        "meta": {"dims": dims, "sglang_parallel_info": info, "megatron_parallel_info": {"a_error": 1}},
    }


def shards(dims=None, ranks=(0, 1)):
    return [("x", HIDDEN.chunk(2, 1)[rank], on_axis("tp", rank, 2, dims)) for rank in ranks]


@pytest.mark.parametrize("dims", ["t h[tp]", None])
def test_shards_against_a_capture_on_either_side(tmp_path, dims):
    ours, theirs = in_steps(tmp_path, {"x": HIDDEN}), dumps(tmp_path, *shards(dims))
    assert compared(ours, theirs).verdict == compared(theirs, ours).verdict == "match"
    assert compared(theirs, theirs).records[1].rows == [{"rank": 0, "tp": "0/2"}, {"rank": 1, "tp": "1/2"}]
    assert compared(theirs, theirs, preset="raw").total == 2
    assert torch.equal(theirs.tensor("x", rank=1), HIDDEN[:, 16:])


@pytest.mark.parametrize("dims", ["t h[tp]", None])
@pytest.mark.parametrize("others", [[], [("y", HIDDEN, on_axis("tp", rank, 2)) for rank in (0, 1)]])
def test_the_same_shard_missing_on_both_sides(tmp_path, dims, others):
    capture = dumps(tmp_path, *shards(dims, [0]), *others)
    assert compared(capture, capture).verdict == "incomplete"


def at_places(tmp_path, sizes, *places):
    """A dump for each place, which is a rank's number and then its index along each axis."""
    files = []
    for rank, *indices in places:
        info = {f"{axis}_rank": index for axis, index in zip(sizes, indices, strict=True)}
        info |= {f"{axis}_size": size for axis, size in sizes.items()}
        files.append(("x", HIDDEN, {"rank": rank, "meta": {"world_size": 1, "sglang_parallel_info": info}}))
    return dumps(tmp_path, *files)


@pytest.mark.parametrize(
    ("sizes", "places", "absent"),
    [
        ({"dp": 2}, [(0, 0)], "dp rank 1 of 2"),
        ({"attn_dp": 3}, [(0, 0), (1, 2)], "attn_dp rank 1 of 3"),
        ({"dp": 10**12}, [(0, 0)], "dp rank 1 of"),
        ({"tp": 2}, [(0, 0), (1, 0)], "tp rank 1 of 2"),
        ({"tp": 2, "dp": 2}, [(0, 0, 0), (1, 1, 0), (2, 0, 1)], "a peer of dp rank 1 of 2"),
        ({"pp": 2, "tp": 2}, [(0, 0, 0), (1, 1, 1)], "pp rank 0 of 2 with tp rank 1 of 2"),
    ],
)
def test_a_rank_that_only_the_metadata_tells_of(tmp_path, sizes, places, absent):
    report = compared(*(at_places(tmp_path, sizes, *places) for _ in range(2)))
    assert report.verdict == "incomplete"
    assert absent in report.gaps


@pytest.mark.parametrize(
    ("sizes", "places"),
    [
        ({"tp": 2, "attn_dp": 2}, [(0, 0, 0), (1, 1, 1)]),
        ({"dp": 3}, [(0, 0), (0, 1), (0, 2)]),
        ({"vpp": 2}, [(0, 0)]),
    ],
)
def test_axes_that_overlap_and_workers_that_share_a_number_lack_no_rank(tmp_path, sizes, places):
    assert at_places(tmp_path, sizes, *places).problems == []


def test_a_first_dump_from_before_the_process_groups_hides_no_rank(tmp_path):
    assert dumps(tmp_path, ("early", HIDDEN, {}), ("x", HIDDEN, on_axis("dp", 0, 2))).status == "incomplete"


def test_two_data_parallel_ranks_that_both_hold_tokens(tmp_path):
    def step(rows, keywords):
        ids, positions = torch.arange(64)[rows], torch.cat([torch.arange(40), torch.arange(24)])[rows]
        return [("input_ids", ids, keywords), ("positions", positions, keywords), ("x", HIDDEN[rows], keywords)]

    target = dumps(tmp_path, *step(slice(40, 64), on_axis("dp", 0, 2)), *step(slice(40), on_axis("dp", 1, 2)))
    assert compared(dumps(tmp_path, *step(slice(64), {})), target).verdict == "match"


def test_hook_names_pair_with_ours(tmp_path):
    inner = Function(lambda x, scale=None: (x * 2, None))
    ours = recorded(tmp_path, Function(lambda x: inner(x, scale=x + 1)[0], block=inner), HIDDEN)

    def theirs(factor):
        values = {"inputs.0": HIDDEN, "block.inputs.0": HIDDEN, "block.inputs.scale": HIDDEN + 1}
        values |= {"block.output": HIDDEN * factor, "output": HIDDEN * factor}
        return dumps(tmp_path, *((f"non_intrusive__{name}", value, {}) for name, value in values.items()))

    assert (compared(ours, theirs(2)).verdict, compared(theirs(2), ours).passed) == ("match", 5)
    assert compared(ours, theirs(3)).cause.module == "block"


def test_steps_that_are_offset_by_one(tmp_path):
    def run(*steps, first=0):
        return dumps(tmp_path, *(("x", HIDDEN[first + at], {"step": step}) for at, step in enumerate(steps)))

    assert compared(run(0, 1, 2), run(1, 2, 3)).verdict == "match"
    report = compared(run(0, 1, 2), run(1, 2, 3, first=1))
    assert (report.verdict, report.passed, report.skipped) == ("incomplete", 2, 2)


@pytest.mark.parametrize("tagged_sides", [1, 2])
def test_a_tag_on_one_file_of_301(tmp_path, tagged_sides):
    files = [(f"t{number}", HIDDEN[0], {}) for number in range(300)]
    sides = (dumps(tmp_path, *files, ("x", HIDDEN, {"layer_id": 3} if at < tagged_sides else {})) for at in range(2))
    assert compared(*sides).passed == 301


def test_odd_names_values_and_old_files(tmp_path):
    values = {"a/b": HIDDEN, "a___b": HIDDEN.bfloat16().t(), "list": [HIDDEN, HIDDEN[0, 0]], "none": None, "n": 3}
    capture = dumps(tmp_path, *((name, value, {}) for name, value in values.items()))
    torch.save(
        HIDDEN, capture.path / "step=0___rank=0___dump_index=9___name=bare.pt", _use_new_zipfile_serialization=False
    )
    report = compared(dumpd.load(capture.path), in_steps(tmp_path, {**values, "bare": HIDDEN}))
    assert (report.verdict, report.passed) == ("match", 7)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("fault", ["needs full pickle", "cut short", "fail their checksum"])
def test_an_unreadable_file_is_reported_by_name_and_never_run(tmp_path, fault):
    baseline, target = (dumps(tmp_path, ("y", HIDDEN, {})) for _ in range(2))
    write(baseline.path, "x", HIDDEN)
    path = write(target.path, "x", Trap(tmp_path / "sprung") if "pickle" in fault else HIDDEN)
    data = path.read_bytes()
    path.write_bytes(
        {"cut short": data[:3000], "fail their checksum": data[:2000] + bytes(4096) + data[6096:]}.get(fault, data)
    )

    report = compared(dumpd.load(baseline.path), dumpd.load(target.path))
    assert (report.verdict, report.passed, report.of("x").status) == ("incomplete", 1, "errored")
    assert fault in report.gaps
    assert path.name in report.gaps
    assert not (tmp_path / "sprung").exists()


def test_a_folder_stands_for_its_only_subfolder(tmp_path):
    write(tmp_path / "first", "x", HIDDEN)
    assert find_capture(str(tmp_path), tmp_path) == tmp_path / "first"
    write(tmp_path / "second", "x", HIDDEN)
    with pytest.raises(DumpdError, match="Choose one of"):
        find_capture(str(tmp_path), tmp_path)


def test_a_recompute_is_checked_against_the_first_pass(tmp_path):
    def run(factor):
        passes = {"original": HIDDEN, "recompute": HIDDEN * factor}
        metas = ({"recompute_pseudo_rank": rank, "recompute_pseudo_size": 2} for rank in range(2))
        return dumps(
            tmp_path, *(("x", value, {"recompute_status": key, "meta": next(metas)}) for key, value in passes.items())
        )

    options = {"grouping_skip_keys": ["rank", "recompute_status"], "diff_threshold": 0.01}
    assert [compared(run(each), run(each), **options).verdict for each in (1, 1.01)] == ["match", "diverged"]


@pytest.mark.may_skip
@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the dump pairs that SGLang's own tests made")
def test_sglangs_own_verdicts(tmp_path, monkeypatch):
    def in_this_process(command, **_):
        result = CliRunner().invoke(app, command)
        return subprocess.CompletedProcess(command, result.exit_code, result.stdout, repr(result.exception))

    check = runpy.run_path(str(SHARED / "check_cases.py"))["check"]
    monkeypatch.setitem(check.__globals__, "subprocess", SimpleNamespace(run=in_this_process))
    subprocess.run(["tar", "-xzf", SHARED / "cases.tar.gz", "-C", tmp_path], check=True)
    faults = {case.name: check(case, ["compare"]) for case in tmp_path.iterdir()}
    assert set(faults.values()) == {None}, faults


@pytest.mark.parametrize("axis", ["tp", "cp", "attn_tp"])
def test_a_rank_that_stops_early_and_a_hooks_shard_that_is_missing(tmp_path, axis):
    def run(name, *places):
        return dumps(
            tmp_path, *((name, HIDDEN[rank], {**on_axis(axis, rank, 3), "step": step}) for step, rank in places)
        )

    stopped = run("x", (0, 0), (0, 1), (0, 2), (1, 0), (1, 1))
    assert "rank 2: lacks step 1" in compared(stopped, stopped).gaps
    holed = run("non_intrusive__shared_expert.output", (0, 0), (0, 1))
    write(holed.path, "y", HIDDEN, **on_axis(axis, 2, 3))
    assert compared(*[dumpd.load(holed.path)] * 2).of("non_intrusive__shared_expert.output").status == "skipped"
