"""transformers' Llama, written again: tokens first, with fused projections, interleaved rotary pairs, a fused add and
norm, and a padded vocabulary. It can stand for one rank of several."""

import torch
from torch import nn
from torch.nn import functional

import dumpd
from tests.support.captures import new_folder

_PADDED_TO = 64


def _linear(weight):
    linear = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    linear.weight = nn.Parameter(weight.detach().clone())
    return linear


class AddNorm(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        self.gain, self.eps = nn.Parameter(theirs.weight.detach().clone()), theirs.variance_epsilon

    def forward(self, x, skip):
        total = x if skip is None else x + skip
        return functional.rms_norm(total, total.shape[-1:], self.gain, self.eps), total


class Mixer(nn.Module):
    def __init__(self, theirs, world):
        super().__init__()
        self.size, self.world, self.scale = theirs.head_dim, world, theirs.scaling
        self.rates = theirs.config.rope_parameters["rope_theta"] ** -(torch.arange(0, self.size, 2) / self.size)
        query, key = (
            each.weight.unflatten(0, (-1, 2, self.size // 2)).transpose(1, 2).flatten(0, 2)
            for each in (theirs.q_proj, theirs.k_proj)
        )
        parts = [world.share(each) for each in (theirs.v_proj.weight, query, key)]
        self.widths = [len(each) for each in parts]
        self.wvqk, self.wo = _linear(torch.cat(parts)), _linear(world.share(theirs.o_proj.weight, 1))

    def forward(self, x):
        value, query, key = (each.unflatten(-1, (-1, self.size)) for each in self.wvqk(x).split(self.widths, -1))
        turns = torch.polar(torch.ones(1), torch.arange(len(x))[:, None, None, None] * self.rates)
        query, key = (
            torch.view_as_real(torch.view_as_complex(each.float().unflatten(-1, (-1, 2)).contiguous()) * turns)
            .flatten(-2)
            .to(x.dtype)
            for each in (query, key)
        )
        heads = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, scale=self.scale, enable_gqa=True)
        return self.world.reduce(self.wo(mixed.permute(2, 0, 1, 3).flatten(2)))


class FeedForward(nn.Module):
    def __init__(self, theirs, world):
        super().__init__()
        self.world = world
        self.w31 = _linear(torch.cat([world.share(each.weight) for each in (theirs.up_proj, theirs.gate_proj)]))
        self.w2 = _linear(world.share(theirs.down_proj.weight, 1))

    def forward(self, x):
        up, gate = self.w31(x).chunk(2, -1)
        return self.world.reduce(self.w2(functional.silu(gate) * up))


class Block(nn.Module):
    def __init__(self, theirs, world):
        super().__init__()
        self.pre, self.mixer = AddNorm(theirs.input_layernorm), Mixer(theirs.self_attn, world)
        self.mid, self.ffn = AddNorm(theirs.post_attention_layernorm), FeedForward(theirs.mlp, world)

    def forward(self, x, skip):
        x, skip = self.pre(x, skip)
        x, skip = self.mid(self.mixer(x), skip)
        return self.ffn(x), skip


class World:
    """One rank. Ranks run in turn, over and over, and each time one more all-reduce has all its terms."""

    def __init__(self, rank=0, size=1, terms=None):
        self.rank, self.size, self.terms, self.count = rank, size, {} if terms is None else terms, 0

    def share(self, weight, axis=0):
        return weight.chunk(self.size, axis)[self.rank]

    def reduce(self, x):
        if self.size == 1:
            return x
        self.count += 1
        self.terms[self.count, self.rank] = x
        return sum(self.terms.get((self.count, rank), x) for rank in range(self.size))


class Rewritten(nn.Module):
    def __init__(self, theirs, world=None):
        super().__init__()
        self.world, body = world or World(), theirs.model
        self.tok = nn.Embedding.from_pretrained(body.embed_tokens.weight.detach().clone())
        self.blocks = nn.ModuleList(Block(each, self.world) for each in body.layers)
        self.last = AddNorm(body.norm)
        self.out = _linear(functional.pad(theirs.lm_head.weight, (0, 0, 0, -theirs.config.vocab_size % _PADDED_TO)))
        self.eval()

    def forward(self, tokens):
        self.world.count = 0
        x, skip = self.tok(tokens.T), None
        for block in self.blocks:
            x, skip = block(x, skip)
        return self.out(self.last(x, skip)[0])


@torch.no_grad()
def on_ranks(parent, theirs, tokens, size, bug=lambda model, rank: None):
    terms, folder = {}, new_folder(parent)
    models = [Rewritten(theirs, World(rank, size, terms)) for rank in range(size)]
    for rank, model in enumerate(models):
        bug(model, rank)
    for model in models * (2 * len(theirs.model.layers)):
        model(tokens)
    for rank, model in enumerate(models):
        with dumpd.record(folder, model, parallel={"tp": (rank, size)}):
            model(tokens)
    return dumpd.load(folder)
