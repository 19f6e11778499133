"""What staging hands to the writer."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, cast

from dumpd.agent.staging.stager import PendingSlot, Slot, Transfer
from dumpd.store.format.records import Entry
from dumpd.store.format.segments import Item

ENTRY_BYTES = 512
"""What the budget is charged for an entry itself, so that it also bounds a flood of tiny tensors."""


@dataclass
class BackwardNotes:
    """What the writer must know of a step that a backward pass may follow. The step's batches share one."""

    has_checkpoints: bool = False
    readings: dict[object, object] = field(default_factory=dict)
    """The writer's own record of the values that the step may read a second time."""


@dataclass
class StagedBatch:
    """A part of one step's entries, each with the slot that holds its bytes. It becomes one segment on disk."""

    counter: int
    """The step's number on the rank's step counter."""
    items: list[tuple[Entry, Slot | None]] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    cost: int = 0
    """The bytes that the writer gives back to the budget when it is done."""
    dropped: Counter[str] = field(default_factory=Counter)
    """Counts, by reason, the values for which even an entry found no room."""
    problems: list[str] = field(default_factory=list)
    error_types: set[type[Exception]] = field(default_factory=set)
    """The classes of the errors behind those problems."""
    finishes_step: bool = False
    gradients: Literal["applied", "unsynced"] | None = None
    backward: BackwardNotes | None = None
    take_rest: "Callable[[], StagedBatch] | None" = None
    """Gives the results of collectives that were still running as the step ended. It may wait for them."""

    def complete(self) -> None:
        """Adds what arrived after the step had ended. Only the writer's thread calls it."""
        if (take_rest := self.take_rest) is not None:
            self.take_rest, rest = None, take_rest()
            self.items += rest.items
            self.transfers += rest.transfers
            self.cost += rest.cost
            self.dropped += rest.dropped
            self.problems += rest.problems
            self.error_types |= rest.error_types

    def wait(self) -> list[Item]:
        """Waits for the devices, and returns the entries with their bytes. Only the writer's thread calls it."""
        if self.transfers:
            while self.transfers:
                self.transfers.pop().wait()
            self.items = [(entry, slot.data if isinstance(slot, PendingSlot) else slot) for entry, slot in self.items]
        return cast(list[Item], self.items)
