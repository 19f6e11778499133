"""Reads a step's token metadata on each rank: ids, positions, the attention mask, sequence bounds and request ids."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np
import xxhash

from dumpd.comparator.align.layouts.plans import content_of
from dumpd.comparator.align.tokens.media import Media
from dumpd.comparator.model.dims import Dims, parse_dims
from dumpd.comparator.pairing.bundles import Place, Side
from dumpd.comparator.pairing.encoders import encoder_inputs, own_ids, word_of
from dumpd.core.errors import DumpdError
from dumpd.store.format.dtypes import Array, epsilon, is_exact
from dumpd.store.readers.interface import Stored

_MAX_SAMPLES, _MAX_MEDIA = 4096, 4
_WORDS = {
    "positions": ("positions", "position_ids", "cache_position"),
    "mask": ("attention_mask",),
    "lengths": ("seq_lens",),
    "ends": ("cu_seqlens_q", "cu_seq_lens_q", "cu_seqlens"),
    "padded_ends": ("cu_seqlens_q_padded",),
    "logit_owners": ("logit_owners",),
    "requests": ("rids", "request_ids", "req_pool_indices"),
}
_DECODERS_WORDS = {
    **_WORDS,
    "positions": ("decoder_position_ids", *_WORDS["positions"]),
    "mask": ("decoder_attention_mask",),
}


@dataclass(eq=False)
class TokenMetadata:
    """What one rank was told about its tokens in one step."""

    ids: Array
    rank: int
    parallel: Mapping[str, tuple[int, int]]
    dims: Dims | None = None
    has_cache: bool = False
    """Whether the root was passed an object, which is how a key-value cache is passed."""
    arrays: dict[str, Array] = field(default_factory=dict)
    """Everything but the ids, under the keys of `_WORDS`."""
    has_other_rows: bool = False
    """Whether the root was also given floats with as many rows, which need not be these tokens'."""
    encoder: "TokenMetadata | None" = None
    """An encoder-decoder's source text. Its ids are all 0 where only its mask was captured."""
    media: list[Media] = field(default_factory=list)
    is_decoders: bool = False
    """Whether the ids are those of an encoder-decoder's decoder."""
    is_encoding: bool = False
    """Whether an encoder-decoder's encoder was given its input in this step."""

    @property
    def content(self) -> Hashable:
        """A key that is equal for ranks that were given the same batch."""
        arrays = self.ids, *self.arrays.values(), *(each.sketches for each in self.media)
        held = (each.tobytes() for each in arrays if each.dtype.kind != "U")
        return self.ids.shape, self.encoder and self.encoder.content, *held


def read_metadata(side: Side, place: Place, *, as_samples: bool = False) -> list[TokenMetadata]:
    return metadata_in(side, stored_metadata(side, place), as_samples=as_samples)


def stored_metadata(side: Side, place: Place) -> list[list[Stored]]:
    """The entries that may hold token metadata, for each rank of the first pipeline stage."""
    stage_of = side.stages[place.replica].of_rank
    return [side.readers[rank].token_metadata(place.step) for rank in place.replica.ranks if not stage_of[rank.rank]]


def is_given_embeddings(side: Side, place: Place) -> bool:
    """Whether a step without ids has run tokens all the same."""
    entries = (item.entry for stored in stored_metadata(side, place) for item in stored)
    return any(entry.is_tensor and word_of(entry) == "inputs_embeds" for entry in entries)


def stored_samples(ranks: list[list[Stored]]) -> set[Hashable]:
    """The checksums of the inputs that `as_samples` would read."""
    return {content_of(item) for stored in ranks for item in _first_inputs(stored)}


def metadata_in(side: Side, ranks: list[list[Stored]], *, as_samples: bool = False) -> list[TokenMetadata]:
    """Returns the metadata of each rank that has any.

    It returns none at all if a rank ran several batches in the step, since their tensors cannot be told apart.
    """
    found: list[TokenMetadata] = []
    for stored in ranks:
        ids = _first_inputs(stored) if as_samples else own_ids(stored)
        if len({item.entry.checksum or repr(item.entry.value) for item in ids}) > 1:
            return []
        # A damaged file or bad dims are reported with that tensor's own record.
        with contextlib.suppress(DumpdError):
            if ids and (metadata := _samples(ids[0]) if as_samples else _metadata(side, ids[0], stored)):
                twin = next((other for other in found[-1:] if other.content == metadata.content), None)
                # Every step's metadata stays in memory, so ranks with equal metadata share their arrays.
                if twin:
                    metadata.ids, metadata.arrays = twin.ids, twin.arrays
                found.append(metadata)
    return found


