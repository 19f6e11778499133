"""Starts real vLLM on a CPU, under `dumpd run`. tests/engines/vllm_on_cpu has what vLLM lacks there."""

import contextlib
import json
from dataclasses import dataclass
from types import SimpleNamespace

from tests.support.processes import Controller, wait_until
from tests.support.programs import TOOLS, Program, free_port
from tests.support.served_models import save_eagle, save_model

FLAGS = [
    *("--host", "127.0.0.1", "--dtype", "float32", "--max-model-len", 256, "--max-num-batched-tokens", 256),
    *("--max-num-seqs", 4, "--kv-cache-memory-bytes", 2**24, "--no-enable-prefix-caching", '-cc.custom_ops=["none"]'),
    *("--kernel-config", '{"enable_jit_warmup": false}'),  # Triton's interpreter has nothing to warm up.
]
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # vLLM accepts a Triton without a driver only while no device is visible.
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # One rank then runs inside the engine's process, as it does on a GPU.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # It speaks to nothing but loopback.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}


@dataclass(frozen=True)
class Deployment:
    """vLLM serves `llama` through transformers, and has models of its own for `qwen3` and `qwen3_moe`."""

    family: str
    tp: int = 1
    is_compiled: bool = False
    in_pieces: bool = False
    """Whether it is compiled as on a GPU, and not as one graph."""
    has_biases: bool = False
    has_drafts: bool = False
    by_plugin_alone: bool = False
    forks: bool = False
    """Whether its processes are forked, and not spawned."""

    def __str__(self):
        way = "pieces" if self.in_pieces else "compiled" if self.is_compiled else "eager"
        return f"{self.family}-tp{self.tp}-{way}{'-eagle' * self.has_drafts}"


@contextlib.contextmanager
def vllm_server(deployment, folder):
    biases = dict.fromkeys(("attention_bias", "mlp_bias"), True) if deployment.has_biases else {}
    model, port = save_model(folder / "model", deployment.family, **biases), free_port()
    command = [TOOLS / "vllm/bin/vllm", "serve", model, "--port", port, "--tensor-parallel-size", deployment.tp, *FLAGS]
    if not deployment.is_compiled:
        command.append("--enforce-eager")
    if deployment.has_drafts:
        draft = {"method": "eagle", "model": str(save_eagle(folder / "eagle", model)), "num_speculative_tokens": 2}
        command += ["--speculative-config", json.dumps(draft)]
    if deployment.by_plugin_alone:
        command = ["env", "-u", "PYTHONPATH", *command]
    options = {"log": folder / "log", "VLLM_CACHE_ROOT": str(folder / "cache"), **ENVIRONMENT}
    options |= {"COMPILE_AS_ON_A_GPU": "1" * deployment.in_pieces, "FORK_AS_ON_A_GPU": "1" * deployment.forks}
    with Controller(folder / "dumps") as controller, Program(command, controller, "vllm", **options) as program:
        program.wait_for_http(f"{(url := f'http://127.0.0.1:{port}')}/health")
        wait_until(lambda: controller.live_ranks("vllm") == deployment.tp)
        yield SimpleNamespace(controller=controller, url=url, model=model, **vars(deployment))
