"""The truth about a module's effect: the KL that it causes when it alone is swapped into the reference."""

import numpy as np
import torch


def rounded(weight, bits):
    scale = weight.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    return (weight / scale).round() * scale


@torch.no_grad()
def swapped_kl(reference, target, paths, ids):
    clean, found = reference(ids)["logits"].double().log_softmax(-1), {}
    for path in paths:
        own = reference.get_submodule(path)
        reference.set_submodule(path, target.get_submodule(path))
        moved = reference(ids)["logits"].double().log_softmax(-1)
        reference.set_submodule(path, own)
        found[path] = (clean.exp() * (clean - moved)).sum(-1).mean().item()
    return found


def rank_correlation(left, right):
    return np.corrcoef(np.argsort(np.argsort(left)), np.argsort(np.argsort(right)))[0, 1]
