"""Tells which of a step's values an encoder made, from what each call was given.

An encoder has a sequence of its own: a source text, an image's patches, or frames of audio. Its tensors have no axis
for the step's tokens, even where a length happens to fit.
"""

import itertools
import math
from collections.abc import Sequence

from dumpd.store.format.dtypes import epsilon
from dumpd.store.format.records import Entry
from dumpd.store.format.roles import is_a_setting, last_word, role_by_name
from dumpd.store.readers.interface import Stored

Shape = tuple[int, ...]


def word_of(entry: Entry) -> str:
    """The name of the argument, however it was passed."""
    return last_word(entry.alias or entry.name)


def own_ids(stored: Sequence[Stored]) -> list[Stored]:
    """The ids of the step's own tokens. In an encoder-decoder, those are the decoder's."""
    named = [item for item in stored if item.entry.role == "token_ids" and _may_hold_ids(item.entry)]
    if decoders := [item for item in named if word_of(item.entry) == "decoder_input_ids"]:
        return decoders
    if not any(item.entry.is_of_root("input") and word_of(item.entry) == "labels" for item in stored if named):
        return named
    # Given labels, an encoder-decoder makes its decoder's ids itself.
    made = (item for item in stored if _is_given_to_a_decoder(item.entry) and item.entry.key)
    return [item for item in itertools.islice(made, 1) if item.entry.checksum != named[0].entry.checksum] or named


def encoder_inputs(stored: Sequence[Stored], ids: Entry) -> list[Stored]:
    """The other ids, and the floats without a row for each token, that the model was given.

    `generate` runs an encoder ahead of the root, so the inputs of the step's first call count too.
    """
    first = next((item.entry.module for item in stored if item.entry.kind == "input"), "")
    found = []
    for item in stored:
        entry = item.entry
        if entry.kind == "output":
            first = ""
        if entry.kind != "input" or entry.module not in ("", first) or entry.key is None or len(entry.shape) < 2:
            continue
        if role_by_name(word_of(entry)) == "token_ids" and _may_hold_ids(entry):
            found += [item] * (entry.checksum != ids.checksum and _is_given_to_a_decoder(ids))
        elif _is_activation(entry) and not has_rows_of(entry.shape, ids.shape, may_be_flat=False):
            # Under a filter, the first call may be any layer's, and an engine's ids may be stored after it.
            is_ahead = entry.order < ids.order and (ids.kind == "input" or not entry.parent)
            found += [item] * (not entry.module or is_ahead)
    return found


def made_by_encoders(stored: Sequence[Stored]) -> set[Stored]:
    """Those of one rank's values that are an encoder's input or result, or that are computed from those alone."""
    given = [item for item in stored if item.entry.module == "" or item.entry.role]
    if not (ids := own_ids(given if len(given) < len(stored) and not _has_labels(given) else stored)):
        return set()
    leading = itertools.takewhile(lambda item: item.entry.kind == "input", stored)
    inputs = encoder_inputs(list(dict.fromkeys((*leading, *given))), ids[0].entry)
    results = [item.entry for item in given if item.entry.kind == "output"]
    # A recurrent state has no tokens either, but the model returns it changed.
    shapes, contents = {each.shape for each in results}, {each.checksum for each in results}
    inputs = [it for it in inputs if it.entry.module or it.entry.shape not in shapes or it.entry.checksum in contents]
    return _followed(stored, inputs, ids[0].entry) if inputs else set()


def _followed(stored: Sequence[Stored], inputs: list[Stored], ids: Entry) -> set[Stored]:
    known, found = {item.entry.checksum for item in inputs}, set[Stored]()
    encoder: str | None = None
    has_begun = False
    """Whether a module has been given the tokens' hidden states. A projector runs before that."""
    for (module, kind, _), group in itertools.groupby(
        stored, lambda it: (it.entry.module, it.entry.kind, it.entry.call)
    ):
        items = list(group)
        if encoder is not None and module is not None and not f"{module}.".startswith(f"{encoder}."):
            # An encoder may call a module that it shares with the decoder.
            encoder = encoder if f"{items[0].entry.parent}.".startswith(f"{encoder}.") else None
        if encoder is None and kind == "input" and module:
            data = [it.entry for it in items if _is_activation(it.entry) or it.entry.checksum in (*known, ids.checksum)]
            others = [each for each in data if each.checksum not in known]
            is_of_tokens = any(has_rows_of(it.shape, ids.shape) for it in others if _is_activation(it))
            has_begun |= is_of_tokens
            may_be_a_projector = not has_begun and all(each.checksum != ids.checksum for each in others)
            if data and (not others or may_be_a_projector):
                encoder = module
        for item in (item for item in items if not item.entry.is_per_weight):
            if encoder is not None and _is_activation(item.entry) and not item.entry.is_backward:
                known.add(item.entry.checksum)
            if encoder is not None or item.entry.checksum in known:
                found.add(item)
        if kind == "output" and module == encoder:
            encoder = None
    names = {(item.entry.name, item.entry.call) for item in found}
    return found.union(it for it in stored if it.entry.kind == "grad" and (it.entry.value_name, it.entry.call) in names)


def _has_labels(given: Sequence[Stored]) -> bool:
    return any(word_of(item.entry) == "labels" for item in given)


def _may_hold_ids(entry: Entry) -> bool:
    return not (entry.dropped or epsilon(entry.dtype or "") or entry.is_placeholder)


def _is_given_to_a_decoder(entry: Entry) -> bool:
    word = word_of(entry)
    return word == "decoder_input_ids" or (word == "input_ids" and last_word(entry.module or "") == "decoder")


def _is_activation(entry: Entry) -> bool:
    return entry.checksum is not None and bool(epsilon(entry.dtype or "")) and not is_a_setting(entry)


def has_rows_of(shape: Shape, ids: Shape, *, may_be_flat: bool = True) -> bool:
    """Whether it has the shape of hidden states for ids of that shape."""
    if len(ids) == 2 and len(shape) > 2:
        return shape[:2] in (ids, ids[::-1])
    return shape == ids or ((may_be_flat or len(ids) < 2) and math.prod(ids) in shape[: 1 + (shape[:1] == (1,))])
