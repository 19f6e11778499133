"""Tells a thread that waits for its next request from one that has work in hand.

A server's loop first receives and then runs the model. So a receive is idle if it comes before the call that led to
the last step, in the function that holds both, and if nothing earlier in the loop has brought a request already.
"""

import inspect
import re
import threading
from collections.abc import Iterator
from types import CodeType
from typing import Any, Literal

from dumpd.agent.control.probes.event_loops import EVENT_LOOP, all_tasks, awaiting, in_words, is_listening
from dumpd.agent.control.probes.hand_offs import LIBRARY, MACHINERY, handed_over, way_from
from dumpd.agent.runtime.bytecode import (
    is_entering_a_block,
    is_over_a_range,
    is_result_used_from,
    keeps_a_result,
    line_at,
    lines_leading_to,
    loops_around,
    names_on_line,
)
from dumpd.agent.session.step_paths import Path, StepPaths, kind_of, thread_stacks

Role = Literal["idle", "working"]

_RECEIVING_FUNCTION = re.compile(
    r"/queues?\.py:get\b|/multiprocessing/connection\.py:(recv|poll|wait)|/ssl\.py:recv|:dequeue\b"
    r"|/concurrent/futures/thread\.py:_worker$|:serve_forever$"
)
_AWAITING_A_REPLY = re.compile(r"/(http/client\.py:getresponse|subprocess\.py:)|/(httpcore|urllib3)/")
_NATIVE_RECEIVE = re.compile(r"recv\w*|select|poll|zmq_poll|readline|stdin|input")
_QUEUE = re.compile(r"q|\w*queue|inbox|requests|jobs", re.IGNORECASE)
_HOLDING_CALLS = {"synchronize", "_cuda_synchronize", "cpu", "item", "tolist", "acquire"}
_DEVICE_CALLS = (_HOLDING_CALLS - {"acquire"}) | {"copy_", "to", "cuda"}
_FOR_ONE_REQUEST = re.compile(
    r"/socketserver\.py:finish_request|/(anyio|uvicorn/protocols|starlette|aiohttp|tornado|grpc)/"
)
_TAKING = re.compile(r"_?(get|recv|receive|dequeue|take|fetch|pop|wait|next|read)(_\w+)?")
_BRINGING_A_REQUEST = re.compile(
    r"recv(_(json|pyobj|multipart|string|bytes))?|_?(get|recv|receive|take|fetch|next|read|wait_for)_(request|job)s?"
)
_BRINGING_NOTHING = {"range", "count", "time", "monotonic", "perf_counter", "now", "len", "min", "max", "list", "dict"}


def read_roles(paths: StepPaths, engine_is_idle: bool | None) -> dict[int, Role]:
    """By thread: those that run steps or hand them over, and any other that waits for a device or a lock."""
    stacks = thread_stacks()
    roles: dict[int, Role] = {ident: "working" for ident, stack in stacks.items() if _is_held_up(stack)}
    work = _handed_work(paths)
    handing = {ident: way for ident, stack in stacks.items() if work and (way := way_from(stack, work))}
    for ident, step in {**handing, **_serving_threads(paths)}.items():
        if ident in stacks:
            is_idle = _awaits_a_request(stacks[ident], step) if engine_is_idle is None else engine_is_idle
            roles[ident] = "idle" if is_idle else "working"
    return roles


def unfinished_tasks(paths: StepPaths) -> Iterator[tuple[Any, Path]]:
    """asyncio's tasks that have run or handed over a step and still wait on their way back, each with its stack."""
    work = _handed_work(paths)
    handing = {task: way_from(awaiting(task.get_coro()), work) for task in all_tasks()} if work else {}
    for task, step in {**handing, **{reference(): step for reference, step in paths.by_task.items()}}.items():
        if task is not None and step and (stack := awaiting(task.get_coro())):
            start = next((at for at, (code, _) in enumerate(step) if code is stack[0][0]), None)
            if start is not None and (
                _has_taken_work(stack, step[start:]) or not (_has_come_round(stack, step[start:]) or _receives(stack))
            ):
                yield task, stack


