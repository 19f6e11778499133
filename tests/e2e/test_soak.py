"""A thousand captures under load leave nothing behind, in a rank or in the controller."""

import psutil
import pytest

from tests.support import memory
from tests.support.processes import Controller, new_job, wait_until

pytestmark = [pytest.mark.soak, pytest.mark.timeout(2400)]

CYCLES, SHORT_CYCLES = 1000, 50
"""Readings are as noisy with `--short`, so the limits stay the same in all, and only a larger leak shows."""
CYCLES_PER_READING, SHORT_CYCLES_PER_READING = 100, 10
"""The warm-up has as many, since a longer stretch between two readings leaves the allocators with more memory."""
PAUSE, SHORT_PAUSE = 0.03, 0.12
"""The seconds between a rank's requests. Under tracemalloc, serving them takes more CPU time than the captures do."""
MIB = 2**20
QUOTA = 20 * MIB
LIVE_BYTES_PER_CYCLE = 100
"""Readings of the controller differ by some 30 kB, as asyncio clears its cancelled timers in batches."""
RESIDENT_BYTES = 2 * MIB
"""For what Python's own count misses: ZMQ, SQLite, tensors."""


def run_cycles(controller, count):
    client = controller.client
    for _ in range(count):
        capture = client.enable().jobs[0].capture
        wait_until(lambda capture=capture: len(list(controller.folder.glob(f"{capture}/*/journal.jsonl"))) == 2)
        client.disable()
        info = client.get_capture(capture, wait=60)
        assert (info.status, info.problems) == ("complete", [])


def crowd_out_captures(controller):
    """The controller rightly remembers each capture that it keeps, so every reading is taken with just the latest."""
    ballast = controller.folder / "ballast"
    with ballast.open("wb") as file:
        file.truncate(QUOTA)
    wait_until(lambda: controller.http.get("/readyz").status_code == 503)
    ballast.unlink()
    wait_until(lambda: controller.http.get("/readyz").status_code == 200)
    assert len(controller.client.captures()) == 1


def measure(owner):
    if isinstance(owner, Controller):
        # An idle connection would close, and take a descriptor with it.
        owner.client.health()
        owner.http.get("/healthz")
        own = memory.ask(owner.process)
    else:
        own = owner.call("footprint")
    process = psutil.Process(owner.process.pid)
    pages = process.memory_info()  # Those of files come and go with the machine's cache.
    resident = pages.rss - pages.shared
    return {"resident bytes": resident, "threads": process.num_threads(), "descriptors": process.num_fds(), **own}


def at_rest(owner):
    """The lowest of several readings, since a thread or a socket can outlast its capture by a moment."""
    readings = [measure(owner) for _ in range(3)]
    return {key: min(each[key] for each in readings) for key in readings[0]}


def test_memory_threads_hooks_and_descriptors_stay_flat(servers, tmp_path, capsys, pytestconfig):
    is_short = pytestconfig.getoption("--short")
    cycles, pause = (SHORT_CYCLES, SHORT_PAUSE) if is_short else (CYCLES, PAUSE)
    per_reading = SHORT_CYCLES_PER_READING if is_short else CYCLES_PER_READING
    token = {"DUMPD_TOKEN": "a-token-for-the-soak"}
    gauge = memory.environment_for_asking(tmp_path / "gauge")
    with Controller(tmp_path / "dumps", "--quota", str(QUOTA), log=tmp_path / "log", **token, **gauge) as controller:
        memory.ask(controller.process)
        job, ranks = new_job(), servers.take(2)
        for rank, replica in zip(ranks, ("shares", "spools"), strict=True):
            spool = {"DUMPD_SPOOL": str(replica == "spools"), "DUMPD_DIR": tmp_path / replica}
            rank.call("trace_memory")
            rank.join(controller.address, job, DUMPD_REPLICA=replica, **spool, **token)
            rank.call("spin", width=2048, pause=pause)
        wait_until(lambda: controller.live_ranks(job) == 2)
        processes = {"controller": controller, "rank that shares": ranks[0], "rank that spools": ranks[1]}
        readings = []
        for _ in range(1 + cycles // per_reading):
            run_cycles(controller, per_reading)
            crowd_out_captures(controller)
            readings.append({name: at_rest(owner) for name, owner in processes.items()})
        for rank in ranks:
            rank.call("stop_spinning")

    curves = {name: {key: [each[name][key] for each in readings] for key in readings[0][name]} for name in processes}
    with capsys.disabled():
        print("", *(f"{name}, {key}: {curve}" for name in curves for key, curve in curves[name].items()), sep="\n")
    for name, curve in curves.items():
        growth = {key: values[-1] - values[0] for key, values in curve.items()}
        assert growth["live bytes"] < LIVE_BYTES_PER_CYCLE * CYCLES, name
        assert growth["resident bytes"] < RESIDENT_BYTES, name
        assert growth["descriptors"] <= 0, name
        # The controller's pools start a thread when two requests first overlap.
        assert growth["threads"] <= (2 if name == "controller" else 0), name
        if name != "controller":
            assert (growth["hooks"], growth["objects"] < CYCLES / 2, growth["served"] > cycles) == (0, True, True), name
