"""Files that come from a rank's spool. tests/faults has them cross real hosts and cut links."""

import time

import pytest
import torch
import xxhash

import dumpd
from dumpd.controller.captures.catalog import Catalog
from dumpd.controller.captures.collector import Collector
from dumpd.protocol.messages import Chunk, Ticket
from dumpd.store.format.files import write_versioned
from dumpd.store.format.records import CaptureManifest
from tests.support.cable import Cable
from tests.support.processes import new_job, wait_until

TICKET = Ticket(job="j", name="c1", token="t", replica="a", rank=0)


@pytest.fixture
def folder(tmp_path):
    (capture := tmp_path / "j" / "c1").mkdir(parents=True)
    write_versioned(capture / "capture.json", CaptureManifest(1, "t", time.time(), {"a": [0]}, []))
    return capture / "a.rank0"


def send(folder, whole, start, end, *, data=None, floor=0, ticket=TICKET, base=0):
    """To a new collector each time, as after a restart."""
    checksum = xxhash.xxh3_128_hexdigest(whole[base:])
    chunk = Chunk(ticket=ticket, file="f", size=len(whole), checksum=checksum, offset=start, base=base)
    return Collector(Catalog(folder.parents[2]), floor).receive(chunk, data or whole[start:end])


def test_a_file_goes_on_from_what_has_arrived_and_appears_only_whole(folder):
    assert [send(folder, b"abcdef", *span).have for span in ((0, 2), (0, 2), (4, 6), (2, 4))] == [2, 2, 2, 4]
    assert not (folder / "f").exists()
    assert [send(folder, b"abcdef", *span).have for span in ((4, 6), (0, 2))] == [6, 6]
    assert send(folder, b"abcdefgh", 7, 8, base=7).have == 0
    assert [send(folder, b"abcdefgh", *span, base=6).have for span in ((6, 7), (6, 7), (7, 8))] == [7, 7, 8]
    assert [(path.name, path.read_bytes()) for path in folder.iterdir()] == [("f", b"abcdefgh")]


def test_a_file_that_fails_its_checksum_starts_again(folder):
    assert "failed its checksum" in send(folder, b"abcd", 0, 4, data=b"abXd").refusal
    assert list(folder.iterdir()) == []
    assert send(folder, b"abcd", 0, 4).have == 4


@pytest.mark.parametrize("change", [{"token": "other"}, {"name": "c2"}, {"rank": 1}, {"replica": "../up"}], ids=str)
def test_only_a_captures_own_ranks_write_to_it(folder, change):
    assert send(folder, b"ab", 0, 2, ticket=TICKET.model_copy(update=change)).is_final
    assert [path.name for path in folder.parents[2].rglob("*") if path.is_file()] == ["capture.json"]


def test_a_full_disk_or_a_symlink_makes_the_rank_keep_its_file(folder, tmp_path_factory):
    receipt = send(folder, b"ab", 0, 2, floor=2**60)
    assert ("floor" in receipt.refusal, receipt.is_final) == (True, False)
    folder.symlink_to(outside := tmp_path_factory.mktemp("outside"))
    assert ("symlink" in send(folder, b"ab", 0, 2).refusal, list(outside.iterdir())) == (True, [])


def test_bytes_damaged_on_the_way_are_sent_again_and_the_spool_ends_empty(controller, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("DUMPD_SPOOL", "true")
    monkeypatch.setenv("DUMPD_DIR", str(tmp_path))
    request, job = torch.full((2**21,), 7, dtype=torch.uint8), new_job()

    def damage_once(data):
        if b"\7" * 100 in data:
            cable.on_request = lambda data: data
        return data.replace(b"\7" * 100, b"\6" * 100, 1)

    with Cable(controller.address) as cable:
        cable.on_request = damage_once
        agent = dumpd.attach(model := torch.nn.Identity(), job=job, controller=cable.address)
        wait_until(lambda: controller.live_ranks(job))
        controller.client.step(job=job)
        model(request)
        capture = controller.finished(job)
        agent.detach()

    assert "failed its checksum" in caplog.text
    assert (capture.status, torch.equal(capture.tensor("output"), request)) == ("complete", True)
    assert list((tmp_path / ".spool").iterdir()) == []


def test_a_capture_that_the_controller_refuses_holds_up_no_other(controller, tmp_path, monkeypatch):
    monkeypatch.setenv("DUMPD_SPOOL", "true")
    monkeypatch.setenv("DUMPD_DIR", str(tmp_path))
    job = controller.attach(model := torch.nn.Identity())
    controller.client.step(job=job)
    whole = (manifest := controller.folder / job / "c1" / "capture.json").read_bytes()
    manifest.write_text("damaged")
    model(torch.tensor(1))
    controller.client.step(job=job)
    model(torch.tensor(2))

    assert controller.finished(f"{job}/c2").tensor("output") == 2
    manifest.write_bytes(whole)
    assert controller.finished(f"{job}/c1").tensor("output") == 1
