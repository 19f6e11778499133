"""Tells a thread that waits for its next request from one that has work in hand.

A server's loop first receives and then runs the model. So a receive is idle if it comes before the call that led to
the last step, in the function that holds both. One that comes after that call still belongs to the step.
"""

import re
import sys
import threading
from collections.abc import Iterator
from typing import Any, Literal

from dumpd.agent.runtime.bytecode import is_entering_a_block, line_at, loops_around, names_on_line
from dumpd.agent.session.step_paths import Path, StepPaths, kind_of, path_of

Role = Literal["idle", "working"]

_LISTENING = re.compile(
    r"/(socketserver\.py:serve_forever|asyncio/base_events\.py:_run_once) \S+/selectors\.py:select$"
)
_IN_A_NATIVE_LOOP = re.compile(r"/(asyncio/runners|uvloop/__init__)\.py:run$")
_RECEIVING_FUNCTION = re.compile(
    r"/queues?\.py:get\b|/multiprocessing/connection\.py:(recv|poll|wait)|/ssl\.py:recv|:dequeue\b"
    r"|/concurrent/futures/thread\.py:_worker$|:serve_forever$"
)
_AWAITING_A_REPLY = re.compile(r"/(http/client\.py:getresponse|subprocess\.py:)|/(httpcore|urllib3)/")
_EVENT_LOOP = re.compile(r"/asyncio/(runners|base_events)\.py:run|/uvloop/__init__\.py:run")
_NATIVE_RECEIVE = re.compile(r"recv\w*|select|poll|zmq_poll|readline|stdin|input")
_QUEUE = re.compile(r"q|\w*queue|inbox|requests|jobs", re.IGNORECASE)
_HOLDING_CALLS = {"synchronize", "_cuda_synchronize", "cpu", "item", "tolist", "acquire"}
_DEVICE_CALLS = (_HOLDING_CALLS - {"acquire"}) | {"copy_", "to", "cuda"}
_LIBRARY = re.compile(r"/python3\.\d+/|/(site|dist)-packages/")


def read_roles(paths: StepPaths, engine_is_idle: bool | None) -> dict[int, Role]:
    """By thread: those that run steps, and any other that waits for a device or a lock."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # Its own frame would refer to the others in a cycle.
    stacks = {ident: path_of(frame) for ident, frame in frames.items()}
    del frames
    roles: dict[int, Role] = {ident: "working" for ident, stack in stacks.items() if _is_held_up(stack)}
    for ident, step in _serving_threads(paths).items():
        if ident in stacks:
            is_idle = _awaits_a_request(stacks[ident], step) if engine_is_idle is None else engine_is_idle
            roles[ident] = "idle" if is_idle else "working"
    return roles


def unfinished_tasks(paths: StepPaths) -> Iterator[tuple[Any, Path]]:
    """asyncio's tasks that have run a step and still wait for something on their way back, each with its stack."""
    for reference, step in paths.by_task.items():
        if (task := reference()) is not None and (stack := _awaiting(task.get_coro())):
            start = next((at for at, (code, _) in enumerate(step) if code is stack[0][0]), None)
            if start is not None and not (_has_come_round(stack, step[start:]) or _receives(stack)):
                yield task, stack


def _serving_threads(paths: StepPaths) -> dict[int, Path | None]:
    by_kind, main = paths.by_kind, threading.main_thread()
    steps = {thread: by_kind[kind] for thread in threading.enumerate() if (kind := kind_of(thread)) in by_kind}
    if main in steps and next(reversed(by_kind)) != kind_of(main):  # It only warmed the model up.
        del steps[main]
    found: dict[int, Path | None] = {thread.ident or 0: step for thread, step in steps.items()}
    return found or {main.ident or 0: None}


def _awaits_a_request(stack: Path, step: Path | None) -> bool:
    calls = _in_words(stack)
    if step is not None and _runs_a_loop_for_the_step(stack, step):
        return False
    if _LISTENING.search(calls) or _IN_A_NATIVE_LOOP.search(calls) or names_on_line(*stack[-1]) & {"accept", "_accept"}:
        return True
    # A trainer's next batch is due at once, and so is another service's answer to the thread that runs steps.
    if "/torch/utils/data/" in calls or (step is not None and _AWAITING_A_REPLY.search(calls)):
        return False
    return _receives(stack) if step is None else _has_come_round(stack, step) and _receives(stack[_fork(stack, step) :])


def _runs_a_loop_for_the_step(stack: Path, step: Path) -> bool:
    """As in `asyncio.run(send(model(x)))`, inside the serving loop. After a warm-up, an event loop is the server."""
    at = _fork(stack, step)
    if _EVENT_LOOP.search(_in_words(stack[: at + 1])) or not _EVENT_LOOP.search(_in_words(stack[at + 1 :])):
        return False
    (code, now), (same_code, then) = stack[at], step[at]
    if code is not same_code or now < then:
        return False
    outer = (each for each in stack[:at] if not _LIBRARY.search(each[0].co_filename))
    return bool(loops_around(code, now) & loops_around(code, then)) or any(loops_around(*each) for each in outer)


def _receives(stack: Path) -> bool:
    if _RECEIVING_FUNCTION.search(_in_words(stack[1:] or stack)):
        return True
    if (names := names_on_line(*stack[-1])) & _DEVICE_CALLS:  # As in `batch.input.cpu()`.
        return False
    is_a_queues = "get" in names and any(map(_QUEUE.fullmatch, names_on_line(*stack[-1], with_variables=True)))
    return is_a_queues or any(map(_NATIVE_RECEIVE.fullmatch, names))


def _fork(stack: Path, step: Path) -> int:
    """The innermost frame that the two share."""
    for at in range(min(len(stack), len(step)) - 1):
        if line_at(*stack[at]) != line_at(*step[at]) or stack[at + 1][0] is not step[at + 1][0]:
            return at
    return min(len(stack), len(step)) - 1


def _has_come_round(stack: Path, step: Path) -> bool:
    at = _fork(stack, step)
    (code, now), (same_code, then) = stack[at], step[at]
    if code is not same_code or (line_at(code, now), now) < (line_at(code, then), then):
        return True
    # After a warm-up it goes on into a loop of its own. The loops inside a library's receive are no such thing.
    inner = (each for each in stack[at + 1 :] if not _LIBRARY.search(each[0].co_filename))
    return bool(loops_around(code, now) - loops_around(code, then)) or any(loops_around(*each) for each in inner)


def _is_held_up(stack: Path) -> bool:
    """Engines wait for a step's result on another thread, while the one that ran it looks for more work."""
    if stack[-1][0].co_filename == threading.__file__ or _receives(stack):
        return False
    return bool(names_on_line(*stack[-1]) & _HOLDING_CALLS) or is_entering_a_block(*stack[-1])


def _awaiting(coroutine: Any) -> Path:
    stack = []
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        stack.append((frame.f_code, frame.f_lasti))
        coroutine = coroutine.cr_await
    return stack


def _in_words(stack: Path) -> str:
    return " ".join(f"{code.co_filename.replace(' ', '_')}:{code.co_name}" for code, _ in stack)
