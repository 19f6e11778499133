"""Applies the regexes of a comparison's options, none of which may stall it."""

import functools

from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import shortened
from dumpd.protocol.filters import compile_regex

_SECONDS = 1.0

_compiled = functools.lru_cache(maxsize=256)(compile_regex)


class SlowRegexError(InvalidValueError):
    """A regex ran out of time on one name. That ends the comparison, since every name could take as long."""

    def __init__(self, pattern: str, text: str) -> None:
        super().__init__(f"The regex {shortened(pattern)} takes too long on {shortened(text)}. Avoid nested repeats.")


def found_in(pattern: str, text: str) -> bool:
    try:
        return _compiled(pattern).search(text, timeout=_SECONDS) is not None
    except TimeoutError:
        raise SlowRegexError(pattern, text) from None


def is_whole_of(pattern: str | None, text: str) -> bool:
    try:
        return pattern is not None and _compiled(pattern).fullmatch(text, timeout=_SECONDS) is not None
    except TimeoutError:
        raise SlowRegexError(pattern or "", text) from None


def replaced(pattern: str, replacement: str, text: str) -> str:
    try:
        return _compiled(pattern).sub(replacement, text, timeout=_SECONDS)
    except TimeoutError:
        raise SlowRegexError(pattern, text) from None
