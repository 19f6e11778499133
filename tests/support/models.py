import torch
from torch import nn

from dumpd.demo.small_llama import SmallLlama

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Function(nn.Module):
    """Any function as a module, with any modules as its children."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)).eval()


def llama(kind="built-in", dtype=torch.float32, attention="sdpa", layers=4):
    if kind == "built-in":
        return SmallLlama(layers).to(dtype).eval()
    from transformers import LlamaConfig, LlamaForCausalLM

    if kind == "hub":
        return LlamaForCausalLM.from_pretrained(HUB_MODEL, dtype=dtype, attn_implementation=attention).eval()
    names = "vocab_size num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"
    sizes = (49152, 30, 576, 1536, 9, 3) if kind == "shaped like the hub's" else (256, layers, 96, 192, 6, 3)
    torch.manual_seed(0)
    config = LlamaConfig(attn_implementation=attention, **dict(zip(names.split(), sizes, strict=True)))
    return LlamaForCausalLM(config).to(dtype).eval()


def prompt(length=12):
    return (torch.arange(length) * 37 % 256).unsqueeze(0)
