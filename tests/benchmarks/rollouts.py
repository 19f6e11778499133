"""Times the comparison of long decodes: `dumpd compare` as a whole process, with its default report.

The models have random weights in bfloat16, and are fed random tokens one at a time after a prompt of 16.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
MODELS = {
    "4 layers, 256 tokens": ({**SMALL, "vocab_size": 4096, "num_hidden_layers": 4}, 256),
    "SmolLM2-135M's shape, 1,000 tokens": ({**SMOL, "vocab_size": 49152, "num_hidden_layers": 30}, 1000),
}
PAIRS = (("one-pass", "rollout"), ("rollout", "one-pass"), ("rollout-eager", "rollout"))
PROMPT = 16


def capture(folder, sizes, count):
    import torch
    import transformers

    import dumpd

    torch.manual_seed(0)
    config, ids = transformers.LlamaConfig(**sizes), torch.randint(sizes["vocab_size"], (1, PROMPT + count))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with torch.no_grad():
        with dumpd.record(folder / "one-pass", model):
            model(ids)
        for name, attention in (("rollout", "sdpa"), ("rollout-eager", "eager")):
            model.set_attn_implementation(attention)
            with dumpd.record(folder / name, model):
                cache = None
                for part in ids[:, :-1].split([PROMPT, *[1] * (count - 1)], 1):
                    cache = model(part, cache=cache).cache


def timed(baseline, target):
    """CPU seconds with those of workers, wall seconds, and the peak of the largest process in MiB."""
    start, command = time.monotonic(), [sys.executable, "-m", "dumpd", "compare", baseline, target]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        report = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(report)
    return usage.ru_utime + usage.ru_stime, time.monotonic() - start, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="Keeps the captures here, and reuses them.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--capture", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.capture:
        return capture(options.keep, *MODELS[options.capture])
    print("| Model | Baseline | Target | CPU s | Wall s | Peak MiB |")
    with tempfile.TemporaryDirectory() as scratch:
        for name, (_, count) in MODELS.items():
            if not (folder := (options.keep or Path(scratch)) / str(count)).exists():
                # A child's peak starts from its parent's memory, so this process never holds a model.
                subprocess.run([sys.executable, "-m", __spec__.name, "--capture", name, "--keep", folder], check=True)
            for baseline, target in PAIRS:
                runs = [timed(folder / baseline, folder / target) for _ in range(options.rounds)]
                figures = (f"{statistics.median(each):.1f}" for each in zip(*runs, strict=True))
                print("|", " | ".join([name, baseline, target, *figures]), "|", flush=True)
    return None


if __name__ == "__main__":
    main()
