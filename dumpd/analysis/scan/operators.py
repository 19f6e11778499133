"""What kind of operator a module is, as far as its class or its path says."""

import functools
import re
from typing import Literal

Kind = Literal["attention", "softmax", "mixing", "norm", "activation", "simple", "other"]

_KINDS: dict[Kind, str] = {
    "norm": r"(layer|rms)_?norm",
    "attention": r"(attention|attn|[gm]qa|mha|multi_?head)(?!.*(out|proj|pool|mlp|mask|drop))",
    "softmax": r"softmax$",
    "mixing": r"mixer|mamba|conv(?!1D)|pool|rnn|lstm|gru|norm",
    "simple": r"linear|conv1D|proj|embedding$|dropout|identity|scale",
    "activation": r"activation|[gr]elu|silu|tanh|sigmoid",
}


@functools.lru_cache(maxsize=1024)
def kind_of(module_class: str | None, attribute: str) -> Kind:
    """`attribute` is the last part of its path, which counts where the class says nothing."""
    # transformers' Conv1D is a linear, and torch's Conv1d is not.
    name = (module_class or "").lower().replace("conv1d", "conv1D" if module_class == "Conv1D" else "conv1d")
    kinds = [kind for word in (name, attribute.lower()) for kind, pattern in _KINDS.items() if re.search(pattern, word)]
    is_named_by_path = kinds[:1] == ["attention"] or not module_class
    return kinds[0] if kinds and (is_named_by_path or re.search(_KINDS[kinds[0]], name)) else "other"
