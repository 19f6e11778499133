"""Finds the line of the model's code that called an operator."""

import functools
import linecache
import os
import sys
from pathlib import Path
from types import FrameType

import msgspec
import torch

from dumpd.agent.runtime.plain_data import plain_text
from dumpd.store.format.records import Operator

_AGENT = f"{Path(__file__).parents[1]}{os.sep}"
_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_MAX_CODE = 200


def calling_line() -> tuple[str | None, int | None]:
    """Finds the innermost line outside torch.

    Inside one of torch's own modules, it gives the line of that module's `forward`.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_AGENT):
        frame = frame.f_back
    found = None
    # The search ends at the agent's next frame, which is the one that called the module.
    while frame is not None and not (file := frame.f_code.co_filename).startswith(_AGENT):
        if not file.startswith(_TORCH):
            found = frame
            break
        if found is None and frame.f_code.co_name == "forward":
            found = frame
        frame = frame.f_back
    return (None, None) if found is None else (plain_text(found.f_code.co_filename), found.f_lineno)


def with_code(operator: Operator) -> Operator:
    """Adds the text of the operator's line. It reads the file, so only the writer's thread calls it."""
    return msgspec.structs.replace(operator, code=_code_at(operator.file, operator.line))


@functools.lru_cache(maxsize=4096)
def _code_at(file: str | None, line: int | None) -> str | None:
    return plain_text(linecache.getline(file or "", line or 0).strip()[:_MAX_CODE]) or None
