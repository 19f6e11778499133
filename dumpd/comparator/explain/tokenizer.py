"""Turns token ids into text, with a tokenizer that the user names, or else with the captured model's own."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from dumpd.comparator.explain.inventory import Decode
from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import first_line
from dumpd.store.capture import Capture
from dumpd.store.format.tokenizer import Vocabulary, tokenizer_on_this_machine
from dumpd.store.readers.interface import RankReader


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
    """That of the first capture which carries its model's tokenizer, or whose model's is on this machine."""
    for capture in captures:
        ranks = [rank for replica in capture.replicas for rank in replica.ranks]
        readers: list[Callable[[], bytes | None]] = [partial(_first_copy, ranks)]
        readers += [partial(tokenizer_on_this_machine, rank.manifest) for rank in ranks[:1]]
        for read in readers:
            with contextlib.suppress(Exception):  # Ids will do, where the file is damaged or the name is no model's.
                if data := read():
                    return Vocabulary(data).decode
    return None


def _first_copy(ranks: list[RankReader]) -> bytes | None:
    """Only one is read, since each of a thousand ranks could bring a small file that takes a second to refuse."""
    return next((data for rank in ranks if (data := rank.read_tokenizer()) is not None), None)
