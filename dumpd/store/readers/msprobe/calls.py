"""The calls that one rank made in one step, from msprobe's `dump.json`, `construct.json` and `stack.json`."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dumpd.core.errors import UnreadableError
from dumpd.store.format.files import damaged

DUMP_FILE = "dump.json"

_MODULE = re.compile(r"Module\.(.+)\.([^.]+)\.(forward|backward|parameters_grad)(?:\.(\d{1,9}))?")
_OPERATOR = re.compile(r"(.+)\.(\d{1,9})\.(forward|backward)")
_FRAME = re.compile(r"File (.+), line (\d{1,9}), in .*?, \n (.*)", re.DOTALL)
_OWN_FRAME = re.compile(r"/(torch|torch_npu|msprobe)/(?!.*-packages/)")
_WRAPPERS = ("CheckpointWrapper", "OffloadWrapper", "OptimizedModule", "DistributedDataParallel")
_WRAPPED = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod")


@dataclass(eq=False)
class DumpedCall:
    """The forward or the backward pass of one call of a module or an operator."""

    module: str | None
    """The module's path, or None for an operator."""
    name: str
    """The module's class, or an operator's name, such as `Functional.linear`."""
    stage: str
    number: int
    values: dict[str, Any] | None
    """None if msprobe's `scope` or `list` left it out."""
    caller: "DumpedCall | None" = None
    is_placed: bool = False
    """Whether its caller is known. That is the root if `caller` is None."""
    source: tuple[str, int, str] | None = None
    """The file, the line and the code that called it."""


@dataclass
class Dump:
    """One `dump.json`."""

    has_tensors: bool
    calls: list[DumpedCall]
    """In the order in which they returned."""
    left_out: list[DumpedCall]


def read_dump(folder: Path) -> Dump:
    path = folder / DUMP_FILE
    content = _read_object(path)
    if not isinstance(data := content.get("data"), dict) or "task" not in content:
        raise UnreadableError(f"{path} is no dump of msprobe's: it lacks `task` and `data`. Give msprobe's dump_path.")
    if (framework := content.get("framework", "pytorch")) != "pytorch":
        raise UnreadableError(f"{path} is a dump of {str(framework)[:40]}, and dumpd reads only those of PyTorch.")
    callers = _read_object(file) if (file := folder / "construct.json").exists() else {}
    calls = {key: _call(key, values, path) for key, values in data.items()}
    left_out = {key: _call(key, None, path) for key in callers if key not in data and _MODULE.fullmatch(key)}
    _place(calls | left_out, callers)
    if any(call.module is None for call in calls.values()) and (file := folder / "stack.json").exists():
        _add_sources(calls, _read_object(file))
    return Dump(
        content["task"] == "tensor",
        [call for call in calls.values() if not _is_a_wrapper(call)],
        [call for call in left_out.values() if call.stage == "forward" and not _is_a_wrapper(call)],
    )


def _read_object(path: Path) -> dict[str, Any]:
    try:
        # msprobe writes NaN and Infinity, which msgspec refuses.
        if not isinstance(content := json.loads(path.read_bytes()), dict):
            raise ValueError("msprobe did not write it")
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(path, error) from None
    return content


def _call(key: str, values: Any, path: Path) -> DumpedCall:
    if isinstance(values, dict | None):
        if found := _MODULE.fullmatch(key):
            return DumpedCall(found[1], found[2], found[3], int(found[4] or 0), values)
        if found := _OPERATOR.fullmatch(key):
            return DumpedCall(None, found[1], found[3], int(found[2]), values)
    raise damaged(path, f"{key[:80]!r} is no call of a module or an operator")


def _place(calls: dict[str, DumpedCall], callers: dict[str, Any]) -> None:
    """Gives each module the path that dumpd's agent would, and each forward call its caller."""
    modules = [call for call in calls.values() if call.module is not None]
    paths = [(call.module or "").split(".") for call in modules]
    # msprobe numbers the models of a list, even a lone one. DDP holds the model as `module`.
    start = int(all(path[0] == "0" and len(path) > 1 for path in paths))
    start += all(path[start] == "module" for path in paths)
    for call, path in zip(modules, paths, strict=True):
        call.module = ".".join(part for part in path[start:] if part not in _WRAPPED)
    later: dict[str, DumpedCall] = {}
    for key, call in reversed(calls.items()):
        if call.stage != "forward":
            continue
        if key in callers:
            # Under Megatron, a caller comes with its microbatch.
            caller = named[0] if isinstance(named := callers[key], list) and named else named
            call.caller, call.is_placed = calls.get(str(caller)), True
        elif call.module is not None:
            # Without `extra_info`, it is the next module to return whose path encloses its own.
            parts = call.module.split(".")
            outer = (".".join(parts[:count]) for count in reversed(range(len(parts))))
            call.caller, call.is_placed = next((later[each] for each in outer if each in later), None), True
        if call.module is not None:
            later[call.module] = call
    for call in calls.values():
        if call.caller and _is_a_wrapper(call.caller):
            call.caller = call.caller.caller
        if call.caller and call.caller.stage != "forward":
            call.caller = None


def _is_a_wrapper(call: DumpedCall) -> bool:
    return call.module is not None and call.name in _WRAPPERS


def _add_sources(calls: dict[str, DumpedCall], stacks: dict[str, Any]) -> None:
    for key, value in stacks.items():
        # Calls with one stack share an item, except in early releases.
        match value:
            case [list(names), list(frames)]:
                pass
            case list(frames):
                names = [key]
            case _:
                continue
        parsed = filter(None, (_FRAME.fullmatch(str(frame)) for frame in frames))
        if frame := next((each for each in parsed if not _OWN_FRAME.search(each[1])), None):
            for call in filter(None, (calls.get(str(name)) for name in names)):
                call.source = frame[1], int(frame[2]), frame[3]
