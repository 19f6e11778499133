"""Tells URLs from paths, and keeps their secrets out of messages."""

import re
from urllib.parse import unquote

from dumpd.core.wording import without_token

_SCHEME = re.compile(r"[a-z][\w+:.-]*://", re.IGNORECASE)


def is_url(reference: str) -> bool:
    return _SCHEME.match(reference) is not None


def is_of_a_controller(reference: str) -> bool:
    """Any other URL is fsspec's."""
    return reference.lower().startswith(("http://", "https://"))


def shown(reference: str) -> str:
    """Without a URL's password, and without its query, which may hold a signature."""
    return without_token(reference).partition("?")[0] if is_url(reference) else reference


def without_secrets(text: str, url: str) -> str:
    """Hides what `shown` leaves out of `url`. A library's error may quote any piece of it, decoded or not."""
    pieces = {piece for each in (url, unquote(url)) for piece in re.split(r"[:/@?&=]", each)}
    public = re.split(r"[:/@]", f"{shown(url)}/{unquote(shown(url))}")
    for piece in sorted(pieces.difference(public, [""]), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(piece)}(?![^\W_])", "***", text)
    return text
