"""Names of jobs and captures, and the wording shared by messages that list things."""

import difflib
import re
from collections.abc import Collection, Iterable

from pydantic import ByteSize

from dumpd.errors import InvalidValueError, NotFoundError

HOW_TO_ATTACH = "Start the model with `dumpd run`, or call dumpd.attach(model) on each rank"

_NAME = re.compile(r"\w[\w.+@=-]*")
_MAX_NAME_BYTES = 128


def is_name(name: str) -> bool:
    """Whether it can be one folder's name and one segment of a URL."""
    return bool(_NAME.fullmatch(name)) and len(name.encode()) <= _MAX_NAME_BYTES


def check_name(name: str, what: str) -> str:
    if not is_name(name):
        raise InvalidValueError(
            f"{shortened(name)} cannot be a {what} name, because it names one folder. Use up to {_MAX_NAME_BYTES} "
            "letters, digits and _ . + @ = -, starting with a letter or digit, with no slashes or spaces."
        )
    return name


def shortened(value: object, limit: int = 80) -> str:
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0][:300].rstrip(".")


def printable(text: object) -> str:
    """Names come from users' models and files, and must not be able to steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def without_token(text: str) -> str:
    """A URL may hold one, as in http://:TOKEN@HOST. One that was taken for a path has lost a slash."""
    return re.sub(r"\b((?:https?|tcp):/+)[^\s/:@]*:\S*@(?=[\w.:\[\]-]+)", r"\1", text, flags=re.IGNORECASE)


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


def no_such_job(name: str, known: Collection[str], advice: str = "") -> NotFoundError:
    choices = f"The jobs are: {listing(sorted(known))}." if known else "No job has attached."
    return NotFoundError(f"There is no job {shortened(name)}.{suggestion(name, known)} {choices} {advice}".strip())


def check_agent_address(address: str) -> str:
    if not address.startswith(("tcp://", "ipc://")):
        raise InvalidValueError(
            f"{without_token(address)!r} is not a controller's agent address. "
            "Give one like tcp://127.0.0.1:7461, not its HTTP URL."
        )
    return address
