"""Reads and checks a file of patches, without importing anything that it names."""

import ast
import os
import textwrap
from pathlib import Path

from pydantic import Field, field_validator, model_validator

from dumpd.comparator.model.option_files import read_options
from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import shortened
from dumpd.protocol.validation import UserInput, validated


class Edit(UserInput):
    """One change to a function's lines."""

    match: str = Field(description="Whole lines that occur once in the function.")
    replacement: str | None = None
    prepend: str = ""
    append: str = ""

    @model_validator(mode="after")
    def _does_one_thing(self) -> "Edit":
        if not self.match.strip():
            raise InvalidValueError("An edit's 'match' is empty. Give whole lines of the function.")
        given = [key for key in ("replacement", "prepend", "append") if (getattr(self, key) or "").strip()]
        if len(given) > 1 or (not given and self.replacement is None):
            raise InvalidValueError(
                f"The edit of {shortened(self.match.strip())} has {' and '.join(given) or 'no new lines'}. "
                'Give one of replacement, prepend and append. `replacement: ""` deletes the lines.'
            )
        return self


class Patch(UserInput):
    """The edits of one function."""

    target: str = Field(description="A function's dotted path, such as package.module.Class.forward.")
    preamble: str = ""
    edits: list[Edit] = Field(description="A list, each with a `match` and a `replacement`, `prepend` or `append`.")

    @field_validator("target")
    @classmethod
    def _is_a_dotted_path(cls, text: str) -> str:
        parts = text.strip().split(".")
        if len(parts) < 2 or not all(part.isidentifier() for part in parts):
            raise InvalidValueError(
                f"The target {shortened(text)} is not a function's dotted path. Write it as "
                "package.module.Class.forward. For a nested function, name the one around it."
            )
        if parts[0] == "__main__":
            raise InvalidValueError(
                f"The target {shortened(text)} is in the script itself, which is run and never imported, so it cannot "
                "be patched. Move it to a module that the script imports, or call dumpd.dump() in the script."
            )
        return text.strip()

    @field_validator("preamble", mode="before")
    @classmethod
    def _may_be_left_empty(cls, value: object) -> object:
        return "" if value is None else value

    @field_validator("preamble")
    @classmethod
    def _is_python(cls, text: str) -> str:
        code = textwrap.dedent(text).strip()
        try:
            ast.parse(code)
        except (SyntaxError, ValueError) as error:
            raise InvalidValueError(
                f"The preamble {shortened(code)} is not valid Python: {error}. "
                "Write whole statements, under `preamble: |` if there are several."
            ) from None
        return code


class _PatchFile(UserInput):
    patches: list[Patch] = Field(description="A list, each with a `target` and its `edits`.")


def read_patches(path: str | os.PathLike[str]) -> list[Patch]:
    values = read_options(Path(path), "patches")
    try:
        return validated(_PatchFile, values, from_text=True).patches
    except InvalidValueError as error:
        raise InvalidValueError(f"{path} is not a valid file of patches. {error}") from None
