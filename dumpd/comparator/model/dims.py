"""The `dims` language, which names a tensor's dimensions and says how ranks share them: `b s[cp:zigzag] h[tp]`."""

import functools
import re
from dataclasses import dataclass
from typing import NoReturn

from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import shortened, suggestion

_NAME = r"[^\W\d]\w*"
_DIM = re.compile(
    rf"(?:(?P<name>{_NAME}|1)|\((?P<fused>\s*{_NAME}(?:\s*\*\s*{_NAME})+\s*)\))"
    r"(?:\[(?P<axes>[^][]*)\]|\((?P<old_axes>[^()]*)\))?(?=\s|$)"
)
_QUALIFIERS = ("natural", "zigzag", "sharded", "partial", "padded")
_FORM = "Write names such as `b s[cp:zigzag] (heads*dim)[tp]`, and after a # any `axis:replicated` or `dp:=axis`."


@dataclass(frozen=True)
class Sharding:
    """One parallel axis that a dimension is split over, with qualifiers such as `zigzag` or `partial`."""

    axis: str
    qualifiers: frozenset[str]


@dataclass(frozen=True)
class Dim:
    """One dimension of a tensor, as `dims` describe it."""

    names: tuple[str, ...]
    """A fused dimension has several names. One that is to be squeezed has none."""
    shardings: tuple[Sharding, ...]


@dataclass(frozen=True)
class Dims:
    """A parsed `dims` text. `replicated` names the axes along which ranks hold equal copies."""

    text: str
    dims: tuple[Dim, ...]
    replicated: tuple[str, ...]

    def index(self, *names: str) -> int | None:
        return next((index for index, dim in enumerate(self.dims) if set(dim.names) & set(names)), None)

    def is_padded(self, dim: int) -> bool:
        return any("padded" in each.qualifiers for each in self.dims[dim].shardings)

    @property
    def axes(self) -> set[str]:
        return {*self.replicated, *(each.axis for dim in self.dims for each in dim.shardings)}

    @property
    def token_dim(self) -> int | None:
        return self.index("t", "s")


@functools.lru_cache(maxsize=1024)
def parse_dims(text: str) -> Dims:
    def refuse(offset: int, reason: str) -> NoReturn:
        raise InvalidValueError(f"The dims {shortened(text)} are not valid at column {offset + 1}: {reason}")

    body = text.partition("#")[0]
    dims: list[Dim] = []
    names: set[str] = set()
    axes: set[str] = set()
    offset = 0
    while (offset := len(body) - len(body[offset:].lstrip())) < len(body):
        if not (found := _DIM.match(body, offset)):
            refuse(offset, f"{shortened(body[offset:].split()[0])} is not a dimension. {_FORM}")
        own = (
            () if found["name"] == "1" else tuple(name.strip() for name in (found["name"] or found["fused"]).split("*"))
        )
        listed = found["axes"] if found["axes"] is not None else found["old_axes"]
        try:
            shardings = () if listed is None else tuple(map(_sharding, listed.split(",")))
        except ValueError as error:
            refuse(offset, str(error))
        for seen, word in (*((names, name) for name in own), *((axes, each.axis) for each in shardings)):
            if word in seen:
                refuse(offset, f"{word!r} occurs twice. Use each name and each axis once.")
            seen.add(word)
        dims.append(Dim(own, shardings))
        offset = found.end()

    replicated = []
    for remark in re.compile(r"[^\s,#]+").finditer(text, len(body)):
        # Ranks along any axis that is not declared are merged as data-parallel ones are, whatever it is called.
        if re.fullmatch(rf"dp:={_NAME}", remark[0]):
            continue
        if not (axis := re.fullmatch(rf"({_NAME}):replicated", remark[0])):
            refuse(remark.start(), f"{shortened(remark[0])} is not understood. {_FORM}")
        if axis[1] in axes:
            refuse(remark.start(), f"{axis[1]!r} is both sharded and replicated. Keep one.")
        replicated.append(axis[1])
    return Dims(text, tuple(dims), tuple(replicated))


def _sharding(text: str) -> Sharding:
    axis, _, listed = (part.strip() for part in text.partition(":"))
    if not re.fullmatch(_NAME, axis):
        raise ValueError(f"{shortened(axis)} is not an axis. Name one, as in h[tp].")
    qualifiers = frozenset(word.strip() for word in listed.split("+")) if listed else frozenset()
    for word in sorted(qualifiers.difference(_QUALIFIERS)):
        raise ValueError(
            f"{shortened(word)} is not a qualifier.{suggestion(word, _QUALIFIERS)} They are: {', '.join(_QUALIFIERS)}."
        )
    if {"natural", "zigzag"} <= qualifiers:
        raise ValueError("it is both natural and zigzag. Keep one.")
    return Sharding(axis, qualifiers)
