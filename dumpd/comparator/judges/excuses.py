"""Why a value that is missing, differs or seems to agree may still be undecided. None of this makes one agree."""

from dataclasses import replace
from functools import cached_property

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judges import batching, last_rows, shards
from dumpd.comparator.judges.choices.picks import Choices
from dumpd.comparator.judges.context import Context
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.decisions import Decision, Excuse
from dumpd.comparator.judges.fused_code import is_presumed
from dumpd.comparator.judges.operator_pairs import is_paired_by_chance
from dumpd.comparator.judges.positions import holds_slots
from dumpd.comparator.measure.measurement import Measurement, Obstacle
from dumpd.comparator.measure.rounds import MeasuredRound

GATHERED = Excuse("its rows are gathered in the order of the routing, which the runs do not share")
RETURNED_CACHE = Excuse("a cache, whose contents show in later steps", "exempt", is_setup=True)
FUSED = Excuse(
    "fused with its neighbours by the compiler. Keep the root's result in the capture to cover it, or set eager"
)
_SAME_NAN = Excuse("NaN in both runs, which shows nothing of what they computed there", is_partial=True)
_ALL_INFINITE = Excuse("not finite in either run, which shows nothing of what they computed")
_OTHER_OPERATORS = Excuse(
    "different, but the runs do not have the same operators in this module, whose own results agree. "
    "Compare operators between runs of one implementation and layout",
    "impossible",
)
_BUFFER = Excuse("a buffer that the runs hold differently, as they may a cache or a table", "exempt", is_setup=True)
_OTHER_ROW = 0.5
"""A row that belongs to another token is further off than this."""
_OTHER_ROW_REBATCHED = 0.2
"""Where the batches differ, so does nearly every expert's order of rows, and deep layers' tokens are much alike."""


