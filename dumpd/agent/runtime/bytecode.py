"""What a function's bytecode says of the place where it stands. It reads no source file and no variable."""

import dis
import sys
from types import CodeType

_NAME_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_END_OF_AN_AWAIT = "JUMP_BACKWARD_NO_INTERRUPT"


def line_at(code: CodeType, offset: int) -> int:
    return next((line or 0 for start, end, line in code.co_lines() if start <= offset < end), 0)


def names_on_line(code: CodeType, offset: int, *, with_variables: bool = False) -> set[str]:
    """The attributes and globals that the line uses. A function that is not written in Python shows only there."""
    line = line_at(code, offset)
    offsets = {each for start, end, number in code.co_lines() if number == line for each in range(start, end)}
    instructions = (each for each in dis.get_instructions(code) if each.offset in offsets)
    return {str(each.argval) for each in instructions if with_variables or each.opname in _NAME_LOADS}


def is_entering_a_block(code: CodeType, offset: int) -> bool:
    """Whether it stands in the `__enter__` of a `with`."""
    return any(each.offset == offset and each.opname.endswith("_WITH") for each in dis.get_instructions(code))


def loops_around(code: CodeType, offset: int) -> set[int]:
    """The offset at which each begins. They are found by lines, since a `while` has its condition twice."""
    instructions, line, found = list(dis.get_instructions(code)), line_at(code, offset), set()
    for each in instructions:
        if each.opname in ("PUSH_EXC_INFO", "CLEANUP_THROW") and sys.version_info >= (3, 12):
            break  # Handlers lie at the function's end, and jump back without being loops.
        if each.opcode in _JUMPS and each.argval <= each.offset and each.opname != _END_OF_AN_AWAIT:
            lines = [at for start, end, at in code.co_lines() if at and start <= each.offset and end > each.argval]
            if lines and min(lines) <= line <= max(lines):
                found.add(each.argval)
    return found
