"""Random weights that behave like trained ones: activations of about 1, and attention neither flat nor one-hot."""

import contextlib

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

_MATRICES = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d, Conv1D)
# A norm undoes any scaling of the projection before it, so it comes first.
_QUERIES = ("q_norm", "q_layernorm", "q_proj", "q_b_proj", "query", "q")


@contextlib.contextmanager
def empty_as_nan():
    """Shows which weights a family's own initialisation forgets."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


@torch.no_grad()
def randomise(model):
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.is_floating_point() and weight.numel():
                _draw(weight.nan_to_num_(0, 0, 0), is_matrix=isinstance(module, _MATRICES) and name == "weight")
    saved = model.state_dict()
    for name, buffer in model.named_buffers():
        if name in saved and buffer.is_floating_point() and name.endswith(("bias", "running_mean", "running_var")):
            buffer.nan_to_num_(0).add_(0.05 * torch.randn_like(buffer))
        elif name.endswith("tid2eid"):  # A table from tokens to experts, which a checkpoint would fill.
            buffer.copy_(torch.rand(len(buffer), 8).topk(buffer.shape[1]).indices)


def _draw(weight, is_matrix):
    is_small = weight.abs().mean() < 0.05
    if is_matrix:
        weight.normal_(0, weight[0].numel() ** -0.5)
    elif weight.squeeze().ndim > 1 and is_small:
        # Stacks of experts are made weaker. Or one flipped tie would swamp a token, as it does in no trained model.
        weight.normal_(0, weight.shape[-1] ** -0.5 * (0.7 if weight.ndim == 3 else 1))
    elif not weight.any():
        weight.normal_(0, 0.1)
    elif (weight == weight.flatten()[0]).all():
        # A layer scale that starts near 0 would hide its whole branch.
        weight.copy_((0.5 if is_small else weight) * (1 + 0.15 * torch.randn_like(weight)))


def calibrate(model, run):
    """Scales each matrix, as it is first called, so that what it returns is about 1. Then the same for attention."""
    done, running = set(), []

    def leave(module, args, output):
        running.pop()
        if not isinstance(module, _MATRICES) or id(module.weight) in done or not torch.is_tensor(output):
            return None
        done.add(id(module.weight))
        if not output.is_floating_point() or not 0 < (size := output.square().mean().sqrt()) < torch.inf:
            return None
        for weight in module.parameters(recurse=False):
            weight.div_(size)
        return output / size

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(lambda module, args: running.append(module)))
            stack.enter_context(module.register_forward_hook(leave))
        with _Scores(running) as scores:
            run()
    for attention, spread in scores.spreads.items():
        query = next((getattr(attention, name) for name in _QUERIES if _has_weight(attention, name)), None)
        if query is not None and spread > 0 and not 0.7 < spread < 2:
            # Some norms multiply by one plus their weight.
            offset = float(query.weight.ndim == 1 and query.weight.mean() < 0.25)
            query.weight.data.add_(offset).mul_(1.3 / spread).sub_(offset)


def _has_weight(module, name):
    return torch.is_tensor(getattr(getattr(module, name, None), "weight", None))


class _Scores(TorchFunctionMode):
    """Notes how widely the scores spread that each module gives to a softmax."""

    def __init__(self, running):
        super().__init__()
        self.running, self.spreads = running, {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") == "softmax" and args and args[0].ndim == 4:
            unmasked = args[0][args[0] > -1e3]
            if len(unmasked) > 1:
                self.spreads.setdefault(self.running[-1], float(unmasked.std()))
        return function(*args, **(kwargs or {}))
