"""Reads options from a YAML file, however it was saved."""

from pathlib import Path
from typing import Any

import yaml

from dumpd.errors import InvalidValueError
from dumpd.protocol.wording import first_line, shortened

_MAX_BYTES = 2**20


class _Loader(yaml.SafeLoader):
    """YAML would turn a regex such as `0`, `no` or `1.10` into something else, and keep the last of two equal keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
            is_text = key.value in ("match", "replacement", "dims", "filter") or key.value.endswith("_pattern")
            if is_text and value.tag.endswith((":int", ":float", ":bool", ":timestamp")):
                value.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


def read_options(path: Path, example_key: str = "overrides") -> dict[str, Any]:
    """The file's keys and values, not yet validated. A key may be spelled with dashes, as its flag is."""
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
    return {str(key).replace("-", "_"): value for key, value in (values or {}).items()}
