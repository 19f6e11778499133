"""Turns token ids into text, with a tokenizer that the user names."""

from typing import Any

from dumpd.comparator.explain.inventory import Decode
from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import first_line


def load_decoder(name: str) -> Decode:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise InvalidValueError("A tokenizer needs transformers. Run: pip install transformers") from None
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        reason = first_line(error)
        raise InvalidValueError(
            f"The tokenizer {name!r} cannot be loaded: {reason}. Give a hub id or a folder."
        ) from None
    size = len(tokenizer)
    return lambda ids: str(tokenizer.decode([token for token in ids if 0 <= token < size]))
