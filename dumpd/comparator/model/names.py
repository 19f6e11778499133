"""What a name says about a value's place in the model. No limit depends on it."""

import functools
import re

HEADS = r"(^|\.)(lm_head|embed_out|output_layer)\.output(\.0)?$"
"""The result of a language model's last linear."""
LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
"""A part of a path that is all digits. The first one is the layer's number."""

_ONE_EXPERT = re.compile(r"(?<!shared_)experts?[._]\d+", re.IGNORECASE)


def is_one_expert(name: str) -> bool:
    """Whether the name lies inside one numbered expert. Ranks differ in which experts they hold."""
    return _ONE_EXPERT.search(name) is not None


def layer_path(module: str) -> str:
    """The path of the numbered layer that holds the module, or else the module's own."""
    return module[: found.end()] if (found := LAYER_NUMBER.search(module)) else module


@functools.lru_cache(maxsize=2**14)
def in_any_layer(name: str) -> str:
    """The name with `#` for its layer's number, so that it equals its counterparts' in other layers."""
    return LAYER_NUMBER.sub("#", name, count=1)
