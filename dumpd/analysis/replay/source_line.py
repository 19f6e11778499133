"""Finds the line of a replay's cause, where the capture has operators."""

import re

from dumpd.comparator.model.options import Options
from dumpd.comparator.model.records import Cause, Summary
from dumpd.comparator.pipeline.comparison import compare
from dumpd.store.capture import Capture


def add_source_line(cause: Cause, reference: Capture, capture: Capture, options: Options) -> None:
    """A reference may be written differently, so operators are compared apart and decide no verdict."""
    if cause.module is None:
        return
    inside = options.model_copy(update={"filter": f"^{re.escape(cause.module)}", "effects": False})
    *_, summary = compare(reference, capture, inside)
    if isinstance(summary, Summary) and summary.cause and summary.cause.module == cause.module:
        cause.source, cause.code = summary.cause.source, summary.cause.code
