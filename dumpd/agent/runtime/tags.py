"""Keeps the user's tags for the current thread or task."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from dumpd.agent.runtime.plain_data import plain_tags

Function = TypeVar("Function", bound=Callable[..., Any])

# Each block pushes its merged tags here and keeps no state, so that several threads can enter one `context` object.
_stack: ContextVar[tuple[dict[str, Any], ...]] = ContextVar("dumpd_tags", default=())
tags_in_use: set[str] = set()


served_request: ContextVar[str | None] = ContextVar("dumpd_request", default=None)
"""An adapter sets this where its engine serves one request at a time. Unlike a tag, it is not stored."""


def current_request() -> str | None:
    request = served_request.get() or (current_tags() or {}).get("request_id")
    return None if request is None else str(request)


def current_tags() -> dict[str, Any] | None:
    stack = _stack.get()
    return stack[-1] if stack else None


def set_tags(tags: dict[str, Any]) -> None:
    """Changes this thread's tags until the `context` block around it ends, if there is one. None removes a tag."""
    tags_in_use.update(tags)
    merged = {**(current_tags() or {}), **plain_tags(tags)}
    outer, kept = _stack.get()[:-1], {tag: value for tag, value in merged.items() if value is not None}
    _stack.set((*outer, kept) if outer or kept else ())


class context:
    """Adds tags to everything that this thread captures inside the block. It can also be used as a decorator."""

    def __init__(self, /, **tags: Any) -> None:
        self._tags = tags

    def __enter__(self) -> None:
        if not is_dynamo_compiling():
            tags_in_use.update(self._tags)
            _stack.set((*_stack.get(), {**(current_tags() or {}), **plain_tags(self._tags)}))

    def __exit__(self, *exception: object) -> None:
        if not is_dynamo_compiling():
            _stack.set(_stack.get()[:-1])

    def __call__(self, function: Function) -> Function:
        def tagged(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def tagged_coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        # The tags are set while the generator runs, and unset while its consumer handles an item.
        def tagged_generator(*args: Any, **kwargs: Any) -> Any:
            generator = function(*args, **kwargs)
            resume, value = generator.send, None
            while True:
                try:
                    with self:
                        item = resume(value)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, value = generator.send, (yield item)
                except BaseException as error:
                    resume, value = generator.throw, error

        async def tagged_stream(*args: Any, **kwargs: Any) -> Any:
            stream = function(*args, **kwargs)
            resume, value = stream.asend, None
            while True:
                try:
                    with self:
                        item = await resume(value)
                except StopAsyncIteration:
                    return
                try:
                    resume, value = stream.asend, (yield item)
                except BaseException as error:
                    resume, value = stream.athrow, error

        kinds: dict[Callable[..., Any], bool] = {
            tagged_coroutine: inspect.iscoroutinefunction(function),
            tagged_generator: inspect.isgeneratorfunction(function),
            tagged_stream: inspect.isasyncgenfunction(function),
        }
        wrapper = next((wrapper for wrapper, fits in kinds.items() if fits), tagged)
        return cast(Function, functools.wraps(function)(wrapper))
