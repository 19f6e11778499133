"""Decides which pairs of a round are compared, and which of those are differences in set-up with nothing to measure."""

import functools
import re
from collections.abc import Iterator, Sequence

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.align.tokens.token_dims import token_dims_of
from dumpd.comparator.model.options import Options
from dumpd.comparator.model.regexes import found_in
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.comparator.pairing.matching import Pair
from dumpd.core.wording import shortened
from dumpd.store.format.records import OWN_SUFFIX, Entry
from dumpd.store.format.roles import is_a_setting
from dumpd.store.readers.interface import CaptureFormat

HANDOFF = "Pipeline stages hand on, with no counterpart in the other run,"
BEYOND_REPLAY = "A replay checks modules' forward passes, and no gradient, optimizer or operator. It left out"

_MODULE_PART = re.compile(r"(?:^|\.)(?:input|output)(?:\.|$)")


class PairSelection:
    """The pairs of a round that are left by the filter and by the kind of comparison."""

    def __init__(
        self,
        pairs: list[Pair],
        round: Round,
        options: Options,
        *,
        formats: Sequence[CaptureFormat],
        is_replay: bool = False,
    ) -> None:
        self._is_replay = is_replay
        self._round = round
        self._filter = options.filter
        self._formats = formats
        self._pairs = pairs
        self.compared: list[Pair] = []
        self.setup: set[Pair] = set()
        """The compared pairs that are None or an opaque object in one run, or a setting that only one run passes."""
        self.elsewhere: list[Pair] = []
        """What one run computes once for a whole sequence, and the other run in a step of another round."""
        self.remarks: list[tuple[str, str]] = []
        """Why something was left out, and its name."""
        self.given_objects = {
            each.entry.opaque for pair in pairs for each in pair.bundles if each.entry.kind == "input"
        }
        """The classes of the opaque objects that modules were passed."""
        left_out: set[tuple[str, int]] = set()
        for pair in pairs:
            entry, before = pair.entry, len(self.setup) + len(self.remarks)
            # The gradient of what has no counterpart has none either.
            if entry.kind == "grad" and (entry.value_name, entry.call) in left_out:
                continue
            self._sort(pair)
            if len(self.setup) + len(self.remarks) > before:
                left_out.update((each.entry.name, entry.call) for each in pair.bundles)

    def is_selected(self, pair: Pair) -> bool:
        if not pair.selected or not self._filter:
            return pair.selected
        return any(found_in(self._filter, text) for each in pair.bundles for text in _spellings(each, self._filter))

    def is_returned_state(self, pair: Pair) -> bool:
        """Whether the root returns it beside its main result, and is given its like to go on from."""
        of_root = [each for each in self._pairs if each.entry.module == ""]
        if pair not in [each for each in of_root if each.entry.kind == "output"][1:]:
            return False
        given = (it.entry for each in of_root for it in each.bundles if it.entry.kind == "input" and it.entry.is_tensor)
        return any(entry.shape == it.entry.shape for entry in given for it in pair.bundles)

    @functools.cached_property
    def _paired_calls(self) -> set[tuple[str, int]]:
        return {_call_of(pair.target) for pair in self._pairs if pair.baseline and pair.target}

    def _sort(self, pair: Pair) -> None:
        entry, is_one_sided = pair.entry, len(pair.bundles) == 1
        role = entry.role or pair.bundles[-1].entry.role
        if entry.is_placeholder or pair.bundles[-1].entry.is_placeholder:
            returns_an_object = entry.kind == "output" and any(bundle.entry.opaque for bundle in pair.bundles)
            has_a_value = not all(bundle.entry.is_placeholder for bundle in pair.bundles)
            if (has_a_value or returns_an_object) and not _is_handoff(pair):
                self._add_to_setup(pair)
        elif self._is_replay and entry.kind in ("grad", "optimizer", "op"):
            self.remarks += [(BEYOND_REPLAY, entry.name)] * self.is_selected(pair)
        elif _is_handoff(pair):
            if self.is_selected(pair) and entry.is_tensor and not role:
                self.remarks.append((HANDOFF, entry.name))
        elif role:
            # Token metadata is checked whatever the filter says, and is no gap where one side lacks it.
            is_settled = role in ("bounds", "requests") or (role == "token_ids" and self._round.has_equal_ids)
            if not is_one_sided and not (self._round.blocks and is_settled):
                self.compared.append(pair)
        elif (
            not self.is_selected(pair)
            or (is_one_sided and entry.kind == "grad" and entry.name.endswith(OWN_SUFFIX))
            or (is_one_sided and entry.of == "param" and self._is_due_later(pair))
        ):
            return
        elif not (is_one_sided and self._round.baseline and self._round.target):
            self.compared.append(pair)
        elif self._is_of_another_step(pair.bundles[0], is_target=pair.target is not None):
            self.elsewhere.append(pair)
        elif reason := self._why_the_other_lacks(pair.bundles[0]):
            self.remarks.append((reason, entry.name))
            if self._is_unseen_result(entry):
                self.compared.append(pair)
        elif is_a_setting(entry) and _call_of(pair.bundles[0]) in self._paired_calls:
            self._add_to_setup(pair)
        else:
            self.compared.append(pair)

    def _is_of_another_step(self, bundle: Bundle, *, is_target: bool) -> bool:
        """Whether it is an encoder's, which runs only in the step that begins a sequence."""
        round = self._round
        if not round.blocks or bundle.entry.module is None or bundle.entry.is_per_weight or bundle.entry.is_backward:
            return False
        own, others = (round.baseline_batches, round.target_batches)[:: -1 if is_target else 1]
        if bundle.is_encoders:
            return bundle.entry.module == "" or not any(each.media or each.is_encoding for each in others)
        if not bundle.side.is_filtered:  # Only a filter can hide that it is an encoder's.
            return False
        held = [batch for batch in own if batch.place.step in bundle.by_step]
        if (
            bundle.replica.size > 1
            or any(it.begins_a_sequence for it in others)
            or not all(it.begins_a_sequence for it in held)
        ):
            return False
        return not any(view.is_complete for it in held for view in token_dims_of(bundle.entry.shape, bundle, it))

    def _why_the_other_lacks(self, bundle: Bundle) -> str | None:
        """Why the other capture's format could not have held this value, if that is so."""
        other = next((each for each in self._formats if type(each) is not type(bundle.format)), None)
        return (other.why_not_recorded(bundle.entry) or bundle.format.why_optional(bundle.entry)) if other else None

    def _is_unseen_result(self, entry: Entry) -> bool:
        """Whether the root's own code made it, and one format has only the root's children. That is a gap."""
        if not (entry.is_of_root("output") and entry.is_tensor and any(it.skips_the_root for it in self._formats)):
            return False
        paired = (each.entry for pair in self._pairs if len(pair.bundles) > 1 for each in pair.bundles)
        return all((each.checksum, each.stats) != (entry.checksum, entry.stats) for each in paired)

    def _add_to_setup(self, pair: Pair) -> None:
        self.compared.append(pair)
        self.setup.add(pair)

    def _is_due_later(self, pair: Pair) -> bool:
        """Whether a later round compares this weight's gradient.

        Where the target accumulates several batches for one of the baseline's, gradients are compared after the last.
        """
        place = self._round.place
        is_accumulating = place.step in place.replica.accumulating_steps
        is_finished = any(
            step not in place.replica.accumulating_steps for step in range(place.step, place.replica.steps)
        )
        return pair.target is None and bool(self._round.blocks) and is_accumulating and is_finished


