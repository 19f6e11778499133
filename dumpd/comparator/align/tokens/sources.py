"""Tells sequences with equal tokens apart by what their encoder was given."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from dumpd.comparator.align.tokens.media import are_near
from dumpd.comparator.align.tokens.sequences import Sequence
from dumpd.store.format.dtypes import Array


class Source(NamedTuple):
    """Equal for two sequences, of either run, that have the same source text, image or recording."""

    is_text: bool
    label: Hashable


def label_sources(baseline: list[Sequence], target: list[Sequence]) -> dict[Sequence, Source]:
    """Leaves out the sequences whose source is unknown, as where a batch has not one image for each of them."""
    sources: dict[Sequence, Source] = {}
    seen: list[Array] = []
    for each in (*baseline, *target):
        batch = each.chunks[0].batch
        row = int(batch.sequence[each.chunks[0].tokens[0]])
        if batch.encoder and batch.is_encoding and batch.encoder.ids is not None:
            sources[each] = Source(True, batch.encoder.ids[batch.encoder.runs[row].tokens].tobytes())
        elif batch.media and len(batch.media[0].sketches) == len(batch.runs):
            sketch = batch.media[0].sketches[row]
            near = np.flatnonzero(are_near(np.array([*seen, sketch]), sketch))
            sources[each] = Source(False, label := int(near[0]) if len(near) else len(seen))
            seen += [sketch] * (label == len(seen))
    return sources
