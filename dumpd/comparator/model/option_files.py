"""Reads options from a YAML file. Each value is the text that was written, and its option decides what that means."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import first_line, shortened

_MAX_BYTES = 2**20
_CODE_KEYS = ("match", "replacement", "prepend", "append", "preamble")
_AFTER_A_HASH = re.compile(r"[ \t]+#[^\r\n\0]*")
_DIMS_REMARK = re.compile(r"\w:\s*replic|\w:=|^\s*#\s*\w+:\w")


class _Loader(yaml.SafeLoader):
    """Plain YAML makes a number of the regex `1.10`, keeps the last of two equal keys, and cuts a value at ` #`."""

    yaml_implicit_resolvers: ClassVar[Any] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self._keys: list[str] = []
        """Those that lead to the node at hand."""

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        is_value = isinstance(index, yaml.ScalarNode)
        if is_value:
            assert parent is not None
            index.value = index.value.replace("-", "_")
            if any(key.value == index.value for key, _ in parent.value):
                raise yaml.MarkedYAMLError(problem=f"{index.value!r} is given twice", problem_mark=index.start_mark)
            self._keys.append(index.value)
        node = super().compose_node(parent, index)
        if is_value:
            self._keys.pop()
        return node

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        if node.style in ("|", ">"):
            node.value = node.value.rstrip("\n")  # A regex that ends with it would match no name.
        elif node.style == '"' and "\b" in node.value:
            raise yaml.MarkedYAMLError(problem=r"\b is a backspace in double quotes", problem_mark=node.start_mark)
        elif node.style is None and node.tag.endswith(":str"):
            node.value += self._rest_of(node.end_mark)
        return node

    def _rest_of(self, end: Any) -> str:
        """What YAML takes for a comment, where it belongs to the value."""
        if not (self._keys and (rest := _AFTER_A_HASH.match(end.buffer, end.pointer))):
            return ""
        if self._keys[0] == "patches":
            return rest[0].rstrip() if self._keys[-1] in _CODE_KEYS else ""
        if not self._keys[-1].endswith("dims"):
            return ""
        return "".join(part.rstrip() for part in re.findall(r"\s*#[^#]*", rest[0]) if _DIMS_REMARK.search(part))


def read_options(path: Path, example_key: str = "overrides") -> dict[str, Any]:
    """The file's keys and values, to be validated `from_text`. A key may be spelled with dashes, as its flag is."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InvalidValueError(f"{path} cannot be read: {error.strerror}. Give the path of a YAML file.") from None
    if len(raw) > _MAX_BYTES:
        raise InvalidValueError(f"{path} is larger than {_MAX_BYTES} bytes. Give a YAML file of options.")
    try:
        values = yaml.load(raw, _Loader)
    except yaml.MarkedYAMLError as error:
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if (mark := error.problem_mark) else ""
        raise InvalidValueError(
            f"{path} is not valid YAML{place}: {error.problem}. Indent with spaces, and single-quote a regex or code."
        ) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        reason = first_line(error)
        raise InvalidValueError(f"{path} is not valid YAML: {reason}. Save it as plain text in UTF-8.") from None
    if not isinstance(values, dict | None):
        raise InvalidValueError(f"{path} holds {shortened(values)}. Write keys and values, such as `{example_key}:`.")
    return {str(key): value for key, value in (values or {}).items()}
