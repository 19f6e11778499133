"""A vLLM plugin with plain PyTorch in place of the CPU kernels that vLLM's CUDA build lacks.

Each cache has the axes block, head, place in the block, and channel. A slot counts places across all blocks.
"""

import importlib
import itertools
import os
import time

import torch
from torch import Tensor
from torch.nn import functional


def slots_of(blocks, positions, block_size):
    return blocks[positions // block_size].long() * block_size + positions % block_size


def map_slots(query_starts, positions, block_table, out, block_size):
    for request, (start, end) in enumerate(itertools.pairwise(query_starts.tolist())):
        out[start:end] = slots_of(block_table[request], positions[start:end], block_size)


def write_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    # Padding has a negative slot, or none.
    rows = (slot_mapping[: len(key)] >= 0).nonzero().flatten()
    slots, block_size = slot_mapping[rows], key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots // block_size, :, slots % block_size] = new[rows]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    """Causal attention, one request at a time. It has no sliding window, soft cap, ALiBi or sinks."""
    bounds, block_size = query_start_loc.tolist(), key_cache.shape[2]
    for request, length in enumerate(seq_lens.tolist()):
        rows, positions = slice(*bounds[request : request + 2]), torch.arange(length)
        slots, asking = slots_of(block_table[request], positions, block_size), query[rows].transpose(0, 1)
        key, value = (
            cache[slots // block_size, :, slots % block_size].transpose(0, 1) for cache in (key_cache, value_cache)
        )
        is_visible = positions <= positions[length - asking.shape[1] :, None]
        result = functional.scaled_dot_product_attention(asking, key, value, is_visible, scale=scale, enable_gqa=True)
        output[rows] = result.transpose(0, 1)


def silu_and_mul(out, x):
    gate, up = x.chunk(2, dim=-1)
    out.copy_(functional.silu(gate) * up)


@torch.library.custom_op("cpu_kernels::mix_experts", mutates_args=["out"])
def mix_experts(out: Tensor, hidden: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, picks: Tensor) -> None:
    """Experts with SiLU and no biases. The compiler cannot see into it, as it cannot into vLLM's kernel."""
    gate, up = torch.einsum("th,tkih->tki", hidden, gate_up[picks.long()]).chunk(2, -1)
    out.copy_(torch.einsum("tk,tki,tkhi->th", weights.to(out.dtype), functional.silu(gate) * up, down[picks.long()]))


def compile_as_on_a_gpu():
    """There vLLM compiles the code between attentions piece by piece, and its experts and all-reduce are operators."""
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.config import CompilationMode
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.platforms.cpu import CpuPlatform

    def check_and_update_config(config):
        plain(config)
        if config.compilation_config.mode == CompilationMode.DYNAMO_TRACE_ONCE:
            config.compilation_config.mode = CompilationMode.VLLM_COMPILE
            config.compilation_config.compile_sizes = []

    plain, CpuPlatform.check_and_update_config = (
        CpuPlatform.check_and_update_config,
        staticmethod(check_and_update_config),
    )
    all_reduce = CpuCommunicator.all_reduce
    CpuCommunicator.all_reduce = lambda self, part: all_reduce(self, part.clone())  # An operator may not alias.
    FixFunctionalizationPass.__call__ = lambda self, graph: None  # It looks CUDA's kernels up, and only saves copies.
    CpuPlatform.use_custom_op_collectives = staticmethod(lambda: True)
    MoERunner._select_forward = lambda self: (
        torch.ops.vllm.moe_forward if self._shared_experts is None else torch.ops.vllm.moe_forward_shared
    )


def spare_the_cpu():
    from vllm import envs
    from vllm.distributed.device_communicators import shm_broadcast
    from vllm.model_executor.models import registry

    # Each worker would spin for a second after every message, and the engine for as long as a step takes.
    shm_broadcast.SpinCondition.__init__.__defaults__ = (0,)
    shm_broadcast.sched_yield = lambda: time.sleep(0.002)
    # vLLM inspects a model's class in a new process, only so that CUDA does not start in this one.
    registry._run_in_subprocess = lambda inspect: inspect()
    if os.environ.get("FORK_AS_ON_A_GPU"):  # On a CPU vLLM always spawns, and each process imports it all again.
        envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
        # Each worker would otherwise import these.
        importlib.import_module("vllm.v1.worker.cpu_worker")
        importlib.import_module("torch._inductor.compile_fx")


def register():
    """vLLM calls this in each of its processes."""
    import vllm
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    # It serves 0.30 too, which is the last tested release that has the first model runner.
    ops = importlib.import_module("vllm._custom_ops" if vllm.__version__.startswith("0.30.") else "vllm._cpu_ops")
    ops.cpu_topk_topp_exact = lambda logits, k, p: logits.copy_(apply_top_k_top_p_pytorch(logits, k, p))
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = write_cache
    ops.cpu_attention_with_kv_cache = attend
    torch.ops._C.init_cpu_memory_env = lambda *_: None
    torch.ops._C.compute_slot_mapping_kernel_impl = map_slots
    torch.ops._C.silu_and_mul = silu_and_mul
    torch.ops._C.gelu_new = lambda out, x: out.copy_(functional.gelu(x, approximate="tanh"))
    torch.ops._C.prepack_moe_weight = lambda weight, out, _: out.copy_(weight)
    torch.ops._C.cpu_fused_moe = lambda *args: torch.ops.cpu_kernels.mix_experts(*args[:4], *args[6:8])
    spare_the_cpu()
    if os.environ.get("COMPILE_AS_ON_A_GPU"):
        compile_as_on_a_gpu()
