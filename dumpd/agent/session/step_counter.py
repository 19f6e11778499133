"""Counts a model's steps, also while nothing is captured, so that its ranks can name the same step."""

import time

QUIET_SECONDS = 0.5
"""A model that has not run for this long is taken to be idle."""
_PACE_SECONDS = 0.25


class StepCounter:
    """Knows how many steps have begun, and whether one is under way. It is changed only under the captures' lock."""

    def __init__(self, *, auto_step: bool) -> None:
        self.auto_step = auto_step
        """Whether each call of the root begins a step. Otherwise only `dumpd.step` ends one."""
        self.count = 0
        """How many steps have begun, which is also the number of the next one."""
        self.running_passes = 0
        self.is_between_steps = True
        """Whether no step has begun since `dumpd.step` ended the last one."""
        self.has_seen_activity = False
        """Whether the root or `dump` has ever been called."""
        self._root_ran = False
        self._last_ran = time.monotonic()

    @property
    def is_in_step(self) -> bool:
        return bool(self.running_passes) or not (self.auto_step or self.is_between_steps)

    @property
    def quiet_seconds(self) -> float:
        return 0.0 if self.is_in_step else time.monotonic() - self._last_ran

    @property
    def is_at_rest(self) -> bool:
        return not self.count or self.quiet_seconds >= QUIET_SECONDS

    @property
    def next_pass_begins_a_step(self) -> bool:
        return self.is_between_steps or (self.auto_step and self._root_ran)

    def begin_step(self) -> None:
        self.count += 1
        self.is_between_steps = self._root_ran = False

    def end_step(self) -> None:
        self.is_between_steps, self._last_ran = True, time.monotonic()

    def begin_pass(self) -> None:
        self._root_ran = self.has_seen_activity = True
        self.running_passes += 1

    def end_pass(self, now: float) -> None:
        self.running_passes -= 1
        self._last_ran = now

    def restart_after_fork(self, running_passes: int) -> None:
        self.running_passes, self._last_ran = running_passes, time.monotonic()

    def next_whole_step(self) -> int:
        """Gives the first step that hooks which are installed now are sure to see from its start."""
        # Where steps call neither the root nor `dump`, one may be under way unseen.
        may_be_under_way = not self.has_seen_activity and self.count > 1 and not self.is_at_rest
        return self.count + (may_be_under_way and self.is_between_steps)

    def safe_step(self) -> int:
        """Gives a step so far ahead that the other ranks can be told of it in time. It sleeps to measure the pace."""
        before = self.count
        if self.is_at_rest:
            return before
        time.sleep(_PACE_SECONDS)
        passed = self.count - before
        return self.count + (3 * passed + 2 if passed or self.running_passes else 0)
