"""Makes a model go on from the captured value at every module, while `record` sees what it computed itself."""

import contextlib
import copy
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from dumpd.agent.runtime.flatten import flatten
from dumpd.agent.runtime.interception import Call, CallInterception
from dumpd.agent.runtime.sites import Site
from dumpd.agent.runtime.torch_private import unobserved, version_of
from dumpd.store.format.records import Entry

Lookup = Callable[[Entry, Tensor], Tensor | None]


class TeacherForcing:
    """Replaces each module's inputs and outputs with captured ones, so that no module inherits an error."""

    def __init__(self, sites: list[Site]) -> None:
        self._sites = sites[1:]
        self._calls: Counter[str] = Counter()
        self._lookup: Lookup | None = None
        self._copies: list[tuple[Tensor, Tensor, int | None]] = []

    @contextlib.contextmanager
    def during_a_pass(self, lookup: Lookup) -> Iterator[None]:
        """Forces one forward pass. Enter it inside `record`, which has to see each value before it is replaced."""
        self._lookup, self._calls = lookup, Counter()
        with contextlib.ExitStack() as hooks:
            for site in self._sites:
                before = functools.partial(self._force_inputs, site)
                hooks.callback(site.module.register_forward_pre_hook(before, with_kwargs=True, prepend=True).remove)
                hooks.callback(CallInterception(site.module, functools.partial(self._force_output, site)).remove)
            yield
        self._lookup = None

    def _force_inputs(
        self, site: Site, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        call, names = self._calls[site.info.path] - 1, dict(enumerate(site.parameters))
        forced = [self._forced(site, "input", f".{at}", value, call, names.get(at)) for at, value in enumerate(args)]
        return tuple(forced), {
            key: self._forced(site, "input", f".{key}", value, call) for key, value in kwargs.items()
        }

    def _force_output(self, site: Site, run: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self._calls[site.info.path]
        self._calls[site.info.path] += 1
        outer, self._copies = self._copies, []
        result = self._forced(site, "output", "", run(*args, **kwargs), call)
        # The caller expects an in-place module to have changed the original input, and the module changed the captured
        # one.
        for original, given, version in self._copies:
            if version_of(given) != version:
                original.copy_(given)
        self._copies = outer
        return result

    def _forced(self, site: Site, kind: str, key: str, value: Any, call: int, keyword: str | None = None) -> Any:
        assert self._lookup is not None
        stem, replacements = f"{site.prefix}{kind}{key}", {}
        for name, leaf in flatten(stem, value):
            if isinstance(leaf, Tensor):
                entry = Entry(name, kind, 0, site.info.path, site.info.module_class, call=call)
                entry.alias = f"{site.prefix}input.{keyword}{name.removeprefix(stem)}" if keyword else None
                with unobserved():  # These operators are not the model's.
                    captured = self._lookup(entry, leaf)
                if captured is not None:
                    replacements[id(leaf)] = captured
                    if kind == "input":
                        self._copies.append((leaf, captured, version_of(captured)))
        return _with(value, replacements) if replacements else value


def _with(value: Any, replacements: dict[int, Tensor]) -> Any:
    """Copies `value` with its tensors replaced.

    The original may be a weight or the caller's residual, and must not change.
    """
    if isinstance(value, Tensor):
        return replacements.get(id(value), value)
    if isinstance(value, list | tuple):
        members = [_with(member, replacements) for member in value]
        return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
    if isinstance(value, Mapping):
        changed: Any = copy.copy(value)
        for key, member in value.items():
            changed[key] = _with(member, replacements)
        return changed
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(changed, field.name, _with(getattr(value, field.name, None), replacements))
        return changed
    return value
