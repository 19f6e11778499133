"""The Python stacks of this process. No source file is read, since a hung disk may be the very fault."""

import sys
import threading
from types import FrameType

from dumpd.agent.control.probes import front_ends
from dumpd.agent.control.probes.idleness import ended_loop, read_roles, unfinished_tasks
from dumpd.agent.runtime import torch_distributed
from dumpd.agent.runtime.bytecode import line_at, names_on_line
from dumpd.agent.runtime.plain_data import plain_text
from dumpd.agent.session.step_paths import Path, StepPaths, path_of
from dumpd.protocol.topics import BlockingCall, FrontEnd, StackFrame, Thread

_MAX_FRAMES = 256
_OTHER_WAITS = ("store", "fut")
"""A store and a future also have a `wait` that is not written in Python."""


def read_threads() -> list[Thread]:
    """The main thread first, and without the one that asks."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    # Its own frame would refer to the others in a cycle, and keep the model's tensors until the collector runs.
    frames = {ident: frame for ident, frame in sys._current_frames().items() if ident != threading.get_ident()}
    return [
        Thread(
            id=ident,
            name=plain_text(names.get(ident, f"thread {ident}")),
            frames=_frames(path_of(frame)),
            call=_call(frame),
        )
        for ident, frame in sorted(frames.items(), key=lambda item: item[0] != threading.main_thread().ident)
    ]


def read_threads_with_roles(paths: StepPaths, engine_is_idle: bool | None) -> list[Thread]:
    """A task that still has a step's work in hand is listed as a thread, and so is a serving loop that has ended."""
    roles = read_roles(paths, engine_is_idle)
    threads = [thread.model_copy(update={"role": roles.get(thread.id)}) for thread in read_threads()]
    tasks = (
        Thread(id=id(task), name=plain_text(task.get_name()), frames=_frames(stack), role="working")
        for task, stack in unfinished_tasks(paths)
    )
    if (step := ended_loop(paths)) is not None:
        threads.append(Thread(id=0, name="", frames=_frames(step), role="working", has_ended=True))
    return [*threads, *tasks]


def read_front_ends(judged: list[Thread]) -> list[FrontEnd]:
    """This process is one too, with those of its threads that have no role yet."""
    own, known = FrontEnd.model_validate(front_ends.describe_own()), {each.id for each in judged if each.role}
    own = own.model_copy(update={"threads": [thread for thread in own.threads if thread.id not in known]})
    return [own, *map(FrontEnd.model_validate, front_ends.ask_others())]


def _frames(path: Path) -> list[StackFrame]:
    return [
        StackFrame(file=plain_text(code.co_filename), line=line_at(code, offset), function=plain_text(code.co_name))
        for code, offset in path[-_MAX_FRAMES:]
    ]


def _call(frame: FrameType) -> BlockingCall | None:
    return torch_distributed.call_in(frame) or (BlockingCall(op="wait") if _calls_native_wait(frame) else None)


def _calls_native_wait(frame: FrameType) -> bool:
    """As `work.wait()` does. One that is written in Python, such as an Event's, would have a frame of its own."""
    if "wait" not in frame.f_code.co_names or frame.f_globals is vars(threading):
        return False
    names = names_on_line(frame.f_code, frame.f_lasti, with_variables=True)
    return "wait" in names and not any(word in name.lower() for name in names for word in _OTHER_WAITS)
