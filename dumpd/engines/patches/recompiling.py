"""Builds a function's patched code, and checks that it can stand in for the code that the function has."""

import ast
import builtins
import dis
import inspect
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any

from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import listing, suggestion
from dumpd.engines.patches.editing import Line, edited
from dumpd.engines.patches.patch_file import Patch
from dumpd.engines.patches.redirecting import GLOBALS, Redirector
from dumpd.engines.patches.source_file import Definition, SourceFile, codes_in, parsed

_KINDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def replace_code(function: FunctionType, original: CodeType, patches: Sequence[Patch]) -> None:
    """Patches the function in place, so that every reference to it sees the patch. A refusal changes nothing."""
    file = SourceFile(original, function.__globals__)
    lines = file.function_lines()
    for patch in patches:
        for edit in patch.edits:
            lines = edited(lines, edit)
    preamble = [Line(text) for patch in patches if patch.preamble for text in patch.preamble.split("\n")]

    numbering = _Numbering(file.first_added_number)
    opening, body = numbering.parse(preamble), _body_of(numbering.parse(lines), file.definition)
    docstring = body[: ast.get_docstring(ast.Module(body, [])) is not None]
    file.definition.body = [*docstring, *opening, *body[len(docstring) :], _keeping(original, file.definition)]
    Redirector(lambda number: number >= file.first_added_number).visit(file.definition)
    try:
        code = file.compiled()
    except SyntaxError as error:
        raise InvalidValueError(f"The patched function is not valid Python: {error.msg}. Correct the patch.") from None
    _check_fit(code, original)
    _check_names(code, original, function.__globals__, file.tree)

    function.__globals__.update(GLOBALS)
    file.show_in_tracebacks(numbering.added)
    function.__code__ = code


class _Numbering:
    """Parses lines such that each keeps its number in the file, or gets the next one after the file's end."""

    def __init__(self, first_added: int) -> None:
        self._first_added = first_added
        self.added: list[str] = []

    def parse(self, lines: list[Line]) -> list[ast.stmt]:
        # A method is parsed inside a block, since taking its indentation away would change its strings.
        is_indented = bool(lines and lines[0].indent)
        lines = [Line("if True:", 1), *lines] if is_indented else lines
        try:
            statements = parsed("\n".join(line.text for line in lines)).body
        except SyntaxError as error:
            at = min(error.lineno or 1, len(lines))
            near = "\n".join(f"    {line.text}" for line in lines[max(is_indented, at - 3) : at + 1])
            raise InvalidValueError(
                f"The patched function is not valid Python: {error.msg.partition(' on line ')[0]}. Match whole "
                f"statements, and write new lines as if the first had no indentation:\n{near}"
            ) from None
        numbers = [0, *(line.number or self._add(line) for line in lines)]
        for node in ast.walk(ast.Module(statements, [])):
            if hasattr(node, "lineno"):
                _renumber(node, numbers, lines)
        return [*statements[0].body, *statements[1:]] if is_indented else statements  # type: ignore[attr-defined]

    def _add(self, line: Line) -> int:
        self.added.append(line.text)
        return self._first_added + len(self.added) - 1


def _renumber(node: Any, numbers: list[int], lines: list[Line]) -> None:
    first, last = numbers[node.lineno], numbers[node.end_lineno]
    # The node spans both original and added lines, so only its first line is named.
    if last - first != node.end_lineno - node.lineno:
        last, node.end_col_offset = first, len(lines[node.lineno - 1].text.encode())
    node.lineno, node.end_lineno = first, last


def _body_of(statements: list[ast.stmt], before: Definition) -> list[ast.stmt]:
    def header(node: Definition) -> list[object]:
        return [type(node), node.name, *map(ast.dump, (node.args, *node.decorator_list))]

    if len(statements) == 1 and isinstance(after := statements[0], Definition) and header(after) == header(before):
        return after.body
    raise InvalidValueError(
        "It changes the function's decorators or parameters, or adds lines outside it. Those have already run, so "
        "edit only the body. For tags, call dumper.set_ctx() there."
    )


def _keeping(original: CodeType, definition: Definition) -> ast.stmt:
    """Builds a statement that never runs.

    It mentions each variable of the closure, so that the new code needs the same cells as the old.
    """
    names: list[ast.stmt] = [ast.Expr(ast.Name(name, ast.Load())) for name in original.co_freevars]
    unreached = ast.If(ast.Constant(False), names or [ast.Pass()], [])
    return ast.fix_missing_locations(ast.copy_location(unreached, definition))


def _check_fit(code: CodeType, original: CodeType) -> None:
    if (code.co_flags ^ original.co_flags) & _KINDS:
        raise InvalidValueError("It adds or removes the function's only `yield`, which its callers rely on. Keep that.")
    gained = sorted(set(code.co_freevars) - set(original.co_freevars))
    if "__class__" in gained:
        raise InvalidValueError("It uses super() in a method that did not. Write Base.method(self, ...) instead.")
    if gained:
        raise InvalidValueError(
            f"It uses {listing(gained)} of the enclosing function, which this one did not keep. Patch that one instead."
        )
    if lost := sorted(set(original.co_freevars) - set(code.co_freevars)):
        raise InvalidValueError(f"It assigns to {listing(lost)} of the enclosing function. Choose another name.")


def _check_names(code: CodeType, original: CodeType, namespace: dict[str, Any], tree: ast.Module) -> None:
    """Refuses a patch that reads an unknown name, since the NameError would be raised into the model."""
    set_later = (name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names)
    known = {*namespace, *vars(builtins), *GLOBALS, *set_later}
    for name in sorted(_globals_read(code) - _globals_read(original) - known):
        raise InvalidValueError(
            f"It uses {name!r}, which the function does not have.{suggestion(name, code.co_varnames)} "
            "A module can be imported in the patch's `preamble`."
        )
    # An `import torch` halfway down, for example, would make `torch` a local that the lines above it cannot read.
    if hidden := sorted(_unbound(code, original)):
        raise InvalidValueError(
            f"It binds {listing(hidden)} below a line that reads the module's. Move that to the patch's `preamble`, "
            "or choose another name."
        )


def _globals_read(code: CodeType) -> set[str]:
    instructions = (instruction for each in codes_in(code) for instruction in dis.get_instructions(each))
    return {instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL"}


def _unbound(code: CodeType, original: CodeType) -> set[str]:
    """Finds the globals that have become locals, and that are read before they are set."""
    first_use: dict[str, str] = {}
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith(("LOAD_FAST", "STORE_FAST", "LOAD_DEREF", "STORE_DEREF")):
            first_use.setdefault(instruction.argval, instruction.opname)
    had = {*original.co_varnames, *original.co_cellvars, *original.co_freevars}
    return {name for name in _globals_read(original) - had if first_use.get(name, "").startswith("LOAD")}
