"""Reads the file that a function was defined in, as text, as a syntax tree and as code."""

import ast
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from dumpd.core.errors import InvalidValueError
from dumpd.engines.patches.editing import Line

Definition = ast.FunctionDef | ast.AsyncFunctionDef


class SourceFile:
    """Recompiles one function.

    It compiles the whole file, so that the function gets the same scopes, mangled names and future imports as it had.
    """

    def __init__(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self._code = code
        self._name = code.co_filename
        self._texts = list(linecache.getlines(self._name, namespace))
        if not self._texts or code.co_name == "<lambda>":
            raise InvalidValueError(
                f"It has no `def` that can be read in {self._name}. Patch a function that calls it."
            )
        changed = InvalidValueError(
            f"Its code is not what {self._name} holds: the file has changed, or another tool has rewritten the "
            "function. Restart the program, or patch a function that calls it."
        )
        try:
            self.tree = parsed("".join(self._texts))
            self.definition = next(
                node for node in ast.walk(self.tree) if isinstance(node, Definition) and _defines(node, code)
            )
        except (SyntaxError, StopIteration):
            raise changed from None
        if _outline(self.compiled()) != _outline(code):
            raise changed

    def function_lines(self) -> list[Line]:
        numbers = range(self._code.co_firstlineno, (self.definition.end_lineno or 0) + 1)
        return [Line(self._texts[number - 1].rstrip("\n"), number) for number in numbers]

    def compiled(self) -> CodeType:
        """Compiles the function as the tree now has it. Nothing of the file is run."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = compile(self.tree, self._name, "exec", dont_inherit=True)
        place = self._code.co_name, self._code.co_firstlineno
        return next(code for code in codes_in(module) if (code.co_name, code.co_firstlineno) == place)

    @property
    def first_added_number(self) -> int:
        """Added lines are numbered past the file's end, so that the file's own lines keep their numbers."""
        return len(self._texts) + 2

    def show_in_tracebacks(self, added: list[str]) -> None:
        """Makes tracebacks show the added lines.

        They are put inside a string, since `inspect` parses the file's lines to find a class.
        """
        quote = '"""' if any("'''" in text for text in added) else "'''"
        shown = [f"{text.replace(quote, quote[0])}\n" for text in added]
        texts = [*self._texts[:-1], self._texts[-1].rstrip("\n") + "\n", f"r{quote}\n", *shown, f"{quote}\n"]
        # linecache keeps an entry that has no modification time.
        linecache.cache[self._name] = (sum(map(len, texts)), None, texts, self._name)


def parsed(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Importing the file has already given these warnings.
        return ast.parse(text)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def _defines(node: Definition, code: CodeType) -> bool:
    first_line = (node.decorator_list[0] if node.decorator_list else node).lineno
    return (node.name, first_line) == (code.co_name, code.co_firstlineno)


def _outline(code: CodeType) -> list[object]:
    """Gives the names and constants by which code is compared.

    The bytecode itself will not do, since a cached file may come from another release of the same Python.
    """
    return [
        (each.co_names, each.co_varnames, each.co_freevars, [c for c in each.co_consts if isinstance(c, str | int)])
        for each in codes_in(code)
    ]
