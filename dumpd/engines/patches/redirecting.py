"""Makes `dumper` and `dumpd` mean dumpd's in the lines that a patch adds. The function's own lines are left alone."""

import ast
from collections.abc import Callable

import dumpd
from dumpd.core.errors import InvalidValueError
from dumpd.engines import sglang_dumper

# Names that end in two underscores are not mangled in a class, and hide nothing of the program's.
_DUMPER, _DUMPER_MODULE, _DUMPD = "__dumpd_dumper__", "__dumpd_dumper_module__", "__dumpd__"
GLOBALS = {_DUMPER: sglang_dumper.dumper, _DUMPER_MODULE: sglang_dumper, _DUMPD: dumpd}

_SGLANG_MODULE = "sglang.srt.debug_utils.dumper"
_IMPORTED = {
    f"{_SGLANG_MODULE}.dumper": _DUMPER,
    "dumper.dumper": _DUMPER,
    _SGLANG_MODULE: _DUMPER_MODULE,
}


class Redirector(ast.NodeTransformer):
    """Rewrites the names and the imports of SGLang's dumper, in added lines only."""

    def __init__(self, is_added: Callable[[int], bool]) -> None:
        self._is_added = is_added
        self._names = {"dumper": _DUMPER, "dumpd": _DUMPD}

    def visit_Import(self, node: ast.Import) -> ast.AST:
        return self._without_sglangs(node, "")

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        return self._without_sglangs(node, f"{node.module}.")

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if self._is_added(node.lineno) and isinstance(node.ctx, ast.Load):
            node.id = self._names.get(node.id, node.id)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if self._is_added(node.lineno) and ast.unparse(node) == _SGLANG_MODULE:
            return ast.copy_location(ast.Name(_DUMPER_MODULE, ast.Load()), node)
        self.generic_visit(node)
        # An unknown attribute is refused now, since the error would otherwise be raised into the model.
        if isinstance(node.value, ast.Name) and node.value.id in (_DUMPER, _DUMPD):
            offered = [name for name in dir(GLOBALS[node.value.id]) if not name.startswith("_")]
            if node.attr not in offered:
                holder = "dumper" if node.value.id == _DUMPER else "dumpd"
                raise InvalidValueError(f"dumpd offers no `{holder}.{node.attr}`. Use one of: {', '.join(offered)}.")
        return node

    def _without_sglangs(self, node: ast.Import | ast.ImportFrom, prefix: str) -> ast.AST:
        if not self._is_added(node.lineno):
            return node
        for alias in list(node.names):
            if ours := _IMPORTED.get(prefix + alias.name):
                self._names[alias.asname or alias.name] = ours
                node.names.remove(alias)
        return node if node.names else ast.copy_location(ast.Pass(), node)
