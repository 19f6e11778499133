"""An implementation may take its token ids with the tokens first. They would be read as many short sequences."""

import numpy as np
import regex

from dumpd.comparator.align.tokens.metadata import stored_metadata
from dumpd.comparator.model.options import Options, Override
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.pairing.encoders import own_ids
from dumpd.core.errors import UnreadableError


def with_tokens_first(sides: tuple[Side, Side], options: Options) -> Options | None:
    """If one side's first ids are the other's transposed, the options with their dims declared."""
    if not all(side.places for side in sides) or sides[0].tree.modules.keys() == sides[1].tree.modules.keys():
        return None
    firsts = (own_ids([item for rank in stored_metadata(side, side.places[0])[:1] for item in rank]) for side in sides)
    ids = [each[0] for each in firsts if each and each[0].entry.key and not each[0].entry.dims]
    if len(ids) < 2 or not ids[0].entry.shape[::-1] == ids[1].entry.shape != ids[0].entry.shape:
        return None
    try:
        if not np.array_equal(ids[0].array().T, ids[1].array()):
            return None
    except UnreadableError:  # The comparison reports it.
        return None
    side, longer = max(zip(sides, ids, strict=True), key=lambda each: each[1].entry.shape[0])
    declared = Override(match=f"^{regex.escape(longer.entry.name)}$", dims="s b", side=side.label)
    return options.model_copy(update={"overrides": [*options.overrides, declared]})
