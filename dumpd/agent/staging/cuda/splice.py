"""Adds copies to a captured CUDA graph, and removes them again."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from dumpd.agent.staging.cuda import driver


class Copy(NamedTuple):
    after: tuple[int, ...]
    """The nodes that a kernel would have followed, had it been captured in the copy's place."""
    source: int
    target: int
    size: int


def add_copies(graph: int, copies: Iterable[Copy]) -> list[int]:
    """Returns the new nodes. If it raises, the graph is as it was.

    A graph reuses its memory, so it is not enough that a copy follows the kernel that made the value. It must also
    precede all that came after that moment.
    """
    by_moment: dict[tuple[int, ...], list[Copy]] = {}
    for copy in copies:
        by_moment.setdefault(copy.after, []).append(copy)
    following, added = driver.successors(graph), list[int]()
    try:
        for moment, group in by_moment.items():
            last = moment
            for copy in group:  # A chain keeps the graph a straight line, which launches fastest.
                added.append(driver.add_copy(graph, last, copy.source, copy.target, copy.size))
                last = (added[-1],)
            for node in _first_after(moment, following):
                driver.add_edge(graph, added[-1], node)
        # torch destroys its executable before it makes the next, so a failure there would leave the model with none.
        driver.try_to_instantiate(graph)
    except BaseException:
        remove_copies(added)
        raise
    return added


def remove_copies(nodes: list[int]) -> None:
    while nodes:
        driver.remove(nodes.pop())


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
