"""Decides what an entry may say beside its tensor: its plain value, the keys in its name, and its tags."""

import re
from collections.abc import Set
from typing import Any

from dumpd.store.format.records import Entry

_ARGUMENT = re.compile(r"input\.[^.]+|output")
_FEW_RESULTS = 10
_SHORTEST_ID = 4
"""A shorter one, such as `1`, is a part of many a name by chance."""


class Screen:
    """Lets a name, tag or plain value through only if it cannot have come from another request."""

    def __init__(self, vocabulary: Set[object], wanted: str, others: Set[str]) -> None:
        self.vocabulary = {*vocabulary, wanted}
        self._other_requests = [name for name in others if len(name) >= _SHORTEST_ID and name not in wanted]

    def passes(self, entry: Entry, value: Any) -> bool:
        """Only a module's own settings do. Anything inside a container may be a field of a request."""
        if entry.kind == "manual" or _split(entry)[1]:
            return False
        return isinstance(value, bool) or value == [] or (not isinstance(value, list) and value in self.vocabulary)

    def safe_name(self, entry: Entry) -> str:
        """A dict may be keyed by requests, and a dump named after one."""
        if entry.kind == "manual":
            return entry.name if entry.name in self.vocabulary else "*"
        stem, keys = _split(entry)
        is_safe = all(int(key) < _FEW_RESULTS if key.isdecimal() else key in self.vocabulary for key in keys)
        return entry.name if is_safe else f"{stem}.*"

    def names_another(self, entry: Entry) -> bool:
        """Even the request's own rows may be dumped under the ids of the whole batch."""
        chosen = entry.name if entry.kind == "manual" else ".".join(_split(entry)[1])
        return self.safe_name(entry) != entry.name and any(name in chosen for name in self._other_requests)

    def safe_tags(self, tags: dict[str, Any]) -> dict[str, Any]:
        is_safe = {tag: not isinstance(value, list) and value in self.vocabulary for tag, value in tags.items()}
        return {tag: value for tag, value in tags.items() if is_safe[tag] or value is None}


def _split(entry: Entry) -> tuple[str, list[str]]:
    """The name of the argument or the result, and the keys that lead into it."""
    argument = _ARGUMENT.match(entry.name, len(entry.module) + 1 if entry.module else 0)
    end = argument.end() if argument else len(entry.name)
    return entry.name[:end], entry.name[end:].split(".")[1:]
