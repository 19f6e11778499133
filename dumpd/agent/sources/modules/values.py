"""Turns one module's arguments and results into entries. It runs on the serving thread, and raises nothing into it."""

import threading
from typing import Any

import msgspec
from torch import Tensor

from dumpd.agent.planning.selection import role_of
from dumpd.agent.runtime.flatten import Opaque, flatten
from dumpd.agent.runtime.sites import Site
from dumpd.agent.runtime.tags import current_tags
from dumpd.agent.runtime.torch_private import without_overrides
from dumpd.agent.session.capture import RankCapture
from dumpd.agent.session.passes import CallContext
from dumpd.agent.session.step import Step
from dumpd.store.format.records import Entry

_Key = int | str | None
"""An argument's position or keyword, None for the result, or a place in a tuple."""


class OpenCalls(threading.local):
    """The observed modules that this thread is inside of."""

    def __init__(self) -> None:
        self.paths: list[str] = []


class _Template(msgspec.Struct, gc=False):
    """What is the same on every call, for one of a module's arguments, its result, or a member of either."""

    name: str
    kind: str
    alias: str | None
    parameter: object
    """Its keyword, where it has one."""
    is_always_kept: bool
    """Whether it is selected whatever its step and tags. The root's values are not, since they may have a role."""
    members: "dict[_Key, _Template] | None" = None
    """Set once it has held a tuple of tensors."""
    opaque: tuple[type, Opaque] | None = None
    """The last class that it held and that `flatten` does not look into."""


class ModuleValues:
    """Adds the values of one module's calls to their steps.

    This code runs in caches that the model's last matrix product has emptied, so it works out all that it can once.
    """

    def __init__(self, site: Site, capture: RankCapture, open_calls: OpenCalls, *, is_parent_observed: bool) -> None:
        self.site = site
        self.was_called = False
        info = site.info
        self._path, self._class, self._layer_id, self._parent = info.path, info.module_class, info.layer_id, info.parent
        self._is_parent_observed = is_parent_observed
        self._capture = capture
        self._open_calls = open_calls
        self._templates: dict[_Key, _Template] = {}

    def enter(
        self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any], repeated: CallContext | None
    ) -> CallContext:
        """A recompute has the parent and the tags of the call that it repeats, whichever thread it runs on."""
        callers, path, templates = self._open_calls.paths, self._path, self._templates
        if (call := repeated) is None:
            # The caller on the stack is the true parent, unless the filter left the module's own parent unobserved.
            parent = callers[-1] if callers and self._is_parent_observed else self._parent
            call = CallContext(parent, index := step.calls.get(path, 0), current_tags())
            step.calls[path] = index + 1
            self.was_called = True
            if step.first_pass is not None:
                step.first_pass.note(path, call)
        for position, value in enumerate(args):
            self._add(step, call, templates, position, value)
        for keyword in kwargs:
            self._add(step, call, templates, keyword, kwargs[keyword])
        callers.append(path)
        return call

    def leave(self, step: Step, call: CallContext, result: Any) -> None:
        self._open_calls.paths.pop()
        self._add(step, call, self._templates, None, result)

    def add_beside_result(self, step: Step, call: CallContext, key: str, value: Tensor) -> None:
        """Adds a further output of a call that has been left."""
        result = self._templates.get(None) or self._new_template(None, None)
        self._add(step, call, {}, key, value, result)

    def abandon(self, step: Step, call: CallContext, error_name: str) -> None:
        self._open_calls.paths.pop()
        # A checkpoint stops its recompute with an exception, once it has what it needs.
        if self._parent is None and not call.recompute:
            step.note_problem(f"the forward pass raised {error_name}.")

    def _add(
        self,
        step: Step,
        call: CallContext,
        templates: dict[_Key, _Template],
        key: _Key,
        value: Any,
        within: _Template | None = None,
    ) -> None:
        try:
            if (template := templates.get(key)) is None:
                template = templates[key] = self._new_template(key, within)
            if step.rows is not None and value is not None and step.rows.is_bookkeeping(template.parameter):
                value = Opaque(type(value).__name__)
            # Most values are leaves that are always kept. They need neither `flatten` nor the filter.
            held, is_kept = type(value), template.is_always_kept
            if is_kept and ((held is Tensor and not value.is_nested) or value is None or held is bool):
                pass
            elif is_kept and template.opaque and template.opaque[0] is held:
                value = template.opaque[1]
            elif is_kept and held is tuple and within is None and value and type(value[0]) is Tensor:
                members = template.members = template.members or {}
                for place, member in enumerate(value):
                    self._add(step, call, members, place, member, template)
                return
            else:
                with without_overrides():  # It may hold a subclass with its own `__torch_function__`.
                    self._add_leaves(step, call, key, template, value)
                return
            entry = Entry(
                template.name, template.kind, next(step.order), self._path, self._class, self._layer_id,
                call.parent, call.index, call.tags, template.alias,
            )  # fmt: skip
            if call.recompute:
                entry.recompute = call.recompute
            step.add(entry, value)
        except Exception as error:
            kind = within.kind if within else "output" if key is None else "input"
            step.note_failure(f"capturing {self.site.prefix}{kind}", error)

    def _add_leaves(self, step: Step, call: CallContext, key: _Key, template: _Template, value: Any) -> None:
        site, capture = self.site, self._capture
        place = self._path, self._class, self._layer_id, call.parent, call.index, call.tags
        is_root_input = key is not None and self._parent is None and not call.recompute
        for name, leaf in flatten(template.name, value):
            if name == template.name and type(leaf) is Opaque and leaf is not value:
                template.opaque = type(value), leaf
            decision = capture.selector.decide(site, template.kind, name)
            if decision is False and not is_root_input:
                continue
            alias = template.alias and template.alias + name[len(template.name) :]
            entry = Entry(name, template.kind, next(step.order), *place, alias)
            entry.recompute = call.recompute
            if is_root_input:
                is_first = name == template.name and (key == 0 or site.parameters[:1] == (key,))
                entry.role = role_of(alias or name, leaf, is_first_input=is_first)
                step.roles.update(filter(None, [entry.role]))
            entry.selected = capture.selects(entry, step) if decision is None else decision
            if entry.selected or entry.role:
                step.add(entry, leaf)

    def _new_template(self, key: _Key, within: _Template | None) -> _Template:
        site, parameter = self.site, None
        if within is not None:
            kind, name, alias = within.kind, f"{within.name}.{key}", within.alias and f"{within.alias}.{key}"
        else:
            kind = "output" if key is None else "input"
            (name, alias), parameter = site.names_of(key), site.keyword_of(key) or key
        is_kept = self._parent is not None and self._capture.selector.decide(site, kind, name) is True
        return _Template(name, kind, alias, parameter, is_kept)
