"""The demo's two models, behind one way to continue a prompt."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from dumpd.demo.small_llama import SmallLlama

_CACHE_KEYS = ("cache", "past_key_values")
"""transformers has had both names for its key-value cache."""


@dataclass(frozen=True)
class TextGenerator:
    """A language model with its tokenizer."""

    model: torch.nn.Module
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]

    def generate(self, prompt: str, count: int) -> str:
        """Decodes greedily. Each new token takes one forward pass, which is one step of a capture."""
        tokens, cache = self.encode(prompt), dict[str, Any]()
        given = len(tokens)
        with torch.no_grad():
            for _ in range(count):
                output = self.model(torch.tensor([tokens[-1:] if cache else tokens]), **cache)
                cache = {key: output[key] for key in output if key in _CACHE_KEYS}
                token = output["logits"][0, -1].argmax()
                if dist.is_initialized():
                    dist.broadcast(token, 0)
                tokens.append(int(token))
        return self.decode(tokens[given:])


def load_generator(folder: str | None) -> TextGenerator:
    """The transformers model in `folder`, or else the built-in one, whose tokens are bytes."""
    if folder is None:
        return TextGenerator(
            SmallLlama().eval(), lambda text: list(text.encode()), lambda tokens: bytes(tokens).hex(" ")
        )
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return TextGenerator(model.eval(), tokenizer.encode, tokenizer.decode)
