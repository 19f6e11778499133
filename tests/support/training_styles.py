"""One gloo rank that trains a Llama under each kind of parallelism in turn, clean and with planted bugs."""

import contextlib
import hashlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import dumpd
from dumpd.demo.small_llama import SmallLlama
from dumpd.demo.tensor_parallel import shard
from tests.support.models import Function

SIZE = 3
BATCHES = (torch.arange(4 * SIZE * 12) * 37 % 251).view(4, SIZE, 12)
WRONG_BACKWARD = ("model.layers.1.post_attention_layernorm", "model.layers.0.self_attn.k_proj")
STYLES = ("tensor", "data", "sharded")
LAYERS = {"float32": 2, "bfloat16": 1}


class Leaky(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient * 1.05)


class SumsBackward(torch.autograd.Function):
    """Megatron's way into a column-parallel linear."""

    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: _summed(gradient))


class SumsForward(torch.autograd.Function):
    forward = staticmethod(lambda context, x: _summed(x))
    backward = staticmethod(lambda context, gradient: gradient)


def _summed(part):
    dist.all_reduce(total := part.clone())
    return total


def shard_by_hand(model, forgets=None):
    """Plain tensors and collectives, with no DTensor to say where anything lies."""
    for number, mlp in enumerate(layer.mlp for layer in model.model.layers):
        for linear, dim in ((mlp.gate_proj, 0), (mlp.up_proj, 0), (mlp.down_proj, 1)):
            linear.weight = nn.Parameter(linear.weight.detach().chunk(SIZE, dim)[dist.get_rank()].clone())
        mlp.down_proj.register_forward_hook(lambda _, given, part: SumsForward.apply(part))
        if number != forgets:
            mlp.register_forward_pre_hook(lambda _, given: SumsBackward.apply(*given))


def train(path, style=None, mesh=None, dtype="float32", wrong=None, steps=2):
    """Each of the optimizer's steps has two micro-batches."""
    model = called = SmallLlama(LAYERS[dtype]).to(getattr(torch, dtype))
    if wrong:
        model.get_submodule(wrong).register_forward_pre_hook(lambda _, given: Leaky.apply(*given), prepend=True)
    if style == "tensor":
        shard(model, mesh)
    elif style in ("by hand", "forgetful"):
        shard_by_hand(model, forgets=1 if style == "forgetful" else None)
    elif style == "data":
        called = nn.parallel.DistributedDataParallel(model)
    elif style in ("sharded", "mixed"):
        policy = MixedPrecisionPolicy(torch.bfloat16 if style == "mixed" else None)
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh, mp_policy=policy)
    splits_data = style in ("data", "sharded", "mixed")
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    with dumpd.record(path, model, grads=True, params=True) if path else contextlib.nullcontext():
        for number, batch in enumerate(BATCHES[: 2 * steps, [dist.get_rank()] if splits_data else slice(None)]):
            with called.no_sync() if style == "data" and not number % 2 else contextlib.nullcontext():
                nn.functional.cross_entropy(called(batch)["logits"].flatten(0, 1).float(), batch.flatten()).backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()
    return [getattr(weight, "_local_tensor", weight) for weight in model.parameters()]


class DataParallelTrainer:
    """On rank 1, the module `wrong` has a wrong backward from the second step on."""

    def __init__(self, wrong):
        self.model = nn.parallel.DistributedDataParallel(SmallLlama(2))
        self._optimizer, self._steps = torch.optim.AdamW(self.model.parameters()), 0
        if wrong and dist.get_rank() == 1:
            module = self.model.module.get_submodule(wrong)
            module.register_forward_pre_hook(lambda _, given: Leaky.apply(*given) if self._steps else None)

    def train(self, steps):
        for batch in BATCHES[self._steps : self._steps + steps, [dist.get_rank()]]:
            nn.functional.cross_entropy(self.model(batch)["logits"][0], batch[0]).backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
            self._steps += 1
        return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in self.model.parameters())).hexdigest()


def split_tokens(path, *, ranks=1, reduces=True):
    """Each rank normalises its own tokens, so the norm's gradient must be summed over them. Then all are clipped."""
    torch.manual_seed(0)
    model, tokens = nn.Sequential(nn.RMSNorm(32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)), torch.randn(12, 32)
    with dumpd.record(path, model, grads=True, params=True):
        model(tokens.chunk(ranks)[dist.get_rank()] if ranks > 1 else tokens).sum().backward()
        for weight in list(model.parameters())[0 if reduces else 1 :] if ranks > 1 else ():
            dist.all_reduce(weight.grad)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def padded(path, *, pads_with, masks):
    """`scale` takes the largest value of the batch, with or without its padding."""

    def run(input_ids, attention_mask):
        is_real = attention_mask.bool()
        return model.scale(model.embed(input_ids).masked_fill(~is_real[..., None], pads_with), is_real)

    torch.manual_seed(0)
    scale = Function(lambda x, is_real: x / (x[is_real] if masks else x).abs().max())
    model = Function(run, embed=nn.Embedding(256, 32), scale=scale)
    with dumpd.record(path, model):
        model(input_ids=BATCHES[0], attention_mask=(torch.arange(12) < torch.tensor([[12], [9], [7]])).long())


if __name__ == "__main__":
    folder, number = Path(sys.argv[1]), int(sys.argv[2])
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=SIZE, rank=number)
    ranks = init_device_mesh("cpu", (SIZE,))
    for name in STYLES:
        bare = train(None, name, ranks)
        assert all(map(torch.equal, bare, train(folder / name / "float32", name, ranks)))
        train(folder / name / "bfloat16", name, ranks, "bfloat16")
        for module in WRONG_BACKWARD:
            train(folder / name / module, name, ranks, wrong=module, steps=1)
    for name in ("mixed", "by hand"):
        train(folder / name, name, ranks)
    train(folder / "forgetful", "forgetful", ranks, steps=1)
    split_tokens(folder / "reduced", ranks=SIZE)
    split_tokens(folder / "unreduced", ranks=SIZE, reduces=False)
    padded(folder / "padded", pads_with=torch.nan, masks=number != 1)
    shard(served := SmallLlama(1), ranks)
    with dumpd.record(folder / "operators", served, ops=True, filter='module == "model.layers.0.mlp"'):
        served(BATCHES[0])
    with dumpd.record(folder / "watched", watched := Function(lambda x: x + 1), trigger="nan"):
        for step in range(9):
            watched(torch.tensor([step, torch.nan if (step, number) == (6, 2) else 0]))
            dist.barrier()
    dist.destroy_process_group()
