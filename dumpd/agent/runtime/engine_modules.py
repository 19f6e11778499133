"""What an engine says of its own modules, where hooks alone would not show their values."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Product:
    """How a module's input and output follow from the product with its weight."""

    shows_input: bool = True
    """Whether the product is given the module's input. A hook may have changed that."""
    shows_output: bool = True
    """Whether the module returns the product, or its sum over the ranks if `is_summed`."""
    is_summed: bool = False
    adds_bias: bool = True
    """Whether this rank adds the module's bias, if it has one."""
    returns_tuple: bool = False
    """Whether the output is the first member of the module's result."""
    holder: "nn.Module | None" = None
    """The submodule that holds the weights, if that is never called itself."""


@dataclass(frozen=True)
class OpaqueOperator:
    """The method through which an operator that is opaque to the compiler does a module's work, in plain Python."""

    owner: object
    method: str
    inputs: "Callable[..., Mapping[int, Tensor]]"
    """Takes the method's arguments, and gives the module's by their positions."""
    output: "Callable[..., Tensor | None]"
    """Takes the method's result and then its arguments, and gives the module's result if they show it."""
    is_summed: bool = False
    """Whether the module returns the sum of that over the ranks."""
    modules: "Collection[nn.Module]" = ()
    """Those that the method calls, which hooks can therefore see."""


@dataclass(frozen=True)
class HiddenResidual:
    """Finds the residual stream of a layer that takes and returns only what is to be added to it."""

    find: "Callable[[Iterable[object]], Tensor | None]"
    """Takes the layer's arguments, and gives the residual as it is now, unless the layer's value includes it."""
    unwrap: Callable[[object], object]
    """Gives the tensor inside one of the engine's handles, and any other value as it is."""
