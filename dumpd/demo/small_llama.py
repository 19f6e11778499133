"""A small Llama with seeded random weights, for machines without transformers or the hub."""

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 256
_HIDDEN, _HEAD, _HEADS, _KEY_VALUE_HEADS, _INNER = 96, 16, 6, 3, 192


class Attention(nn.Module):
    """Causal grouped-query attention with rotary positions."""

    def __init__(self) -> None:
        super().__init__()
        self.q_proj = nn.Linear(_HIDDEN, _HEADS * _HEAD, bias=False)
        self.k_proj = nn.Linear(_HIDDEN, _KEY_VALUE_HEADS * _HEAD, bias=False)
        self.v_proj = nn.Linear(_HIDDEN, _KEY_VALUE_HEADS * _HEAD, bias=False)
        self.o_proj = nn.Linear(_HEADS * _HEAD, _HIDDEN, bias=False)

    def forward(self, hidden_states: Tensor) -> Tensor:
        projections = (self.q_proj, self.k_proj, self.v_proj)
        query, key, value = (each(hidden_states).unflatten(-1, (-1, _HEAD)).transpose(1, 2) for each in projections)
        mixed = functional.scaled_dot_product_attention(
            _rotate(query), _rotate(key), value, is_causal=True, enable_gqa=True
        )
        output: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return output


class MLP(nn.Module):
    """The gated feed-forward block."""

    def __init__(self) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(_HIDDEN, _INNER, bias=False)
        self.up_proj = nn.Linear(_HIDDEN, _INNER, bias=False)
        self.down_proj = nn.Linear(_INNER, _HIDDEN, bias=False)
        self.act_fn = nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return output


class Layer(nn.Module):
    """One decoder layer, with a norm before its attention and before its MLP."""

    def __init__(self) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(_HIDDEN, eps=1e-5)
        self.self_attn = Attention()
        self.post_attention_layernorm = nn.RMSNorm(_HIDDEN, eps=1e-5)
        self.mlp = MLP()

    def forward(self, hidden_states: Tensor) -> Tensor:
        hidden_states = hidden_states + self.self_attn(self.input_layernorm(hidden_states))
        output: Tensor = hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))
        return output


class Decoder(nn.Module):
    """The embedding, the layers and the final norm."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, _HIDDEN)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
        self.norm = nn.RMSNorm(_HIDDEN, eps=1e-5)

    def forward(self, input_ids: Tensor) -> Tensor:
        hidden_states = self.embed_tokens(input_ids)
        for layer in self.layers:
            hidden_states = layer(hidden_states)
        output: Tensor = self.norm(hidden_states)
        return output


class SmallLlama(nn.Module):
    """A causal language model whose modules have the names that transformers gives a Llama's."""

    def __init__(self, layers: int = 4) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.model = Decoder(layers)
            self.lm_head = nn.Linear(_HIDDEN, VOCABULARY, bias=False)

    def forward(self, input_ids: Tensor) -> dict[str, Tensor]:
        return {"logits": self.lm_head(self.model(input_ids))}


def _rotate(heads: Tensor) -> Tensor:
    angles = torch.arange(heads.shape[-2]).outer(10_000 ** -torch.linspace(0, 1, _HEAD // 2)).to(heads)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()], -1)
