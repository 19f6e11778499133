"""What kind of operator a module is, as far as its class or its path says. Anything else is given more room."""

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
_ROUTER = re.compile(r"(^|[._])(gate|gating|router)$|rout", re.IGNORECASE)
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_ONE_EXPERT = re.compile(r"(?<!shared_)experts?[._]\d+", re.IGNORECASE)


@functools.lru_cache(maxsize=1024)
def kind_of(module_class: str | None, attribute: str) -> Kind:
    """`attribute` is the last part of its path, which counts where the class says nothing."""
    # transformers' Conv1D is a linear, and torch's Conv1d is not.
    name = (module_class or "").lower().replace("conv1d", "conv1D" if module_class == "Conv1D" else "conv1d")
    kinds = [kind for word in (name, attribute.lower()) for kind, pattern in _KINDS.items() if re.search(pattern, word)]
    is_named_by_path = kinds[:1] == ["attention"] or not module_class
    return kinds[0] if kinds and (is_named_by_path or re.search(_KINDS[kinds[0]], name)) else "other"


@functools.lru_cache(maxsize=2**14)
def is_router(path: str | None, module_class: str | None) -> bool:
    return any(_ROUTER.search(word or "") for word in ((path or "").rpartition(".")[2], module_class))


def is_one_expert(name: str) -> bool:
    """Ranks differ in which of these they have."""
    return _ONE_EXPERT.search(name) is not None


@functools.lru_cache(maxsize=2**14)
def in_any_layer(name: str) -> str:
    """The same for a module's or a tensor's counterparts in other layers."""
    return _LAYER_NUMBER.sub("#", name, count=1)
