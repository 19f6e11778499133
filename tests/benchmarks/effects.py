"""Holds `dumpd replay --effects` against really swapping modules, on a model from the hub with quantized linears."""

import argparse
import copy
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

from dumpd.analysis.replay.replay import replay
from dumpd.comparator.model.options import Options
from tests.support.captures import recorded
from tests.support.effects import rank_correlation, rounded, swapped_kl
from tests.support.models import HUB_MODEL

TEXT = "Boil the beans for ten minutes, drain them, and fry them with garlic until their skins begin to blister."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=HUB_MODEL)
    parser.add_argument("--bits", type=int, default=8)
    options = parser.parse_args()
    reference = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    ids = transformers.AutoTokenizer.from_pretrained(options.model)(TEXT, return_tensors="pt").input_ids
    target = copy.deepcopy(reference)
    paths = [path for path, each in target.named_modules() if isinstance(each, torch.nn.Linear) and "layers" in path]
    for linear in map(target.get_submodule, paths):
        linear.weight.data = rounded(linear.weight.data, options.bits)
    with tempfile.TemporaryDirectory() as folder:
        capture, seconds = recorded(Path(folder), target, ids), []
        for effects in (False, True):
            start = time.process_time()
            *_, summary = replay(capture, reference, Options(effects=effects, quantized=True))
            seconds.append(time.process_time() - start)
    start, found = time.process_time(), {each.module: each.kl for each in summary.effects}
    real = np.array(list(swapped_kl(reference, target, paths, ids).values()))
    estimates = np.array([found[path] for path in paths])
    ratios, tops = np.exp(np.abs(np.log(estimates / real))), [set(np.argsort(-each)[:10]) for each in (estimates, real)]
    print(f"{len(paths)} modules, {ids.numel()} tokens: rank correlation {rank_correlation(estimates, real):.3f}")
    print(
        f"Of the ten largest, {len(tops[0] & tops[1])} were found. The largest: {estimates.argmax() == real.argmax()}"
    )
    print(f"KL is off by a factor of {np.median(ratios):.2f} in the median, and {ratios.max():.2f} at most")
    print(f"CPU s: replay {seconds[0]:.0f}, with effects {seconds[1]:.0f}, swaps {time.process_time() - start:.0f}")


if __name__ == "__main__":
    main()