def _first_inputs(stored: list[Stored]) -> list[Stored]:
    inputs = [item for item in stored if item.entry.is_of_root("input") and item.entry.key and item.entry.shape]
    first = [item for item in inputs if item.entry.name == inputs[0].entry.name]
    return [item for item in first if len(item.entry.shape) > 1 and item.entry.shape[0] <= _MAX_SAMPLES]


def _samples(item: Stored) -> TokenMetadata:
    """For a model without tokens, treats each sample of the first input as a token. Its hash is its id."""
    ids = np.array([xxhash.xxh3_64_intdigest(np.asarray(row).tobytes()) >> 1 for row in item.array()], np.int64)
    return TokenMetadata(
        ids.reshape(-1, 1), item.rank, item.parallel, arrays={"positions": np.zeros((len(ids), 1), np.int64)}
    )


def _metadata(side: Side, ids: Stored, stored: list[Stored]) -> TokenMetadata | None:
    if (values := _array(ids)) is None or not is_exact(values) or values.ndim > 2:
        return None
    text = side.override_for(ids.entry.name) or ids.entry.dims
    dims = parse_dims(text) if text else None
    dims = dims if dims and len(dims.dims) == values.ndim else None
    is_tokens_first = values.ndim == 2 and dims is not None and dims.token_dim == 0
    metadata = TokenMetadata(values.astype(np.int64), ids.rank, ids.parallel, dims)
    metadata.has_cache = any(item.entry.opaque and item.entry.is_of_root("input") for item in stored)
    given = (item.entry for item in stored if item.entry.is_of_root("input") and not item.entry.role)
    metadata.has_other_rows = any(each.shape[:-1] == values.shape and epsilon(each.dtype or "") for each in given)
    others = encoder_inputs(stored, ids.entry)
    metadata.is_decoders = is_decoders = "decoder" in f"{word_of(ids.entry)} {ids.entry.module}"
    by_word: dict[str, list[Stored]] = defaultdict(list)
    # An encoder's positions come before those of the tokens.
    for item in reversed(stored) if others or is_decoders else stored:
        by_word[word_of(item.entry)].append(item)
    for key, words in (_DECODERS_WORDS if is_decoders else _WORDS).items():
        # transformers works out positions inside the model, so they may show only at a child.
        named = [item for word in words for item in by_word[word] if _is_given(item) or key == "positions"]
        for item in sorted(named, key=lambda item: not _is_given(item)):
            fits = _is_given(item) or item.entry.shape[-1:] in ((values.size,), values.shape[-1:], values.shape[:1])
            if fits and (array := _array(item)) is not None:
                metadata.arrays[key] = array.T if is_tokens_first else array
                break
    metadata.ids = np.atleast_2d(metadata.ids.T if is_tokens_first else metadata.ids)
    # Decoding is given no new image. It may be given a recurrent state, which is not worth reading.
    if is_decoders or metadata.ids.shape[1] > 1:
        floats = (item for item in others if epsilon(item.entry.dtype or "") and all(item.entry.shape))
        raw = {item.entry.checksum: item for item in floats if "encoder_outputs" not in item.entry.name}
        metadata.media = [Media.of(item) for item in list(raw.values())[:_MAX_MEDIA]]
    if is_decoders:
        source = next((_array(item) for item in others if not epsilon(item.entry.dtype or "")), None)
        metadata.is_encoding = source is not None or bool(metadata.media)
        is_of_text = source is not None or not metadata.media
        masks = (_array(item) for item in by_word["attention_mask"] if item.entry.role and is_of_text)
        metadata.encoder = _source_text(source, next((mask for mask in masks if mask is not None), None), ids)
    return metadata


def _is_given(item: Stored) -> bool:
    return bool(item.entry.role) or item.entry.is_of_root("input")


def _source_text(source: Array | None, mask: Array | None, ids: Stored) -> TokenMetadata | None:
    values = np.zeros(mask.shape, np.int64) if source is None and mask is not None else source
    if values is None or values.ndim != 2:
        return None
    arrays = {"mask": mask} if mask is not None and mask.shape == values.shape else {}
    return TokenMetadata(values.astype(np.int64), ids.rank, ids.parallel, arrays=arrays)


def _array(item: Stored) -> Array | None:
    if item.entry.key is not None:
        return np.array(item.array())
    try:
        array = np.array(item.entry.value) if isinstance(item.entry.value, list) else None
    except ValueError:
        return None
    return None if array is None or array.dtype.kind == "O" else array.astype(np.int64) if not array.size else array
