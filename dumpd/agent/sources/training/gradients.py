"""Implements `grads`, with hooks on autograd's own nodes.

They add no node and change no value, so training stays bit-identical.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime import torch_private_autograd as autograd
from dumpd.agent.staging.snapshot import PLAIN_TYPES
from dumpd.store.format.records import OWN_SUFFIX, Entry

Gradients = Sequence[Tensor | None]
Guard = Callable[[Callable[[], None]], None]
"""Runs an action with the step held open, unless it is over. It raises nothing."""


class AwaitedGradient:
    """One gradient that is awaited. Only the graph keeps it alive, and it holds nothing of the graph."""

    def __init__(self, entry: Entry | None, tensor: Tensor) -> None:
        self.entry = entry
        self.slot: int = tensor.output_nr
        self.own: list[Tensor] = []
        """The shares that the module's own nodes have sent. They differ from the total where other modules use the
        input."""
        self.passes = 0
        self.view: _View | None = None
        self.is_of_base = False

    def pick(self, gradients: Gradients) -> Tensor | None:
        if (gradient := gradients[self.slot]) is None or self.view is None:
            return gradient
        if self.view.was_changed != self.is_of_base:
            return None
        return self.view.cut_from(gradient) if self.is_of_base else gradient


class _View:
    """Finds a view's gradient inside its base's.

    That is needed once a change in place has taken the view's own node out of the graph.
    """

    def __init__(self, view: Tensor, base: Tensor) -> None:
        self._version = autograd.version_reader(view)
        self._at_first = self._version()
        self._base = base.shape, base.stride()
        self._place = view.shape, view.stride(), view.storage_offset() - base.storage_offset()

    @property
    def was_changed(self) -> bool:
        return self._version() != self._at_first

    def cut_from(self, gradient: Tensor) -> Tensor:
        with torch_private.unobserved():
            return gradient.new_empty_strided(*self._base).copy_(gradient).as_strided(*self._place)


class BackwardPass:
    """Hooks the gradients that one step wants, and stores them as its backward pass produces them."""

    def __init__(self, guard: Guard, store: Callable[[Entry, Tensor], None], on_end: Callable[[], None]) -> None:
        self.has_begun = False
        self.watched: set[object] = set()
        """The tensors whose gradients the first pass could ask for. A recompute asks for the others."""
        self._guard = guard
        self._store = store
        self._on_end = on_end
        self._key = f"dumpd.{next(_numbers)}"
        self._results: weakref.WeakSet[AwaitedGradient] = weakref.WeakSet()
        self._tasks: set[int] = set()
        self._leaves: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        """The hooks on leaves, by each leaf's id. torch refuses to move or load a weight that something refers to
        weakly."""
        self._handles: list[Any] = []

    @property
    def is_awaited(self) -> bool:
        """Whether a backward pass is running or can still come. None can come once the graph has been freed."""
        return bool(self._tasks) or (not self.has_begun and len(self._results) > 0)

    def watch(self, tensor: Tensor, entry: Entry | None, *, is_result: bool, is_recompute: bool) -> AwaitedGradient:
        """Stores the tensor's gradient under `entry`. With no entry, it only notices when the backward pass runs."""
        watch, base = AwaitedGradient(entry, tensor), autograd.base_of(tensor)
        self._watches_at(tensor, is_recompute).append(watch)
        if is_result:
            self._results.add(watch)
        if base is not None and _is_plain_view(tensor, base):
            twin = AwaitedGradient(entry, base)
            twin.is_of_base = True
            twin.view = watch.view = _View(tensor, base)
            self._watches_at(base, is_recompute).append(twin)
        return watch

    def close(self) -> None:
        """Removes the hooks on leaves, which may live on. Hooks on nodes are freed with the graph."""
        while self._handles:
            self._handles.pop().remove()

    def _watches_at(self, tensor: Tensor, is_recompute: bool) -> list[AwaitedGradient]:
        # `Tensor.register_hook` will not do. After a change in place, it can still attach to the earlier value.
        node = tensor.grad_fn
        known: Any = self._leaves if node is None else node.metadata
        if (arrive := known.get(key := id(tensor) if node is None else self._key)) is None:
            arrive = known[key] = functools.partial(self._arrive, [], is_recompute)
            if node is None:
                hook = torch.utils.hooks.unserializable_hook(lambda gradient: arrive((gradient,)))
                self._handles.append(tensor.register_hook(hook))
            else:
                node.register_prehook(arrive)
        watches: list[AwaitedGradient] = arrive.args[0]
        return watches

    def _arrive(self, watches: list[AwaitedGradient], is_recompute: bool, gradients: Gradients) -> None:
        self._guard(functools.partial(self._take, watches, is_recompute, gradients))

    def _take(self, watches: list[AwaitedGradient], is_recompute: bool, gradients: Gradients) -> None:
        self.has_begun = True
        # A reentrant checkpoint runs a backward pass of its own, which ends long before the real one.
        if not is_recompute and (task := autograd.backward_task()) not in self._tasks:
            self._tasks.add(task)
            autograd.after_backward(functools.partial(self._end, task))
        shares, totals = [], []
        for watch in reversed(watches):
            own, watch.own = watch.own, []
            if (entry := watch.entry) is None or (gradient := watch.pick(gradients)) is None:
                continue
            tags = {**(entry.tags or {}), "backward": watch.passes} if watch.passes else entry.tags
            watch.passes += 1
            totals.append((msgspec.structs.replace(entry, tags=tags), gradient))
            # Adding DTensors could start a collective.
            if own and own[0] is not gradient and (len(own) == 1 or all(type(each) is Tensor for each in own)):
                with torch_private.unobserved():
                    share = functools.reduce(torch.add, own)
                name, alias = entry.name + OWN_SUFFIX, entry.alias and entry.alias + OWN_SUFFIX
                shares.append((msgspec.structs.replace(entry, tags=tags, name=name, alias=alias), share))
        for found in (*shares, *totals):
            self._store(*found)

    def _end(self, task: int) -> None:
        def end() -> None:
            self._tasks.discard(task)
            if not self._tasks:
                self._on_end()

        self._guard(end)


_numbers = itertools.count()

Input = tuple[AwaitedGradient, object]
"""The awaited gradient of a module's input, and where that gradient goes: to a node, or to the leaf itself."""


def follow_own_shares(inputs: list[Input], outputs: list[Tensor], first_node: int) -> None:
    """Hooks the module's own share of each input's gradient.

    The total is a sum over all users of the input, so only the share can show which module is wrong.
    """
    seen = {node for output in outputs if (node := output.grad_fn) is not None}
    waiting = list(seen)
    while waiting:
        node = waiting.pop()
        if not autograd.is_node_made_since(node, first_node):
            continue
        for at, (following, slot) in enumerate(node.next_functions):
            target = getattr(following, "variable", following)
            for watch in (watch for watch, edge in inputs if edge is target and watch.slot == slot):
                node.register_hook(functools.partial(_note_share, watch, at))
            if following is not None and following not in seen:
                seen.add(following)
                waiting.append(following)


def _note_share(watch: AwaitedGradient, at: int, sent: Gradients, received: Gradients) -> None:
    if (share := sent[at]) is not None:
        watch.own.append(share)


def _is_plain_view(view: Tensor, base: Tensor) -> bool:
    if type(view) not in PLAIN_TYPES or base.grad_fn is None or view.dtype != base.dtype:
        return False
    return all(stride or size == 1 for size, stride in zip(view.shape, view.stride(), strict=True))
