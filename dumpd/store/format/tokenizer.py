"""The copy of a model's tokenizer that a capture with logits carries, and the text of each token in it.

A capture is untrusted, so the file is read as plain JSON: nothing is fetched, and no code runs.
"""

import gzip
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from dumpd.store.format.records import Manifest

TOKENIZER_FILE = "tokenizer.json.gz"
_OWN_FILE = "tokenizer.json"
_MAX_BYTES = 64 * 2**20
_MAX_COMMAS = 2**20
"""A parsed token takes twenty times its bytes in the file, so their number has a limit too."""
_MAX_TOKEN_LENGTH = 256
_GZIP = 16 + zlib.MAX_WBITS
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {256 + at: byte for at, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)}
"""Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on."""


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _Model(msgspec.Struct):
    vocab: msgspec.Raw


class _Tokenizer(msgspec.Struct):
    model: _Model
    added_tokens: msgspec.Raw = msgspec.Raw(b"[]")
    decoder: msgspec.Raw = msgspec.Raw()


class Vocabulary:
    """Spells tokens from a `tokenizer.json`, so that a controller needs no tokenizer's library."""

    def __init__(self, data: bytes) -> None:
        file = msgspec.json.decode(data, type=_Tokenizer)
        if bytes(file.model.vocab).count(b",") + bytes(file.added_tokens).count(b",") > _MAX_COMMAS:
            raise ValueError("The tokenizer has too many tokens.")
        vocab = msgspec.json.decode(file.model.vocab, type=dict[str, int] | list[tuple[str, float]])
        added = msgspec.json.decode(file.added_tokens, type=list[_AddedToken])
        if isinstance(vocab, dict):
            self._pieces = {token: piece for piece, token in vocab.items()}
        else:
            self._pieces = {token: piece for token, (piece, _) in enumerate(vocab)}
        self._added = {each.id: each.content for each in added}
        self._is_byte_level = b'"ByteLevel"' in bytes(file.decoder)

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self._bytes_of, tokens)).decode(errors="replace")

    def _bytes_of(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token][:_MAX_TOKEN_LENGTH].encode()
        piece = self._pieces.get(token, "")[:_MAX_TOKEN_LENGTH]
        if self._is_byte_level:
            return piece.translate(_BYTES).encode("latin-1", errors="replace")
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):  # SentencePiece's spelling of a byte, and of a space.
            return bytes.fromhex(byte[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()


def tokenizer_on_this_machine(manifest: Manifest) -> bytes | None:
    """Looks in the model's folder, and then in the Hugging Face cache."""
    if not manifest.model:
        return None
    if not (file := Path(manifest.cwd or "", manifest.model, _OWN_FILE)).is_file():
        from huggingface_hub import try_to_load_from_cache

        if not isinstance(cached := try_to_load_from_cache(manifest.model, _OWN_FILE), str):
            return None
        file = Path(cached)
    return file.read_bytes() if file.stat().st_size <= _MAX_BYTES else None


def packed(tokenizer: bytes) -> bytes:
    return gzip.compress(tokenizer, compresslevel=1)


def read_packed(path: Path) -> bytes | None:
    """What is too large is cut, and then fails to parse. Python's `gzip` would read a header of any length."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return zlib.decompressobj(_GZIP).decompress(file.read(_MAX_BYTES), _MAX_BYTES)
