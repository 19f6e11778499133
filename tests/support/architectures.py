"""Models to plant bugs in: where their parts are, and what to feed them."""

import functools
from dataclasses import dataclass, field, replace

import torch
import transformers

TEXTS = [
    "A tensor-parallel model splits each matrix over several ranks, which add up their parts after every layer. "
    "When one rank forgets to, nothing crashes: the answers merely get a little worse, and nobody knows why. "
    "The usual remedy is to print a few numbers, restart the cluster, and stare at two columns until they differ.",
    "def merge(left, right):\n    out = []\n    while left and right:\n        out.append((left if left[0] < right[0] "
    "else right).pop(0))\n    return out + left + right\n\nprint(merge([1, 4, 9, 16], [2, 3, 5, 7, 11, 13]))  # sorted",
    "The ferry left at 6:45, twenty minutes late, and by noon the fog had swallowed both shores. Der Kapitän sagte "
    "nichts. We ate cold potatoes, counted 312 gulls, and argued about whether a lighthouse can be lonely. It can't!",
    "Question: A train covers 180 km in 2.5 hours. How far does it go in 40 minutes at the same speed? Answer: its "
    "speed is 180 / 2.5 = 72 km/h, so in 2/3 of an hour it covers 48 km. Question: And in a day? Answer: 1,728 km.",
]


