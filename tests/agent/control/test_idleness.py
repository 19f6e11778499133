"""`healthy` takes progress, or a thread that is known to wait for its next request."""

import asyncio
import contextlib
import http.client
import http.server
import multiprocessing
import queue
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from types import ModuleType, SimpleNamespace

import httpx
import pytest
import torch

from dumpd.agent.runtime.bytecode import names_on_line
from dumpd.agent.session.step_paths import thread_stacks
from dumpd.engines.sglang import SglangAdapter
from tests.support.models import llama, mlp
from tests.support.processes import wait_until


class Server:
    """What a thread can wait for. All of it ends with the test."""

    def __init__(self, controller):
        self.controller, self.net = controller, mlp()
        self.job = controller.attach(self.net)
        self.requests, self.replies, self.simple_queue = queue.Queue(), queue.Queue(), queue.SimpleQueue()
        self.lock, self.ended, self.future = threading.RLock(), threading.Event(), Future()
        self.sockets, self.pipes, self.threads = socket.socketpair(), multiprocessing.Pipe(), []
        self.lock.acquire()

    def model(self):
        self.net(torch.ones(4))

    def start(self, target):
        self.threads.append(threading.Thread(target=target, args=(self,), daemon=True))
        self.threads[-1].start()

    def diagnosis(self):
        wait_until(lambda: self.controller.job(self.job).ranks[0].step)
        return self.controller.client.diagnose(job=self.job, stuck_after=0.5).jobs[0]

    def close(self):
        self.ended.set()
        self.lock.release()
        self.future.set_result(None)
        for each in (self.requests, self.replies, self.simple_queue):
            each.put(None)
        self.pipes[1].send(None)
        self.sockets[1].close()
        for thread in self.threads:
            thread.join()
        self.sockets[0].close()


@pytest.fixture
def server(controller):
    with contextlib.closing(Server(controller)) as running:
        yield running


def on_a_lock(server):
    with server.lock:
        pass


def on_an_event(server):
    server.ended.wait()


def on_a_future(server):
    server.future.result()


def on_a_reply(server):
    server.replies.get()


def on_a_socket(server):
    server.sockets[0].recv(1)


def in_an_endless_loop(server):
    while not server.ended.is_set():
        time.sleep(0.001)


def in_an_event_loop(server):
    async def send():
        await asyncio.wrap_future(server.future)

    asyncio.run(send())


@pytest.mark.parametrize(
    "wait", [on_a_lock, on_an_event, on_a_future, on_a_reply, on_a_socket, in_an_endless_loop, in_an_event_loop]
)
def test_a_thread_that_is_stuck_after_the_model_is_named(server, wait):
    def serve(server):
        while server.requests.get():
            server.model()
            wait(server)

    server.requests.put(True)
    server.start(serve)
    found = server.diagnosis()
    assert found.verdict == "unknown"
    assert f"{wait.__name__} (test_idleness.py" in found.evidence


def on_another_service(server):
    connection = http.client.HTTPConnection("unused")
    connection.sock = server.sockets[0]
    with contextlib.suppress(OSError):
        connection.request("GET", "/image")
        connection.getresponse()


def on_the_device(server):
    batch = SimpleNamespace(input=SimpleNamespace(cpu=server.sockets[0].recv))
    batch.input.cpu(1)


@pytest.mark.parametrize("wait", [on_another_service, on_the_device])
def test_a_thread_that_is_stuck_between_a_request_and_the_model_is_named(server, wait):
    def serve(server):
        while prepare := server.requests.get():
            prepare(server)
            server.model()

    server.requests.put(id)
    server.requests.put(wait)
    server.start(serve)
    found = server.diagnosis()
    assert (found.verdict, wait.__name__ in found.evidence) == ("unknown", True)


def take(server):
    return server.requests.get()


def on_a_second_queue(server):
    while server.requests.get():
        server.replies.get()
        server.model()


