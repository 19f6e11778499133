import asyncio
import inspect
import re
import socket

import pytest
import torch

from dumpd_client import (
    AsyncDumpClient,
    ConflictError,
    DumpClient,
    DumpClientError,
    InvalidRequestError,
    NotFoundError,
    TimedOutError,
    UnreachableError,
    _operations,
)
from tests.support.models import llama, mlp, prompt


def test_enable_with_a_filter_at_dumpd_url(controller, monkeypatch):
    job = controller.attach(model := llama())
    monkeypatch.setenv("DUMPD_URL", controller.url)
    with DumpClient() as client:
        client.enable(filter="layer_id < 2", ranks=range(1))
        model(prompt())
        client.disable()
        assert client.get_capture(job, wait=60).status == "complete"


def test_the_async_client_captures_and_compares(controller):
    job = controller.attach(model := mlp())

    async def main():
        async with AsyncDumpClient(controller.url) as client:
            async with client.capture(job=job) as capture:
                model(torch.ones(4))
            return capture, await client.compare(controller.copy_of(job), capture.id)

    capture, summary = asyncio.run(main())
    assert (capture.status, capture.steps, summary.verdict, summary.cause) == ("complete", 1, "match", None)


def test_both_clients_have_the_same_methods():
    def methods(client):
        public = {name: method for name, method in vars(client).items() if not name.startswith("_")}
        return {name: list(inspect.signature(method).parameters) for name, method in public.items()}

    assert methods(DumpClient) == methods(AsyncDumpClient)
    assert methods(DumpClient)["step"] == ["self", "count", "job", "settings"]


def test_every_route_has_a_method(controller):
    source = inspect.getsource(_operations)
    for path, methods in controller.http.get("/openapi.json").json()["paths"].items():
        if path.startswith("/dumper/"):  # SGLang's spelling of routes that the client has.
            continue
        ending = path.rpartition("}")[2]
        for method in methods:
            assert re.search(rf'(Request\("{method.upper()}", |_command\().*{ending}', source), (method, path)


def test_a_capture_block_that_raises_still_stops_the_capture(controller):
    job = controller.attach(mlp())
    with pytest.raises(ZeroDivisionError), controller.client.capture(job=job):
        print(1 / 0)
    assert not controller.job(job).enabled


def test_a_capture_block_takes_over_no_other_capture_and_guesses_no_job(controller):
    job = controller.attach(mlp())
    with controller.client.capture(), pytest.raises(ConflictError, match="already"), controller.client.capture(job=job):
        pass
    controller.attach(mlp())
    with pytest.raises(InvalidRequestError, match="Pass job="), controller.client.capture():
        pass


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda client: client.enable(filter="("), InvalidRequestError, "filter"),
        (lambda client: client.enable(filter=object()), InvalidRequestError, "JSON"),
        (lambda client: client.reset(job="nobody"), NotFoundError, "no job 'nobody'"),
        (lambda client: client.get_capture("nobody"), NotFoundError, "'nobody' has no capture"),
        (lambda client: client.delete_capture("nobody/.."), InvalidRequestError, "cannot be a capture name"),
        (lambda client: client.delete_capture("nobody"), InvalidRequestError, "in full"),
        (lambda client: client.get_capture("dumps/nobody/c1"), InvalidRequestError, "has one slash"),
    ],
)
def test_refusals_are_typed(controller, call, error, cause):
    with pytest.raises(error, match=cause):
        call(controller.client)
    assert issubclass(error, DumpClientError)


def test_a_closed_port_and_a_silent_server():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        client = DumpClient(f"127.0.0.1:{server.getsockname()[1]}", timeout=0.2)
        with pytest.raises(UnreachableError, match="dumpd serve"):
            client.health()
        server.listen()
        with pytest.raises(TimedOutError, match=r"0\.2 s"):
            client.state()
