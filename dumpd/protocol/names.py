"""Names of jobs and captures, numbers of ranks, and the controller's address: what is valid, and what to say if not."""

import re
from collections.abc import Collection

from dumpd.core.errors import InvalidValueError, NotFoundError
from dumpd.core.wording import listing, shortened, suggestion, without_token

HOW_TO_ATTACH = "Start the model with `dumpd run`, or call dumpd.attach(model) on each rank"
MAX_RANKS = 2**20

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
