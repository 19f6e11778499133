"""A job whose workers are idle is not healthy while its front end, in another process, hangs."""

import signal
import socket
import sys

import httpx
import pytest

from tests.support.processes import freeze, new_job, wait_until
from tests.support.programs import Program, free_port

WORKER = """
import sys, torch
model = torch.nn.Linear(2, 2).eval()
for line in sys.stdin:
    model(torch.ones(2))
    print(flush=True)
"""
FRONT_END = f"""
import asyncio, subprocess, sys, threading, uvicorn
worker = subprocess.Popen([sys.executable, "-c", {WORKER!r}], stdin=-1, stdout=-1, bufsize=0)
released = asyncio.Event()

async def tokenize():
    await released.wait()

def detokenize():
    threading.Event().wait()

async def app(scope, receive, send):
    if scope["path"] == "/awaits":
        await tokenize()
    elif scope["path"] == "/blocks":
        detokenize()
    elif scope["path"] == "/release":
        released.set()
    worker.stdin.write(b"\\n")
    worker.stdout.readline()
    await send({{"type": "http.response.start", "status": 200}})
    await send({{"type": "http.response.body"}})

uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), lifespan="off", log_level="error")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="front ends are asked through Linux's abstract sockets")
def test_a_front_end_that_holds_a_request_is_frozen_or_is_blocked_is_named(controller, tmp_path):
    job, port = new_job(), free_port()

    def diagnosis():
        return controller.client.diagnose(job=job, stuck_after=1).jobs[0]

    def finding_after(path):
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.send(f"GET {path} HTTP/1.0\r\n\r\n".encode())
            return wait_until(lambda: diagnosis().findings)[0]

    with Program([sys.executable, "-c", FRONT_END, port], controller, job, log=tmp_path / "log") as server:
        server.wait_for_http(f"http://127.0.0.1:{port}/")
        wait_until(lambda: controller.live_ranks(job) == 1)
        assert diagnosis().findings == []

        found = finding_after("/awaits")
        assert (found.verdict, "tokenize (<string>" in found.evidence) == ("unknown", True)
        httpx.get(f"http://127.0.0.1:{port}/release", trust_env=False, timeout=60)
        assert diagnosis().findings == []

        freeze(server.process.pid)
        assert f"process {server.process.pid} did not answer" in diagnosis().evidence
        server.process.send_signal(signal.SIGCONT)

        assert "detokenize (<string>" in finding_after("/blocks").evidence