def on_a_second_queue_in_a_handler(server):
    def handle():
        server.replies.get()
        server.model()

    while server.requests.get():
        handle()


def on_a_second_queue_behind_helpers(server):
    def handle(request):
        return server.replies.get() and request

    while True:
        if not (request := (lambda: take(server))()):
            return
        handle(request)
        server.model()


def on_a_second_queue_for_each_token(server):
    while server.requests.get():
        for _ in range(2):
            if not server.replies.get():
                return
            server.model()


def on_a_second_queue_in_a_task(server):
    async def engine(requests, replies):
        while await requests.get():
            await replies.get()
            server.model()

    async def main():
        requests, replies = asyncio.Queue(), asyncio.Queue()
        for each in (requests, requests, replies):
            each.put_nowait(True)
        task = asyncio.create_task(engine(requests, replies))
        await asyncio.wrap_future(server.future)
        task.cancel()

    asyncio.run(main())


@pytest.mark.parametrize(
    "serve",
    [
        on_a_second_queue,
        on_a_second_queue_in_a_handler,
        on_a_second_queue_behind_helpers,
        on_a_second_queue_for_each_token,
        on_a_second_queue_in_a_task,
    ],
)
def test_a_second_queue_between_a_request_and_the_model_is_no_idle_wait(server, serve):
    for each in (server.requests, server.requests, server.replies):
        each.put(True)
    server.start(serve)
    found = server.diagnosis()
    assert (found.verdict, "(test_idleness.py" in found.evidence) == ("unknown", True)


def through_a_pool(server, is_stuck):
    with ThreadPoolExecutor(1) as pool:
        while server.requests.get():
            pool.submit(server.model).result()
            if is_stuck:
                server.ended.wait()


def in_a_task_of(engine):
    def serve(server, is_stuck):
        async def main():
            (requests := asyncio.Queue()).put_nowait(True)
            task = asyncio.create_task(engine(server, requests, asyncio.Event().wait if is_stuck else None))
            await asyncio.wrap_future(server.future)
            task.cancel()

        asyncio.run(main())

    return pytest.param(serve, id=engine.__name__)


async def through_a_thread(server, requests, hang):
    while await requests.get():
        await asyncio.to_thread(lambda: server.model())
        await (hang or nothing)()


async def with_the_model_itself(server, requests, hang):
    model = server.net
    while await requests.get():
        await asyncio.get_running_loop().run_in_executor(None, model, torch.ones(4))
        await (hang or nothing)()


async def through_a_task(server, requests, hang):
    async def step():
        server.model()

    while await requests.get():
        await asyncio.create_task(step())
        await (hang or nothing)()


async def nothing():
    pass


@pytest.mark.parametrize("is_stuck", [False, True])
@pytest.mark.parametrize(
    "serve", [through_a_pool, *map(in_a_task_of, (through_a_thread, with_the_model_itself, through_a_task))]
)
def test_a_loop_that_hands_its_steps_over_is_judged_as_if_it_ran_them(server, serve, is_stuck):
    server.requests.put(True)
    server.start(lambda _: serve(server, is_stuck))
    found = server.diagnosis()
    assert (found.verdict, "(test_idleness.py" in found.evidence) == ("unknown" if is_stuck else "healthy", is_stuck)


def test_a_warm_up_through_a_pool_makes_no_serving_loop(server):
    def warm_up(server):
        with ThreadPoolExecutor(1) as pool:
            for _ in range(2):
                pool.submit(server.model).result()
            server.ended.wait()

    server.start(warm_up)
    assert server.diagnosis().findings == []


def token_by_token(server):
    while True:
        for _ in range(2):
            if not server.requests.get():
                return
            server.model()


def in_a_pool(server):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(from_a_queue, server)
        server.ended.wait()


def in_a_task(server):
    async def engine():
        while await asyncio.sleep(0, server.requests.get()):
            server.model()

    async def main():
        await asyncio.gather(engine(), asyncio.wrap_future(server.future), return_exceptions=True)

    asyncio.run(main())


