"""The Python stacks of this process. No source file is read, since a hung disk may be the very fault."""

import dis
import itertools
import sys
import threading
import traceback
from types import FrameType

from dumpd.agent import torch_distributed
from dumpd.agent.plain_data import plain_text
from dumpd.protocol.topics import Call, Frame, Thread

_MAX_FRAMES = 256
_OTHER_WAITS = ("store", "fut")
"""A store and a future also have a `wait` that is not written in Python."""


def read_threads() -> list[Thread]:
    """The main thread first, and without the one that asks."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    # Its own frame would refer to the others in a cycle, and keep the model's tensors until the collector runs.
    frames = {ident: frame for ident, frame in sys._current_frames().items() if ident != threading.get_ident()}
    return [
        Thread(id=ident, name=plain_text(names.get(ident, f"thread {ident}")), frames=_walk(frame), call=_call(frame))
        for ident, frame in sorted(frames.items(), key=lambda item: item[0] != threading.main_thread().ident)
    ]


def _walk(innermost: FrameType) -> list[Frame]:
    return [
        Frame(file=plain_text(frame.f_code.co_filename), line=line or 0, function=plain_text(frame.f_code.co_name))
        for frame, line in itertools.islice(traceback.walk_stack(innermost), _MAX_FRAMES)
    ][::-1]


def _call(frame: FrameType) -> Call | None:
    return torch_distributed.call_in(frame) or (Call(op="wait") if _calls_native_wait(frame) else None)


def _calls_native_wait(frame: FrameType) -> bool:
    """As `work.wait()` does. One that is written in Python, such as an Event's, would have a frame of its own."""
    code, line = frame.f_code, frame.f_lineno
    if "wait" not in code.co_names or frame.f_globals is vars(threading):
        return False
    offsets = {offset for start, end, number in code.co_lines() if number == line for offset in range(start, end)}
    names = {str(each.argval) for each in dis.get_instructions(code) if each.offset in offsets}
    return "wait" in names and not any(word in name.lower() for name in names for word in _OTHER_WAITS)
