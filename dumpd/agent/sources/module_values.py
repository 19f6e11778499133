"""Turns module calls and `dump` calls into entries. It runs on the serving thread and raises nothing into it."""

import threading
from collections.abc import Iterable
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from dumpd.agent.planning.plan import Plan
from dumpd.agent.planning.selection import role_of
from dumpd.agent.planning.window import Window
from dumpd.agent.runtime import torch_private_autograd as autograd
from dumpd.agent.runtime.flatten import Lost, Opaque, flatten
from dumpd.agent.runtime.plain_data import plain_tags, plain_text
from dumpd.agent.runtime.sites import Site
from dumpd.agent.runtime.tags import current_tags
from dumpd.agent.session.passes import Occasion
from dumpd.agent.session.step import Step, describe
from dumpd.store.format.records import Entry

OpenCall = tuple[Site, Occasion]
"""A module's call that has begun."""


def is_lazy(value: object) -> bool:
    """Whether `dump` calls it to get the value."""
    return callable(value) and not isinstance(value, nn.Module | type)


class _Slot(msgspec.Struct, gc=False):
    """What is the same on every call, for one of a module's arguments, its result, or a member of either."""

    name: str
    kind: str
    module: str
    module_class: str
    layer_id: int | None
    alias: str | None
    parameter: object
    """Its keyword, where it has one."""
    is_always_kept: bool
    """Selected whatever its step and tags, and not the root's, whose inputs may have a role."""
    members: "dict[object, _Slot] | None" = None
    """Where it has held a tuple of tensors."""
    opaque: tuple[type, Opaque] | None = None
    """The last class that it held and that `flatten` does not look into."""


class _Callers(threading.local):
    def __init__(self) -> None:
        self.paths: list[str] = []