@dataclass(frozen=True)
class Architecture:
    """Paths are relative to a layer."""

    source: str
    layers: str
    norm: str
    attention: str
    projections: tuple[str, ...]
    """Query, key and value; or one that holds all three."""
    attention_out: str
    mlp: str
    ups: tuple[str, ...] = ()
    down: str | None = None
    activation: str | None = None
    router: str | None = None
    task: str = "causal"
    ranks: int = 2
    has_rope: bool = False
    has_bias: bool = True
    config: dict = field(default_factory=dict, hash=False)
    """Changes to the hub's config; or all of it, for a `source` that is a model type and has random weights."""

    def build(self, dtype=torch.float32, attention="sdpa"):
        maker = transformers.AutoModelForCausalLM if self.task == "causal" else transformers.AutoModel
        options = {"dtype": dtype, "attn_implementation": attention, **self.config}
        torch.manual_seed(0)
        if "/" in self.source:
            return maker.from_pretrained(self.source, **options).eval()
        model = maker.from_config(
            transformers.AutoConfig.for_model(self.source, **self.config), attn_implementation=attention
        )
        for name, weight in model.named_parameters():
            noise = torch.randn_like(weight) * (0.1 if weight.ndim == 1 else 0)
            weight.data = (weight.data + noise * (1 if "bias" in name or "norm" in name else 0)).to(dtype)
        return model.eval()

    def with_layers(self, count):
        return replace(self, config={**self.config, "num_hidden_layers": count})

    def samples(self, first, length=48):
        """Three inputs, of which each is shorter than the last where that is possible."""
        generator = torch.Generator().manual_seed(first)
        if self.task == "vision":
            coarse = torch.randn(3, 3, 14, 14, generator=generator)
            return list(torch.nn.functional.interpolate(coarse, 224 if "224" in self.source else 112, mode="bicubic"))
        lengths = (length, length * 2 // 3, length // 2)
        if "/" not in self.source:
            return [torch.randint(1, self.config["vocab_size"], (each,), generator=generator) for each in lengths]
        texts = (TEXTS[(first + at) % len(TEXTS)] * (1 + length // 40) for at in range(3))
        return [
            torch.tensor(_tokenizer(self.source).encode(text)[:each]) for text, each in zip(texts, lengths, strict=True)
        ]


@functools.cache
def _tokenizer(source):
    return transformers.AutoTokenizer.from_pretrained(source)


def _under(parent, *names):
    return tuple(f"{parent}.{name}" for name in names)


_QKV = ("q_proj", "k_proj", "v_proj")
_LLAMA = Architecture(
    "HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers", "input_layernorm", "self_attn", _under("self_attn", *_QKV),
    "self_attn.o_proj", "mlp", ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj", "mlp.act_fn", ranks=3, has_rope=True,
    has_bias=False,
)  # fmt: skip
_GPT2 = Architecture(
    "distilbert/distilgpt2", "transformer.h", "ln_1", "attn", ("attn.c_attn",), "attn.c_proj", "mlp", ("mlp.c_fc",),
    "mlp.c_proj", "mlp.act",
)  # fmt: skip
_BERT = Architecture(
    "sentence-transformers/all-MiniLM-L6-v2", "encoder.layer", "output.LayerNorm", "attention.self",
    _under("attention.self", "query", "key", "value"), "attention.output.dense", "intermediate",
    ("intermediate.dense",), "output.dense", "intermediate.intermediate_act_fn", task="encoder",
)  # fmt: skip
_DINO = Architecture(
    "facebook/dinov2-small", "encoder.layer", "norm1", "attention", _under("attention", *_QKV), "attention.o_proj",
    "mlp", ("mlp.fc1",), "mlp.fc2", "mlp.activation_fn", task="vision",
)  # fmt: skip
_NEOX = Architecture(
    "EleutherAI/pythia-70m", "gpt_neox.layers", "input_layernorm", "attention", ("attention.query_key_value",),
    "attention.dense", "mlp", ("mlp.dense_h_to_4h",), "mlp.dense_4h_to_h", "mlp.act", has_rope=True,
)  # fmt: skip
_SMALL = {
    "vocab_size": 256, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 4, "num_attention_heads": 4,
    "num_key_value_heads": 2, "initializer_range": 0.08,
}  # fmt: skip
_MIXTRAL = replace(
    _LLAMA, source="mixtral", ups=(), down=None, activation=None, router="mlp.gate", ranks=2,
    config={**_SMALL, "num_local_experts": 8},
)  # fmt: skip
_GRANITE = replace(
    _MIXTRAL, source="ibm-granite/granite-3.1-1b-a400m-instruct", mlp="block_sparse_moe",
    router="block_sparse_moe.router", config={"num_hidden_layers": 4},
)  # fmt: skip

RANDOM = {
    "llama": replace(
        _LLAMA, source="llama", ranks=2, has_bias=True, config={**_SMALL, "attention_bias": True, "rms_norm_eps": 1e-5}
    ),
    "mixtral": _MIXTRAL,
}
"""They need no hub."""

TUNING = {
    "SmolLM2-135M": _LLAMA,
    "distilgpt2": _GPT2,
    "GPT-2": replace(_GPT2, source="openai-community/gpt2", ranks=3),
    "Pythia-70M": _NEOX,
    "MiniLM": _BERT,
    "DINOv2": _DINO,
}
"""The rule was set on these and on the random ones."""

_FEW = {"num_hidden_layers": 5}
HELD_OUT = {
    "SmolLM2-360M": replace(_LLAMA, source="HuggingFaceTB/SmolLM2-360M-Instruct", ranks=5, config=_FEW),
    "GPT-2 medium": replace(_GPT2, source="openai-community/gpt2-medium", config={"n_layer": 5}),
    "Granite MoE": _GRANITE,
    "RoBERTa": replace(_BERT, source="FacebookAI/roberta-base", ranks=4, config=_FEW),
    "ViT": replace(
        _DINO,
        source="google/vit-base-patch16-224",
        layers="layers",
        norm="layernorm_before",
        ranks=3,
        config={"num_hidden_layers": 3},
    ),
}
"""Cut to their first layers, so that the benchmark ends within the hour on two cores."""

WHOLE = {f"whole {name}": replace(HELD_OUT[name], config={}) for name in ("SmolLM2-360M", "RoBERTa")}
"""With all their 32 and 12 layers, over which noise builds up."""
