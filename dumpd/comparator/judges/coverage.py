"""The one place that says whether what is undecided is harmless."""

from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.decisions import Decisions, Excuse
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.pairing.matching import Pair


def uncovered(flow: Dataflow, decisions: Decisions, allowed: set[Measurement]) -> set[Measurement]:
    """The undecided values that keep a verdict from being `match`.

    One is covered if all that it feeds agrees or is covered in turn, and some of that was measured. Where that
    differs, the difference is the finding. `allowed` are those that the user has said need not agree.
    """
    gaps: set[Measurement] = set()
    vouches: set[Measurement] = set()
    forward = [each for each in flow.measurements if not each.entry.is_backward]
    for value in reversed(forward):
        decision, fed = decisions[value], []
        if (excuse := decision.excuse) and excuse.cover != "exempt" and value not in allowed:
            fed = flow.fed_by(value) if excuse.cover == "needed" else []
            if vouches.isdisjoint(fed) and excuse.cover == "needed" and _is_a_plain_argument(value, excuse):
                fed = fed + [each for each in flow.call_of[value].inner if each in vouches]
            if not (vouches.intersection(fed) and gaps.isdisjoint(fed)):
                gaps.add(value)
                continue
        if fed or decision.differs or (decision.is_measured_alike and (value.tensor or value.reading)):
            vouches.add(value)
    # A gradient is as well covered as its tensor is.
    excused = {(each.entry.name, each.entry.call) for each in forward if decisions[each].excuse and each not in gaps}
    for value in (each for each in flow.measurements if each.entry.is_backward and each not in allowed):
        cover = excuse.cover if (excuse := decisions[value].excuse) else "exempt"
        if cover == "impossible" or (cover == "needed" and (value.entry.value_name, value.entry.call) not in excused):
            gaps.add(value)
    return gaps


def is_covered_apart(pair: Pair, flow: Dataflow, decisions: Decisions, gaps: set[Measurement]) -> bool:
    """For a value that the runs hold for different tokens, so that it has no measurement at all."""
    fed = flow.results_after(pair.entry)
    return gaps.isdisjoint(fed) and any(each.tensor and decisions[each].is_measured_alike for each in fed)


def is_covered_alone(fed: list[Measurement], decisions: Decisions, gaps: set[Measurement]) -> bool:
    """For a value that only one implementation computes. `fed` are the first values after it that both do."""
    is_measured = (each.tensor and (decisions[each].is_measured_alike or decisions[each].differs) for each in fed)
    return gaps.isdisjoint(fed) and any(is_measured)


def covering_names(fed: list[Measurement], decisions: Decisions) -> list[str]:
    """Of what a covered value feeds, the names of the tensors that stand in for it."""
    return [each.entry.name for each in fed if (each.tensor or each.reading) and not decisions[each].differs]


def _is_a_plain_argument(value: Measurement, excuse: Excuse) -> bool:
    """Such as `use_cache`. Where the call's results were not captured, it shows in what the call gives its children."""
    return excuse.is_setup and value.entry.kind == "input" and not any(it.entry.is_tensor for it in value.pair.bundles)
