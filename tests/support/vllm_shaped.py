"""A model with vLLM's module tree and calling conventions, and the weights of one of transformers'."""

import copy

import torch
import transformers
from torch import nn
from torch.nn import functional

from dumpd.engines import Adapter, EngineStep, Packing

VOCABULARY, PADDED_VOCABULARY, HEAD = 100, 128, 8


def reference(family="Llama", dtype=torch.float32, **options):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": HEAD, "pad_token_id": None}
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**sizes | options, **heads, initializer_range=0.1)
    return getattr(transformers, f"{family}ForCausalLM")(config).to(dtype).eval()


class ParallelLinear(nn.Module):
    def __init__(self, *parts):
        super().__init__()
        self.weight = nn.Parameter(torch.cat([part.weight for part in parts]))
        self.bias = None if parts[0].bias is None else nn.Parameter(torch.cat([part.bias for part in parts]))

    def forward(self, input_):
        return functional.linear(input_, self.weight, self.bias), None


class RMSNorm(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        self.weight, self.normalize = theirs.weight, theirs.forward

    def forward(self, x, residual=None):
        return self.normalize(x) if residual is None else (self.normalize(x + residual), x + residual)


class VocabParallelEmbedding(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        self.weight = nn.Parameter(functional.pad(theirs.weight, (0, 0, 0, PADDED_VOCABULARY - VOCABULARY)))

    def forward(self, input_):
        return self.weight[input_]


class RotaryEmbedding(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.rates = config.rope_parameters["rope_theta"] ** -(torch.arange(0, HEAD, 2) / HEAD)

    def forward(self, positions, query, key):
        angles = (positions[:, None] * self.rates).repeat(1, 2)[:, None]

        def turned(flat):
            x = flat.unflatten(-1, (-1, HEAD))
            swapped = torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1)
            return (x * angles.cos() + swapped * angles.sin()).flatten(1).to(flat.dtype)

        return turned(query), turned(key)


class Attention(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, query, key, value):
        heads = (each.unflatten(-1, (-1, HEAD)).transpose(0, 1) for each in (query, key, value))
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, scale=self.scale, enable_gqa=True)
        return mixed.transpose(0, 1).flatten(1)


class SelfAttention(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        self.qkv_proj = ParallelLinear(theirs.q_proj, theirs.k_proj, theirs.v_proj)
        self.o_proj = ParallelLinear(theirs.o_proj)
        self.rotary_emb, self.attn = RotaryEmbedding(theirs.config), Attention(theirs.scaling)
        if hasattr(theirs, "q_norm"):
            self.q_norm, self.k_norm = RMSNorm(theirs.q_norm), RMSNorm(theirs.k_norm)

    def forward(self, positions, hidden_states):
        query, key, value = self.qkv_proj(hidden_states)[0].split([4 * HEAD, 2 * HEAD, 2 * HEAD], -1)
        if hasattr(self, "q_norm"):
            query = self.q_norm(query.unflatten(-1, (-1, HEAD))).flatten(1)
            key = self.k_norm(key.unflatten(-1, (-1, HEAD))).flatten(1)
        return self.o_proj(self.attn(*self.rotary_emb(positions, query, key), value))[0]


class ActAndMul(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        self.activate = theirs.forward

    def forward(self, x):
        gate, up = x.chunk(2, -1)
        return self.activate(gate) * up


class MLP(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        self.gate_up_proj = ParallelLinear(theirs.gate_proj, theirs.up_proj)
        self.down_proj, self.act_fn = ParallelLinear(theirs.down_proj), ActAndMul(theirs.act_fn)

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_up_proj(x)[0]))[0]


class DecoderLayer(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        self.self_attn, self.mlp = SelfAttention(theirs.self_attn), MLP(theirs.mlp)
        for name, child in theirs.named_children():
            if name.endswith("layernorm"):
                self.add_module(name, RMSNorm(child))

    def forward(self, positions, hidden_states, residual):
        if residual is None:
            x, residual = self.input_layernorm(hidden_states), hidden_states
        else:
            x, residual = self.input_layernorm(hidden_states, residual)
        x = self.self_attn(positions=positions, hidden_states=x)
        if not hasattr(self, "pre_feedforward_layernorm"):
            x, residual = self.post_attention_layernorm(x, residual)
            return self.mlp(x), residual
        x, residual = self.pre_feedforward_layernorm(self.post_attention_layernorm(x), residual)
        return self.post_feedforward_layernorm(self.mlp(x)), residual


class Body(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        self.embed_tokens = VocabParallelEmbedding(theirs.embed_tokens)
        self.layers, self.norm = nn.ModuleList(map(DecoderLayer, theirs.layers)), RMSNorm(theirs.norm)
        self.scale = getattr(theirs.embed_tokens, "embed_scale", 1)

    def forward(self, input_ids, positions):
        x, residual = self.embed_tokens(input_ids) * self.scale, None
        for layer in self.layers:
            x, residual = layer(positions, x, residual)
        return self.norm(x, residual)[0]


class LogitsProcessor(nn.Module):
    def __init__(self, cap):
        super().__init__()
        self.cap = cap

    def forward(self, lm_head, hidden_states):
        logits = functional.linear(hidden_states, lm_head.weight)[:, :VOCABULARY]
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


class CausalLM(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        self.model = Body(theirs.model)
        self.lm_head = VocabParallelEmbedding(theirs.lm_head)
        self.logits_processor = LogitsProcessor(getattr(theirs.config, "final_logit_softcapping", None))

    def forward(self, input_ids, positions):
        return self.model.forward(input_ids, positions)  # As in vLLM, no hook sees this call.


def like_vllms(theirs):
    return type(type(theirs).__name__, (CausalLM,), {"__module__": "vllm.models"})(copy.deepcopy(theirs)).eval()


def prefill(model, tokens, request="r"):
    positions = torch.arange(len(tokens))
    with Adapter("vllm").step(
        model, EngineStep([request], lambda: Packing([request], [len(tokens)], tokens, positions))
    ):
        hidden = model(input_ids=tokens, positions=positions)
    return model.logits_processor(model.lm_head, hidden[-1:])
