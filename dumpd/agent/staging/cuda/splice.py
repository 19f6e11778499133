"""Adds copies to a captured CUDA graph."""

import weakref
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from dumpd.agent.staging.cuda import driver


class Executable:
    """A graph as it is now, ready to launch without torch."""

    def __init__(self, graph: int, device: torch.device) -> None:
        self.handle, self._device = driver.instantiate(graph), device
        weakref.finalize(self, driver.destroy, self.handle).atexit = False

    def launch(self) -> None:
        with torch.cuda.device(self._device):
            driver.launch(self.handle, torch.cuda.current_stream(self._device).cuda_stream)


class Copy(NamedTuple):
    """A copy of device memory that is to become a node of a graph."""

    after: tuple[int, ...]
    """The nodes that a kernel would have followed, had it been captured in the copy's place."""
    source: int
    target: int
    size: int


def add_copies(graph: int, copies: Iterable[Copy], added: list[int]) -> None:
    """Appends the new nodes to `added`, also if it then raises.

    A graph reuses its memory, so it is not enough that a copy follows the kernel that made the value. It must also
    precede all that came after that moment.
    """
    by_moment: dict[tuple[int, ...], list[Copy]] = {}
    for copy in copies:
        by_moment.setdefault(copy.after, []).append(copy)
    following = driver.successors(graph)
    for moment, group in by_moment.items():
        last = moment
        for copy in group:  # A chain keeps the graph a straight line, which launches fastest.
            added.append(driver.add_copy(graph, last, copy.source, copy.target, copy.size))
            last = (added[-1],)
        for node in _first_after(moment, following):
            driver.add_edge(graph, added[-1], node)
    driver.destroy(driver.instantiate(graph))  # A failure costs nothing here, and would cost torch its executable.


def _first_after(moment: tuple[int, ...], following: Mapping[int, list[int]]) -> Iterable[int]:
    """Gives the earliest nodes that follow all of the moment's. It has several nodes where streams have just joined."""
    if len(moment) == 1:
        return following[moment[0]]
    later = set(following).intersection(*(_descendants(node, following) for node in moment))
    return later.difference(*(following[node] for node in later))


def _descendants(node: int, following: Mapping[int, list[int]]) -> set[int]:
    found, waiting = set[int](), [node]
    while waiting:
        waiting += (new := [each for each in following[waiting.pop()] if each not in found])
        found.update(new)
    return found
