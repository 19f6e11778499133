"""Captures an architecture's clean pairs and mutants."""

import transformers

from tests.support.zoo.index import PORTED, SAME_BATCH, SERVED, Index
from tests.support.zoo.isolation import in_brief
from tests.support.zoo.ported_pairs import add_ported_pairs
from tests.support.zoo.same_batch_pairs import add_same_batch_pairs
from tests.support.zoo.served_pairs import add_served_pairs
from tests.support.zoo.specimen import Specimen

_ADDERS = {SAME_BATCH: add_same_batch_pairs, SERVED: add_served_pairs, PORTED: add_ported_pairs}


def capture_pairs(folder, architecture, depth, seed, clean_only=False, group=SAME_BATCH, faults=None):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    index = Index(architecture.name, architecture.kind, depth, seed, clean_only, faults)
    try:
        specimen = Specimen(architecture, depth, seed)
    except Exception as error:
        index.failure = in_brief(error)
        return index
    index.cast = specimen.cast
    _ADDERS[group](folder, specimen, index)
    return index
