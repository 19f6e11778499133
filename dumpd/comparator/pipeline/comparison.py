"""Runs the stages over two captures, one round at a time, and ends with the verdict."""

from collections import Counter
from collections.abc import Iterator

from dumpd.comparator.align.tokens.coverage import Schedule, count_of
from dumpd.comparator.align.tokens.joining import in_bulk
from dumpd.comparator.align.tokens.metadata import is_given_embeddings
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.align.tokens.schedule import plan_rounds
from dumpd.comparator.explain.figures import FigureCollector
from dumpd.comparator.explain.inventory import Decode, inventory
from dumpd.comparator.explain.merging import StepMerger
from dumpd.comparator.explain.outputs import OutputMetrics
from dumpd.comparator.explain.tokenizer import own_decoder
from dumpd.comparator.judges.calibration import Calibration
from dumpd.comparator.judges.context import Context
from dumpd.comparator.judges.decisions import Decision
from dumpd.comparator.judges.driver import Judge
from dumpd.comparator.judges.weights.judge import judge_weights
from dumpd.comparator.measure.executors.base import Executor
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.metrics import relative_error
from dumpd.comparator.measure.rounds import Progress, measured_rounds, part_of
from dumpd.comparator.model.options import EFFECTS_NEED_A_REFERENCE, Options
from dumpd.comparator.model.records import Comparison, Config, Record, Status
from dumpd.comparator.model.regexes import is_whole_of
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.pipeline.verdict import VerdictBuilder
from dumpd.comparator.ports.finding import find_port
from dumpd.comparator.ports.ids import with_tokens_first
from dumpd.comparator.ports.port import Port
from dumpd.core.errors import InvalidValueError
from dumpd.store.capture import Capture

_MOST_NOISE, _MOST_EXCESS = 0.2, 50


def compare(
    baseline: Capture,
    target: Capture,
    options: Options,
    progress: Progress | None = None,
    *,
    noise: Capture | Calibration | None = None,
    decode: Decode | None = None,
    is_replay: bool = False,
    port: Port | None = None,
    executor: Executor | None = None,
    figure_collector: FigureCollector | None = None,
) -> Iterator[Record]:
    """The config, each side's ranks and tokens, a record for each tensor or value, and the summary.

    They are the same whichever executor measures the tensors. Without one, this process does. A replay gives the
    `port` by which it has fed its reference, if it needed one.
    """
    progress, executor = progress or (lambda fraction: None), executor or Executor()
    if options.effects and not is_replay:
        raise InvalidValueError(EFFECTS_NEED_A_REFERENCE)
    if options.exact and noise is not None:
        raise InvalidValueError("With exact only equal bits agree, and noise allows for more. Choose one.")
    if isinstance(noise, Capture):
        if noise.holds_only_statistics and not (baseline.holds_only_statistics or target.holds_only_statistics):
            raise InvalidValueError(
                f'{noise.path} holds only statistics. To calibrate tensors, capture it as "tensors".'
            )
        noise = calibrate(baseline, noise, options, part_of(progress, 0, 0.5), executor=executor)
        progress = part_of(progress, 0.5, 1)
    paths = {"baseline_path": str(baseline.path), "target_path": str(target.path)}
    yield Config({**paths, **options.model_dump(include=set(Options.model_fields))})
    context, schedule = _planned(baseline, target, options, noise, is_replay, port)
    for side, batches in zip(context.sides, schedule.batches, strict=True):
        yield from inventory(side, batches, options, decode)
    builder, merger, counts = VerdictBuilder(context, figure_collector), StepMerger(), Counter[Status]()
    # Whole prompts, as above, become text only with a tokenizer that the user has named.
    if (decode := decode or own_decoder(target, baseline)) and figure_collector:
        figure_collector.show_tokens_with(decode)
    outputs = OutputMetrics(context.sides, schedule, decode, options.greedy_from)

    def counted(record: Comparison) -> Comparison:
        counts[record.status] += 1
        return record

    rounds = _wanted(schedule, context.sides, options)
    for measured in measured_rounds(
        context.sides, rounds, options, executor, progress, is_replay=is_replay, port=context.port
    ):
        if not is_replay:  # There the reference's head is given the captured values, so its logits say little.
            outputs.add(measured)
        for record in builder.records_of(measured):
            if "step" in options.skip_keys:
                merger.add(record)
            else:
                yield counted(record)
        del measured  # Or memory would hold its steps beside the next round's.
    yield from map(counted, merger.records())
    outputs.add_to(summary := builder.summary(schedule, counts), figure_collector)
    yield summary