class Observer:
    def __init__(self, plan: Plan, window: Window) -> None:
        self._selection = plan.selection
        self._window = window
        self._callers = _Callers()
        self._slots: dict[str, dict[object, _Slot]] = {"": {}, **{site.info.path: {} for site in plan.hooked}}
        """By the path of each hooked module."""
        self.called: set[str] = set()

    @property
    def is_inside_a_call(self) -> bool:
        return bool(self._callers.paths)

    def enter(
        self, step: Step, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any], repeated: Occasion | None = None
    ) -> OpenCall:
        """A recompute has the parent and the tags of the call that it repeats, whichever thread it runs on."""
        callers, path = self._callers.paths, site.info.path
        if (call := repeated) is None:
            parent = site.info.parent
            # The caller on the stack is the true parent, unless the filter left the module's own parent unhooked.
            if callers and parent in self._slots:
                parent = callers[-1]
            call = Occasion(parent, step.calls.get(path, 0), current_tags())
            step.calls[path] = call.index + 1
            self.called.add(path)
            if step.first_pass is not None:
                step.first_pass.note(path, call)
        slots = self._slots[path]
        if args:
            self._capture(step, site, call, slots, enumerate(args))
        if kwargs:
            self._capture(step, site, call, slots, kwargs.items())
        callers.append(path)
        return site, call

    def leave(self, step: Step, call: OpenCall, result: Any) -> None:
        self._callers.paths.pop()
        site, occasion = call
        self._capture(step, site, occasion, self._slots[site.info.path], ((None, result),))

    def abandon(self, step: Step, call: OpenCall, error_name: str) -> None:
        self._callers.paths.pop()
        # A checkpoint stops its recompute with an exception, once it has what it needs.
        if call[0].info.parent is None and not call[1].recompute:
            step.note_problem(f"the forward pass raised {error_name}.")

    def dump(self, step: Step, name: str, value: Any, dims: str | None, own_tags: dict[str, Any]) -> None:
        try:
            self._dump(step, plain_text(str(name)), value, dims, own_tags)
        except Exception as error:
            step.note_problem(f"dumpd.dump failed with {describe(error)}.")

    def _capture(
        self,
        step: Step,
        site: Site,
        call: Occasion,
        slots: dict[object, _Slot],
        values: Iterable[tuple[int | str | None, Any]],
        within: _Slot | None = None,
    ) -> None:
        """Each value's key is an argument's position or keyword, None for the result, or a place in a tuple."""
        for key, value in values:
            try:
                slot = slots.get(key) or slots.setdefault(key, self._new_slot(site, key, within))
                if step.rows and value is not None and step.rows.is_bookkeeping(slot.parameter):
                    value = Opaque(type(value).__name__)
                # Most values take a short way. It runs in caches that the model has just emptied, so each call counts.
                held, is_kept = type(value), slot.is_always_kept
                if is_kept and ((held is Tensor and not value.is_nested) or value is None or held is bool):
                    pass
                elif is_kept and slot.opaque and slot.opaque[0] is held:
                    value = slot.opaque[1]
                elif is_kept and held is tuple and within is None and value and type(value[0]) is Tensor:
                    members = slot.members = slot.members or {}
                    self._capture(step, site, call, members, enumerate(value), slot)
                    continue
                else:
                    self._capture_leaves(step, site, call, key, slot, value)
                    continue
                entry = Entry(
                    slot.name, slot.kind, next(step.order), slot.module, slot.module_class, slot.layer_id,
                    call.parent, call.index, call.tags, slot.alias,
                )  # fmt: skip
                entry.recompute = call.recompute
                step.add(entry, value)
            except Exception as error:
                kind = within.kind if within else "output" if key is None else "input"
                step.note_problem(f"capturing {site.prefix}{kind} failed with {describe(error)}.")

    def _capture_leaves(self, step: Step, site: Site, call: Occasion, key: object, slot: _Slot, value: Any) -> None:
        place = slot.module, slot.module_class, slot.layer_id, call.parent, call.index, call.tags
        is_root_input = key is not None and site.info.parent is None and not call.recompute
        for name, leaf in flatten(slot.name, value):
            if name == slot.name and type(leaf) is Opaque and leaf is not value:
                slot.opaque = type(value), leaf
            decision = self._selection.decide(site, slot.kind, name)
            if decision is False and not is_root_input:
                continue
            alias = slot.alias and slot.alias + name[len(slot.name) :]
            entry = Entry(name, slot.kind, next(step.order), *place, alias)
            entry.recompute = call.recompute
            if is_root_input:
                is_first = name == slot.name and (key == 0 or site.parameters[:1] == (key,))
                entry.role = role_of(alias or name, leaf, is_first_input=is_first)
                step.roles.update(filter(None, [entry.role]))
            entry.selected = self.selects(entry, step) if decision is None else decision
            if entry.selected or entry.role:
                step.add(entry, leaf)

    def _new_slot(self, site: Site, key: int | str | None, within: _Slot | None) -> _Slot:
        info, parameter = site.info, None
        if within is not None:
            kind, name, alias = within.kind, f"{within.name}.{key}", within.alias and f"{within.alias}.{key}"
        else:
            kind = "output" if key is None else "input"
            name = site.prefix + kind if key is None else f"{site.prefix}{kind}.{key}"
            keyword = site.parameters[key] if type(key) is int and key < len(site.parameters) else None
            alias, parameter = f"{site.prefix}input.{keyword}" if keyword else None, keyword or key
        is_kept = info.parent is not None and self._selection.decide(site, kind, name) is True
        return _Slot(name, kind, info.path, info.module_class, info.layer_id, alias, parameter, is_kept)

    def _dump(self, step: Step, name: str, value: Any, dims: str | None, own_tags: dict[str, Any]) -> None:
        call = self._occasion_of_dump(step, name, plain_tags(own_tags))
        tags = dict(call.tags or {})
        layer_id = tags.pop("layer_id") if type(tags.get("layer_id")) is int else None
        entry = Entry(name, "manual", 0, None, None, layer_id, call.parent, call.index, tags or None)
        entry.recompute, entry.dims = call.recompute, None if dims is None else plain_text(str(dims))
        entry.selected = self.selects(entry, step)
        if not (entry.selected or role_of(name, []) or self._follows(step, entry)):
            return
        try:
            leaves = list(flatten(name, value() if is_lazy(value) else value))
        except Exception as error:
            leaves = [(name, Lost(f"computing it raised {describe(error)}"))]
        for leaf_name, leaf in leaves:
            role = None if call.recompute else role_of(leaf_name, leaf)
            self._add_dumped(step, msgspec.structs.replace(entry, name=leaf_name, role=role), call, leaf)

    def _occasion_of_dump(self, step: Step, name: str, own: dict[str, Any]) -> Occasion:
        callers, first_pass, is_in_backward = self._callers.paths, step.first_pass, autograd.backward_task() >= 0
        # A custom backward function, which may dump too, runs with autograd off.
        is_recompute = is_in_backward and (callers or torch.is_grad_enabled())
        if first_pass and is_recompute and (call := first_pass.repeat((name, repr(own)))):
            return call
        tags = {**(current_tags() or {}), **own}
        series = (name, msgspec.json.encode(tags, order="sorted"))
        call = Occasion(callers[-1] if callers else None, step.calls[series], tags)
        step.calls[series] += 1
        if first_pass and not is_in_backward:
            first_pass.note((name, repr(own)), call)
        return call

    def _follows(self, step: Step, dumped: Entry) -> bool:
        """Whether a dump that is not selected itself is needed all the same."""
        return False

    def _add_dumped(self, step: Step, entry: Entry, call: Occasion, leaf: Any) -> None:
        if entry.selected or entry.role:
            entry.order = next(step.order)
            step.add(entry, leaf)

    def selects(self, entry: Entry, step: Step) -> bool:
        return self._selection.selects(entry, self._window.index(step.counter))
