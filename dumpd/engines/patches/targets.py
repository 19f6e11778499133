"""Finds the function that a dotted path names. It imports nothing, and runs none of the program's code."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from types import FunctionType, MethodType, ModuleType

from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import suggestion

_MISSING = object()
_MAX_WRAPPERS = 32
_INNER_FUNCTIONS: dict[type, str] = {
    staticmethod: "__func__",
    classmethod: "__func__",
    MethodType: "__func__",
    property: "fget",
    functools.cached_property: "func",
    functools.partial: "func",
    functools.partialmethod: "func",
}


def find_function(module: ModuleType, module_name: str, target: str) -> FunctionType | None:
    """Returns None if the path leads into a submodule, which is searched when it is imported."""
    path, names = module_name, target.removeprefix(f"{module_name}.").split(".")
    found: object = module
    for name in names:
        holder, found = found, inspect.getattr_static(found, name, _MISSING)
        if holder is module and _is_submodule(module, f"{path}.{name}", found):
            if len(names) == 1:
                raise InvalidValueError("It is a module. Name a function in it.")
            return None
        if found is _MISSING:
            raise InvalidValueError(f"{path} has no {name!r}.{_advice(holder, name)}")
        path = f"{path}.{name}"
    return _innermost(found, names[-1])


def _is_submodule(package: ModuleType, name: str, attribute: object) -> bool:
    if attribute is not _MISSING:
        return attribute is sys.modules.get(name, _MISSING)
    folders = inspect.getattr_static(package, "__path__", None)
    return name in sys.modules or (folders is not None and PathFinder.find_spec(name, folders) is not None)


def _advice(holder: object, name: str) -> str:
    if isinstance(holder, FunctionType):
        return " To patch a nested function, name the one around it."
    known = dir(holder) if isinstance(holder, type) else getattr(holder, "__dict__", ())
    return suggestion(name, known) or " Name the function by the module that defines it."


def _innermost(found: object, name: str) -> FunctionType:
    """Finds the function that was written under that name, beneath its decorators."""
    for _ in range(_MAX_WRAPPERS):
        if (inner := _wrapped(found)) is None:
            break
        found = inner
    if not isinstance(found, FunctionType):
        kind = "class" if isinstance(found, type) else type(found).__name__
        raise InvalidValueError(
            f"It is a {kind}, and only a Python function can be patched. Name one, such as a method."
        )
    # A decorator without functools.wraps keeps the function in its closure.
    return next((each for each in _enclosed(found) if each.__code__.co_name == name), found)


def _wrapped(wrapper: object) -> object | None:
    attribute = next((name for kind, name in _INNER_FUNCTIONS.items() if isinstance(wrapper, kind)), None)
    inner: object = getattr(wrapper, attribute) if attribute else inspect.getattr_static(wrapper, "__wrapped__", None)
    return inner


def _enclosed(outermost: FunctionType) -> Iterator[FunctionType]:
    functions = [outermost]
    for function in functions:
        yield function
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell may be empty.
                if isinstance(inner := cell.cell_contents, FunctionType) and inner not in functions:
                    functions.append(inner)
