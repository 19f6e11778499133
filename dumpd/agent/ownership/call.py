"""One call of an operator, as the rules for rows see it."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from dumpd.agent.ownership.marks import CONSTANT, Marks
from dumpd.agent.ownership.origins import Origins
from dumpd.agent.runtime import torch_private_dispatch as dispatch


@dataclass
class OperatorCall:
    """Gives a rule the operator's arguments and results, and the marks that its tensors had before it ran."""

    func: Any
    args: Any
    kwargs: dict[str, Any]
    read_marks: Callable[[Tensor], Marks | None]
    by_shape: Callable[[Tensor], Marks | None]
    """The marks of a tensor that begins with the step's tokens, if it has them in their order."""
    token_count: int
    origins: Origins
    has_mixed_channels: bool
    """Whether the step's tokens have been through a product yet, and are no longer just embeddings."""
    results: list[Tensor] = field(default_factory=list)
    _marks: dict[int, Marks | None] = field(default_factory=dict)

    def marks(self, tensor: Tensor) -> Marks | None:
        """As they were before the call."""
        if id(tensor) not in self._marks:
            self._marks[id(tensor)] = self.read_marks(tensor)
        return self._marks[id(tensor)]

    def is_unordered(self, tensor: Tensor) -> bool:
        """Whether it has no marks although it may hold the step's rows. A table has none either."""
        return self.marks(tensor) is None and self.origins.is_unordered(tensor)

    def marks_before(self, target: Tensor) -> Marks | None:
        """Of a tensor that rows are put into. A table holds no request's yet."""
        return self.marks(target) or (None if self.is_unordered(target) else CONSTANT)

    @functools.cached_property
    def named(self) -> dict[str, Any]:
        return dispatch.arguments_with_defaults(self.func, self.args, self.kwargs)

    @functools.cached_property
    def inputs(self) -> list[Tensor]:
        keywords = [value for name, value in self.kwargs.items() if name not in dispatch.written_arguments(self.func)]
        return list(tensors_in([self.args, keywords]))

    def broadcast(self, tensor: Tensor, ndim: int) -> Marks | None:
        return (marks := self.marks(tensor)) and marks.shifted(ndim - tensor.ndim)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)
