"""Turns module calls and `dump` calls into entries. It runs on the serving thread and raises nothing into it."""

import threading
from collections.abc import Iterable
from typing import Any

import msgspec
from torch import Tensor, nn

from dumpd.agent.flatten import Lost, Opaque, flatten
from dumpd.agent.plain_data import plain_tags, plain_text
from dumpd.agent.selection import Selection, role_of
from dumpd.agent.sites import Site
from dumpd.agent.step import Step, describe
from dumpd.agent.tags import current_tags
from dumpd.agent.window import Window
from dumpd.store.records import Entry

OpenCall = tuple[Site, str | None, int]
"""A module's call that has begun: its site, its parent's path and its number."""


def is_lazy(value: object) -> bool:
    """Whether `dump` calls it to get the value."""
    return callable(value) and not isinstance(value, nn.Module | type)


class _Callers(threading.local):
    def __init__(self) -> None:
        self.paths: list[str] = []


class Observer:
    def __init__(self, selection: Selection, window: Window, hooked_paths: set[str]) -> None:
        self._selection = selection
        self._window = window
        self._hooked_paths = hooked_paths
        self._callers = _Callers()
        self.called: set[str] = set()

    @property
    def is_inside_a_call(self) -> bool:
        return bool(self._callers.paths)

    def enter(self, step: Step, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpenCall:
        callers, parent = self._callers.paths, site.info.parent
        # The caller on the stack is the true parent, unless the filter left the module's own parent unhooked.
        if callers and parent in self._hooked_paths:
            parent = callers[-1]
        index = step.calls[path := site.info.path]
        step.calls[path] = index + 1
        self.called.add(path)
        self._capture(step, site, "input", parent, index, (*enumerate(args), *kwargs.items()))
        callers.append(path)
        return site, parent, index

    def leave(self, step: Step, call: OpenCall, result: Any) -> None:
        site, parent, index = call
        self._callers.paths.pop()
        self._capture(step, site, "output", parent, index, ((None, result),))

    def abandon(self, step: Step, call: OpenCall, error_name: str) -> None:
        self._callers.paths.pop()
        if call[0].info.parent is None:
            step.note_problem(f"the forward pass raised {error_name}.")

    def weights(self, step: Step, sites: list[Site]) -> None:
        try:
            for site in sites:
                info = site.info
                for name, weight in site.own_weights():
                    entry = Entry(
                        site.prefix + name, "param", 0, info.path, info.module_class, info.layer_id, info.parent
                    )
                    if self._selects(entry, step):
                        entry.order = next(step.order)
                        step.add(entry, weight)
        except Exception as error:
            step.note_problem(f"capturing the weights failed with {describe(error)}.")

    def dump(self, step: Step, name: str, value: Any, dims: str | None, own_tags: dict[str, Any]) -> None:
        try:
            self._dump(step, plain_text(str(name)), value, dims, own_tags)
        except Exception as error:
            step.note_problem(f"dumpd.dump failed with {describe(error)}.")

    def _capture(
        self, step: Step, site: Site, kind: str, parent: str | None, call: int, values: Iterable[tuple[Any, Any]]
    ) -> None:
        info, tags = site.info, current_tags()
        is_root_input = kind == "input" and info.parent is None
        try:
            for key, value in values:
                stem = site.prefix + kind if key is None else f"{site.prefix}{kind}.{key}"
                keyword = site.parameters[key] if type(key) is int and key < len(site.parameters) else None
                if step.rows and value is not None and (keyword or key) in step.rows.bookkeeping:
                    value = Opaque(type(value).__name__)
                is_leaf = type(value) is Tensor and not value.is_nested
                for name, leaf in ((stem, value),) if is_leaf else flatten(stem, value):
                    decision = self._selection.decide(site, kind, name)
                    if decision is False and not is_root_input:
                        continue
                    entry = Entry(
                        name, kind, next(step.order), info.path, info.module_class, info.layer_id, parent, call, tags
                    )
                    if keyword:
                        entry.alias = f"{site.prefix}input.{keyword}{name[len(stem) :]}"
                    if is_root_input:
                        is_first = name == stem and (key == 0 or site.parameters[:1] == (key,))
                        entry.role = role_of(entry.alias or name, leaf, is_first_input=is_first)
                        step.roles.update(filter(None, [entry.role]))
                    entry.selected = self._selects(entry, step) if decision is None else decision
                    if entry.selected or entry.role:
                        step.add(entry, leaf)
        except Exception as error:
            step.note_problem(f"capturing {site.prefix}{kind} failed with {describe(error)}.")

    def _dump(self, step: Step, name: str, value: Any, dims: str | None, own_tags: dict[str, Any]) -> None:
        tags = {**(current_tags() or {}), **plain_tags(own_tags)}
        layer_id = tags.pop("layer_id") if type(tags.get("layer_id")) is int else None
        series = (name, layer_id, msgspec.json.encode(tags, order="sorted"))
        callers = self._callers.paths
        entry = Entry(name, "manual", 0, layer_id=layer_id, parent=callers[-1] if callers else None, tags=tags or None)
        entry.call, entry.dims = step.calls[series], None if dims is None else plain_text(str(dims))
        step.calls[series] += 1
        entry.selected = self._selects(entry, step)
        if not (entry.selected or role_of(name, [])):
            return
        try:
            leaves = list(flatten(name, value() if is_lazy(value) else value))
        except Exception as error:
            leaves = [(name, Lost(f"computing it raised {describe(error)}"))]
        for leaf_name, leaf in leaves:
            role = role_of(leaf_name, leaf)
            step.add(msgspec.structs.replace(entry, name=leaf_name, order=next(step.order), role=role), leaf)

    def _selects(self, entry: Entry, step: Step) -> bool:
        return self._selection.selects(entry, self._window.index(step.counter))
