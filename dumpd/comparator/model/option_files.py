"""Reads options from a YAML file. Each value is the text that was written, and its option decides what that means."""

import contextlib
import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import yaml

from dumpd.comparator.model.options import Options
from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import first_line, shortened
from dumpd.protocol.validation import validated

_MAX_BYTES = 2**20
_CODE_KEYS = ("match", "replacement", "prepend", "append", "preamble")
_AFTER_A_HASH = re.compile(r"[ \t]+#[^\r\n\0]*")
_DIMS_REMARK = re.compile(r"\w:\s*replic|\w:=|^\s*#\s*\w+:\w")
_COMMENT = re.compile(r"#[^\r\n\0]*")
_ONLY_A_REMARK = re.compile(r"#\s*(\w+:\S+\s+)*(\w+:replic|\w+:=\w|\w+\s*:\s*replicated\s*$)")


class _StrayRemarkError(Exception):
    """A comment reads as the second half of some dims, and is no part of any."""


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
        self._text = self.buffer
        self._values: list[tuple[int, int]] = []
        """Where each scalar lies in the text."""
        self._has_dims = False

    def get_single_node(self) -> yaml.Node | None:
        node = super().get_single_node()
        edges = [0, *(edge for span in sorted(self._values) for edge in span), len(self._text)]
        for start, end in zip(edges[::2], edges[1::2], strict=True) if self._has_dims else ():
            for comment in _COMMENT.finditer(self._text, start, end):
                self._check(comment)
        return node

    def _check(self, comment: re.Match[str]) -> None:
        """A line that is commented out as a whole may have a remark of its own."""
        before = self._text[: comment.start()]
        parts = re.findall(r"#[^#]*", comment[0])
        for part in parts if before.rpartition("\n")[2].strip() else parts[:1]:
            if _ONLY_A_REMARK.match(part):
                raise _StrayRemarkError(f"line {len(f'{before}#'.splitlines())}: {shortened(part.strip())}")

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        is_value = isinstance(index, yaml.ScalarNode)
        if is_value:
            assert parent is not None
            index.value = index.value.replace("-", "_")
            if any(key.value == index.value for key, _ in parent.value):
                raise yaml.MarkedYAMLError(problem=f"{index.value!r} is given twice", problem_mark=index.start_mark)
            self._keys.append(index.value)
            self._has_dims |= index.value.endswith("dims")
        node = super().compose_node(parent, index)
        if is_value:
            self._keys.pop()
        return node

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        start, end = node.start_mark.pointer, node.end_mark.pointer
        if node.style in ("|", ">"):
            start += len(self._text[start:end].partition("\n")[0])  # Its first line may have a comment.
            node.value = node.value.rstrip("\n")  # A regex that ends with it would match no name.
        elif node.style == '"' and "\b" in node.value:
            raise yaml.MarkedYAMLError(problem=r"\b is a backspace in double quotes", problem_mark=node.start_mark)
        elif node.style is None and node.tag.endswith(":str"):
            node.value += (rest := self._rest_of(node.end_mark))
            end += len(self._text[end:].partition("\n")[0]) if rest else 0
        self._values.append((start, end))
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


def options_over(given: Mapping[str, Any], path: Path | None) -> Options:
    """The file's options, where `given` has none. Its lists of rules follow those that are given."""
    values = read_options(path) if path else {}
    if path and isinstance(values.get("pairs"), str):
        values["pairs"] = _pairs_in(path.parent / values["pairs"])
    if isinstance(given.get("pairs"), str):
        given = {**given, "pairs": _pairs_in(Path(given["pairs"]))}
    try:
        kept = validated(Options, values, from_text=True).model_dump(exclude_unset=True)
    except InvalidValueError as error:
        raise InvalidValueError(f"{path}: {error}") from None
    merged = {**kept, **given}
    for key in [key for key in given if key.startswith(("override", "renames")) and key in kept]:
        merged[key] = [*(given[key] if isinstance(given[key], list) else filter(None, [given[key]])), *kept[key]]
    return validated(Options, merged)


def pairs_as_yaml(rules: list[dict[str, Any]]) -> str:
    unshared = [copy.deepcopy(rule) for rule in rules]  # A list that two rules share would become an alias.
    return yaml.safe_dump({"pairs": unshared}, sort_keys=False, allow_unicode=True, width=120)


def pairs_from_text(text: str) -> list[dict[str, Any]]:
    """Reads the text of a file of pairs, as a request carries it."""
    # With aliases, a few lines could stand for more than the controller's memory holds.
    with contextlib.suppress(yaml.YAMLError):
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise InvalidValueError("The text of 'pairs' has an alias, which begins with *. Quote it, or write it out.")
    source = "The text of 'pairs'"
    return _pairs_of(_parsed(text.encode(), source, "pairs"), source)


def _pairs_in(path: Path) -> list[dict[str, Any]]:
    return _pairs_of(read_options(path, "pairs"), path)


def _pairs_of(values: dict[str, Any], source: Path | str) -> list[dict[str, Any]]:
    if set(values) != {"pairs"}:
        raise InvalidValueError(f"{source} must have the one key `pairs`. --write-pairs writes such a file.")
    try:
        return [each.model_dump(exclude_unset=True) for each in validated(Options, values, from_text=True).pairs]
    except InvalidValueError as error:
        raise InvalidValueError(f"{source}: {error}") from None


def read_options(path: Path, example_key: str = "overrides") -> dict[str, Any]:
    """The file's keys and values, to be validated `from_text`. A key may be spelled with dashes, as its flag is."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InvalidValueError(f"{path} cannot be read: {error.strerror}. Give the path of a YAML file.") from None
    if len(raw) > _MAX_BYTES:
        raise InvalidValueError(f"{path} is larger than {_MAX_BYTES} bytes. Give a YAML file of options.")
    return _parsed(raw, path, example_key)


def _parsed(raw: bytes, source: Path | str, example_key: str) -> dict[str, Any]:
    try:
        values = yaml.load(raw, _Loader)
    except _StrayRemarkError as error:
        raise InvalidValueError(
            f"{source} is ambiguous at {error} is a comment to YAML, and reads as a part of dims. "
            "Put it inside their quotes, as in 't h # tp:replicated', or reword the comment."
        ) from None
    except yaml.MarkedYAMLError as error:
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if (mark := error.problem_mark) else ""
        remedy = "Indent with spaces, and single-quote a regex or code."
        if mark and "\N{NO-BREAK SPACE}" in (mark.buffer or ""):  # It looks like a space, so nobody would find it.
            remedy = "It has no-break spaces, as text from a web page does. Replace them with plain ones."
        raise InvalidValueError(f"{source} is not valid YAML{place}: {error.problem}. {remedy}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        reason = first_line(error)
        raise InvalidValueError(f"{source} is not valid YAML: {reason}. Save it as plain text in UTF-8.") from None
    if not isinstance(values, dict | None):
        raise InvalidValueError(f"{source} holds {shortened(values)}. Write keys and values, such as `{example_key}:`.")
    return {str(key): value for key, value in (values or {}).items()}
