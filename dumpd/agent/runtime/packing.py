"""What an engine says of a step: which requests it holds, and where their tokens lie."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Packing:
    """A step's tokens: one request's after the other's, and then any padding."""

    requests: Sequence[str]
    lengths: Sequence[int]
    token_ids: "Tensor"
    """The ids as the model gets them, with padding. Activations begin with this shape: [tokens] or [1, tokens]."""
    positions: "Tensor | None" = None
    logit_owners: Sequence[int] | None = None
    """For each row of the logits, the index of its request, or -1. By default each request has one.

    A request with n rows has them for its last n tokens.
    """


@dataclass(frozen=True)
class EngineStep:
    """An adapter's description of one forward pass."""

    requests: Collection[str] = ()
    packing: Callable[[], Packing] | None = None
    """It is called as the root starts, and only in a captured step."""
    bookkeeping: Collection[str] = ()
    """Arguments that describe the batch and hold none of the model's values. Only their class is stored."""
    names_of: Callable[[str], Collection[str]] = lambda request: (request,)
    """The names by which a user may ask for a request."""
    why_not_eager: str | None = None
    """Set where running the step eagerly could harm the engine. It must be the same on every rank."""

    def holds(self, wanted: str) -> bool:
        return any(wanted in self.names_of(request) for request in self.requests)
