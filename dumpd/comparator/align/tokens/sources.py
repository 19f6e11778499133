"""Tells sequences with equal tokens apart by what their encoder was given."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from dumpd.comparator.align.tokens.media import are_near
from dumpd.comparator.align.tokens.sequences import Sequence
from dumpd.store.format.dtypes import Array


class SourceKey(NamedTuple):
    """Identifies a sequence's source text, images or recording, so that equal ones pair across the runs."""

    kind: str
    """`text`, `recording` or `images`. It is `lost` for a decoder's sequence whose first step cannot be read."""
    label: Hashable


def label_sources(baseline: list[Sequence], target: list[Sequence]) -> dict[Sequence, SourceKey]:
    """Leaves out the sequences that have no source, or an unknown one."""
    sources: dict[Sequence, SourceKey] = {}
    seen: list[Array] = []
    in_its_row: dict[Hashable, Sequence] = {}
    for at, each in enumerate((*baseline, *target)):
        batch = each.chunks[0].batch
        row = int(batch.sequence[each.chunks[0].tokens[0]])
        place = each.replica, len(batch.runs), row
        if batch.encoder and batch.is_encoding and batch.encoder.ids is not None:
            sources[each] = SourceKey("text", batch.encoder.ids[batch.encoder.runs[row].tokens].tobytes())
        elif batch.media and (rows := batch.media_rows(batch.media[0])) and rows[row]:
            sketch = batch.media[0].sketches[rows[row]].sum(axis=0)
            label = _nearest(seen, sketch, must_be_equal=at < len(baseline))
            sources[each] = SourceKey("recording" if batch.is_decoders else "images", label)
            seen += [sketch] * (label == len(seen))
        elif batch.is_decoders and each.follows_a_loss and not batch.is_encoding:
            sources[each] = SourceKey("lost", at)
        elif batch.is_decoders and not batch.is_encoding and (earlier := in_its_row.get(place, each)) in sources:
            sources[each] = sources[earlier]  # Without a cache, each step runs the sequence anew.
        in_its_row[place] = each
    return sources


def _nearest(seen: list[Array], sketch: Array, *, must_be_equal: bool) -> int:
    """The index of the sketch among those seen, or their number if it is new."""
    if not seen:
        return 0
    at = int(np.linalg.norm(np.array(seen) - sketch, axis=1).argmin())
    return at if (np.array_equal if must_be_equal else are_near)(seen[at], sketch) else len(seen)