def ended_loop(paths: StepPaths) -> Path | None:
    """The way to the last step, if the loop that ran it is gone. A thread or a task for one request may end."""
    if not (by_kind := paths.by_kind):
        return None
    kind, step = next(reversed(by_kind.items()))
    if not (loops := _serving_loops(step)) or _FOR_ONE_REQUEST.search(in_words(step)):
        return None
    if any(code.co_flags & inspect.CO_COROUTINE for code in loops):
        tasks = [reference() for reference, path in paths.by_task.items() if path is step]
        return step if any(task is None or task.done() for task in tasks) else None
    if kind == kind_of(threading.main_thread()):  # It may only have warmed the model up, and its stack tells the rest.
        return None
    stacks = thread_stacks()
    alike = (stacks.get(thread.ident or 0, []) for thread in threading.enumerate() if kind_of(thread) == kind)
    return None if any(code in loops for stack in alike for code, _ in stack) else step


def _handed_work(paths: StepPaths) -> Path | None:
    """What a pool or a task ran for the last step, unless that is a serving loop itself."""
    work = handed_over(next(reversed(paths.by_kind.values()), []))
    return None if work is None or _serving_loops(work) else work


def _serving_loops(step: Path) -> list[CodeType]:
    """A loop over a `range`, or inside `generate`, makes one request's tokens, unless it takes requests itself."""
    generates_from = next((at for at, (code, _) in enumerate(step) if code.co_name == "generate"), len(step))
    return [
        code
        for at, (code, offset) in enumerate(step)
        if not MACHINERY.search(code.co_filename)
        and ((at < generates_from and _may_loop_for_ever(code, offset)) or _loop_takes_requests(code, offset))
    ]


def _may_loop_for_ever(code: CodeType, offset: int) -> bool:
    return not all(is_over_a_range(code, start) for start in loops_around(code, offset))


def _loop_takes_requests(code: CodeType, offset: int) -> bool:
    if not (first_lines := loops_around(code, offset).values()):
        return False
    lines = [*lines_leading_to(code, offset, min(first_lines)), offset]
    return any(_gets_from_a_queue(code, line) or _calls_for_a_request(code, line) for line in lines)


def _calls_for_a_request(code: CodeType, offset: int) -> bool:
    """A receive from another rank is a part of one step."""
    names = names_on_line(code, offset, with_variables=True)
    return any(map(_BRINGING_A_REQUEST.fullmatch, names)) and not names & {"dist", "distributed"}


def _serving_threads(paths: StepPaths) -> dict[int, Path | None]:
    by_kind, main = paths.by_kind, threading.main_thread()
    steps = {thread: by_kind[kind] for thread in threading.enumerate() if (kind := kind_of(thread)) in by_kind}
    if main in steps and next(reversed(by_kind)) != kind_of(main):  # It only warmed the model up.
        del steps[main]
    found: dict[int, Path | None] = {thread.ident or 0: step for thread, step in steps.items()}
    return found or {main.ident or 0: None}


def _awaits_a_request(stack: Path, step: Path | None) -> bool:
    calls = in_words(stack)
    if step is not None and _runs_a_loop_for_the_step(stack, step):
        return False
    if is_listening(stack) or names_on_line(*stack[-1]) & {"accept", "_accept"}:
        return True
    # A trainer's next batch is due at once, and so is another service's answer to the thread that runs steps.
    if "/torch/utils/data/" in calls or (step is not None and _AWAITING_A_REPLY.search(calls)):
        return False
    if _has_taken_work(stack, step):
        return False
    return _receives(stack) if step is None else _has_come_round(stack, step) and _receives(stack[_fork(stack, step) :])


