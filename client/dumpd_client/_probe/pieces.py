"""Cuts a model that is too large for one capture into pieces, which together leave nothing out.

Each module is in some piece together with its children, so its own code is judged on all that it takes and returns.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from dumpd_client._inspection import MatchedModule

MAX_FILTER_LENGTH = 4096
_CONTAINERS = ("ModuleList", "ModuleDict")


@dataclass(frozen=True)
class Piece:
    """Some modules with all that is inside them, or else one module and its children with nothing inside those."""

    members: tuple[str, ...]
    parent: str | None = None
    """The module whose children the members are, if their insides are left out."""

    @property
    def filter(self) -> str:
        if self == WHOLE:
            return ""
        if self.parent is None:
            return f"match({_any_of(self.members) + '([.]|$)'!r}, module)"
        dumps = " or module is None" * (not self.parent)
        return f"module == {self.parent!r} or match({_any_of(self.members) + '$'!r}, module){dumps}"

    @property
    def with_results_around(self) -> str:
        """The filter with the results of the enclosing modules, which show whether partial sums are added up."""
        around = _around(self.members[0] if self.parent is None else self.parent)
        return f"{self.filter} or (kind == 'output' and module in {around!r})" if around else self.filter

    def __str__(self) -> str:
        if self == WHOLE:
            return "every module"
        span = " to ".join(dict.fromkeys((self.members[0], self.members[-1])))
        return span if self.parent is None else f"{self.parent or 'the root'} and its children {span}"


WHOLE = Piece(("",))


class ModuleTree:
    """The modules of both servers' models."""

    def __init__(self, modules: Iterable[MatchedModule]) -> None:
        known = {module.path: module for module in modules}
        self._paths = list(known)
        self._layered = {path for path, module in known.items() if module.layer_id is not None}
        # A container is never called, so what it holds counts as the children of the module above it.
        called = {"", *(path for path, module in known.items() if module.module_class not in _CONTAINERS)}
        self._children: dict[str, list[str]] = defaultdict(list)
        for path in (path for path in known if path and path in called):
            parent = path.rpartition(".")[0]
            while parent not in called:
                parent = parent.rpartition(".")[0]
            self._children[parent].append(path)

    def size_of(self, piece: Piece) -> int:
        """Counts the modules in a piece of whole modules."""
        prefixes = tuple(f"{member}." if member else "" for member in piece.members)
        return sum(f"{path}.".startswith(prefixes) for path in self._paths)

    def shows_all_of(self, piece: Piece, module: str | None) -> bool:
        """Whether the piece has the module and all its children, so that a fault there cannot be a child's."""
        if piece == WHOLE or module is None:
            return piece == WHOLE
        if piece.parent is None:
            return f"{module}.".startswith(tuple(f"{member}." for member in piece.members))
        return module in (piece.parent, *piece.members) and set(self._children[module]) <= set(piece.members)

    def split(self, piece: Piece) -> list[Piece]:
        """Gives smaller pieces that cover this one, or none if it cannot be split."""
        if piece.parent is not None:
            return self._split_children(piece)
        if len(piece.members) > 1:
            middle = len(piece.members) // 2
            return [Piece(piece.members[:middle]), Piece(piece.members[middle:])]
        (module,) = piece.members
        children = tuple(self._children[module])
        inner = tuple(child for child in children if self._children[child])
        if not inner:  # Leaves are judged in full beside their parent.
            return self._split_children(Piece(children, module))
        return [Piece(children, module), Piece(inner)]

    def operators_of(self, module: str) -> str:
        """The filter for a module's own operators, and for its children's values to judge them by.

        Only the results of the modules around it show whether its partial sums are ever added up.
        """
        own = f"module == {module!r} or (kind == 'output' and module in {_around(module)!r})"
        children = _any_of(self._children[module])
        both = f"{own} or (kind != 'op' and match({children + '$'!r}, module))"
        return both if self._children[module] and len(both) <= MAX_FILTER_LENGTH else own

    def _split_children(self, piece: Piece) -> list[Piece]:
        """Only a row of layers can be cut, since each feeds the next. The halves share one, and the other children."""
        row = [] if piece.parent in self._layered else [each for each in piece.members if each in self._layered]
        row = row or [each for each in piece.members if each.rpartition(".")[2].isdecimal()]
        if len(row) < 3:
            return []
        middle = len(row) // 2
        halves = (row[middle + 1 :], row[:middle])
        return [Piece(tuple(each for each in piece.members if each not in other), piece.parent) for other in halves]


def _around(module: str) -> list[str]:
    return [module[:at] for at, char in enumerate(module) if char == "."]


def _any_of(paths: Iterable[str]) -> str:
    """A short regex, which spells each parent once."""
    by_parent: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        parent, dot, name = path.rpartition(".")
        by_parent[parent + dot].append(name)
    spelled = (f"{re.escape(parent)}({'|'.join(map(re.escape, names))})" for parent, names in by_parent.items())
    return f"({'|'.join(spelled)})".replace("\\.", "[.]")
