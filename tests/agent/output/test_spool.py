"""The order in which a spool hands over its files, which decides what can be read when a link is cut for good."""

import shutil

import pytest
import torch

import dumpd
from dumpd.agent.output.spool import SpooledCapture
from dumpd.protocol.messages import Ticket

LARGE = 2**19


@pytest.fixture
def spooled(tmp_path):
    """Makes a parcel with a step of each width, and the controller's still empty copy of its capture."""

    def make(widths):
        with dumpd.record(copy := tmp_path / "copy", model := torch.nn.Identity(), filter='name == "output"'):
            for step, width in enumerate(widths):
                model(torch.full((width,), float(step)))
        (files,) = (path for path in copy.iterdir() if path.is_dir())
        ticket = Ticket(job="j", name="c1", token="t", replica=files.name.removesuffix(".rank0"), rank=0)
        parcels.append(SpooledCapture.create(tmp_path, ticket, lambda: True))
        shutil.move(files, parcels[-1].lease.folder)
        files.mkdir()
        return parcels[-1], files

    parcels = []
    yield make
    for parcel in parcels:
        parcel.remove()


@pytest.mark.parametrize(
    ("widths", "cut_at", "lines_at_first"),
    [
        *(([4, LARGE, LARGE], 1, lines) for lines in range(3)),
        ([4, LARGE, LARGE], 2, 0),
        ([4, 4, 4, LARGE], 3, 0),
        ([LARGE, LARGE], 1, 1),
        ([LARGE, 4], 1, 0),
    ],
)
def test_a_cut_around_a_large_file_leaves_every_earlier_step_readable(spooled, widths, cut_at, lines_at_first):
    parcel, files = spooled(widths)
    journal = parcel.lease.folder / files.name / "journal.jsonl"
    lines = journal.read_bytes().splitlines(keepends=True)

    def send(path, size, offset):
        (files / path.name).write_bytes(path.read_bytes()[:size])

    def send_until_the_cut(path, size, offset):
        if path.name.startswith(f"step{cut_at:06}"):
            raise ConnectionError
        send(path, size, offset)

    def deliver(send):
        while parcel.deliver_more(send):
            pass

    def arrived():
        capture = dumpd.load(files.parent)
        requests = [capture.tensor("output", step=step)[0].item() for step in range(capture.steps)]
        return [problem.split(": ")[1] for problem in capture.problems], requests

    # The uploader may look while the writer is anywhere in the first step.
    journal.write_bytes(b"".join(lines[:lines_at_first]) + lines[lines_at_first][:10])
    deliver(send)
    journal.write_bytes(b"".join(lines))
    with pytest.raises(ConnectionError):
        deliver(send_until_the_cut)
    assert arrived() == (["did not finish"], list(range(cut_at)))
    deliver(send)
    assert arrived() == ([], list(range(len(widths))))


def test_no_step_waits_behind_a_large_tokenizer(spooled):
    parcel, files = spooled([4])
    (parcel.lease.folder / files.name / "tokenizer.json.gz").write_bytes(bytes(4 * LARGE))
    sent = []
    while parcel.deliver_more(lambda path, *span: sent.append(path.suffix)):
        pass
    assert sent == [".json", ".safetensors", ".jsonl", ".msgpack", ".gz", ".jsonl"]


def test_small_files_share_one_delivery_of_the_journal(spooled):
    parcel, _ = spooled([4] * 10)
    sent = []
    assert parcel.deliver_more(lambda path, *span: sent.append(path.suffix))
    assert sent == [".json", *[".safetensors"] * 10, ".msgpack", ".jsonl"]
