"""Turns msprobe's calls into the entries that dumpd's agent would have made of them, in the order of execution."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec

from dumpd.store.format.records import OWN_SUFFIX, Entry, ModuleInfo, Operator
from dumpd.store.format.roles import role_by_name
from dumpd.store.readers.msprobe.calls import Dump, DumpedCall
from dumpd.store.readers.msprobe.values import Leaf, is_tensor, leaves, results

Noted = tuple[Entry, dict[str, Any] | None]
"""An entry, and msprobe's description of it if it is a tensor."""


def entries_of(dump: Dump) -> list[Noted]:
    builder = _Builder()
    for call in dump.calls:
        builder.add(call)
    return builder.noted


def modules_of(dump: Dump) -> list[ModuleInfo]:
    """Those that ran, with the shapes of their weights."""
    modules: dict[str, ModuleInfo] = {}
    for call in (each for each in (*dump.calls, *dump.left_out) if each.stage == "forward"):
        if call.module in modules and not call.number:
            # The first call of a module that calls itself returns last, and only its caller is the module's parent.
            modules[call.module].parent = _parent(call)
        elif call.module is not None and call.module not in modules:
            weights = {name: tuple(each["shape"]) for name, each in _weights(call).items() if is_tensor(each)}
            modules[call.module] = ModuleInfo(call.module, call.name, _parent(call), _layer_of(call.module), weights)
    return list({"": ModuleInfo("", ""), **modules}.values()) if modules else []


class _Builder:
    def __init__(self) -> None:
        self.noted: list[Noted] = []
        self._begun: set[DumpedCall] = set()
        self._forward: dict[tuple[str | None, str, int], DumpedCall] = {}
        self._counts = Counter[str]()

    def add(self, call: DumpedCall) -> None:
        if call.stage == "forward":
            self._begin(call)
            self._forward[call.module, call.name, call.number] = call
            self._end(call)
        elif call.stage == "backward":
            self._add_gradients(call)
        else:
            weights = ((_named(call, f"{name}.grad"), noted[0]) for name, noted in (call.values or {}).items())
            self._add(_entry(call, "grad", of="param"), weights)

    def _begin(self, call: DumpedCall) -> None:
        """msprobe lists a call as it returns, and its inputs belong before the first call inside it."""
        if call in self._begun:
            return
        self._begun.add(call)
        if call.caller:
            self._begin(call.caller)
        if call.values is None or (call.module is None and call.is_placed):
            return
        if not call.number:
            self._add(_entry(call, "param"), ((_named(call, name), each) for name, each in _weights(call).items()))
        self._add(_entry(call, "input") if call.module is not None else _operators(call, "input"), _inputs(call))

    def _end(self, call: DumpedCall) -> None:
        if call.module is not None:
            self._add(_entry(call, "output"), _outputs(call))
        elif not call.is_placed:
            self._add(_operators(call, "output"), _outputs(call))
        else:
            # As with the agent's own operators, the module's values stand for their inputs and gradients.
            module = call.caller or DumpedCall("", "", "forward", 0, None)
            stem = _named(module, f"op.{call.name}")
            entry = _entry(module, "op", of="output", parent=module.module, call=self._counts[stem], op=_op(call))
            self._counts[stem] += 1
            found = results(f"{stem}.output", (call.values or {}).get("output", []))
            self._add(entry, (leaf for leaf in found if is_tensor(leaf[1])))

    def _add_gradients(self, call: DumpedCall) -> None:
        forward = self._forward.get((call.module, call.name, call.number), call)
        if call.module is None and forward.is_placed:
            return
        # A backward pass's inputs are the gradients of the results. Its results are those of the inputs by position.
        for key, of, values in (("input", "output", _outputs(forward)), ("output", "input", _inputs(forward))):
            names = [name for name, each in values if is_tensor(each) and each.get("requires_grad")]
            noted = (call.values or {}).get(key, [])
            found = [leaf for leaf in leaves(_named(call, of), noted) if is_tensor(leaf[1])]
            if len(names) == len(found):
                found = [(name, leaf[1]) for name, leaf in zip(names, found, strict=True)]
            is_a_share = of == "input" and call.module is not None
            entry = _entry(forward, "grad", of="manual" if call.module is None else of)
            self._add(entry, ((f"{name}.grad{OWN_SUFFIX * is_a_share}", each) for name, each in found))

    def _add(self, like: Entry, found: Iterable[Leaf]) -> None:
        for name, value in found:
            entry = msgspec.structs.replace(like, name=name, order=len(self.noted))
            if is_tensor(value):
                entry.dtype = value["dtype"].removeprefix("torch.")
                entry.shape = msgspec.convert(value["shape"], tuple[int, ...])
                # The root is not hooked, so the tokens first show at the modules that it calls.
                if entry.kind == "input" and not entry.parent and len(entry.shape) <= 2:
                    is_lookup = entry.module_class == "Embedding" and not self._counts["token_ids"]
                    entry.role = role_by_name(name) or ("token_ids" if is_lookup else None)
                    self._counts[entry.role or ""] += 1
            else:
                entry.value = value
            self.noted.append((entry, value if entry.is_tensor else None))


def _entry(of_call: DumpedCall, kind: str, **fields: Any) -> Entry:
    if of_call.module is None:
        return Entry("", kind, 0, **fields)
    place = of_call.module, of_call.name, _layer_of(of_call.module), _parent(of_call), of_call.number
    return msgspec.structs.replace(Entry("", kind, 0, *place), **fields)


def _operators(call: DumpedCall, of: str) -> Entry:
    return _entry(call, "op", of=of, op=_op(call))


def _op(call: DumpedCall) -> Operator:
    return Operator(call.name, *call.source) if call.source else Operator(call.name)


def _inputs(call: DumpedCall) -> list[Leaf]:
    values = call.values or {}
    given = [*enumerate(values.get("input_args", [])), *values.get("input_kwargs", {}).items()]
    return [leaf for key, value in given for leaf in leaves(_named(call, f"input.{key}"), value)]


def _outputs(call: DumpedCall) -> list[Leaf]:
    noted = (call.values or {}).get("output") if call.stage == "forward" else None
    return list(results(_named(call, "output"), noted)) if noted else []


def _weights(call: DumpedCall) -> dict[str, Any]:
    return dict((call.values or {}).get("parameters", {}))


def _named(call: DumpedCall, rest: str) -> str:
    """An operator outside any known module keeps msprobe's number, by which its users know it."""
    stem = f"{call.name}.{call.number}" if call.module is None else call.module
    return f"{stem}.{rest}" if stem else rest


def _parent(call: DumpedCall) -> str | None:
    return None if not call.module else (call.caller.module if call.caller else "")


def _layer_of(path: str) -> int | None:
    return next((int(part) for part in path.split(".") if part.isdecimal()), None)