def for_a_number_of_requests(server):
    for _ in range(10**9):
        if not server.requests.get():
            return
        server.model()


def generate(server):
    next_request = server.requests.get
    while next_request():
        server.model()


@pytest.mark.parametrize("run", [token_by_token, in_a_pool, in_a_task, for_a_number_of_requests, generate])
def test_a_serving_loop_that_has_ended_is_named(server, run):
    server.requests.put(True)
    server.requests.put(False)
    server.start(run)
    found = wait_until(lambda: server.diagnosis().findings)[0]
    assert (found.verdict, "which has ended. That was in model (test_idleness.py" in found.evidence) == (
        "unknown",
        True,
    )


def test_a_thread_that_was_made_for_one_request_may_end(server):
    def decode(server):
        for _ in range(2):
            server.model()

    def generate(server):
        tokens = [1, 2]
        while tokens:
            server.model()
            tokens.pop()

    for run in (decode, generate):
        server.start(run)
        server.threads[-1].join()
        assert server.diagnosis().findings == []


def with_a_clock_and_two_ways_to_wait(server):
    while True:
        began = time.monotonic()
        if server.ended.is_set():  # noqa: SIM108, since each branch needs a line of its own.
            request = server.requests.get(timeout=began)
        else:
            request = server.requests.get()
        if not request:
            return
        server.model()


def after_chores(server):
    """As vLLM's workers do."""
    chores = iter([0.0])
    while True:
        while (pause := next(chores, None)) is not None:
            time.sleep(pause)
        if not server.requests.get():
            return
        server.model()


def from_a_queue(server):
    while server.requests.get():
        server.model()


def from_a_simple_queue(server):
    while server.simple_queue.get():
        server.model()


def from_a_pipe(server):
    while server.pipes[0].recv():
        server.model()


def from_a_socket(server):
    while server.sockets[0].recv(1):
        server.model()


def after_a_warm_up(server):
    server.model()
    while server.replies.get():
        server.model()


def in_an_event_loop_after_a_warm_up(server):
    for _ in range(2):
        server.model()
    in_an_event_loop(server)


def without_a_pause(server):
    while not server.ended.wait(0.05):
        server.model()


@pytest.mark.parametrize(
    "serve",
    [
        from_a_queue,
        from_a_simple_queue,
        from_a_pipe,
        from_a_socket,
        after_a_warm_up,
        after_chores,
        with_a_clock_and_two_ways_to_wait,
        in_an_event_loop_after_a_warm_up,
        without_a_pause,
    ],
)
def test_a_server_that_waits_for_a_request_or_takes_steps_is_healthy(server, serve):
    for send in (server.requests.put, server.simple_queue.put, server.pipes[1].send, server.sockets[1].send):
        send(b"1")
    server.start(serve)
    assert server.diagnosis().findings == []


def test_a_thread_that_waits_for_the_device_counts_while_the_serving_one_is_idle(server):
    event = SimpleNamespace(synchronize=server.sockets[0].recv)

    def copy_out(server):
        event.synchronize(1)

    server.requests.put(True)
    server.start(from_a_queue)
    server.start(copy_out)
    wait_until(lambda: any("synchronize" in names_on_line(*stack[-1]) for stack in thread_stacks().values()))
    assert "in copy_out" in server.diagnosis().evidence


def test_sglangs_scheduler_is_idle_only_while_it_says_so(monkeypatch):
    adapter, scheduler = SglangAdapter("sglang"), type("Scheduler", (), {"maybe_sleep_on_idle": lambda self: None})
    module = ModuleType("sglang.srt.managers.scheduler")
    module.Scheduler = scheduler
    monkeypatch.setattr(adapter, "after_import", lambda name, prepare: name == module.__name__ and prepare(module))
    adapter.install()
    assert adapter.is_idle() is None
    scheduler().maybe_sleep_on_idle()
    assert adapter.is_idle()
    wait_until(lambda: adapter.is_idle() is False)


