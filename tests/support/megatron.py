"""Megatron-Core's own GPT model over gloo. Only what asks for a CUDA device has a stand-in."""

import contextlib
import multiprocessing
import warnings

import torch
import torch.distributed as dist

import dumpd

LAYERS, HIDDEN, TOKENS = 4, 16, 6


def record_on_four_ranks(folder):
    """Runs in a process of its own. That imports Megatron, and the ranks are its forks."""
    warnings.simplefilter("ignore")
    import megatron.core.models.gpt  # noqa: F401

    multiprocessing.current_process().daemon = False  # A daemon may have no children.
    torch.multiprocessing.start_processes(_run_rank, (folder,), 4, start_method="fork")


def _run_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=4, rank=rank)
    _record_a_pass(folder / "tp-pp", tp=2, pp=2)
    _record_a_pass(folder / "tp-dp", tp=2)
    dist.barrier()


def _record_a_pass(path, tp=1, pp=1):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer import TransformerConfig

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp)
    torch.cuda.current_device = lambda: "cpu"
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: contextlib.nullcontext()
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, "pipeline_dtype": torch.float32}
    config = TransformerConfig(
        num_layers=LAYERS, hidden_size=HIDDEN, num_attention_heads=2, use_cpu_initialization=True, **sizes
    )
    ends = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=32, max_sequence_length=16, **ends).eval()
    ids, mask = torch.arange(TOKENS)[None], torch.ones(1, 1, TOKENS, TOKENS).triu(1).bool()
    with torch.no_grad(), dumpd.record(path, model):
        if not ends["pre_process"]:
            dist.recv(hidden := torch.empty(TOKENS, 1, HIDDEN), parallel_state.get_pipeline_model_parallel_prev_rank())
            model.set_input_tensor(hidden)
        output = model(ids, ids, mask)
        if not ends["post_process"]:
            dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    # Only Transformer Engine's attention takes packed sequences, so these stop at the root.
    bounds = torch.tensor([0, 2, TOKENS], dtype=torch.int32)
    with dumpd.record(f"{path}-packed", model, filter="name == 'nothing'"), contextlib.suppress(AssertionError):
        model(ids, ids, None, packed_seq_params=PackedSeqParams("thd", bounds, bounds))
