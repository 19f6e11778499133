"""How much an agent adds to its process's peak memory, imports included. capture_cost runs it in a fresh process."""

import contextlib
import re
import sys
import threading
from pathlib import Path
from unittest import mock

import torch

import dumpd
from dumpd_client import DumpClient
from tests.support.models import llama, prompt
from tests.support.processes import wait_until

ALLOWANCE_MIB = 50
JOB = "memory"


def run(model, lengths):
    for length in lengths:
        with torch.inference_mode():
            model(prompt(length).to(model.device))


def forget_peak():
    Path("/proc/self/clear_refs").write_text("5")


def resident_mib(field="VmHWM"):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@contextlib.contextmanager
def stalled_disk():
    from dumpd.store import rank_writer

    disk, write_segment = threading.Event(), rank_writer.write_segment
    with mock.patch.object(rank_writer, "write_segment", lambda *args: disk.wait() and write_segment(*args)):
        try:
            yield
        finally:
            disk.set()


CASES = (
    ("128 tokens, the writer keeps up", [128] * 3, contextlib.nullcontext),
    ("1 token, a stalled disk", [1] * 160, stalled_disk),
    ("128 tokens, a stalled disk", [128] * 3, stalled_disk),
    ("Mixed lengths, a stalled disk", [1, 37, 5, 90, 1, 64, 17, 128], stalled_disk),
)


def main(url, address):
    torch.set_num_threads(1)
    model = llama("shaped like the hub's").to("cuda" if torch.cuda.is_available() else "cpu")
    bare = []
    for _, lengths, _ in CASES:
        forget_peak()
        run(model, lengths[:8])
        bare.append(resident_mib())

    from dumpd.core.environment import read_environment

    limit = read_environment().queue_bytes / 2**20
    print(f"Peak memory over the bare model's: goal {limit + ALLOWANCE_MIB:.0f} MiB, for a queue of {limit:.0f} MiB")
    agent = dumpd.attach(model, job=JOB, controller=address)
    with DumpClient(url) as client:
        wait_until(lambda: any(job.job == JOB for job in client.state().jobs))
        for (label, lengths, disk), bare_peak in zip(CASES, bare, strict=True):
            forget_peak()
            with client.capture(job=JOB) as capture, disk():
                run(model, lengths)
            assert bool(capture.dropped) == (disk is stalled_disk), capture
            print(f"  {label}: {resident_mib() - bare_peak:.0f} MiB; {capture.dropped:,} dropped", flush=True)
            client.delete_capture(capture.id)
    agent.detach()


if __name__ == "__main__":
    main(*sys.argv[1:])
