"""Times contenders in turn, so that a change in the machine's speed touches them all."""

import os
import resource
import statistics
import time
from dataclasses import dataclass, field

from dumpd.comparator.measure.executors.cores import allowed_cores


@dataclass
class Times:
    """Seconds, for each round."""

    wall: list[float] = field(default_factory=list)
    cpu: list[float] = field(default_factory=list)
    """Of this process and of the children that it has waited for."""


def interleaved(contenders, rounds):
    times = {name: Times() for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            wall, cpu = time.perf_counter(), _cpu_seconds()
            run()
            times[name].wall.append(time.perf_counter() - wall)
            times[name].cpu.append(_cpu_seconds() - cpu)
    return times


def spread(values, digits=".3g"):
    """The median, with the lowest and the highest."""
    return f"{statistics.median(values):{digits}} ({min(values):{digits}}-{max(values):{digits}})"


def ratios(numerators, denominators):
    return spread([top / bottom for top, bottom in zip(numerators, denominators, strict=True)])


def conditions():
    return f"{allowed_cores()} cores, load {os.getloadavg()[0]:.1f}"


def _cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime
