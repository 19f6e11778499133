"""Applies edits to the lines of a function. Lines are matched whole, at any indentation."""

import difflib
import re
from dataclasses import dataclass

from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import shortened
from dumpd.engines.patches.patch_file import Edit

_LINES_AROUND = 2
_PLACES_SHOWN = 4


@dataclass(frozen=True)
class Line:
    """One line of a function that is being patched."""

    text: str
    number: int | None = None
    """Its number in the function's file, or None for a line that a patch adds."""

    @property
    def indent(self) -> str:
        return self.text[: len(self.text) - len(self.text.lstrip())]


def edited(lines: list[Line], edit: Edit) -> list[Line]:
    start, end = _only_match(lines, [text.strip() for text in edit.match.strip().split("\n")])
    before, matched, after = lines[:start], lines[start:end], lines[end:]
    if edit.prepend.strip():
        return [*before, *_indented(edit.prepend, matched[0].indent), *matched, *after]
    if edit.append.strip():
        return [*before, *matched, *_indented(edit.append, _indent_after(matched, after)), *after]
    # A line that the replacement repeats is still the file's own.
    own = {line.text: line for line in matched}
    return [*before, *(own.pop(new.text, new) for new in _indented(edit.replacement or "", matched[0].indent)), *after]


def _only_match(lines: list[Line], wanted: list[str]) -> tuple[int, int]:
    texts, size = [line.text.strip() for line in lines], len(wanted)
    # A comment after an unquoted match may be the line's own, or the YAML file's.
    for spelling in (wanted, [*wanted[:-1], re.split(r"\s+#", wanted[-1])[0]]):
        if starts := [start for start in range(len(texts)) if texts[start : start + size] == spelling]:
            break
    if len(starts) == 1:
        return starts[0], starts[0] + size
    whole = "\n".join(wanted)
    if starts:
        fault = f"occurs {len(starts)} times. Add a line from before or after it, so that it occurs once:"
    else:
        fault = "does not occur. Give whole lines, with their comments. The nearest are:"

        def likeness(start: int) -> float:
            return difflib.SequenceMatcher(None, whole, "\n".join(texts[start : start + size])).ratio()

        starts = [max(range(len(texts)), key=likeness)]
    places = "\n    ...\n".join(_excerpt(lines, start, start + size) for start in starts[:_PLACES_SHOWN])
    raise InvalidValueError(f"The match {shortened(whole, 200)} {fault}\n{places}")


def _excerpt(lines: list[Line], start: int, end: int) -> str:
    shown = range(max(0, start - _LINES_AROUND), min(len(lines), end + _LINES_AROUND))
    return "\n".join(
        f"{'>' if start <= index < end else ' '} {lines[index].number or '+':>5} {lines[index].text}".rstrip()
        for index in shown
    )


def _indent_after(matched: list[Line], after: list[Line]) -> str:
    """Gives the indentation for appended lines.

    It is that of the outermost matched line, unless the match ends by opening a block.
    """
    following = next((line for line in after if line.text.strip()[:1] not in ("", "#")), None)
    opens_block = matched[-1].text.partition(" #")[0].rstrip().endswith(":")
    if opens_block and following and len(following.indent) > len(matched[-1].indent):
        return following.indent
    return min((line.indent for line in matched if line.text.strip()), key=len)


def _indented(code: str, indent: str) -> list[Line]:
    """Moves the first line to `indent`, and keeps the others in their places relative to it."""
    lines = [Line(text) for text in code.rstrip().split("\n")]
    while lines and not lines[0].text.strip():
        del lines[0]
    placed = []
    for line in lines:
        shift = len(line.indent) - len(lines[0].indent)
        margin = indent + line.indent[len(lines[0].indent) :] if shift >= 0 else indent[:shift]
        placed.append(Line(margin + line.text.lstrip()))
    return placed