def test_transformers_continuous_batching_is_healthy_while_idle_and_not_once_it_has_stopped(controller):
    from transformers import ContinuousBatchingConfig, GenerationConfig

    job = controller.attach(model := llama("transformers"))
    batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=8)
    manager = model.init_continuous_batching(GenerationConfig(eos_token_id=-1), continuous_batching_config=batching)
    manager.start()
    try:
        manager.add_request([1, 2], max_new_tokens=2)
        manager.get_result(timeout=120)
        assert controller.client.diagnose(job=job, stuck_after=2).jobs[0].findings == []
    finally:
        manager.stop(block=True)
    assert "which has ended" in controller.client.diagnose(job=job, stuck_after=0.5).jobs[0].evidence


def test_a_pool_is_healthy_until_one_of_its_workers_is_stuck(server):
    with ThreadPoolExecutor(2) as pool:
        pool.submit(server.model).result()
        assert server.diagnosis().findings == []
        wait_until(pool.submit(on_a_reply, server).running)
        evidence = server.diagnosis().evidence
        server.replies.put(None)
    assert "on_a_reply" in evidence


def test_a_requests_own_thread_that_is_stuck_before_the_model(server):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.model() if self.path == "/" else on_an_event(server)
            self.send_error(418)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web, socket.socket() as client:
        server.start(lambda _: web.serve_forever())
        try:
            httpx.get(f"http://127.0.0.1:{web.server_port}/", trust_env=False)
            assert server.diagnosis().findings == []
            client.connect(web.server_address)
            client.send(b"GET /stuck HTTP/1.0\r\n\r\n")
            assert "on_an_event" in wait_until(lambda: server.diagnosis().findings)[0].evidence
        finally:
            web.shutdown()


def in_tornado(server):
    import tornado.httpserver
    import tornado.netutil
    import tornado.web

    class Handler(tornado.web.RequestHandler):
        async def get(self):
            await asyncio.wrap_future(server.future)

    async def main():
        web = tornado.httpserver.HTTPServer(tornado.web.Application([("/", Handler)]))
        web.add_sockets(sockets := tornado.netutil.bind_sockets(0, "127.0.0.1"))
        with socket.create_connection(sockets[0].getsockname()) as client:
            client.send(b"GET / HTTP/1.0\r\n\r\n")
            await asyncio.wrap_future(server.future)
        web.stop()
        await web.close_all_connections()

    asyncio.run(main())


def in_grpc(server):
    import grpc

    def get(request, context):
        return server.future.result() or b""

    with ThreadPoolExecutor(1) as pool:
        methods = {"Get": grpc.unary_unary_rpc_method_handler(get)}
        rpc = grpc.server(pool, [grpc.method_handlers_generic_handler("Model", methods)])
        port = rpc.add_insecure_port("127.0.0.1:0")
        rpc.start()
        with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            channel.unary_unary("/Model/Get")(b"")
        rpc.stop(None).wait()


@pytest.mark.parametrize("front_end", [in_tornado, in_grpc])
def test_a_request_that_waits_in_front_of_an_idle_loop_is_named(server, front_end):
    server.requests.put(True)
    server.start(from_a_queue)
    server.start(front_end)
    assert "get (test_idleness.py" in wait_until(lambda: server.diagnosis().findings)[0].evidence


@pytest.mark.parametrize("is_stuck", [False, True])
def test_an_event_loop_is_idle_unless_a_task_is_on_its_way_back_from_a_step(server, is_stuck):
    async def answer():
        server.model()
        if is_stuck:
            await asyncio.wrap_future(server.future)

    async def main():
        await asyncio.gather(answer(), asyncio.wrap_future(server.future))

    server.start(lambda _: asyncio.run(main()))
    found = server.diagnosis()
    assert (found.verdict, "in answer (" in found.evidence) == ("unknown" if is_stuck else "healthy", is_stuck)
