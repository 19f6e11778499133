"""Starts the real `transformers serve` under `dumpd run`."""

import contextlib

from tests.support.processes import wait_until
from tests.support.programs import ForkedProgram, free_port, launcher_under_dumpd

# It would spawn the model's process, which would import everything again. The README's example runs it that way.
# Nothing reads its stdout, where it logs each request.
_PREAMBLE = """
import multiprocessing, sys
multiprocessing.get_context = lambda method=None, forking=multiprocessing.get_context("fork"): forking
sys.stdout = sys.stderr
"""
_PLAIN = "from transformers.cli.transformers import main; main()"

_launcher = launcher_under_dumpd(
    "transformers.cli.transformers",
    "transformers.cli.serving.server",
    "transformers.models.llama.modeling_llama",
    "uvicorn",
    "dumpd.agent.control.agent",
)


@contextlib.contextmanager
def transformers_server(folder, controller, job, model, flags, code=_PLAIN):
    """Gives its URL."""
    (script := folder / "server.py").write_text(_PREAMBLE + code)
    place = ["--host", "127.0.0.1", "--port", port := free_port()]
    command = [script, "serve", model, *place, "--device", "cpu", "--dtype", "float32", *flags]
    with ForkedProgram(_launcher, command, controller, job, log=folder / "log") as server:
        server.wait_for_http(f"{(url := f'http://127.0.0.1:{port}')}/health")
        wait_until(lambda: controller.live_ranks(job) == 1)
        yield url
