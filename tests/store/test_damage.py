"""Whatever happens to a capture's bytes, a reader gets the tensor that was stored or one of dumpd's own errors."""

import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dumpd
from dumpd.controller.captures.descriptions import describe_capture
from dumpd.core.errors import UnreadableError
from dumpd.store.archive import pack, unpack

PLACES = [(step, rank) for step in range(2) for rank in range(2)]
DAMAGE = st.tuples(st.floats(0, 1), st.sampled_from([0, 1, 8, 10**6]), st.binary(max_size=3))


def value(step, rank):
    return torch.arange(64.0) + 100 * step + 1000 * rank


def damaged(content, damage):
    share, length, replacement = damage
    start = int(share * len(content))
    return content[:start] + replacement + content[start + length :]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original") / "capture"
    for rank in range(2):
        with dumpd.record(folder, parallel={"tp": (rank, 2)}):
            for step in range(2):
                dumpd.dump("x", value(step, rank))
                dumpd.step()
    return folder


def readable_places(folder):
    """No tensor is wrong, and none is simply absent from a capture that calls itself complete."""
    found = []
    capture = dumpd.load(folder)
    for step, rank in PLACES:
        with contextlib.suppress(UnreadableError if capture.status == "complete" else dumpd.DumpdError):
            assert torch.equal(capture.tensor("x", step=step, rank=rank), value(step, rank))
            found.append((step, rank))
    return capture.status, found


@settings(max_examples=300)
@given(st.integers(0, 7), DAMAGE)
def test_damage_to_one_file_spares_the_other_rank_and_yields_no_wrong_tensor(original, which, damage):
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(original, Path(scratch, "copy"))
        file = sorted(folder.glob("*/*"))[which]
        file.write_bytes(damaged(file.read_bytes(), damage))
        _, found = readable_places(folder)

    assert {place for place in PLACES if place[1] != which // 4} <= set(found)


@pytest.mark.parametrize("change", [(b'"file":', b'"f ile":'), (b'"steps":2', b'"steps":2000000000000000')])
def test_a_journal_line_that_has_lost_its_file_or_its_count_is_a_problem(original, tmp_path, change):
    journal = shutil.copytree(original, tmp_path / "copy") / "local.rank0" / "journal.jsonl"
    journal.write_bytes(journal.read_bytes().replace(*change, 1))
    assert dumpd.load(tmp_path / "copy").status == "incomplete"


@pytest.mark.parametrize(
    "change",
    [
        {"settings": {"ranks": 3}},
        {"settings": {"ranks": ["0"]}},
        {"settings": {"filter": ["x"]}},
        {"settings": {"steps": "many"}},
        {"settings": {"trigger": "nan"}},
        {"setup": {"dtypes": None}},
        {"setup": {"training": []}},
        {"size": 10**18},
        {"rank": -1},
        {"parallel": {"tp": [0, 0]}},
        {"created": 1e300},
        {"modules": [{"path": "a", "module_class": "A", "parent": "a"}]},
        {"modules": [{"path": "a", "module_class": "A", "weights": {"weight": [-1]}}]},
    ],
    ids=json.dumps,
)
def test_a_manifest_with_a_senseless_value_is_named_and_spares_the_other_rank(original, tmp_path, change):
    manifest = shutil.copytree(original, folder := tmp_path / "copy") / "local.rank0" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    assert readable_places(folder) == ("incomplete", [(0, 1), (1, 1)])
    assert describe_capture(folder, "job/c1").problems[0].startswith(f"{manifest} cannot be read")
    summary = dumpd.compare(original, folder)
    assert (summary.verdict, f"{manifest} cannot be read" in str(summary.problems)) == ("incomplete", True)


def test_settings_and_facts_of_a_later_release_are_kept(original, tmp_path):
    manifest = shutil.copytree(original, folder := tmp_path / "copy") / "local.rank0" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"settings": {"new": [1]}, "setup": {"new": 2}}))
    info = describe_capture(folder, "job/c1")
    assert (info.status, info.settings) == ("complete", {"new": [1]})


@settings(max_examples=200)
@given(DAMAGE)
def test_a_damaged_archive_is_refused_or_yields_no_wrong_tensor(original, damage):
    with tempfile.TemporaryDirectory() as scratch:
        archive, folder = damaged(b"".join(pack(original)), damage), Path(scratch, "copy")
        try:
            unpack(io.BytesIO(archive).read, folder, 2**20, Path(scratch))
        except dumpd.DumpdError:
            assert list(Path(scratch).iterdir()) == []
        else:
            assert readable_places(folder) == ("complete", PLACES)
