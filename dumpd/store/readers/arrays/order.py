"""Puts arrays in the order in which they were likeliest computed. The order picks the cause, and sets no limit."""

import re
from collections.abc import Sequence

_LAYER = re.compile(r"(?:^|[./]|(?:layer|block|state|hidden)s?_?)(\d{1,6})(?=$|[./_])", re.IGNORECASE)
_FIRST = re.compile(r"^(inputs?|pixel_values)(\b|_)|(_ids|mask|positions)$|embed(?!_out)|(^|\W)w[tp]e\b", re.IGNORECASE)
_LAST = re.compile(r"logits|probs|loss|^outputs?\b", re.IGNORECASE)


def layer_of(name: str) -> int | None:
    """As in `layers.3.mlp`, `/h.3/Add` or `block_3`. The number in `output.0` is no layer's."""
    found = _LAYER.search(name)
    return int(found[1]) if found and not name[: found.start(1)].endswith(("input.", "output.")) else None


def shows_an_order(names: Sequence[str]) -> bool:
    """Whether a list of names may be in the order of execution, and was neither sorted nor shuffled on its way."""
    layers: dict[str, list[int]] = {}
    for name in names:
        if (layer := layer_of(name)) is not None:
            layers.setdefault(_stack_of(name), []).append(layer)
    return list(names) != sorted(names) and all(each == sorted(each) for each in layers.values())


def guessed_place(name: str) -> tuple[object, ...]:
    """A key to sort by: inputs and embeddings, then the layers by number, then the rest, and the results last."""
    layer = layer_of(name)
    stage = 1 if layer is not None else 0 if _FIRST.search(name) else 3 if _LAST.search(name) else 2
    # A module's inputs come before its children, and its result after them.
    words = [_word_key(word) for word in re.findall(r"\d+|[^\d./]+", name)]
    return stage, layer or 0, [*words, _word_key("output")], name


def _stack_of(name: str) -> str:
    return re.split(r"\d", name, maxsplit=1)[0]


def _word_key(word: str) -> tuple[int, int, str]:
    if word.isdecimal():
        return 1, len(digits := word.lstrip("0")), digits
    return (0 if word.startswith("input") else 3 if word in ("output", "out") else 2), 0, word
