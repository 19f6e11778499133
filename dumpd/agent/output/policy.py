"""Decides which of a capture's steps are written, and when. A capture with a trigger has a policy of its own."""

import itertools
from typing import Protocol

import msgspec

from dumpd.agent.output.rank_output import RankOutput
from dumpd.agent.planning.selection import TensorSelector
from dumpd.agent.planning.window import Window
from dumpd.agent.staging.batch import StagedBatch
from dumpd.store.format.records import End, SkippedSteps

_FLUSH_SECONDS = 0.5


class WritePolicy(Protocol):
    """The writer's thread calls each method."""

    firing_report: str | None
    """What set a trigger off, in words, once the steps before it are saved."""

    def take(self, batch: StagedBatch, number: int) -> None:
        """Takes a batch of the capture's step `number`. The writer empties the batch afterwards."""

    def seconds_until_tick(self) -> float | None:
        """Gives how long the writer may wait for a batch before it calls `tick`, or None for as long as it takes."""

    def tick(self) -> End | None:
        """Runs after each batch and each wait. It returns an end if the writer must stop waiting for the model."""

    def conclude(self, end: End) -> End:
        """Writes whatever it still holds, and returns the journal's last line."""


class WriteEveryStep:
    """Writes each batch as it comes."""

    firing_report: str | None = None

    def __init__(self, output: RankOutput, window: Window, selector: TensorSelector) -> None:
        self._output = output
        self._window = window
        self._selector = selector
        self._reached = 0

    def take(self, batch: StagedBatch, number: int) -> None:
        self._note_skipped_steps(number)
        self._output.write(batch, number)

    def seconds_until_tick(self) -> float | None:
        return _FLUSH_SECONDS if self._output.folder and self._output.folder.is_holding_back else None

    def tick(self) -> None:
        if self._output.folder is not None:
            self._output.folder.flush()

    def conclude(self, end: End) -> End:
        # The window is asked again, since writing the last batches may have reached a limit or failed.
        self._note_skipped_steps(self._window.steps)
        return msgspec.structs.replace(end, steps=self._window.steps, reason=self._window.stop_reason)

    def _note_skipped_steps(self, before: int) -> None:
        if self._output.folder is not None and self._selector.may_skip:
            for is_skipped, numbers in itertools.groupby(range(self._reached, before), self._selector.skips):
                if is_skipped:
                    self._output.folder.append(SkippedSteps(next(numbers), 1 + sum(1 for _ in numbers)))
            self._reached = max(self._reached, before + 1)
