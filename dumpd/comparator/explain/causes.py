"""Turns the differences that nothing before them explains into causes: module, kind, ranks, tokens and evidence."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from dumpd.comparator.align.tokens.locating import place_of
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.explain.blame import blame_gradient
from dumpd.comparator.explain.evidence import diagnose
from dumpd.comparator.explain.layers import with_its_layer
from dumpd.comparator.explain.notes import in_words
from dumpd.comparator.explain.ports import across_a_port
from dumpd.comparator.explain.products import narrowed_by_products
from dumpd.comparator.explain.ranks import wrong_ranks, wrong_tokens
from dumpd.comparator.explain.results import Result
from dumpd.comparator.explain.source_line import line_at_fault
from dumpd.comparator.explain.steps import first_wrong_step
from dumpd.comparator.explain.weight_gradients import culprit_first
from dumpd.comparator.judges.calls import Call
from dumpd.comparator.judges.context import Context
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.fused_code import is_presumed
from dumpd.comparator.judges.positions import is_positions
from dumpd.comparator.judges.weights.judge import WeightDecision
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.rounds import MeasuredRound
from dumpd.comparator.model.names import in_any_layer
from dumpd.comparator.model.records import Cause
from dumpd.core.wording import counted, listing
from dumpd.store.format.roles import role_by_name
from dumpd.store.readers.interface import Order

_MAX_CAUSES = 5


class _Before(NamedTuple):
    """What is known of the values before a cause: the sentence that says it, and the same for programs."""

    sentence: str = ""
    may_start_earlier: bool = False
    unlike_input: str | None = None


def _earlier(how: str) -> _Before:
    return _Before(f" It may start earlier{how}.", may_start_earlier=True)


_FILTERED = _earlier(", in something that the filter left out")


class Causes:
    """The first cause of a comparison, and the few others that are independent of it."""

    def __init__(self, context: Context) -> None:
        self.found: list[Cause] = []
        self._context = context
        self._blamed: dict[str, Cause] = {}
        self._agreed: dict[tuple[str, str], tuple[int, list[object]]] = {}
        """For each weight, by replica and name: the last step in which it agreed, and its checksums in each run."""
        self._latest: Cause | None = None

    def add(
        self, items: Sequence[Result | WeightDecision], setup: list[Result], flow: Dataflow, measured: MeasuredRound
    ) -> None:
        """`items` are in execution order. `setup` holds the round's values that differ in set-up."""
        results, round = [each for each in items if isinstance(each, Result)], measured.round
        if not self.found and len(results) == len(items):
            items = results = list(culprit_first(_earliest_first(results, round)))
        self._latest, is_obscured, seen = None, False, 0
        for item in items:
            if isinstance(item, WeightDecision):
                self._count(item.module, is_own=True, is_new=True, explain=partial(self._of_weight, item, round))
                continue
            entry, where, seen = item.entry, item.record.location, seen + 1
            if entry.kind == "param" and item.record.status == "passed":
                self._agreed[where.replica, entry.name] = where.step, _checksums(item)
            if not item.has_failed:
                continue
            is_own = (
                item.decision.is_new and not is_obscured and (item.measurement in flow.call_of or entry.kind == "param")
            )
            explain = partial(self._explain, results, seen - 1, setup, flow, measured)
            self._count(
                entry.name if entry.maker is None else entry.maker,
                is_own=is_own,
                is_new=item.decision.is_new,
                explain=explain,
            )
            is_obscured |= self._obscures_inputs(item)

    def _count(self, maker: str, *, is_own: bool, is_new: bool, explain: Callable[[], Cause]) -> None:
        # The same mistake in every layer, or in every step, is one cause.
        place = in_any_layer(maker)
        # Once the layers are out of step, every later one meets another's weights.
        is_own &= not (self.found and self.found[0].kind == "different_layers")
        if not self.found or (is_own and place not in self._blamed and len(self.found) < _MAX_CAUSES):
            self._latest = self._blamed[place] = self._with_attributes(explain())
            self.found.append(self._latest)
        else:
            self._latest = (is_new and self._blamed.get(place)) or self._latest or self.found[0]
            self._latest.downstream += 1

    def _obscures_inputs(self, result: Result) -> bool:
        """Whether, after this failure, the measured errors of a module's inputs no longer show what it was given."""
        tensor = result.tensor
        if tensor and (tensor.replica_trials or tensor.summed_sides):
            return True
        is_opaque = tensor is None or result.entry.role or tensor.figures.exact or result.decision.fault == "rerouted"
        return bool(is_opaque) and not self._context.is_replay

    def _with_attributes(self, cause: Cause) -> Cause:
        if cause.module is not None and (differences := self._context.attributes.get(cause.module)):
            words = listing((f"{each.name} is {in_words(each)}" for each in differences), 2)
            cause.evidence += f" The module's {words}."
        return cause

    def _of_weight(self, weight: WeightDecision, round: Round) -> Cause:
        where = round.place.step, round.place.replica.name
        module = weight.name.rpartition(".")[0] if self._context.port else weight.module
        cause = Cause(module, weight.name, weight.kind, *where, weight.ranks, [], [], weight.evidence)
        if self._context.port and weight.baseline_name != weight.name:
            cause.baseline_name = weight.baseline_name
        if self.found or cause.kind != "different_weights":
            return cause
        paired = (weight.baseline_name or weight.name).rpartition(".")[0]
        return with_its_layer(cause, weight.name.rpartition(".")[0], paired, self._context)

    def _explain(
        self, results: Sequence[Result], index: int, setup: list[Result], flow: Dataflow, measured: MeasuredRound
    ) -> Cause:
        first, earlier, round = results[index], results[:index], measured.round
        entry, tensor, where = first.entry, first.tensor, first.record.location
        step, numbers = (
            first_wrong_step(first.measurement, first.decision, round) if where.last_step else (where.step, None)
        )
        kind, evidence = diagnose(first, numbers)
        if kind in ("constant_offset", "different_values") and is_positions(first.measurement, flow):
            kind = "shifted_positions" if kind == "constant_offset" or round.is_evenly_shifted else kind
        if tensor and tensor.worst.tokens and numbers is not None:
            sequences, tokens = place_of(round, tensor.worst.tokens, numbers.tolist())
        else:
            sequences, tokens = (
                wrong_tokens(tensor, first.decision, round) if tensor and not where.last_step else ([], [])
            )
        # An input with nothing before it came from the caller, as an encoder's does ahead of the root.
        is_first = all((each.entry.kind, each.entry.module) == ("input", entry.module) for each in earlier)
        is_given = entry.is_of_root("input") or entry.role or _is_given_to_one_run(first, setup)
        line, before = None, _Before()
        if is_given or (entry.kind == "input" and is_first and not flow.is_filtered):
            module: str | None = ""
            kind = kind if kind == "shifted_positions" and tensor and tensor.figures.exact else "different_inputs"
            evidence = f"The two runs were not given the same input. {evidence}"
        elif entry.is_backward:
            module, reason = blame_gradient(results, index)
            before = self._before_a_gradient(earlier)
            evidence += reason + before.sentence
        elif enclosing := flow.fused.around(first.measurement):
            narrowed = narrowed_by_products(first.measurement, [each.measurement for each in earlier], flow)
            blamed = narrowed if narrowed and enclosing in narrowed.lineage() else enclosing
            module = blamed.module
            evidence += _in_fused_code(first, earlier, flow, blamed)
        else:
            module, line = entry.maker, line_at_fault(first, earlier, entry.maker)
            before = self._before(first, earlier, setup, flow)
            evidence += before.sentence + (line.sentence if line else "")
            evidence += _rivals(first, results[index + 1 :])
        ranks = wrong_ranks(first.measurement, first.decision)
        cause = Cause(module, entry.name, kind, step, where.replica, ranks, tokens, sequences, evidence, 0, where.tags)
        cause.may_start_earlier, cause.unlike_input = before.may_start_earlier, before.unlike_input
        if line and line.operator.file:
            cause.source, cause.code, cause.only_in = line.operator.source, line.operator.code, line.only_in
        if (port := self._context.port) is None:
            return cause
        cause = across_a_port(cause, first, measured.lone, port)
        made = [each.origin or each.entry for each in first.pair.bundles]
        if self.found or len(made) < 2 or any(each.kind != "output" for each in made):
            return cause
        return with_its_layer(cause, made[0].module or "", made[1].module or "", self._context, call=made[0].call)

    def _before_a_gradient(self, earlier: Sequence[Result]) -> _Before:
        if unchecked := sum(each.is_gap for each in earlier if each.entry.is_backward and len(each.pair.bundles) > 1):
            return _earlier(f": {counted(unchecked, 'gradient')} before it could not be compared")
        return _FILTERED if self._context.is_filtered else _Before()

    def _before(self, first: Result, earlier: Sequence[Result], setup: list[Result], flow: Dataflow) -> _Before:
        entry, maker = first.entry, flow.maker_of(first.measurement)
        if entry.kind == "param":
            return _Before(self._what_moved(first))
        if unchecked := sum(each.is_gap for each in earlier):
            return _earlier(f": {counted(unchecked, 'tensor')} before it could not be compared")
        if flow.is_filtered and not (maker and maker.inputs and not flow.unseen_children(maker)):
            return _FILTERED
        if first.measurement.reading:
            return next(_earlier_signs(earlier), _Before(" The statistics before it agree."))
        sources = set(flow.sources_of(first.measurement))
        if unlike := [each.entry.name for each in setup if each.measurement in sources and each.entry.kind == "input"]:
            return _Before(f" The runs also differ in how they pass {unlike[0]}.", unlike_input=unlike[0])
        return _Before(self._of_its_sources(first, earlier, sources))

    def _of_its_sources(self, first: Result, earlier: Sequence[Result], sources: set[Measurement]) -> str:
        entry = first.entry
        if unchecked_names := [
            it.entry.name for it in earlier if it.measurement in sources and it.record.status == "skipped"
        ]:
            return f" It may start inside, in what could not be compared: {listing(unchecked_names, 2)}."
        if first.decision.has_unseen_cache:
            return " It may come from a cache, since the earlier tokens of its sequence were not compared."
        if entry.kind == "input":
            return " It first shows at a child's input, so it comes from this module's own code."
        if entry.kind == "output" and self._context.is_replay:
            return " The reference was given the same inputs."
        if entry.kind == "output" and self._context.options.exact:
            return " The module's inputs have equal bits there."
        if entry.kind == "output":
            are_clean = not any(each.decision.differs for each in earlier if each.measurement in sources)
            return " The module's inputs agree." if are_clean else " That is far more than its inputs' errors explain."
        return ""

    def _what_moved(self, weight: Result) -> str:
        if (agreed := self._agreed.get((weight.record.location.replica, weight.entry.name))) is None:
            return ""
        step, before = agreed
        sides = zip(weight.pair.bundles, before, _checksums(weight), strict=True)
        if still := next((bundle.side.label for bundle, old, new in sides if old == new), None):
            return f" It agreed in step {step}, and has not been updated since in the {still}."
        return f" It agreed in step {step}, so the runs update it differently."


