"""What is particular to a serving engine's capture."""

import re

from dumpd.comparator.model.options import Options
from dumpd.comparator.pairing.bundles import Bundle, Side
from dumpd.core.errors import InvalidValueError

_SERVING_ENGINES = ("vllm", "sglang")
_KNOWN_BY_TRANSFORMERS_NAMES = re.compile(r"Llama|Mistral|Mixtral|Qwen|Phi3|Gemma|Granite|Cohere|GPT2")
"""Users' filters and scripts know these families' tensors by transformers' names, such as q_proj."""


def takes_the_baselines_names(baseline: Side, target: Side, options: Options) -> bool:
    if (
        not _is_served(target)
        or _is_served(baseline)
        or not ("" in baseline.tree.modules and "" in target.tree.modules)
    ):
        return False
    # Where vLLM serves a model through transformers, only the body's class tells the family.
    classes = (each.module_class for each in target.tree.modules.values() if not each.parent)
    return any(map(_KNOWN_BY_TRANSFORMERS_NAMES.search, classes)) or options.preset == "vllm_transformers"


def check_statistics(baseline: Side, target: Side) -> None:
    if _is_served(baseline) != _is_served(target) and baseline.tree.modules and target.tree.modules:
        raise InvalidValueError(
            "The serving engine fuses tensors that transformers keeps apart, and statistics cannot be split. "
            'To compare the two, capture both with "mode": "tensors".'
        )


def is_short_of_the_head(result: Bundle) -> bool:
    """vLLM's root returns hidden states. They do not become the step's result because a filter left the logits out."""
    side = result.side
    has_a_later_head = _is_served(side, ("vllm",)) and "logits_processor" in side.tree.modules
    return has_a_later_head and side.is_filtered and result.entry.is_of_root("output")


def _is_served(side: Side, engines: tuple[str, ...] = _SERVING_ENGINES) -> bool:
    return any(rank.manifest.engine in engines for each in side.replicas[:1] for rank in each.ranks)
