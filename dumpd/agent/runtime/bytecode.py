"""What a function's bytecode says of the place where it stands. It reads no source file and no variable."""

import dis
import sys
from types import CodeType

_NAME_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_END_OF_AN_AWAIT = "JUMP_BACKWARD_NO_INTERRUPT"
_NEVER_GO_ON = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "RETURN_", "RAISE_VARARGS", "RERAISE")


def line_at(code: CodeType, offset: int) -> int:
    return next((line or 0 for start, end, line in code.co_lines() if start <= offset < end), 0)


def names_on_line(code: CodeType, offset: int, *, with_variables: bool = False) -> set[str]:
    """The attributes and globals that the line uses. A function that is not written in Python shows only there."""
    return {str(each.argval) for each in _on_line(code, offset) if with_variables or each.opname in _NAME_LOADS}


def keeps_a_result(code: CodeType, offset: int) -> bool:
    """Whether the line assigns what a call or an iterator gives."""
    names = [each.opname for each in _on_line(code, offset)]
    is_given = any(name.startswith(("CALL", "FOR_ITER", "GET_ANEXT")) for name in names)
    return is_given and any(name.startswith("STORE_") for name in names)


def is_result_used_from(code: CodeType, offset: int, later: int) -> bool:
    """Whether the later line, or one after it, reads a variable that this line assigns."""
    assigned = {each.argval for each in _on_line(code, offset) if each.opname.startswith("STORE_")}
    start = _on_line(code, later)[0].offset
    loads = (each.argval for each in dis.get_instructions(code) if each.offset >= start and "LOAD_" in each.opname)
    # Python 3.13 loads two variables at once.
    return any(name in assigned for each in loads for name in (each if type(each) is tuple else [each]))


def lines_leading_to(code: CodeType, offset: int, first_line: int = 0) -> list[int]:
    """An offset in each earlier line that may have run on the way here. Another branch of an `if` has not."""
    *earlier, here = (each for each in dis.get_instructions(code) if each.offset <= offset)
    reaching, following = {here.offset}, here.offset
    for each in reversed(earlier):
        goes_on = following in reaching and not each.opname.startswith(_NEVER_GO_ON)
        if goes_on or (each.opcode in _JUMPS and each.argval in reaching):
            reaching.add(each.offset)
        following = each.offset
    by_line = {line: start for start, _, line in code.co_lines() if line and start in reaching}
    return [start for line, start in by_line.items() if first_line <= line < line_at(code, offset)]


def _on_line(code: CodeType, offset: int) -> list[dis.Instruction]:
    line = line_at(code, offset)
    offsets = {each for start, end, number in code.co_lines() if number == line for each in range(start, end)}
    return [each for each in dis.get_instructions(code) if each.offset in offsets]


def is_entering_a_block(code: CodeType, offset: int) -> bool:
    """Whether it stands in the `__enter__` of a `with`."""
    return any(each.offset == offset and each.opname.endswith("_WITH") for each in dis.get_instructions(code))


def is_over_a_range(code: CodeType, start: int) -> bool:
    """Of the loop that begins at this offset. A `while` begins with its body, which may be such a loop."""
    first = next(each for each in dis.get_instructions(code) if each.offset >= start and each.opname != "EXTENDED_ARG")
    return first.opname == "FOR_ITER" and "range" in names_on_line(code, start)


def loops_around(code: CodeType, offset: int) -> dict[int, int]:
    """Each one's first line, by the offset at which it begins. A `while` has its condition twice, so lines tell."""
    instructions, line, found = list(dis.get_instructions(code)), line_at(code, offset), {}
    for each in instructions:
        if each.opname in ("PUSH_EXC_INFO", "CLEANUP_THROW") and sys.version_info >= (3, 12):
            break  # Handlers lie at the function's end, and jump back without being loops.
        if each.opcode in _JUMPS and each.argval <= each.offset and each.opname != _END_OF_AN_AWAIT:
            lines = [at for start, end, at in code.co_lines() if at and start <= each.offset and end > each.argval]
            if lines and min(lines) <= line <= max(lines):
                found[each.argval] = min(lines)
    return found