def forms_of(pair: Pair) -> str:
    """Says in words what each run has in the pair's place."""
    left, right = (_described(bundle.entry if bundle else None) for bundle in (pair.baseline, pair.target))
    return f"{left} in the baseline, {right} in the target" if left != right else f"{left} in both"


def _described(entry: Entry | None) -> str:
    if entry is None:
        return "absent"
    if entry.is_tensor:
        return "a tensor"
    return f"a {entry.opaque}" if entry.opaque else shortened(entry.value, 30)


def _is_handoff(pair: Pair) -> bool:
    """Whether the value only passes between pipeline stages.

    It does have a counterpart if both runs have the same stages.
    """
    bundles = pair.bundles
    return bundles[0].is_handoff and (len(bundles) == 1 or bundles[0].side.splits != bundles[1].side.splits)


def _call_of(bundle: Bundle) -> tuple[str, int]:
    return _MODULE_PART.split(bundle.side.common_name(bundle.entry.name))[0], bundle.call


def _spellings(bundle: Bundle, pattern: str) -> Iterator[str]:
    """SGLang's filter is searched in a file's name, which spells out the tags."""
    entry = bundle.entry
    yield from {entry.name, bundle.side.common_name(entry.name), (bundle.origin or entry).name}
    if bundle.format.has_a_file_per_value:
        yield from (shard.file.path.name for shard in bundle.shards)
        return
    for shard in bundle.shards if "=" in pattern else ():
        layer = {} if entry.layer_id is None else {"layer_id": entry.layer_id}
        tags = {"step": shard.step, "rank": shard.rank, "name": entry.name, **layer, **(shard.entry.tags or {})}
        yield "___".join(f"{k}={v}" for k, v in tags.items()) + ".pt"
