"""The two clients. They differ only in how they run an operation."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from inspect import Parameter, signature
from typing import IO, Any, Concatenate, ParamSpec, TypeVar

import httpx

from dumpd_client import _operations as operations
from dumpd_client._errors import DumpClientError
from dumpd_client._models import CaptureInfo
from dumpd_client._operations import Action, Operation, Pause, Request
from dumpd_client._probe.on_controller import probe
from dumpd_client._run import Run
from dumpd_client._transport import Endpoint, to_a_server

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Method = TypeVar("Method", bound=Callable[..., Any])

_BLOCK_BYTES = 2**20


def _named_after(operation: Callable[..., Any], method: Method) -> Method:
    """So that `help` and notebooks show the operation's own arguments and result."""
    own = signature(operation)
    parameters = [Parameter("self", Parameter.POSITIONAL_ONLY), *own.parameters.values()]
    method.__name__, method.__qualname__, method.__doc__ = operation.__name__, operation.__name__, operation.__doc__
    vars(method)["__signature__"] = own.replace(
        parameters=parameters, return_annotation=own.return_annotation.__args__[-1]
    )
    return method


def _blocking(
    operation: Callable[Arguments, Operation[Result]],
) -> Callable[Concatenate["DumpClient", Arguments], Result]:
    def method(self: "DumpClient", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._run(operation(*args, **kwargs))

    return _named_after(operation, method)


def _awaitable(
    operation: Callable[Arguments, Operation[Result]],
) -> Callable[Concatenate["AsyncDumpClient", Arguments], Coroutine[Any, Any, Result]]:
    async def method(self: "AsyncDumpClient", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return await self._run(operation(*args, **kwargs))

    return _named_after(operation, method)


class DumpClient:
    """Talks to the controller at `url`, or else at DUMPD_URL. Each request gives up after `timeout` seconds.

    `token` defaults to DUMPD_TOKEN or DUMPD_TOKEN_FILE. Without `tls`, HTTPS trusts SSL_CERT_FILE or the usual roots.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        timeout: float = 60.0,
        token: str | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._endpoint = Endpoint(url, timeout, token, tls)
        self._http = httpx.Client(**self._endpoint.options)

    health = _blocking(operations.health)
    ready = _blocking(operations.ready)
    metrics = _blocking(operations.metrics)
    state = _blocking(operations.state)
    configure = _blocking(operations.configure)
    enable = _blocking(operations.enable)
    disable = _blocking(operations.disable)
    step = _blocking(operations.step)
    reset = _blocking(operations.reset)
    remove_job = _blocking(operations.remove_job)
    captures = _blocking(operations.captures)
    get_capture = _blocking(operations.get_capture)
    delete_capture = _blocking(operations.delete_capture)
    pin = _blocking(operations.pin)
    unpin = _blocking(operations.unpin)
    download_archive = _blocking(operations.download_archive)
    upload_archive = _blocking(operations.upload_archive)
    tensors = _blocking(operations.tensors)
    compare = _blocking(operations.compare)
    scan = _blocking(operations.scan)
    comparisons = _blocking(operations.comparisons)
    get_comparison = _blocking(operations.get_comparison)
    records = _blocking(operations.records)
    report = _blocking(operations.report)
    delete_comparison = _blocking(operations.delete_comparison)
    preview = _blocking(operations.preview)
    collectives = _blocking(operations.collectives)
    stacks = _blocking(operations.stacks)
    diagnose = _blocking(operations.diagnose)
    probe = _blocking(probe)

    @contextlib.contextmanager
    def capture(self, *, job: str | None = None, wait: float = 60.0, **settings: Any) -> Iterator[CaptureInfo]:
        """Capture one job during the block, with `settings` for it alone. Leaving waits `wait` s for the files."""
        capture = self._run(operations.begin_capture(job, settings))
        try:
            yield capture
        except BaseException:
            with contextlib.suppress(DumpClientError):
                self._run(operations.end_capture(capture, 0))
            raise
        self._run(operations.end_capture(capture, wait))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> "DumpClient":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, operation: Operation[Result]) -> Result:
        run = Run(operation, self._endpoint)
        while not run.has_ended:
            with run:
                run.answer(self._carry_out(run.next_action()))
        return run.result

    def _carry_out(self, action: Action) -> Any:
        if isinstance(action, Pause):
            return time.sleep(action.seconds)
        if isinstance(action, Request):
            return self._send(action)
        with to_a_server(action) as (options, arguments), httpx.Client(**options) as http:
            response = http.request(**arguments)
        return response.status_code, response.text

    def _send(self, request: Request) -> Any:
        def blocks(file: IO[bytes]) -> Iterator[bytes]:
            while block := file.read(_BLOCK_BYTES):
                yield block

        with self._http.stream(**self._endpoint.arguments(request, blocks)) as response:
            if request.sink is not None and response.is_success:
                request.sink.writelines(response.iter_bytes())
                return None
            response.read()
        return self._endpoint.answer(response)


class AsyncDumpClient:
    """`DumpClient` for asyncio, with the same methods."""

    def __init__(
        self,
        url: str | None = None,
        *,
        timeout: float = 60.0,
        token: str | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._endpoint = Endpoint(url, timeout, token, tls)
        self._http = httpx.AsyncClient(**self._endpoint.options)

    health = _awaitable(operations.health)
    ready = _awaitable(operations.ready)
    metrics = _awaitable(operations.metrics)
    state = _awaitable(operations.state)
    configure = _awaitable(operations.configure)
    enable = _awaitable(operations.enable)
    disable = _awaitable(operations.disable)
    step = _awaitable(operations.step)
    reset = _awaitable(operations.reset)
    remove_job = _awaitable(operations.remove_job)
    captures = _awaitable(operations.captures)
    get_capture = _awaitable(operations.get_capture)
    delete_capture = _awaitable(operations.delete_capture)
    pin = _awaitable(operations.pin)
    unpin = _awaitable(operations.unpin)
    download_archive = _awaitable(operations.download_archive)
    upload_archive = _awaitable(operations.upload_archive)
    tensors = _awaitable(operations.tensors)
    compare = _awaitable(operations.compare)
    scan = _awaitable(operations.scan)
    comparisons = _awaitable(operations.comparisons)
    get_comparison = _awaitable(operations.get_comparison)
    records = _awaitable(operations.records)
    report = _awaitable(operations.report)
    delete_comparison = _awaitable(operations.delete_comparison)
    preview = _awaitable(operations.preview)
    collectives = _awaitable(operations.collectives)
    stacks = _awaitable(operations.stacks)
    diagnose = _awaitable(operations.diagnose)
    probe = _awaitable(probe)

    @contextlib.asynccontextmanager
    async def capture(
        self, *, job: str | None = None, wait: float = 60.0, **settings: Any
    ) -> AsyncIterator[CaptureInfo]:
        """Capture one job during the block, with `settings` for it alone. Leaving waits `wait` s for the files."""
        capture = await self._run(operations.begin_capture(job, settings))
        try:
            yield capture
        except BaseException:
            with contextlib.suppress(DumpClientError):
                await self._run(operations.end_capture(capture, 0))
            raise
        await self._run(operations.end_capture(capture, wait))

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> "AsyncDumpClient":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run(self, operation: Operation[Result]) -> Result:
        run = Run(operation, self._endpoint)
        while not run.has_ended:
            with run:
                run.answer(await self._carry_out(run.next_action()))
        return run.result

    async def _carry_out(self, action: Action) -> Any:
        if isinstance(action, Pause):
            return await asyncio.sleep(action.seconds)
        if isinstance(action, Request):
            return await self._send(action)
        with to_a_server(action) as (options, arguments):
            async with httpx.AsyncClient(**options) as http:
                response = await http.request(**arguments)
        return response.status_code, response.text

    async def _send(self, request: Request) -> Any:
        async def blocks(file: IO[bytes]) -> AsyncIterator[bytes]:
            while block := await asyncio.to_thread(file.read, _BLOCK_BYTES):
                yield block

        async with self._http.stream(**self._endpoint.arguments(request, blocks)) as response:
            if request.sink is not None and response.is_success:
                async for block in response.aiter_bytes(_BLOCK_BYTES):
                    await asyncio.to_thread(request.sink.write, block)
                return None
            await response.aread()
        return self._endpoint.answer(response)