def _has_taken_work(stack: Path, step: Path | None) -> bool:
    """Whether it has been given a request since its loop began again, so that this wait is for something else."""
    fork = -1 if step is None else _fork(stack, step)
    inside = (at for at in range(max(fork, 0) + 1, len(stack)) if _RECEIVING_FUNCTION.search(in_words([stack[at]])))
    own = [at for at in range(next(inside, len(stack))) if not MACHINERY.search(stack[at][0].co_filename)]
    if not (loops := {at: found.values() for at in own if (found := loops_around(*stack[at]))}):
        return fork in own  # It was called for one request.
    serving = max((at for at in loops if at <= fork), default=len(stack))
    for at in (at for at in own if at >= min(loops)):
        code, offset = stack[at]
        if at < serving and LIBRARY.search(code.co_filename):
            continue
        if any(_takes(code, line) for line in lines_leading_to(code, offset, min(loops.get(at, [0])))):
            return True
        since = lines_leading_to(code, offset, max(loops.get(at, [0]))) if serving <= at <= fork else ()
        if any(_may_take(code, line) and not _is_over(code, line, offset) for line in since):
            return True
    return False


def _is_over(code: CodeType, earlier: int, now: int) -> bool:
    """Whether that line is of an inner loop that has left nothing in hand, as one that polls for chores."""
    has_left = bool(loops_around(code, earlier).keys() - loops_around(code, now).keys())
    return has_left and not is_result_used_from(code, earlier, now)


def _takes(code: CodeType, offset: int) -> bool:
    return _line_receives(code, offset) or ("get" in names_on_line(code, offset) and keeps_a_result(code, offset))


def _may_take(code: CodeType, offset: int) -> bool:
    """In the serving loop itself, any call may be the one that brings a request."""
    names = names_on_line(code, offset)
    return any(map(_TAKING.fullmatch, names)) or (keeps_a_result(code, offset) and not names & _BRINGING_NOTHING)


def _runs_a_loop_for_the_step(stack: Path, step: Path) -> bool:
    """As in `asyncio.run(send(model(x)))`, inside the serving loop. After a warm-up, an event loop is the server."""
    at = _fork(stack, step)
    if EVENT_LOOP.search(in_words(stack[: at + 1])) or not EVENT_LOOP.search(in_words(stack[at + 1 :])):
        return False
    (code, now), (same_code, then) = stack[at], step[at]
    if code is not same_code or now < then:
        return False
    outer = (each for each in stack[:at] if not LIBRARY.search(each[0].co_filename))
    return bool(loops_around(code, now).keys() & loops_around(code, then).keys()) or any(
        loops_around(*each) for each in outer
    )


def _receives(stack: Path) -> bool:
    return _RECEIVING_FUNCTION.search(in_words(stack[1:] or stack)) is not None or _line_receives(*stack[-1])


def _line_receives(code: CodeType, offset: int) -> bool:
    if (names := names_on_line(code, offset)) & _DEVICE_CALLS:  # As in `batch.input.cpu()`.
        return False
    return _gets_from_a_queue(code, offset) or any(map(_NATIVE_RECEIVE.fullmatch, names))


def _gets_from_a_queue(code: CodeType, offset: int) -> bool:
    is_a_get = "get" in names_on_line(code, offset)
    return is_a_get and any(map(_QUEUE.fullmatch, names_on_line(code, offset, with_variables=True)))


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
    inner = (each for each in stack[at + 1 :] if not LIBRARY.search(each[0].co_filename))
    return bool(loops_around(code, now).keys() - loops_around(code, then).keys()) or any(
        loops_around(*each) for each in inner
    )


def _is_held_up(stack: Path) -> bool:
    """Engines wait for a step's result on another thread, while the one that ran it looks for more work."""
    if stack[-1][0].co_filename == threading.__file__ or _receives(stack):
        return False
    return bool(names_on_line(*stack[-1]) & _HOLDING_CALLS) or is_entering_a_block(*stack[-1])
