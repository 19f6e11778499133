"""The options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from dumpd.core.errors import InvalidValueError


def flag(text: str, metavar: str | None = None, *names: str, **limits: Any) -> Any:
    """An option whose help says its default in words."""
    return typer.Option(*names, help=text, metavar=metavar, show_default=False, **limits)


def with_groups_spread(command: Callable[..., None]) -> Callable[..., None]:
    """Typer has no groups of options. A parameter whose type is a dataclass stands for a flag for each field."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: it.annotation for name, it in own.items() if dataclasses.is_dataclass(it.annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def spread(**given: Any) -> None:
        gathered = {name: group(**{key: given.pop(key) for key in members[name]}) for name, group in groups.items()}
        command(**given, **gathered)

    flat = (each for name in own for each in members.get(name, {name: own[name]}).values())
    vars(spread)["__signature__"] = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in flat])
    return spread


def size_from(text: str | None, option: str) -> int | None:
    from dumpd.core.environment import parse_size

    try:
        return None if text is None else parse_size(text)
    except ValueError:
        raise InvalidValueError(f"{option} cannot be {text!r}. Give a size such as 500MB or 20GiB.") from None


Url = Annotated[str | None, flag("The controller. Default: DUMPD_URL, or http://127.0.0.1:7460.", "URL", "--url")]
Job = Annotated[str | None, flag("One job. Default: every job that has live ranks.", "NAME")]
Json = Annotated[bool, flag("Print the answer as JSON.", None, "--json")]
