"""What a live capture costs on a GPU, in steps of the bare model. The model has Llama-3-8B's shape, in bfloat16."""

import argparse
import contextlib
import gc
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tests.support.gpu.decoder import capture_graph
from tests.support.processes import Controller

SIZES = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
CAPTURES = {
    "Off": None,
    "One layer": {"filter": "layer_id == 1"},
    "One value a layer": {"filter": 'module_class == "LlamaDecoderLayer" and kind == "output"'},
    "Every module": {},
    "Statistics": {"mode": "stats"},
    "Statistics, Triton": {"mode": "stats"},
}
GOALS = {"graph": (1.0, 1.01, 1.03, 1.25, 1.25, 1.25), "eager": (1.0, 1.02, 1.05, 1.3, 1.3, 1.3)}
STEPS = 8


def decode_step(model, ids, kind):
    def forward():
        return model(ids, attention_mask=mask, use_cache=False).logits

    # Without a ready mask, transformers would choose other kernels in a graph's capture than in its warm-up.
    mask = ids.new_ones(len(ids), 1, 1, 1, dtype=torch.bool)
    if kind == "eager":
        return forward
    graph, logits = capture_graph(forward)
    return lambda: (graph.replay(), logits, mask)[1]  # The graph reads the mask, so it must stay alive.


def timed(step):
    """Gives the first step's seconds, in which a graph is tapped, the mean of the others', and the result."""
    seconds = []
    torch.cuda.synchronize()
    for _ in range(1 + STEPS):
        began = time.perf_counter()
        result = step()
        torch.cuda.current_stream().synchronize()  # An engine waits for its own stream, and not for dumpd's transfers.
        seconds.append(time.perf_counter() - began)
    return seconds[0], statistics.mean(seconds[1:]), result.clone()


def measure(controller, model, ids, kind):
    """Prints a line for each capture, and returns whether all kept every value and the same bits."""
    gc.collect()  # Freeing an earlier graph would spoil one that is being captured.
    bare_step, is_right = decode_step(model, ids, kind), True
    timed(bare_step)
    _, bare, expected = timed(bare_step)
    job = controller.attach(model, graphs=kind == "graph")
    step = decode_step(model, ids, kind)
    print(f"\n{kind}, batch {len(ids)}: the bare step takes {bare * 1e3:.2f} ms")
    for (label, settings), goal in zip(CAPTURES.items(), GOALS[kind], strict=True):
        os.environ["DUMPD_TRITON"] = str(int("Triton" in label))
        chosen = {"job": job, "fingerprints": False, "max_bytes": 2**36, **(settings or {})}
        with contextlib.nullcontext() if settings is None else controller.client.capture(**chosen) as capture:
            first, seconds, result = timed(step)
        faults = [] if torch.equal(result, expected) else ["other bits"]
        if capture is not None:
            faults += capture.problems
            controller.client.delete_capture(capture.id)
        is_right &= not faults
        print(f"  {label:18} {seconds / bare:5.2f} (goal {goal:.2f}), first step {first * 1e3:.0f} ms", *faults[:1])
    controller.detach_all()
    return is_right


def run(model, batches, folder):
    with torch.no_grad(), Controller(folder / "dumps", "--rank-timeout", "60", log=folder / "log") as controller:
        every = [(torch.arange(batch, device=model.device)[:, None], kind) for batch in batches for kind in GOALS]
        return all([measure(controller, model, ids, kind) for ids, kind in every])  # noqa: C419


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where the captures go. It needs 5 GiB")
    options = parser.parse_args()
    # No disk keeps up with every module of 64 sequences, so the queue must hold all the timed steps.
    os.environ.setdefault("DUMPD_QUEUE_BYTES", "8GiB")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**SIZES, **HEADS), dtype=torch.bfloat16).eval()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        raise SystemExit(not run(model, (1, 64), Path(folder)))


if __name__ == "__main__":
    main()