def measure_outputs(
    reference: Capture, target: Capture, options: Options, decode: Decode | None, port: Port | None
) -> OutputMetrics:
    """Measures a capture's logits against those of a reference that ran by itself. It judges nothing."""
    sides = Side("baseline", reference, options), Side("target", target, options)
    schedule = plan_rounds(*sides, options, relative_error)
    outputs = OutputMetrics(sides, schedule, decode or own_decoder(target, reference), options.greedy_from)
    rounds = _wanted(schedule, sides, options)
    for measured in measured_rounds(
        sides, rounds, options, Executor(), lambda fraction: None, is_replay=True, port=port
    ):
        outputs.add(measured)
        del measured
    return outputs


def calibrate(
    baseline: Capture,
    clean: Capture,
    options: Options,
    progress: Progress,
    *,
    is_replay: bool = False,
    executor: Executor | None = None,
) -> Calibration:
    """Learns each tensor's noise from a second run that is known to be right."""
    options = _for_a_clean_run(options)
    context, schedule = _planned(baseline, clean, options, None, is_replay)
    judge, calibration = Judge(context), Calibration()
    rounds = _wanted(schedule, context.sides, options)
    weights = [each for decisions in context.weights.decisions.values() for each in decisions]
    if not is_replay and (weight := next((each for each in weights if each.outcome == "differs"), None)):
        raise _not_clean(clean, weight.name)
    for measured in measured_rounds(
        context.sides, rounds, options, executor or Executor(), progress, is_replay=is_replay, port=context.port
    ):
        calibration.add(decisions := judge.decide(measured)[1])
        for value, decision in () if is_replay else decisions.items():
            if _is_no_noise(value, decision) and not is_whole_of(options.allow_failed_pattern, value.entry.name):
                raise _not_clean(clean, value.entry.name)
    if not (calibration.tensors or calibration.estimates):
        raise InvalidValueError(
            f"{clean.path} has no tensor that lines up with the baseline's, so it shows no noise. "
            "Give a second clean run of the same requests, with the same filter."
        )
    return calibration


def _planned(
    baseline: Capture,
    target: Capture,
    options: Options,
    noise: Calibration | None,
    is_replay: bool,
    port: Port | None = None,
) -> tuple[Context, Schedule]:
    sides = Side("baseline", baseline, options), Side("target", target, options)
    schedule = plan_rounds(*sides, options, relative_error)
    if not is_replay and count_of(schedule.unpaired) and (declared := with_tokens_first(sides, options)):
        sides = Side("baseline", baseline, declared), Side("target", target, declared)
        schedule = plan_rounds(*sides, options, relative_error)
    if not is_replay:
        port = find_port(sides, [each for each in schedule.rounds if options.covers(each.place.step)], options)
    if port:
        sides[0].tree = sides[1].tree = port.trees[0]
    weights = judge_weights(*sides, options, quantized=options.quantized, port=port)
    return Context(sides, options, weights, noise, is_replay, port), schedule


def _is_no_noise(value: Measurement, decision: Decision) -> bool:
    """Whether a difference in the noise capture is too large to be rounding."""
    if not decision.differs:
        return False
    if value.tensor is None:
        return value.reading is not None and value.reading.worst.error > _MOST_NOISE
    found, limit = value.tensor.figures, decision.limit
    return found.median_error > _MOST_NOISE or limit is None or limit.excess(found) > _MOST_EXCESS


def _not_clean(clean: Capture, name: str) -> InvalidValueError:
    return InvalidValueError(
        f"{clean.path} is not a clean run: at {name} it is further from the baseline than any rounding. "
        "Give a second run that is known to be right, or compare that one first."
    )


def _for_a_clean_run(options: Options) -> Options:
    """The options for the noise capture.

    They keep the renames and dims, since it may be named and sharded like either side.
    """
    return options.model_copy(update={"start_step": 0, "end_step": None, "common_tokens": True, "diff_threshold": None})


def _wanted(schedule: Schedule, sides: tuple[Side, Side], options: Options) -> list[Round]:
    def is_other_traffic(round: Round) -> bool:
        """A prompt that is given as embeddings may be that of a sequence which both runs have."""
        return not (round.baseline and round.target) and not is_given_embeddings(sides[bool(round.target)], round.place)

    rounds = (each for each in schedule.rounds if options.covers(each.place.step))
    return in_bulk(each for each in rounds if not (options.common_tokens and is_other_traffic(each)))
