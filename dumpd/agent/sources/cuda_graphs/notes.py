"""What is known of each CUDA graph of this process."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from dumpd.agent.ownership.evidence import Evidence, OrderedMemory
from dumpd.agent.staging.cuda.places import GraphPlace
from dumpd.agent.staging.cuda.splice import Executable
from dumpd.store.format.records import Entry


class Computed(NamedTuple):
    """A value that compiled code does not hold by itself. It is worked out from others after each replay."""

    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]


class Note(NamedTuple):
    """One value of a graph."""

    entry: Entry
    """Its `call` counts from the graph's start, and its tags are only those that were set inside the graph."""
    series: object
    """What the step counts its calls under."""
    value: Any
    """A `GraphPlace`, a `Computed`, or a leaf that is no tensor."""
    evidence: Evidence

    @property
    def places(self) -> list[GraphPlace]:
        parts = self.value.arguments if isinstance(self.value, Computed) else (self.value,)
        return [part for part in parts if isinstance(part, GraphPlace)]


@dataclass(eq=False)
class GraphNotes:
    """One model's part in one graph."""

    values: list[Note] = field(default_factory=list)
    calls: dict[object, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    token_count: int | None = None
    """With the padding."""
    ordered_memory: list[OrderedMemory] = field(default_factory=list)
    was_followed: bool = False
    """Whether dumpd could see the model's code as it was captured. If not, the graph may hold any of it."""
    ran_inductor: bool = False

    @property
    def holds_root(self) -> bool:
        return "" in self.calls


@dataclass(eq=False)
class GraphRecord:
    """Lives as long as its graph."""

    notes: weakref.WeakKeyDictionary[nn.Module, GraphNotes] = field(default_factory=weakref.WeakKeyDictionary)
    obstacle: str | None = None
    """Why the graph cannot be tapped, if so."""
    added: dict[weakref.ref[Any], list[int]] = field(default_factory=dict)
    """The nodes that dumpd has added, by the tap that they serve."""
    spare: Executable | None = None
    """The graph without them. It is kept for as long as there are any."""
    runs_spare: bool = False
    """Whether torch's own executable is unusable, for good."""


def first_place(notes: list[Note]) -> GraphPlace | None:
    return next((place for note in notes for place in note.places), None)


records: weakref.WeakKeyDictionary[Any, GraphRecord] = weakref.WeakKeyDictionary()
