"""The options that several commands share."""

from typing import Annotated, Any

import typer

from dumpd.core.errors import InvalidValueError


def flag(text: str, metavar: str | None = None, *names: str, **limits: Any) -> Any:
    """An option whose help says its default in words."""
    return typer.Option(*names, help=text, metavar=metavar, show_default=False, **limits)


def size_from(text: str | None, option: str) -> int | None:
    from dumpd.core.environment import parse_size

    try:
        return None if text is None else parse_size(text)
    except ValueError:
        raise InvalidValueError(f"{option} cannot be {text!r}. Give a size such as 500MB or 20GiB.") from None


Url = Annotated[str | None, flag("The controller. Default: DUMPD_URL, or http://127.0.0.1:7460.", "URL", "--url")]
Job = Annotated[str | None, flag("One job. Default: every job that has live ranks.", "NAME")]
Json = Annotated[bool, flag("Print the answer as JSON.", None, "--json")]
