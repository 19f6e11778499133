"""Keeps a fault in dumpd's own bookkeeping from reaching the model."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar


class _Fallible(Protocol):
    def give_up(self, error: Exception) -> None: ...


_Owner = TypeVar("_Owner", bound=_Fallible)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def contained(
    method: Callable[Concatenate[_Owner, _Arguments], _Result],
) -> Callable[Concatenate[_Owner, _Arguments], _Result | None]:
    """Decorates a method that a serving thread runs, so that an error ends the captures and is not raised.

    The method must call none of the model's own code.
    """

    @functools.wraps(method)
    def run(owner: _Owner, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
        try:
            return method(owner, *args, **kwargs)
        except Exception as error:
            owner.give_up(error)
            return None

    return run