class Excuses:
    """Finds the excuses of one round's values, from what was recorded and measured, and from no later decision."""

    def __init__(self, measured: MeasuredRound, flow: Dataflow, choices: Choices, context: Context) -> None:
        self._selection, self._flow, self._choices, self._context = measured.selection, flow, choices, context
        self._round: Round = measured.round

    def for_obstacle(self, value: Measurement, obstacle: Obstacle) -> Excuse:
        if value.entry.of == "buffer" and obstacle.kind not in ("dropped", "error"):
            return _BUFFER
        if self._flow.fused.hides(value) and obstacle.kind not in ("dropped", "error"):
            return FUSED
        if obstacle.kind == "setup":
            return self._for_setup(value, obstacle)
        if obstacle.kind in ("dropped", "error") or any(bundle.lacks_ranks for bundle in value.pair.bundles):
            return Excuse(obstacle.text, "impossible")
        if obstacle.kind == "one_sided" and not self._did_not_run(value):
            return Excuse(obstacle.text, "impossible")
        if obstacle.kind != "one_sided" and (excuse := self._as_setup(value)):
            return excuse
        return GATHERED if self._may_be_gathered(value) else Excuse(obstacle.text)

    def for_difference(self, value: Measurement, decision: Decision) -> Excuse | None:
        if is_paired_by_chance(value.pair):
            return _OTHER_OPERATORS
        if is_presumed(value) or self._flow.fused.hides(value):
            return FUSED
        if value.entry.of == "buffer" and not self._is_a_wrong_buffer(value):
            return _BUFFER
        if decision.fault == "rerouted" and holds_slots(value, self._round):
            return self._as_setup(value)
        if decision.fault in ("missing_reduction", "unreduced_gradient", "rerouted", "off_its_curve"):
            return None
        if value.entry.kind == "param":
            return None
        return (
            self._as_setup(value)
            or (GATHERED if self._has_other_rows(value) and self._may_be_gathered(value) else None)
            or batching.for_difference(value, self._flow, self._round)
            or shards.for_difference(value, decision, self._flow, is_replay=self._context.is_replay)
            or (_OTHER_OPERATORS if value.entry.op and value.entry.module in self._written_differently else None)
        )

    def for_doubt(self, value: Measurement, doubt: Excuse) -> Excuse:
        """Corrects a judge's own excuse. Rows in another order can pass for noise, and noise would cast doubt on
        every gradient of the step."""
        is_whole_noise = doubt.is_noise and doubt.cover == "needed" and not doubt.is_partial
        return GATHERED if is_whole_noise and self._has_other_rows(value) and self._may_be_gathered(value) else doubt

    def for_agreement(self, value: Measurement) -> list[Excuse]:
        """The excuses of a value that agrees as far as it was measured, for the parts that were not."""
        found = [shards.for_agreement(value, self._round), last_rows.for_missing_rows(value, self._flow, self._round)]
        if found[0] and self._may_be_gathered(value):
            found[0] = GATHERED
        if tensor := value.tensor:
            found.append(_SAME_NAN if any(trial.measure.nans[1] for trial in tensor.trials) else None)
            is_result = value.entry.kind != "input" and not value.entry.is_per_weight
            found.append(
                _ALL_INFINITE if is_result and tensor.figures.infs[1] and not tensor.figures.stats[1] else None
            )
        elif value.reading and any((each.non_finite or (0,))[0] for _, each in value.reading.target.copies):
            found.append(_SAME_NAN)
        return [each for each in found if each]

    def _is_a_wrong_buffer(self, value: Measurement) -> bool:
        """Its fingerprints, from the start and the end of the capture, tell a constant from state."""
        known = [each for each in self._context.weights_of(value.entry.module) if each.name == value.entry.name]
        return any(each.outcome == "differs" for each in known) if known else not self._round.place.step

    def _as_setup(self, value: Measurement) -> Excuse | None:
        return self._unless_unselected(value, batching.as_setup(value, self._flow, self._round))

    def _unless_unselected(self, value: Measurement, excuse: Excuse | None) -> Excuse | None:
        """What guides alignment is kept whatever the filter says, and nobody has asked for it to be checked."""
        return replace(excuse, cover="exempt") if excuse and not self._selection.is_selected(value.pair) else excuse

    def _for_setup(self, value: Measurement, obstacle: Obstacle) -> Excuse:
        entries = [bundle.entry for bundle in value.pair.bundles]
        objects = {entry.opaque for entry in entries if entry.opaque}
        has_a_value = not all(entry.is_placeholder for entry in entries)
        if value.entry.kind == "output" and not has_a_value and all(self._is_a_cache(each, value) for each in objects):
            return RETURNED_CACHE
        excuse = Excuse(obstacle.text, is_setup=True)
        if value.entry.is_of_root("output") and objects:
            excuse = Excuse(f"a {min(objects)}, which dumpd cannot look into. Return a tuple, a dict or a dataclass")
        return self._unless_unselected(value, excuse) or excuse

    def _is_a_cache(self, class_name: str, value: Measurement) -> bool:
        """Modules were given it to fill, or its class says so."""
        if value.entry.name in ("output", "output.0"):
            return False
        return class_name in self._selection.given_objects or "Cache" in class_name

    def _did_not_run(self, value: Measurement) -> bool:
        """Whether the other run lacks it because it computes no such value, and not because it was not captured."""
        entry, (baseline, target) = value.entry, self._context.sides
        is_hooked = value in self._flow.call_of or (entry.kind == "grad" and entry.of in ("input", "output"))
        if not (is_hooked and self._round.baseline and self._round.target):
            return False
        if not (baseline.format.records_every_call and target.format.records_every_call):
            return False
        is_in_both = all(entry.module in tree.modules for tree in self._flow.trees)
        if self._context.is_replay:
            return is_in_both
        filters = {manifest.settings.get("filter") or "" for manifest in self._context.manifests}
        return len(filters) == 1 and (is_in_both or not self._seems_renamed)

    @cached_property
    def _seems_renamed(self) -> bool:
        """Each run has modules that the other lacks. They could be compared, once their names pair."""
        lone = (each.pair.bundles[0] for each in self._flow.call_of if len(each.pair.bundles) == 1)
        trees = self._flow.trees
        return len({each.side for each in lone if not all(each.entry.module in it.modules for it in trees)}) > 1

    def _has_other_rows(self, value: Measurement) -> bool:
        """What a parent gathers for a child, what that makes of it, and the counts and places for it."""
        if value.tensor is None:
            return value.entry.kind != "manual" and not value.entry.is_of_root("output")
        found, least = value.tensor.figures, _OTHER_ROW_REBATCHED if self._round.blocks else _OTHER_ROW
        if found.exact:
            return not found.tokens.size
        if value.entry.kind != "output":
            return value.entry.kind == "input" and found.worst_error > least
        if self._is_a_routers(value) and not found.tokens.size:
            return found.worst_error > _OTHER_ROW / 10
        given = [each for each in self._flow.call_of[value].inputs if each.is_activation]
        if found.tokens.size:
            # An expert may by chance get as many rows as there are tokens. They were then gathered after the choice.
            given = [first for first in map(self._flow.first_of, given) if self._may_be_gathered(first)]
        is_given_others = any(map(self._has_other_rows, given)) if given else not found.tokens.size
        return found.worst_error > least and is_given_others

    def _is_a_routers(self, value: Measurement) -> bool:
        """It is returned together with integers that have no tokens either."""
        siblings = (each.tensor.figures for each in self._flow.siblings_of(value) if each.tensor)
        return any(each.exact and each.mismatches and not each.tokens.size for each in siblings)

    def _may_be_gathered(self, value: Measurement) -> bool:
        if (maker := self._flow.maker_of(value)) is None:
            return False
        is_padded = self._round.has_padding
        is_spread = (
            len({bundle.topology for bundle in value.pair.bundles}) > 1 or len(value.pair.bundles[0].replica.ranks) > 1
        )
        return self._choices.is_routed(maker, value, needs_flips=not (self._round.blocks or is_padded or is_spread))

    @cached_property
    def _written_differently(self) -> set[str | None]:
        """The modules whose operators do not pair line by line, and whose results are near."""

        def has_counterpart(operator: Measurement) -> bool:
            lines = {bundle.entry.op and bundle.entry.op.code for bundle in operator.pair.bundles}
            return operator.obstacle is None and len(lines) == 1

        values = self._flow.measurements
        unlike = {each.entry.module for each in values if each.entry.op and not has_counterpart(each)}
        results = [
            each for each in values if each.entry.kind == "output" and each.entry.module in unlike and each.tensor
        ]
        far = {each.entry.module for each in results if each.tensor and not each.tensor.is_near}
        return {each.entry.module for each in results} - far