def _rivals(first: Result, later: Sequence[Result]) -> str:
    """If the order was guessed from names, says which other tensors that differ may have come first."""
    if any(bundle.replica.ranks[0].order is not Order.GUESSED for bundle in first.pair.bundles):
        return ""
    layer = first.entry.layer_id
    rivals = [each.entry for each in later if each.has_failed]
    if names := [each.name for each in rivals if each.layer_id == layer or (not layer and each.layer_id is None)]:
        return f" Neither run's files record an order, so it may start in another that differs: {listing(names, 4)}."
    return ""


def _in_fused_code(first: Result, earlier: Sequence[Result], flow: Dataflow, blamed: Call) -> str:
    last = flow.fused.last_checked(first.measurement)
    since = list(itertools.takewhile(lambda each: each.measurement is not last, earlier[::-1]))
    results = (each for each in since[::-1] if each.entry.kind == "output" and flow.fused.hides(each.measurement))
    calls = (flow.call_of[each.measurement] for each in results)
    modules = dict.fromkeys(
        it.module for it in calls if not it.children and it is not blamed and blamed in it.lineage()
    )
    return (
        " It arises in code that the compiler fused: this module's own"
        + (f", or that of {listing(modules, 3)}." if modules else ", or a child's.")
        + _lead_among_products([each.measurement for each in since])
        + " If a capture with eager matches, only the compiled code has the bug."
    )


