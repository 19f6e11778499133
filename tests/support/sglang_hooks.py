"""Hooks for SGLang's own `--forward-hooks`. They log its batches, and plant two faults on rank 1."""

import json
from pathlib import Path

import torch

BAD_TOKEN, BAD_POSITION = 99, 40
FAULTS = {
    "model.layers.1.self_attn.qkv_proj": lambda batch: batch.input_ids == BAD_TOKEN,
    "model.layers.1.mlp.down_proj": lambda batch: batch.positions == BAD_POSITION,
}
_latest = {}


def flags(log):
    """`log` gets a line for each batch, with its requests' ids."""
    hooks = [("model.layers.0.self_attn.attn", "watch", {"log": str(log)})]
    hooks += [(module, "fault", {"module": module}) for module in FAULTS]
    specs = [{"target_modules": [on], "hook_factory": f"{__name__}:{name}", "config": it} for on, name, it in hooks]
    return ["--forward-hooks", json.dumps(specs)]


def watch(config):
    def hook(module, inputs, output):
        _latest["batch"] = batch = inputs[3]
        if torch.distributed.get_rank() == 0:
            with Path(config["log"]).open("a") as log:
                print(*batch.rids, file=log)

    return hook


def fault(config):
    def hook(module, inputs, output):
        is_hit = FAULTS[config["module"]](_latest["batch"])
        if torch.distributed.get_rank() == 1 and is_hit.any():
            return output[0] * (1 + 0.1 * is_hit[:, None]), output[1]

    return hook
