"""One controller with many simulated agents, and with a large comparison under way."""

import tempfile
import time
from pathlib import Path

import psutil

from tests.benchmarks.scale import write
from tests.benchmarks.timing import conditions, ratios, spread
from tests.support.processes import Controller
from tests.support.swarm import Swarm

COUNTS, ROUNDS = (120, 248, 496, 1000), 3


def arming(controller, count):
    """The seconds that /configure takes, and the share of a core that the controller uses while nothing happens."""
    process, job = psutil.Process(controller.process.pid), f"of{count}"
    with Swarm(controller.address, job, count):
        idle = process.cpu_percent(2) / 100
        began = time.perf_counter()
        controller.client.enable(job=job)
        return time.perf_counter() - began, idle


def many_agents():
    results = {count: [] for count in COUNTS}
    for _ in range(ROUNDS):
        for count, found in results.items():
            with tempfile.TemporaryDirectory() as scratch, quiet_controller(Path(scratch)) as controller:
                found.append(arming(controller, count))
    print(f"Arming and sealing replicas of 8 ranks ({conditions()})")
    fewest = [seconds / COUNTS[0] for seconds, _ in results[COUNTS[0]]]
    for count, found in results.items():
        seconds, idle = zip(*found, strict=True)
        each = ratios([each / count for each in seconds], fewest)
        print(f"  {count}: {spread(seconds)} s; for each, {each} times that of the fewest; idle {spread(idle)} cores")


def quiet_controller(folder):
    return Controller(folder, log=folder / "log")


def state_during_a_comparison(folder):
    def milliseconds():
        time.sleep(0.01)
        began = time.perf_counter()
        controller.http.get("/state").raise_for_status()
        return (time.perf_counter() - began) * 1000

    for job, ranks in (("stable", 1), ("canary", 2)):
        write(folder / job / "c1", ranks=ranks, steps=10, names=12, tokens=1024, width=4096)
    with quiet_controller(folder) as controller:
        idle, busy = [], []
        for _ in range(ROUNDS):
            idle += [milliseconds() for _ in range(100)]
            started = controller.http.post("/compare", json={"baseline": "stable", "target": "canary", "wait": 0})
            while (answer := controller.http.get(started.headers["Location"])).json()["type"] == "progress":
                busy.append(milliseconds())
            assert answer.json()["verdict"] == "match"
    print(
        f"/state ({conditions()}): idle {spread(idle)} ms; while two captures of 1.9 GiB are compared {spread(busy)} ms"
    )


if __name__ == "__main__":
    many_agents()
    with tempfile.TemporaryDirectory() as scratch:
        state_during_a_comparison(Path(scratch))