def _lead_among_products(latest_first: Sequence[Measurement]) -> str:
    """Operands and products prove no fault, but in a quantized model there is little else to go by."""
    measured = (each for each in latest_first if each.tensor and is_presumed(each))
    far = list(itertools.takewhile(lambda each: each.tensor and not each.tensor.is_near, measured))
    return f" Operands and products are far apart from {far[-1].entry.name} on, so look there first." if far else ""


def _is_given_to_one_run(result: Result, setup: list[Result]) -> bool:
    """Whether it is positions that one run's caller has passed, where the other run works them out."""
    passed = (bundle.entry for each in setup for bundle in each.pair.bundles if not bundle.entry.parent)
    given = (entry for entry in passed if role_by_name(entry.alias or entry.name) == "positions")
    return not {it.checksum for it in given if it.checksum}.isdisjoint(it.entry.checksum for it in result.pair.bundles)


def _earliest_first(results: list[Result], round: Round) -> list[Result]:
    """In a round of many steps, puts the faults of later steps behind those of the first step that has one."""
    failed = [each for each in results if each.has_failed]
    if len(round.target) < 2 or not failed:
        return results
    # A model may be fed its own results. Its input then differs because of what went wrong in an earlier step.
    is_fed_back = failed[0].entry.is_of_root("input") and failed[0].measurement.is_activation
    own = (each for each in failed if each.decision.is_new or is_fed_back)
    steps = {each: first_wrong_step(each.measurement, each.decision, round)[0] for each in own}
    first = min(steps, key=steps.__getitem__, default=failed[0])
    later = set(failed[: failed.index(first)])
    return sorted(results, key=later.__contains__)


def _checksums(result: Result) -> list[object]:
    shards = (bundle.shards for bundle in result.pair.bundles)
    return [{(each.rank, each.entry.checksum or each.entry.stats) for each in side} for side in shards]


def _earlier_signs(earlier: Sequence[Result]) -> Iterator[_Before]:
    """Yields hints that the cause lies earlier.

    Statistics can miss a difference by chance, and do not show the order of a sharded tensor's values.
    """
    readings = [(each, each.measurement.reading) for each in earlier if each.decision.limit]
    noise, jumps = 0.0, []
    for result, reading in readings:
        error = reading.worst.error if reading else 0.0
        if result.decision.limit and error > max(5 * noise, result.decision.limit.whole / 8):
            jumps.append(_earlier(f": the error jumps within its limit, to {error:.2g}, at {result.entry.name}"))
        noise = max(noise, error)
    yield from reversed(jumps)
    for result, reading in readings[-1:]:
        if reading and not reading.worst.checks_order:
            yield _earlier(f", in the order of the values of a sharded tensor such as {result.entry.name}")
