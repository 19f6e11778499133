"""Makes torch keep each CUDA graph, and tells dumpd as one is captured and replayed.

The patches stay for the life of the process, since engines keep bound methods of their graphs.
"""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from dumpd.agent.runtime import torch_private_compiler as compiler
from dumpd.agent.runtime.warning_log import describe
from dumpd.agent.session.tracker import trackers_of
from dumpd.agent.sources.cuda_graphs import replay
from dumpd.agent.sources.cuda_graphs.notes import GraphNotes, GraphRecord, records
from dumpd.agent.sources.cuda_graphs.watch import GraphWatch, watches
from dumpd.agent.staging.cuda import driver
from dumpd.core.errors import InvalidValueError

_MADE_TOO_EARLY = "it was made before dumpd was attached. Attach first, or start the program with `dumpd run --graphs`"
_KEPT_BY_OWNER = "its owner asked for keep_graph, and may edit or launch it unseen"
_HANDED_OUT = "its owner has asked for its raw executable, which tapping would replace"
_ALLOCATES = "it allocates memory as it runs or has conditional nodes, so CUDA would not let dumpd restore it"

_kept_for_dumpd: weakref.WeakSet[Any] = weakref.WeakSet()
_kept_for_owner: weakref.WeakSet[Any] = weakref.WeakSet()
_captures: weakref.WeakKeyDictionary[Any, contextlib.ExitStack] = weakref.WeakKeyDictionary()
_harmless_handles: list[object] = []


def install() -> None:
    if not hasattr(torch.cuda.CUDAGraph, "raw_cuda_graph"):
        raise InvalidValueError(f"Tapping CUDA graphs needs torch 2.8 or later, and this is {torch.__version__}.")
    _patch(torch.cuda.CUDAGraph)


def watch(model: nn.Module) -> GraphWatch:
    """From now on, notes the model's values in each graph that is captured."""
    install()
    return watches.get(model) or watches.setdefault(model, GraphWatch(model))


@contextlib.contextmanager
def handles_are_not_kept() -> Iterator[None]:
    """For an engine that is known to use a graph's raw executable only for a moment."""
    _harmless_handles.append(None)
    try:
        yield
    finally:
        _harmless_handles.pop()


@functools.cache
def _patch(graph_class: Any) -> None:
    if torch.cuda.is_initialized():
        records.update({each: GraphRecord() for each in gc.get_objects() if issubclass(type(each), graph_class)})
    new = graph_class.__new__
    # Since torch 2.14, `__new__` notes the flag too.
    graph_class.__new__ = staticmethod(lambda cls, keep_graph=False, *args, **kwargs: new(cls, True, *args, **kwargs))
    for name, around in {
        "__init__": _init,
        "capture_begin": _capture_begin,
        "capture_end": _capture_end,
        "replay": _replay,
        "reset": _reset,
        "raw_cuda_graph_exec": _raw_executable,
        "set_raw_cuda_graph_exec": _raw_executable,
    }.items():
        if (plain := getattr(graph_class, name, None)) is not None:
            setattr(graph_class, name, _wrapped(plain, around))
    compiler.RECORDINGS.add(_around_recording)


def _wrapped(plain: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def method(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(plain, graph, *args, **kwargs)

    return method


def _init(plain: Callable[..., None], graph: Any, keep_graph: bool = False, *args: Any, **kwargs: Any) -> None:
    plain(graph, True, *args, **kwargs)
    (_kept_for_owner if keep_graph else _kept_for_dumpd).add(graph)


def _capture_begin(plain: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
    plain(graph, *args, **kwargs)
    obstacle = None if graph in _kept_for_dumpd else _KEPT_BY_OWNER if graph in _kept_for_owner else _MADE_TOO_EARLY
    record = records[graph] = GraphRecord(obstacle=obstacle)
    stack = _captures[graph] = contextlib.ExitStack()
    with _contained(record):
        for model, each in list(watches.items()):
            if each.is_engines or trackers_of(model):
                stack.enter_context(each.in_graph(record.notes.setdefault(model, GraphNotes())))


def _capture_end(plain: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
    if (stack := _captures.pop(graph, None)) is not None:
        with _contained(records[graph]):
            stack.close()
    plain(graph, *args, **kwargs)
    if graph in _kept_for_dumpd:  # Its owner expects an executable now, and not at the first replay.
        graph.instantiate()
        with _contained(record := records[graph]):
            is_noted = any(notes.values for notes in record.notes.values())
            if is_noted and not driver.can_be_restored(graph.raw_cuda_graph()):
                record.obstacle = _ALLOCATES


def _replay(plain: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
    return replay.replay(graph, functools.partial(plain, graph, *args, **kwargs))


def _reset(plain: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
    records.pop(graph, None)
    plain(graph, *args, **kwargs)


def _raw_executable(plain: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps both asking for the executable and setting one."""
    if (args or kwargs or not _harmless_handles) and (record := records.get(graph)) is not None:
        record.obstacle = record.obstacle or _HANDED_OUT
        replay.untap(graph, record)
        if record.runs_spare and record.spare is not None and not (args or kwargs):
            return record.spare.handle
    return plain(graph, *args, **kwargs)


def _around_recording(record: Callable[..., Any], node: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`mode="reduce-overhead"` records Inductor's bare code, below the call that dumpd follows otherwise."""
    code, *rest = args
    return record(
        node, functools.partial(compiler.GRAPH_RUNS.through, lambda _, inputs: code(inputs), None), *rest, **kwargs
    )


@contextlib.contextmanager
def _contained(record: GraphRecord) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        record.obstacle = f"noting its values failed with {describe(error)}"
