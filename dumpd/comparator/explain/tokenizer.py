"""Turns token ids into text, with a tokenizer that the user names, or else with the captured model's own."""

import contextlib
from pathlib import Path
from typing import Any

from dumpd.comparator.explain.inventory import Decode
from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import first_line
from dumpd.store.capture import Capture

_FILE = "tokenizer.json"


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


def own_decoder(*captures: Capture) -> Decode | None:
    """That of the first captured model whose tokenizer is on this machine.

    A capture is untrusted, so its model's name only picks a file of plain JSON: nothing is fetched, and no code runs.
    """
    for manifest in (replica.ranks[0].manifest for capture in captures for replica in capture.replicas[:1]):
        with contextlib.suppress(Exception):  # Ids will do, where the libraries are missing or refuse the name or file.
            if manifest.model and (file := _tokenizer_file(manifest.model, manifest.cwd)):
                return _decoder_from(file)
    return None


def _tokenizer_file(model: str, cwd: str | None) -> str | None:
    if (file := Path(cwd or "", model, _FILE)).is_file():
        return str(file)
    from huggingface_hub import try_to_load_from_cache

    return found if isinstance(found := try_to_load_from_cache(model, _FILE), str) else None


def _decoder_from(file: str) -> Decode:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(file)
    size = tokenizer.get_vocab_size()
    return lambda ids: str(tokenizer.decode([token for token in ids if 0 <= token < size], skip_special_tokens=False))
