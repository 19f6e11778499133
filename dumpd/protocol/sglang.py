"""What `sglang("...")` means in a filter: the expression is read as SGLang's dumper reads it, over SGLang's names."""

import ast
import re
import warnings
from collections.abc import Mapping
from typing import Any

from dumpd.protocol.filter_operators import UNKNOWN, Prefix

HOOK_PREFIX = "non_intrusive__"
PARAM_PREFIX = "param__"
IMPLIED_TAGS = {"recompute_status": "disabled"}

_HOOK_ENDING = re.compile(r"(input|output)(\..*)?", re.DOTALL)
_CORE_FIELDS = ("input_ids", "positions", "position_ids", "seq_lens", "req_pool_indices", "rids")
_IS_RENAMED = "is renamed"  # No filter can spell it, so it hides no user's tag.


def views(tags: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The tags under each name that SGLang may give this tensor."""
    if _IS_RENAMED in tags:
        return [tags]
    return [{**IMPLIED_TAGS, **tags, "name": name, _IS_RENAMED: True} for name in _names(tags)]


def _names(tags: Mapping[str, Any]) -> list[Any]:
    name, kind, module = tags.get("name"), tags.get("kind"), tags.get("module")
    path = f"{module}." if module else ""
    if isinstance(name, Prefix):
        return [Prefix(HOOK_PREFIX + name.text) if path and kind in ("input", "output") else UNKNOWN]
    if not isinstance(name, str):
        return [name]
    if kind == "grad":  # SGLang keeps a gradient if its filter selects the value.
        name = name.removesuffix(".grad")
    if module is None:
        return [name]
    if kind == "param" or not (hook := _HOOK_ENDING.fullmatch(name.removeprefix(path))):
        return [PARAM_PREFIX + name]
    side, rest = hook[1], hook[2] or ""
    if side == "input" and not path and (field := rest.rpartition(".")[2]) in _CORE_FIELDS:
        return [field]
    full = f"{HOOK_PREFIX}{path}{'inputs' if side == 'input' else side}{rest}"
    # SGLang does not number a tuple's only tensor, and a filter cannot see whether it has siblings.
    is_first_of_tuple = rest.endswith(".0") and (side == "output" or rest != ".0")
    return [full, full.removesuffix(".0")] if is_first_of_tuple else [full]


def without_methods(text: str) -> str:
    """SGLang's filters are Python, so they may use `startswith` and `endswith`. Those become regexes."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # "\d" in a string is what a regex needs.
            tree = ast.parse(text.strip().replace("\n", " "), mode="eval")
        has_methods = any(isinstance(node, ast.Attribute) for node in ast.walk(tree))
        return ast.unparse(_Methods().visit(tree)) if has_methods else text
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return text  # The filter's own parser says what is wrong.


class _Methods(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(func=ast.Attribute(value=tag, attr="startswith" | "endswith" as method), args=[affix]):
                choices = affix.elts if isinstance(affix, ast.Tuple) else [affix]
                words = [c.value for c in choices if isinstance(c, ast.Constant) and isinstance(c.value, str)]
                if words and len(words) == len(choices):
                    function, end = ("match", "") if method == "startswith" else ("search", "$")
                    pattern = "|".join(re.escape(word) + end for word in words)
                    return ast.Call(ast.Name(function), [ast.Constant(pattern), tag], [])
        return self.generic_visit(node)
