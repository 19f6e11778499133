"""A capture opened for reading."""

import os
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from dumpd.core.errors import AmbiguousError, InvalidValueError, NotFoundError, UnreadableError
from dumpd.core.phrases import MATCHED_NOTHING
from dumpd.core.wording import listing, suggestion
from dumpd.store.completeness import Replica
from dumpd.store.endings import Ending, Reason, ending_of
from dumpd.store.folders import require_capture
from dumpd.store.format.files import damaged
from dumpd.store.format.records import Firing, Statistics
from dumpd.store.leases import Lease
from dumpd.store.readers.interface import CaptureContents, RankReader, Stored
from dumpd.store.readers.registry import format_of

_PLACE = ("step", "rank", "replica", "call")


def load(path: str | os.PathLike[str]) -> "Capture":
    """Open the capture at `path`, which may also be another tool's dumps or a file of arrays.

    No controller deletes it until it is closed, or nothing refers to it any more.
    """
    folder = require_capture(Path(path))
    try:
        lease = Lease(folder)
    except OSError as error:
        raise damaged(folder, error) from None
    # It may have been deleted before the lease was taken.
    return Capture(require_capture(folder), lease)


class Capture:
    """A capture of any format, opened for reading.

    Opening it reads the manifests and the journals. A tensor is read only when it is asked for.
    """

    def __init__(self, path: Path, lease: Lease | None = None, contents: CaptureContents | None = None) -> None:
        """`contents` take the place of what the folder's own format would read."""
        self._lease = lease
        self.path = path
        if (format := format_of(path)) is None:
            raise NotFoundError(f"{path} holds no capture. It may have just been deleted.")
        self.format = format
        contents = contents or format.open(path)
        self.unreadable_ranks = contents.unreadable_ranks
        self._own_problems = contents.problems
        ranks = sorted(contents.ranks, key=lambda rank: (rank.replica, rank.rank))
        self.replicas = [Replica(name, list(group)) for name, group in groupby(ranks, lambda rank: rank.replica)]

    def __repr__(self) -> str:
        asked = f" of {self.steps_asked}" if self.steps_asked else ""
        return f"<Capture {self.path}: {self.status}, {self.steps}{asked} steps>"

    def close(self) -> None:
        """Let the controller delete it."""
        if self._lease is not None:
            self._lease.close()
            self._lease = None

    def __enter__(self) -> "Capture":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def steps(self) -> int:
        """How many steps the capture covers. They are numbered from 0."""
        return max((replica.steps for replica in self.replicas), default=0)

    @property
    def steps_asked(self) -> int | None:
        """None for a capture that was to run until it was stopped."""
        return self._ending.steps_asked

    @property
    def stop_reason(self) -> Reason | None:
        """None until every rank has finished."""
        return self._ending.reason

    @property
    def ending(self) -> str:
        """How it ended, and after how many of the steps that were asked for, in words."""
        return self._ending.account

    @cached_property
    def _ending(self) -> Ending:
        return ending_of(self.replicas)

    @property
    def fired(self) -> Firing | None:
        """What set the capture's trigger off, in the first replica where anything did."""
        return next((replica.fired for replica in self.replicas if replica.fired), None)

    @property
    def holds_only_statistics(self) -> bool:
        return any(rank.manifest.settings.get("mode") == "stats" for each in self.replicas for rank in each.ranks)

    @property
    def status(self) -> Literal["complete", "incomplete"]:
        return "incomplete" if self.problems else "complete"

    @cached_property
    def problems(self) -> list[str]:
        """Everything that the capture lacks, in words."""
        found = [*map(str, self.unreadable_ranks), *self._own_problems]
        for replica in self.replicas:
            if self.steps and replica.was_passed_over:
                continue
            prefix = f"replica {replica.name}, " if len(self.replicas) > 1 else ""
            found += (prefix + problem for problem in replica.problems())
        if not self.steps and any(replica.watched for replica in self.replicas):
            return found
        readers = [rank for replica in self.replicas for rank in replica.ranks]
        if not self.steps and any(rank.end is None and rank.manifest.settings.get("trigger") for rank in readers):
            found.append("Its trigger has not fired, and nothing is saved until it does.")
        elif self.replicas and not self.steps:
            found.append(
                "No step ran while capture was on. Send a request, and check that dumpd was given "
                "the very object that is called (the result of torch.compile, if you compile). "
                "A model in a CUDA graph needs that graph off."
            )
        elif self.replicas and not any(part.selected for replica in self.replicas for _, part in replica.segments()):
            wanted = self.replicas[0].ranks[0].manifest.settings.get("filter")
            found.append(f"The filter {wanted!r} {MATCHED_NOTHING}." if wanted else "Nothing was captured.")
        return found

    def names(self) -> list[str]:
        """The name of each tensor and each dumped value, once, in the order of its first appearance."""
        return [name for name, found in self._by_name.items() if any(map(_is_listed, found))]

    def tags(self, name: str | None = None) -> list[dict[str, Any]]:
        """The tags of everything recorded, or of everything under one name, in call order on each rank."""
        return [_tags_of(stored) for stored in (self._stored() if name is None else self._by_name.get(name, []))]

    def tensor(
        self,
        name: str,
        /,
        *,
        step: int | None = None,
        rank: int | None = None,
        replica: str | None = None,
        call: int | None = None,
        **tags: Any,
    ) -> Any:
        """The one tensor that fits, on the CPU and as that rank held it. A plain value is returned as it is."""
        from dumpd.store.format.as_torch import to_tensor

        stored = self._kept(name, {"step": step, "rank": rank, "replica": replica, "call": call, **tags})
        entry = stored.entry
        if entry.is_statistics_only:
            raise NotFoundError(f'Only the statistics of {name!r} were kept, since "mode" was "stats". Use .stats().')
        return entry.value if entry.dtype is None else to_tensor(stored.file.payload(entry), entry.dtype, entry.shape)

    def stats(self, name: str, /, **choice: Any) -> Statistics:
        """The statistics of the one tensor that fits, in either mode. It is chosen as for `tensor`."""
        stored = self._kept(name, choice)
        if not stored.entry.is_tensor:
            raise NotFoundError(f"{name!r} is a plain value and has no statistics. Use .tensor().")
        return stored.statistics()

    def _kept(self, name: str, choice: dict[str, Any]) -> Stored:
        wanted = {tag: value for tag, value in choice.items() if value is not None or tag not in _PLACE}
        stored = self._only(name, wanted)
        if (entry := stored.entry).dropped or entry.opaque:
            reason = entry.dropped or f"it is a {entry.opaque}, and only tensors and plain data are stored"
            raise NotFoundError(f"{name!r} of step {stored.step} on rank {stored.rank} was not stored: {reason}.")
        return stored

    def _only(self, name: str, wanted: dict[str, Any]) -> Stored:
        if not isinstance(name, str):
            raise InvalidValueError(f"A tensor's name is text, not {name!r}. capture.names() lists them.")
        named = self._named(name, wanted.get("step"))
        choices = [(stored, _tags_of(stored)) for stored in named]
        asked = {tag: value for tag, value in wanted.items() if tag != "recompute" or value}
        fitting = [choice for choice in choices if all(choice[1].get(tag) == value for tag, value in asked.items())]
        if "recompute" not in asked:
            first_pass = [choice for choice in fitting if not choice[0].entry.recompute]
            fitting = first_pass if first_pass or "recompute" in wanted else fitting
        if len(fitting) == 1:
            return fitting[0][0]
        if fitting:
            raise AmbiguousError(f"{len(fitting)} tensors fit {name!r}. Choose with: {_choices(fitting)}.")
        if self._unreadable:
            raise UnreadableError(f"No readable tensor fits {name!r}. {self._unreadable[0]}")
        if not choices:
            raise NotFoundError(f"{self.path} has no tensor named {name!r}.{suggestion(name, self._by_name)}")
        raise NotFoundError(f"No tensor named {name!r} has {wanted}. There is: {_choices(choices)}.")

    def _named(self, name: str, step: object) -> list[Stored]:
        # Two cases read one step and skip the index. A capture of statistics can be too long for an index to fit in
        # memory, and the final weights lie after the last step that the index covers.
        if isinstance(step, int):
            ranks = (
                rank
                for replica in self.replicas
                if (self.holds_only_statistics and step < replica.steps) or step == replica.final_weights_step
                for rank in replica.ranks
            )
            if found := [each for rank in ranks for each in rank.read_step(step)[0] if each.entry.name == name]:
                return found
        everything = (stored for found in self._by_name.values() for stored in found)
        return self._by_name.get(name) or [stored for stored in everything if stored.entry.alias == name]

    @cached_property
    def _unreadable(self) -> list[UnreadableError]:
        return [error for rank, step in self._rank_steps() for error in rank.read_step(step)[1]]

    @cached_property
    def _by_name(self) -> dict[str, list[Stored]]:
        index: dict[str, list[Stored]] = {}
        for stored in self._stored():
            index.setdefault(stored.entry.name, []).append(stored)
        return index

    def _stored(self) -> Iterator[Stored]:
        for rank, step in self._rank_steps():
            yield from rank.read_step(step)[0]

    def _rank_steps(self) -> Iterator[tuple[RankReader, int]]:
        for replica in self.replicas:
            yield from ((rank, step) for step in replica.step_numbers for rank in replica.ranks)


def _is_listed(stored: Stored) -> bool:
    entry = stored.entry
    return not entry.dropped and (entry.is_tensor or entry.kind == "manual")


def _tags_of(stored: Stored) -> dict[str, Any]:
    entry = stored.entry
    place = {"replica": stored.replica, "call": entry.call, "order": entry.order, "parent": entry.parent}
    extras: dict[str, Any] = {"source": entry.op.source} if entry.op else {}
    if entry.recompute:
        extras |= {"recompute": entry.recompute, "differs": entry.differs}
    return {**entry.filter_tags(stored.step, stored.rank), **place, **extras}


def _choices(choices: list[tuple[Stored, dict[str, Any]]]) -> str:
    """Each choice as the keyword arguments that tell it from the others."""
    rows = [tags for _, tags in choices]
    every_tag = dict.fromkeys(tag for row in rows for tag in row if tag not in ("order", "parent"))
    telling = [tag for tag in every_tag if any(row.get(tag) != rows[0].get(tag) for row in rows)]
    telling = telling or (["order"] if len(rows) > 1 else ["step", "rank"])
    return listing(f"({', '.join(f'{tag}={row.get(tag)!r}' for tag in telling)})" for row in rows)
