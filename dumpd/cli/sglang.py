"""Parses the flags that SGLang's comparator gives a list of words."""

from typing import Any

from typer.core import TyperCommand

_THRESHOLD, _SKIP_KEYS = "--diff-threshold", "--grouping-skip-keys"


class ListFlagsCommand(TyperCommand):
    """A command in which those flags take all the words up to the next flag, or none, which Typer cannot do."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        flag, taken = None, 0
        for word in args:
            # One number is a whole threshold, so the folders may follow it.
            is_whole = flag == _THRESHOLD and taken == 1 and _is_number(spread[-1].partition("=")[2])
            if word.startswith("--") or is_whole:
                flag, taken = word if word in (_THRESHOLD, _SKIP_KEYS) else None, 0
            if flag is None:
                spread.append(word)
            elif word != flag:
                spread.append(f"{flag}={word}")
                taken += 1
            elif flag == _SKIP_KEYS:
                spread.append(f"{flag}=")
        return super().parse_args(ctx, spread)


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
