"""Captures whose format needs torch, which the controller reads in a worker."""

import io
from pathlib import Path

import psutil
import pytest
import torch

from dumpd.store.archive import pack
from dumpd_client import InvalidRequestError
from tests.support.processes import has_ended, wait_until


def archive_of_sglang_dumps(folder, **meta):
    folder.mkdir()
    torch.save({"value": torch.arange(3.0), "meta": meta}, folder / "step=0___rank=0___dump_index=0___name=x.pt")
    return io.BytesIO(b"".join(pack(folder)))


def test_one_worker_reads_them_is_replaced_when_it_dies_and_ends_with_the_controller(own_controller, tmp_path):
    client, process = own_controller.client, psutil.Process(own_controller.process.pid)
    info = client.upload_archive("sglang/good", archive_of_sglang_dumps(tmp_path / "good"))
    assert (info.status, info.tensors) == ("complete", 1)
    with pytest.raises(InvalidRequestError, match="claims far more ranks"):
        client.upload_archive("sglang/bad", archive_of_sglang_dumps(tmp_path / "bad", world_size=2**40))

    (first,) = process.children()
    first.kill()
    wait_until(lambda: not process.children())
    assert client.tensors("sglang/good").tensors[0].max == 2
    assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()

    (second,) = process.children()
    process.kill()
    wait_until(lambda: has_ended(second))
