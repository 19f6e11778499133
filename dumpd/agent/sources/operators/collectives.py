"""Captures what a rank gives to a collective, and what it gets once the model has waited for it."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
from torch import Tensor

from dumpd.agent.runtime import torch_private_dispatch as dispatch
from dumpd.agent.runtime.flatten import Lost, flatten
from dumpd.agent.session.step import Step
from dumpd.store.format.records import Entry, Group

_STILL_RUNNING = "its collective was still running when the selected module returned. Select the module that waits"
_NOT_COLLECTIVES = ("wait_tensor", "_wrap_tensor_autograd", "check_for_nan", "barrier", "monitored_barrier_")
_ONLY_RECEIVE = ("recv_", "recv_any_source_", "irecv", "broadcast", "broadcast_")
"""These have no input worth keeping, since their buffers hold nothing yet on all ranks but one."""


@dataclass
class StartedCollective:
    """A collective that has been issued, and whose outputs have not been read."""

    entry: Entry
    inputs: list[tuple[Entry, Tensor]]
    buffers: Any
    """The tensors that it will fill. It is None for a functional collective, which returns them."""
    is_blocking: bool
    outputs: list[tuple[Entry, Tensor]] = field(default_factory=list)
    is_done: Callable[[], bool] = bool


@functools.lru_cache(maxsize=4096)
def is_collective(func: Any) -> bool:
    return dispatch.operator_name(func).startswith(("c10d::", "_c10d_functional::"))


class CollectiveReader:
    """Reads each result when the model first uses it. The model has waited by then, so nothing here needs to."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._pending: list[StartedCollective] = []

    @property
    def is_any_pending(self) -> bool:
        return bool(self._pending)

    def begin(self, func: Any, args: Any, kwargs: dict[str, Any], entry: Entry) -> StartedCollective | None:
        namespace, _, name = dispatch.operator_name(func).partition("::")
        if name in _NOT_COLLECTIVES or entry.op is None:
            return None
        given = dispatch.arguments_by_name(func, args, kwargs)
        group, members = dispatch.process_group_of(given)
        # Only two ranks see a send. It is counted apart, or their numbers would no longer match the other ranks'.
        series = ("collective", group, "send" in name or "recv" in name)
        entry.op = msgspec.structs.replace(entry.op, group=Group(group, members, self._step.count_call(series)))
        sent = next((value for key, value in given.items() if key.startswith(("input", "tensor"))), None)
        filled = next((value for key, value in given.items() if key.startswith(("output", "tensor"))), None)
        buffers = () if "send" in name else filled if namespace == "c10d" else None
        inputs = list(_entries(entry, "input", None if name in _ONLY_RECEIVE else sent))
        return StartedCollective(entry, inputs, buffers, is_blocking=given.get("async_op") is False)

    def follow(self, begun: StartedCollective | None, result: Any, is_selected: Callable[[Entry], bool]) -> None:
        if begun is None:
            self._read(lambda each: each.buffers is None and _shares_memory(each, result), after_wait=True)
            return
        found = _entries(begun.entry, "output", result if begun.buffers is None else begun.buffers)
        begun.outputs = [(entry, tensor) for entry, tensor in found if is_selected(entry)]
        if begun.outputs:
            if begun.buffers is not None:
                begun.is_done = dispatch.completion_of(result)
            self._pending.append(begun)

    def before_use(self, func: Any, arguments: Any) -> None:
        is_view = getattr(func, "is_view", False)
        self._read(lambda each: each.is_blocking or (not is_view and _shares_memory(each, arguments)))

    def read_finished(self) -> None:
        self._read(lambda each: each.is_blocking)

    def read_rest(self) -> None:
        self._read(lambda each: each.is_blocking or each.is_done())
        while self._pending:
            begun = self._pending.pop()
            for entry, tensor in begun.outputs:
                if begun.buffers is None:
                    self._step.add_when_waited(entry, tensor)
                else:
                    self._step.add(entry, Lost(_STILL_RUNNING))

    def _read(self, is_ready: Callable[[StartedCollective], bool], *, after_wait: bool = False) -> None:
        """Stores the outputs that are ready.

        A functional collective is ready only after the operator that waits for it.
        """
        ready = [each for each in self._pending if (each.buffers is None) == after_wait and is_ready(each)]
        self._pending = [each for each in self._pending if not any(each is other for other in ready)]
        for entry, tensor in (output for each in ready for output in each.outputs):
            self._step.add(entry, tensor)


def _entries(entry: Entry, side: str, value: Any) -> Iterator[tuple[Entry, Tensor]]:
    while isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    for name, leaf in flatten(f"{entry.name}.{side}", value):
        if isinstance(leaf, Tensor):
            yield entry.of_operator(name, side), leaf


def _shares_memory(begun: StartedCollective, value: Any) -> bool:
    used = {dispatch.storage_address(leaf) for _, leaf in flatten("", value) if isinstance(leaf, Tensor)}
    return any(dispatch.storage_address(tensor) in used for _, tensor in begun.outputs)
