"""A format that implements the readers' interface needs nothing else to be loaded, listed and compared."""

import numpy as np
import pytest
import torch

import dumpd
from dumpd.controller.captures.descriptions import describe_capture
from dumpd.store.format.dtypes import to_array
from dumpd.store.format.journal import Journal
from dumpd.store.format.records import End, Entry, Manifest, Segment
from dumpd.store.format.segments import checksum
from dumpd.store.readers import registry
from dumpd.store.readers.interface import CaptureContents, CaptureFormat, RankReader, Stored
from tests.support.captures import compared, dumped


class RawFile:
    def __init__(self, path):
        self.path = path

    def verify(self, entry):
        assert checksum(self.payload(entry)) == entry.checksum

    def payload(self, entry):
        return self.path.read_bytes()

    def array(self, entry):
        return to_array(self.payload(entry), entry.dtype, entry.shape)


class RawRank(RankReader):
    def __init__(self, format, path):
        journal = Journal({0: [Segment(0, tensors=1, selected=1)]}, {0}, end=End(1, "closed"))
        super().__init__(format, Manifest(1, 0.0, "raw", "raw", 0, 1, {}, "", 0, {}, {}, []), journal)
        self.file = RawFile(path / "HIDDEN.f32")

    def read_step(self, step):
        data = self.file.path.read_bytes()
        entry = Entry("HIDDEN", "manual", 0, dtype="float32", shape=(len(data) // 4,), key="", checksum=checksum(data))
        return [Stored(entry, self.replica, self.rank, step, self.file, {})], []


class RawFormat(CaptureFormat):
    """One file of float32 numbers, whose name is in capitals."""

    def detect(self, path):
        return (path / "HIDDEN.f32").is_file()

    def open(self, path):
        return CaptureContents([RawRank(self, path)])

    def canonical_name(self, name):
        return name.lower()


@pytest.mark.parametrize(("scale", "verdict"), [(1, "match"), (2, "diverged")])
def test_a_new_format_is_one_line_of_the_registry(tmp_path, monkeypatch, scale, verdict):
    monkeypatch.setattr(registry, "FORMATS", [*registry.FORMATS, RawFormat()])
    (folder := tmp_path / "raw").mkdir()
    (np.arange(8, dtype=np.float32) * scale).tofile(folder / "HIDDEN.f32")

    capture, info = dumpd.load(folder), describe_capture(folder, "raw")
    assert capture.tensor("HIDDEN")[7] == 7 * scale
    assert (info.status, info.steps, info.tensors, info.stop_reason) == ("complete", 1, 1, None)
    assert compared(dumped(tmp_path, {"hidden": torch.arange(8.0)}), capture).verdict == verdict


def test_a_capture_that_is_deleted_while_it_is_listed_is_not_called_complete(tmp_path):
    assert describe_capture(tmp_path / "gone", "gone").status == "incomplete"
