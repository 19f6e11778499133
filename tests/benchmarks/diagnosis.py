"""What a question costs a rank whose flight recorder is full, and the controller on a job of many ranks."""

import os
import statistics
import tempfile
import time
from pathlib import Path

from dumpd.agent.control.probes.flight_recorder import read_groups
from dumpd.agent.control.probes.stacks import read_threads
from dumpd.agent.runtime import torch_distributed
from dumpd.analysis.hangs.diagnosis import Limits, Witness, diagnose
from dumpd.protocol.topics import FlightRecord, GroupRecords, RankActivity
from tests.support import hangs
from tests.support.gloo_jobs import Replica
from tests.support.processes import Controller


def milliseconds(work):
    times = []
    for _ in range(9):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return round(statistics.median(times) * 1000, 1)


def on_a_rank(rank, model):
    hangs.steps(rank, model, count=2000)
    return {
        "torch's dump": milliseconds(lambda: torch_distributed.dump_recorder("gloo")),
        "a whole look": milliseconds(lambda: read_groups(2000)),
        "the stacks": milliseconds(read_threads),
    }


def half_absent(size, at):
    """Each rank with as many entries as the controller would ask it for."""
    members, witnesses = list(range(size)), []
    for rank in members:
        reached = 100 + rank % 2
        entries = [
            FlightRecord(
                order=seq, seq=seq, op="all_reduce", issued_at=0, state="finished" if seq <= 100 else "unfinished"
            )
            for seq in range(1, reached + 1)
        ]
        group = GroupRecords(
            name="0", description="", backend="gloo", members=members, reached=reached, entries=entries
        )
        look = RankActivity(at=at, step=1, in_model=True, world_rank=rank, world_size=size, groups=[group])
        witnesses.append(Witness("a", rank, size, look=look))
    return witnesses


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as folder, Controller(Path(folder) / "dumps") as controller:
        replica = Replica(controller, folder)
        print("CPU ms on a rank:", replica.run(on_a_rank)[0])
        replica.kill()
    rounds, start = [half_absent(512, at) for at in (10, 11)], time.process_time()
    [finding] = diagnose(rounds, Limits()).findings
    print(f"CPU s to find {len(finding.ranks)} of 512 ranks absent: {time.process_time() - start:.1f}")
