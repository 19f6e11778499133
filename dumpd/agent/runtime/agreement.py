"""Lets the ranks of a process group agree on a value through the group's key-value store.

A collective would make the model's ranks wait for each other, and the controller may be absent. The store has neither
drawback. Each method raises if the store has gone.
"""

from collections.abc import Callable

from dumpd.agent.runtime import torch_private


class Agreement:
    """One shared value, under a key that every rank derives alike."""

    def __init__(self, key: str) -> None:
        self._store = torch_private.default_store()
        self._value_key, self._votes_key = key, f"{key}/votes"

    def propose(self, proposal: bytes, beats: Callable[[bytes], bool] = lambda held: False) -> bytes:
        """Returns the value that stands. An earlier proposal stands unless `beats` says that this one is better."""
        held: bytes = self._store.compare_set(self._value_key, b"", proposal)
        while held != proposal and beats(held):
            held = self._store.compare_set(self._value_key, held, proposal)
        return held

    def read(self) -> bytes | None:
        """Returns the value that stands, or None if no rank has proposed one. It does not wait for a proposal."""
        return self._store.get(self._value_key) if self._store.check([self._value_key]) else None

    def count_votes(self, added: int = 0) -> int:
        """Adds to the number of ranks that have said that they will propose nothing more, and returns that number."""
        return int(self._store.add(self._votes_key, added))
