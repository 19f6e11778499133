"""Finds the requests that a process's HTTP servers have in hand. It needs no torch, which a front end may lack."""

import re
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from dumpd.agent.session.step_paths import Path, thread_stacks

EVENT_LOOP = re.compile(r"/asyncio/(runners|base_events)\.py:run|/uvloop/__init__\.py:run")

_LISTENING = re.compile(
    r"/(socketserver\.py:serve_forever|asyncio/base_events\.py:_run_once) \S+/selectors\.py:select$"
    r"|/(asyncio/runners|uvloop/__init__)\.py:run$"
)
# Between requests, a connection's thread reads its socket.
_HANDLING = re.compile(
    r":handle_one_request (?!\S+/socket\.py:)|/wsgiref/handlers\.py:run|/grpc/_server\.py:_call_behavior"
)
_A_REQUESTS_TASK = re.compile(
    r"/uvicorn/protocols/http/\w+\.py:run_asgi|/aiohttp/web_protocol\.py:_handle_request|/tornado/web\.py:_execute"
)
_ASKING = re.compile(r"/ipykernel/|/dumpd/controller/")
"""A notebook's cell and the controller's own request may be what asks for this diagnosis."""
_WEBSOCKET = "/tornado/websocket.py:"
"""Its handler lasts as long as the connection does."""
_MAX_LISTED = 16


def requests_in_hand() -> list[tuple[int, str, Path]]:
    """The id, name and stack of each thread or task that works on a request, or keeps an event loop from listening."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    found = [
        (ident, names.get(ident, f"thread {ident}"), stack)
        for ident, stack in thread_stacks().items()
        if _HANDLING.search(calls := in_words(stack)) or (EVENT_LOOP.search(calls) and not is_listening(stack))
    ]
    tasks = ((id(task), task.get_name(), awaiting(task.get_coro())) for task in all_tasks())
    tasks = (each for each in tasks if _WEBSOCKET not in in_words(each[2]))
    # A task's default name has its number, so the oldest come first.
    found += sorted((each for each in tasks if _A_REQUESTS_TASK.search(in_words(each[2]))), key=_by_number)
    return [each for each in found if not _ASKING.search(in_words(each[2]))][:_MAX_LISTED]


def is_listening(stack: Path) -> bool:
    return _LISTENING.search(in_words(stack)) is not None


def awaiting(coroutine: Any) -> Path:
    stack = []
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        stack.append((frame.f_code, frame.f_lasti))
        coroutine = coroutine.cr_await
    return stack


def in_words(stack: Path) -> str:
    return " ".join(f"{code.co_filename.replace(' ', '_')}:{code.co_name}" for code, _ in stack)


def _by_number(task: tuple[int, str, Path]) -> tuple[int, str]:
    return len(task[1]), task[1]


def all_tasks() -> set[Any]:
    """asyncio lists no loops. The frame that runs one holds it, or its first task."""
    if (asyncio := sys.modules.get("asyncio")) is None:
        return set()
    held = [each for frame in _frames_of_event_loops() for each in list(frame.f_locals.values())]
    loops = {each for each in held if issubclass(type(each), asyncio.AbstractEventLoop)}
    loops.update(each.get_loop() for each in held if issubclass(type(each), asyncio.Future))
    return {task for loop in loops for task in asyncio.all_tasks(loop)}


def _frames_of_event_loops() -> Iterator[FrameType]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    frame: FrameType | None
    for frame in frames.values():
        while frame is not None:
            if EVENT_LOOP.search(in_words([(frame.f_code, 0)])):
                yield frame
            frame = frame.f_back
