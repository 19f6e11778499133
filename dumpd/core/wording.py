"""How messages quote, count and list things."""

import difflib
import re
from collections.abc import Iterable, Mapping

from pydantic import ByteSize


def shortened(value: object, limit: int = 80) -> str:
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0][:300].rstrip(".")


def printable(text: object) -> str:
    """Escapes control characters. Names come from users' models and files, and must not steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def without_token(text: str) -> str:
    """Removes the secret from URLs such as http://:TOKEN@HOST, also where `Path` has dropped one of the slashes."""
    return re.sub(r"\b([a-z][a-z\d+]{1,20}:/+)[^\s/:@]*:\S*@(?=[\w.:\[\]-]+)", r"\1", text, flags=re.IGNORECASE)


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence naming the known word nearest to `word`, or nothing."""
    nearest = difflib.get_close_matches(word[:200], list(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def listing(items: Iterable[object], limit: int = 8) -> str:
    words = [str(item) for item in items]
    more = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + more


def numbered(noun: str, items: Iterable[object]) -> str:
    """`rank 1`, or `ranks 1, 2`."""
    words = list(items)
    return f"{noun}{'' if len(words) == 1 else 's'} {listing(words)}"


def counted(count: int, noun: str) -> str:
    """`1 step`, or `3 steps`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_in_words(size: int) -> str:
    return ByteSize(size).human_readable(separator=" ")


def tagged(name: str, tags: Mapping[str, object]) -> str:
    """A tensor's name with its tags, since two tensors can differ in those alone."""
    return f"{name}[{', '.join(f'{tag}={value}' for tag, value in tags.items())}]" if tags else name
