"""Reads a rank's steps with each encoder's values in the step that they are for.

`generate` runs an encoder ahead of the model. A step lasts until the next one begins, so the encoder of a second
request is stored at the end of the first request's last step.
"""

import functools
import itertools
from collections import Counter
from dataclasses import replace

import msgspec

from dumpd.comparator.pairing.encoders import has_rows_of, own_ids
from dumpd.core.errors import UnreadableError
from dumpd.store.format.records import Entry
from dumpd.store.readers.interface import RankReader, Stored, token_metadata_in


class StepReader:
    """Reads one rank."""

    def __init__(self, rank: RankReader, last_step: int) -> None:
        self._rank, self._last_step = rank, last_step
        self._may_move = len({_stack_of(it.path) for it in rank.manifest.modules if it.layer_id is not None}) > 1
        self._ends_ahead: dict[int, bool] = {}

    def read(self, step: int) -> tuple[list[Stored], list[UnreadableError]]:
        if not self._may_move:
            return self._rank.read_step(step)
        earlier = self._split(step - 1)[1] if step and self._ends_ahead.get(step - 1, True) else []
        stored, _, errors = self._split(step)
        return _moved(earlier, step) + stored, errors

    def token_metadata(self, step: int) -> list[Stored]:
        return token_metadata_in(self.read(step)[0]) if self._may_move else self._rank.read_token_metadata(step)

    def may_be_an_encoders(self, entry: Entry) -> bool:
        """An encoder's layers are not those that run last in the last step."""
        return self._may_move and entry.layer_id is not None and _stack_of(entry.module or "") != self._last_stack

    @functools.cached_property
    def _last_stack(self) -> tuple[str, ...] | None:
        stored = reversed(self._rank.read_step(self._last_step)[0])
        return next((_stack_of(it.entry.module or "") for it in stored if _is_in_a_layer(it.entry)), None)

    def _split(self, step: int) -> tuple[list[Stored], list[Stored], list[UnreadableError]]:
        """The step's own values, and those that are the next step's."""
        stored, errors = self._rank.read_step(step)
        start = _start_of_the_next(stored) if step < self._last_step else None
        self._ends_ahead[step] = start is not None
        if start is None:
            return stored, [], errors
        ahead = [item for item in stored[start:] if _is_of_a_call(item.entry)]
        return stored[:start] + [item for item in stored[start:] if not _is_of_a_call(item.entry)], ahead, errors


def _start_of_the_next(stored: list[Stored]) -> int | None:
    """Where other layers run after those of the step's tokens, on other rows, and outside the root."""
    calls = (item.entry for item in reversed(stored) if _is_of_a_call(item.entry))
    last = next(filter(_is_in_a_layer, itertools.takewhile(lambda entry: entry.module != "", calls)), None)
    ids = own_ids([item for item in stored if item.entry.role]) if last else []
    if not (last and ids) or has_rows_of(last.shape, shape := ids[0].entry.shape):
        return None
    layers = {at: _stack_of(it.entry.module or "") for at, it in enumerate(stored) if _is_in_a_layer(it.entry)}
    of_tokens = Counter(stack for at, stack in layers.items() if has_rows_of(stored[at].entry.shape, shape))
    if not of_tokens:
        return None
    own = max(of_tokens, key=of_tokens.__getitem__)
    end = max(at for at, stack in layers.items() if stack == own)
    if (other := next((stack for at, stack in layers.items() if at > end), None)) is None:
        return None
    # The encoder is the outermost module that holds those layers, and not the tokens' too.
    depth = next((at for at, (ours, theirs) in enumerate(zip(own, other, strict=False)) if ours != theirs), len(own))
    paths = ((at, _stack_of(stored[at].entry.module or "")) for at in range(end + 1, len(stored)))
    return next(at for at, path in paths if path[: depth + 1] == other[: depth + 1])


def _is_in_a_layer(entry: Entry) -> bool:
    return entry.layer_id is not None and len(entry.shape) > 1 and _is_of_a_call(entry)


def _is_of_a_call(entry: Entry) -> bool:
    return entry.kind in ("input", "output", "op") and not entry.recompute


def _stack_of(path: str) -> tuple[str, ...]:
    """The path of the list of layers that a module is in."""
    return tuple(itertools.takewhile(lambda part: not part.isdecimal(), path.split(".")))


def _moved(items: list[Stored], step: int) -> list[Stored]:
    first_calls = {item.entry.module: item.entry.call for item in reversed(items)}
    entries = (
        msgspec.structs.replace(it.entry, order=at - len(items), call=it.entry.call - first_calls[it.entry.module])
        for at, it in enumerate(items)
    )
    return [replace(item, entry=entry, step=step) for item, entry in zip(items, entries, strict=True)]
