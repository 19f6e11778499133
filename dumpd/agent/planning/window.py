"""Says which of a rank's steps a capture covers."""

import bisect
from dataclasses import dataclass, field

from dumpd.store.format.records import StopReason


@dataclass
class Window:
    """A range of the rank's step counter. It is open-ended until it is sealed, and may be halted early."""

    first: int
    """Steps from here on are captured provisionally, until `seal` says where the window starts."""
    length: int | None
    is_selective: bool = False
    """If set, only the steps that `admit` is asked about count. A capture that waits for one request uses this."""
    start: int | None = None
    _admitted: list[int] = field(default_factory=list)
    _halted_at: int | None = None
    _halt_reason: StopReason | None = None

    def seal(self, start: int) -> None:
        if self.start is None and self._halted_at is None and start >= self.first:
            self.start = start

    def halt(self, step: int, reason: StopReason) -> None:
        """Ends the window before `step`, unless it ends sooner already."""
        if self.end is None or step < self.end:
            self._halted_at, self._halt_reason = step, reason

    def admit(self, step: int) -> bool:
        """Counts a step that begins now, and returns whether it is covered."""
        if (is_covered := self.covers(step)) and self.is_selective and self._admitted[-1:] != [step]:
            self._admitted.append(step)
        return is_covered

    @property
    def end(self) -> int | None:
        """The first step after the window, once that is known."""
        full = self._full_at
        return full if self._halted_at is None else self._halted_at if full is None else min(full, self._halted_at)

    @property
    def was_halted(self) -> bool:
        return self._halted_at is not None

    @property
    def stop_reason(self) -> StopReason:
        return self._halt_reason or "steps"

    @property
    def steps(self) -> int:
        return 0 if self.end is None else max(0, self.index(self.end) or 0)

    def covers(self, step: int) -> bool:
        return step >= (self.first if self.start is None else self.start) and not self.is_over(step)

    def is_over(self, next_step: int) -> bool:
        return (end := self.end) is not None and next_step >= end

    def index(self, step: int) -> int | None:
        """Gives the step's number within the capture, once that is known."""
        return None if self.start is None else self._counted_before(step) - self._counted_before(self.start)

    @property
    def _full_at(self) -> int | None:
        if self.start is None or self.length is None:
            return None
        last = self._counted_before(self.start) + self.length - 1
        if not self.is_selective:
            return last + 1
        return self._admitted[last] + 1 if last < len(self._admitted) else None

    def _counted_before(self, step: int) -> int:
        return bisect.bisect_left(self._admitted, step) if self.is_selective else step
