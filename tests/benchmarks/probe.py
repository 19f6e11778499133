"""How long `dumpd probe` takes on two real `transformers serve`, one of which has a wrong line in one attention."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.models import HUB_MODEL
from tests.support.processes import Controller, wait_until
from tests.support.programs import Program, free_port

SERVE = """
import sys
from transformers.cli.transformers import main
from transformers.models.llama.modeling_llama import LlamaAttention

def damped(module, inputs, output):
    return (output[0] * 0.9, *output[1:])

def __init__(self, config, layer_idx, original=LlamaAttention.__init__):
    original(self, config, layer_idx)
    if layer_idx == config.num_hidden_layers // 2 and {has_bug}:
        self.register_forward_hook(damped)

LlamaAttention.__init__ = __init__
if __name__ == "__main__":
    sys.exit(main())
"""


def cpu_seconds():
    """Of every process that this one has started, whether or not it has ended."""
    own = psutil.Process()
    times = [each.cpu_times() for each in own.children(recursive=True)]
    ended = own.cpu_times().children_user + own.cpu_times().children_system
    return ended + sum(each.user + each.system + each.children_user + each.children_system for each in times)


@contextlib.contextmanager
def serving(folder, controller, job, model, flags):
    (script := folder / f"{job}.py").write_text(SERVE.format(has_bug=job == "canary"))
    command = [sys.executable, script, "serve", model, "--host", "127.0.0.1", "--port", port := free_port(), *flags]
    with Program(command, controller, job, log=folder / f"{job}.log") as server:
        server.wait_for_http(f"http://127.0.0.1:{port}/health")
        wait_until(lambda: controller.live_ranks(job))
        yield f"http://127.0.0.1:{port}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to both servers.")
    parser.add_argument("--model", default=HUB_MODEL)
    options, flags = parser.parse_known_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        controller = stack.enter_context(Controller(folder / "dumps", log=folder / "controller.log"))
        good, bad = (
            stack.enter_context(serving(folder, controller, job, options.model, flags)) for job in ("stable", "canary")
        )
        command = [sys.executable, "-m", "dumpd", "probe", bad, "--baseline", good, "--url", controller.url]
        for which in ("first", "second"):
            began, used = time.monotonic(), cpu_seconds()
            done = subprocess.run(command, capture_output=True, text=True)
            seconds, used = time.monotonic() - began, cpu_seconds() - used
            assert (done.returncode, "output[0] * 0.9" in " ".join(done.stdout.split())) == (1, True), done
            print(f"The {which} probe took {seconds:.1f} s, and {used:.1f} CPU-seconds in all processes.")
        print(done.stdout)


if __name__ == "__main__":
    main()
