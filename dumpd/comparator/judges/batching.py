"""Excuses for values that only say how a run was batched."""

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.decisions import Excuse
from dumpd.comparator.judges.last_rows import may_be_other_tokens
from dumpd.comparator.judges.positions import holds_slots, is_a_harmless_shift, is_positions
from dumpd.comparator.measure.measurement import Measurement
from dumpd.store.format.roles import is_a_setting, is_an_address, last_word

_DESCRIBES_THE_BATCH = Excuse("differs with the batch", is_setup=True)
_SHIFTED = Excuse("shifted by a constant in each sequence", is_setup=True)
_NAMES_REQUESTS = Excuse("differs with the batch", "exempt", is_setup=True)
_MAY_DEPEND_ON_THE_BATCH = Excuse(
    "different, but it may depend on how tokens are batched, and the runs batched them differently. "
    "Leave it out if it does"
)


def as_setup(value: Measurement, flow: Dataflow, round: Round) -> Excuse | None:
    """The excuse of an argument that differs, or does not line up, only because it describes the batch."""
    entry = value.entry
    if entry.role == "requests" or last_word(entry.alias or entry.name) == "qkv_format":
        return _NAMES_REQUESTS
    if not is_a_setting(entry) or entry.role == "token_ids":
        return None
    if is_positions(value, flow) and value.tensor and (_has_rows(value) or not round.blocks):
        return _SHIFTED if is_a_harmless_shift(value, flow, round) else None
    if round.blocks:
        return (
            _DESCRIBES_THE_BATCH if is_an_address(entry) or not _has_rows(value) or holds_slots(value, round) else None
        )
    # Two attention back ends spell one mask differently. Statistics cannot read one as the other.
    entries = [bundle.entry for bundle in value.pair.bundles]
    forms = {(len(each.shape), bool(value.reading) and "float" in (each.dtype or "")) for each in entries}
    is_unlike = len(forms) > 1 or not (value.tensor or value.reading)
    return _DESCRIBES_THE_BATCH if is_an_address(entry) and is_unlike else None


def for_difference(value: Measurement, flow: Dataflow, round: Round) -> Excuse | None:
    if round.blocks and may_be_other_tokens(value, flow):
        return _MAY_DEPEND_ON_THE_BATCH
    if not round.blocks or _has_rows(value) or value.entry.is_per_weight:
        return None
    # What is made from the same whole tensors does not depend on the batch.
    given = [each for each in maker.inputs if each.is_activation] if (maker := flow.maker_of(value)) else []
    is_given_the_same = given and all(it.tensor and it.tensor.is_near and not _has_rows(it) for it in given)
    return None if is_given_the_same and value.is_activation else _MAY_DEPEND_ON_THE_BATCH


def _has_rows(value: Measurement) -> bool:
    return value.tensor is not None and value.tensor.alignment.mode is not None
