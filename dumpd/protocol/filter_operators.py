"""The filter language's operators, over values that may not be known yet.

When a capture is armed, a module's path is known but the step, the user's tags and the end of each
tensor's name are not. Evaluating with `UNKNOWN` and `Prefix` tells which modules a filter can match.
"""

import contextlib
import operator
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final

import regex

from dumpd.core.errors import DumpdError
from dumpd.core.wording import shortened

_REGEX_SECONDS = 0.25
_EARNED_SECONDS = 0.0002
UNKNOWN: Final = object()


class SlowFilterError(DumpdError):
    """A filter's regular expressions ran out of time."""


class RegexBudget:
    """The processor time that one filter's regexes may still take.

    A limit for each match would not do: a thousand tensors that each stay just under it stall the model as well.
    """

    def __init__(self) -> None:
        self._seconds = _REGEX_SECONDS

    def earn(self) -> None:
        """Adds the time that one evaluation of the filter may take. A budget that has run out is never refilled."""
        if self._seconds > 0:
            self._seconds = min(_REGEX_SECONDS, self._seconds + _EARNED_SECONDS)

    def find(self, pattern: "regex.Pattern[str]", method: str, text: str, *, partial: bool = False) -> bool:
        while self._seconds > 0:
            started = time.thread_time()
            try:
                # The engine's own clock also runs while the model's threads compute, so it can give up too early.
                with contextlib.suppress(TimeoutError):
                    return getattr(pattern, method)(text, partial=partial, timeout=_REGEX_SECONDS) is not None
            except MemoryError:
                self._seconds = 0
            finally:
                self._seconds -= time.thread_time() - started
        raise SlowFilterError(
            f"The regex {shortened(pattern.pattern)} takes too long to match. Remove its nested repetition."
        )


@dataclass(frozen=True)
class Prefix:
    """A string of which only the start is known."""

    text: str


def truth(value: Any) -> Any:
    return UNKNOWN if _is_open(value) else bool(value)


def negation(value: Any) -> Any:
    return UNKNOWN if _is_open(value) else not value


def any_of(values: Iterable[Any]) -> Any:
    result: Any = False
    for value in map(truth, values):
        if value is True:
            return True
        if value is UNKNOWN:
            result = UNKNOWN
    return result


def all_of(values: Iterable[Any]) -> Any:
    return negation(any_of(map(negation, values)))


def equal(left: Any, right: Any) -> Any:
    for prefix, other in ((left, right), (right, left)):
        if isinstance(prefix, Prefix) and not _is_open(other):
            return UNKNOWN if isinstance(other, str) and other.startswith(prefix.text) else False
    return UNKNOWN if _is_open(left) or _is_open(right) else bool(left == right)


def within(item: Any, container: Any) -> Any:
    if isinstance(container, list):
        return any_of(equal(item, member) for member in container)
    if _is_open(item) or _is_open(container):
        return UNKNOWN
    if isinstance(container, range):
        # Anything but an int would make Python walk the whole range.
        return isinstance(item, int) and int(item) in container
    return isinstance(item, str) and isinstance(container, str) and item in container


def _ordering(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def ordered(left: Any, right: Any) -> Any:
        if _is_open(left) or _is_open(right):
            return UNKNOWN
        try:
            return bool(compare(left, right))
        except TypeError:
            return False

    return ordered


less, at_most, greater, at_least = map(_ordering, (operator.lt, operator.le, operator.gt, operator.ge))


def remainder(left: Any, right: Any) -> Any:
    if _is_open(left) or _is_open(right):
        return UNKNOWN
    # Numbers only: on a string, % would format.
    if not (isinstance(left, int | float) and isinstance(right, int | float) and right):
        return None
    try:
        return left % right
    except OverflowError:
        return None


def matches(pattern: "regex.Pattern[str]", method: str, value: Any, budget: RegexBudget | None = None) -> Any:
    """Apply `match`, `search` or `fullmatch` to a tag's text. A missing tag matches nothing."""
    if value is None:
        return False
    if value is UNKNOWN:
        return UNKNOWN
    budget = budget or RegexBudget()
    if not isinstance(value, Prefix):
        return budget.find(pattern, method, str(value))
    # A failed partial match rules out every ending only if the pattern cannot look ahead.
    if method == "search" or regex.search(r"\(\?|\\[bBmM]", pattern.pattern):
        return UNKNOWN
    return UNKNOWN if budget.find(pattern, method, value.text, partial=True) else False


def _is_open(value: Any) -> bool:
    return value is UNKNOWN or isinstance(value, Prefix)
