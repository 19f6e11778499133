"""The filter language: a Python-like expression over tags, parsed and never passed to `eval`."""

import ast
import math
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import regex

from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import shortened
from dumpd.protocol import filter_operators as ops
from dumpd.protocol import sglang

BUILT_IN_TAGS = frozenset({"name", "module", "module_class", "kind", "layer_id", "step", "rank"})

_MAX_LENGTH = 4096
_MAX_DEPTH = 32
_MAX_UNROLLED_LENGTH = 100_000
_SHORTHAND = re.compile(r"([^\W\d]\w*)\s*=(?!=)\s*(.*)", re.DOTALL)
_GRAMMAR = "A filter has comparisons, in, is None, and, or, not, %, range(), match() and search()."
_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = {
    ast.Eq: ops.equal,
    ast.Is: ops.equal,
    ast.NotEq: lambda left, right: ops.negation(ops.equal(left, right)),
    ast.IsNot: lambda left, right: ops.negation(ops.equal(left, right)),
    ast.In: ops.within,
    ast.NotIn: lambda left, right: ops.negation(ops.within(left, right)),
    ast.Lt: ops.less,
    ast.LtE: ops.at_most,
    ast.Gt: ops.greater,
    ast.GtE: ops.at_least,
}

Tags = Mapping[str, Any]
_Expression = Callable[[Tags], Any]


def compile_regex(pattern: str) -> "regex.Pattern[str]":
    if len(pattern) > _MAX_LENGTH:
        raise InvalidValueError(f"The regex {shortened(pattern)} is longer than {_MAX_LENGTH} characters. Shorten it.")
    # The engine unrolls counted repeats when it compiles, so nested ones multiply. (?x) lets spaces and comments in.
    counts = (re.sub(r"#.*|\s", "", count) for count in re.findall(r"\{(?=((?:[\d\s]|#.*)+))", pattern))
    if len(pattern) * math.prod(max(1, int(count or 1)) for count in counts) > _MAX_UNROLLED_LENGTH:
        raise InvalidValueError(f"The regex {shortened(pattern)} repeats too often. Use + or * in place of {{n}}.")
    try:
        return regex.compile(pattern)
    except Exception as error:  # Besides regex.error, odd flags raise ValueError and KeyError.
        raise InvalidValueError(f"The regex {shortened(pattern)} is not valid: {error}.") from None


class FilterSyntaxError(InvalidValueError):
    """A text is outside the filter language. `fault` is for callers that use the language under another name."""

    def __init__(self, text: str, fault: str, remedy: str) -> None:
        super().__init__(f"The filter {shortened(text)} is not valid: {fault}. {remedy}".rstrip())
        self.fault = fault


class Filter:
    """A parsed filter. Building one raises `InvalidValueError` for anything outside the language."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tags: set[str] = set()
        self._source = text.strip()
        self._budget = ops.RegexBudget()
        self._expression = self._parse()

    def evaluate(self, tags: Tags) -> bool | None:
        """Whether the tags are selected, or None where that depends on a value that is not known yet."""
        self._budget.earn()
        result = ops.truth(self._expression(tags))
        return None if result is ops.UNKNOWN else bool(result)

    def _parse(self) -> _Expression:
        if not self._source:
            return lambda tags: True
        if len(self.text) > _MAX_LENGTH:
            self._refuse(f"it is longer than {_MAX_LENGTH} characters", "Shorten it with range() or a regex.")
        if shorthand := _SHORTHAND.fullmatch(self._source):
            return self._shorthand(*shorthand.groups())
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # "\d" in a string is what a regex needs.
                tree = ast.parse(self._source.replace("\n", " "), mode="eval")
        except SyntaxError as error:
            self._refuse(f"{error.msg} at column {error.offset or len(self._source)}", _GRAMMAR)
        except (ValueError, RecursionError, MemoryError):
            self._refuse("it cannot be parsed", _GRAMMAR)
        return self._compile(tree.body, 0)

    def _shorthand(self, tag: str, pattern: str) -> _Expression:
        if not pattern or pattern[0] in "\"'" or re.search(r"\s(and|or)\s", pattern):
            self._refuse(f"`{tag}=...` takes one bare regex, as in layer_id=[0-3]", "In an expression, write ==.")
        self.tags.add(tag)
        compiled = compile_regex(pattern)
        return lambda tags: ops.matches(compiled, "fullmatch", tags.get(tag), self._budget)

    def _compile(self, node: ast.expr, depth: int) -> _Expression:
        if depth > _MAX_DEPTH:
            self._refuse(f"it is nested more than {_MAX_DEPTH} deep", "Flatten it.")

        def inner(child: ast.expr) -> _Expression:
            return self._compile(child, depth + 1)

        match node:
            case ast.Constant(value=None | str() | int() | float() as constant):
                return lambda tags: constant
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
                return lambda tags: -number
            case ast.Name(id=tag):
                self.tags.add(tag)
                return lambda tags: tags.get(tag)
            case ast.Tuple(elts=elements) | ast.List(elts=elements) | ast.Set(elts=elements):
                members = [inner(element) for element in elements]
                return lambda tags: [member(tags) for member in members]
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                negated = inner(operand)
                return lambda tags: ops.negation(negated(tags))
            case ast.BoolOp(op=connective, values=values):
                combine = ops.all_of if isinstance(connective, ast.And) else ops.any_of
                clauses = [inner(value) for value in values]
                return lambda tags: combine(clause(tags) for clause in clauses)
            case ast.BinOp(op=ast.Mod(), left=left, right=right):
                dividend, divisor = inner(left), inner(right)
                return lambda tags: ops.remainder(dividend(tags), divisor(tags))
            case ast.Compare(left=left, ops=operators, comparators=comparators):
                sides = [inner(side) for side in (left, *comparators)]
                links = [(_COMPARISONS[type(op)], sides[i], sides[i + 1]) for i, op in enumerate(operators)]
                return lambda tags: ops.all_of(compare(a(tags), b(tags)) for compare, a, b in links)
            case ast.Call(func=ast.Name(id="range"), args=arguments, keywords=[]):
                span = self._range(arguments)
                return lambda tags: span
            case ast.Call(func=ast.Name(id="match" | "search" as method), args=arguments, keywords=[]):
                pattern, subject = self._pattern(method, arguments), inner(arguments[-1])
                return lambda tags: ops.matches(pattern, method, subject(tags), self._budget)
            case ast.Call(func=ast.Name(id="sglang"), args=[ast.Constant(value=str() as text)], keywords=[]):
                nested = Filter(sglang.without_methods(text))
                nested._budget = self._budget
                self.tags |= nested.tags - sglang.IMPLIED_TAGS.keys()
                return lambda tags: ops.any_of(map(nested._expression, sglang.views(tags)))
        part = ast.get_source_segment(self._source.replace("\n", " "), node)
        self._refuse(f"{shortened(part)} is not allowed", _GRAMMAR)

    def _range(self, arguments: list[ast.expr]) -> range:
        try:
            return range(*map(ast.literal_eval, arguments))
        except (TypeError, ValueError, RecursionError):
            self._refuse("range() takes one to three whole numbers, as in range(0, 8, 2)")

    def _pattern(self, method: str, arguments: list[ast.expr]) -> "regex.Pattern[str]":
        match arguments:
            case [ast.Constant(value=str() as pattern), _]:
                return compile_regex(pattern)
        self._refuse(f'{method}() takes a quoted regex and then a tag, as in {method}("mlp", name)')

    def _refuse(self, fault: str, remedy: str = "") -> NoReturn:
        raise FilterSyntaxError(self.text, fault, remedy) from None
