"""Runs the stages over two captures, one round at a time, and ends with the verdict."""

import math
from collections import Counter
from collections.abc import Generator, Iterator

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.align.tokens.schedule import Schedule, plan_rounds
from dumpd.comparator.explain.figures import Illustrator
from dumpd.comparator.explain.inventory import Decode, inventory
from dumpd.comparator.explain.merging import Merger
from dumpd.comparator.judging.calibration import Calibration, is_no_noise
from dumpd.comparator.measure.executors import Executor
from dumpd.comparator.measure.measured import Progress, measured_rounds
from dumpd.comparator.model.options import Options
from dumpd.comparator.model.records import Comparison, Config, Record, StatisticsComparison, Status
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.pairing.presets.vllm import across_engines
from dumpd.comparator.pipeline.verdict import Tally
from dumpd.comparator.statistics.verdict import StatisticsTally
from dumpd.errors import InvalidValueError
from dumpd.store.capture import Capture

_MOST_NOISE = 0.2


def compare(
    baseline: Capture,
    target: Capture,
    options: Options,
    progress: Progress | None = None,
    *,
    noise: Capture | Calibration | None = None,
    decode: Decode | None = None,
    is_replay: bool = False,
    executor: Executor | None = None,
    illustrator: Illustrator | None = None,
) -> Iterator[Record]:
    """The config, each side's ranks and tokens, a record for each tensor or value, and the summary.

    They are the same whichever executor measures the tensors. Without one, this process does.
    """
    progress, executor = progress or (lambda fraction: None), executor or Executor()
    if baseline.holds_only_statistics or target.holds_only_statistics:
        yield from _compare_statistics(baseline, target, options, progress, noise, decode)
        return
    if isinstance(noise, Capture):
        noise = calibrate(baseline, noise, options, part_of(progress, 0, 0.5), executor=executor)
        progress = part_of(progress, 0.5, 1)
    sides, schedule = yield from _opening(baseline, target, options, decode)
    tally, merger, counts = Tally(sides, options, noise, is_replay=is_replay), Merger(), Counter[Status]()

    def counted(record: Comparison) -> Comparison:
        counts[record.status] += 1
        return record

    for measured in measured_rounds(
        sides, _wanted(schedule, options), options, executor, progress, is_replay=is_replay
    ):
        for record in tally.records_of(measured):
            if "step" in options.skip_keys:
                merger.add(record)
            else:
                yield counted(record)
        if illustrator:
            illustrator.add(measured)
    yield from map(counted, merger.records())
    yield tally.summary(schedule, counts)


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
    if clean.holds_only_statistics:
        raise InvalidValueError(f'{clean.path} holds only statistics. To calibrate tensors, capture it as "tensors".')
    options = _for_a_clean_run(options)
    sides = _sides(baseline, clean, options)
    tally, calibration = Tally(sides, options, None, is_replay=is_replay), Calibration()
    rounds = _wanted(plan_rounds(*sides, options), options)
    for measured in measured_rounds(sides, rounds, options, executor or Executor(), progress, is_replay=is_replay):
        calibration.add(results := tally.as_noise(measured))
        if not is_replay and (wrong := next(filter(is_no_noise, results), None)):
            raise _not_clean(clean, wrong.record.name)
    if not calibration.names:
        raise _shows_no_noise(clean, "requests")
    return calibration


def part_of(progress: Progress, start: float, end: float) -> Progress:
    return lambda fraction: progress(start + fraction * (end - start))


def _opening(
    baseline: Capture, target: Capture, options: Options, decode: Decode | None
) -> Generator[Record, None, tuple[tuple[Side, Side], Schedule]]:
    paths = {"baseline_path": str(baseline.path), "target_path": str(target.path)}
    yield Config({**paths, **options.model_dump(include=set(Options.model_fields))})
    sides = _sides(baseline, target, options)
    schedule = plan_rounds(*sides, options)
    for side, batches in zip(sides, schedule.batches, strict=True):
        yield from inventory(side, batches, options, decode)
    return sides, schedule


def _compare_statistics(
    baseline: Capture, target: Capture, options: Options, progress: Progress, noise: object, decode: Decode | None
) -> Iterator[Record]:
    errors = _noise_of_statistics(baseline, noise, options) if isinstance(noise, Capture) else {}
    sides, schedule = yield from _opening(baseline, target, options, decode)
    tally, counts, rounds = StatisticsTally(sides, options, errors), Counter[Status](), _wanted(schedule, options)
    for done, round in enumerate(rounds, 1):
        for record in tally.records_of(round):
            counts[record.status] += 1
            yield record
        progress(done / len(rounds))
    yield tally.summary(schedule, counts)


def _noise_of_statistics(baseline: Capture, clean: Capture, options: Options) -> dict[str, float]:
    options = _for_a_clean_run(options)
    sides = _sides(baseline, clean, options)
    tally = StatisticsTally(sides, options, {})
    for round in _wanted(plan_rounds(*sides, options), options):
        for record in tally.records_of(round):
            error = record.estimate.rel_l2 if isinstance(record, StatisticsComparison) else math.inf
            if record.status == "failed" and not record.allowed and error > _MOST_NOISE:
                raise _not_clean(clean, record.name)
    if not tally.errors:
        raise _shows_no_noise(clean, "batches")
    return tally.errors


def _not_clean(clean: Capture, name: str) -> InvalidValueError:
    return InvalidValueError(
        f"{clean.path} is not a clean run: at {name} it is further from the baseline than any rounding. "
        "Give a second run that is known to be right, or compare that one first."
    )


def _shows_no_noise(clean: Capture, inputs: str) -> InvalidValueError:
    return InvalidValueError(
        f"{clean.path} has no tensor that lines up with the baseline's, so it shows no noise. "
        f"Give a second clean run of the same {inputs}, with the same filter."
    )


def _for_a_clean_run(options: Options) -> Options:
    """It may be named and sharded as either side is."""
    return options.model_copy(update={"start_step": 0, "end_step": None, "common_tokens": True, "diff_threshold": None})


def _sides(baseline: Capture, target: Capture, options: Options) -> tuple[Side, Side]:
    if options.preset != "raw":
        translated = across_engines(baseline, target)
        if translated != (baseline, target) and (baseline.holds_only_statistics or target.holds_only_statistics):
            raise InvalidValueError(
                "vLLM fuses tensors that transformers keeps apart, and statistics cannot be split. "
                'To compare the two, capture both with "mode": "tensors".'
            )
        baseline, target = translated
    return Side("baseline", baseline, options), Side("target", target, options)


def _wanted(schedule: Schedule, options: Options) -> list[Round]:
    rounds = [each for each in schedule.rounds if options.covers(each.place.step)]
    return [each for each in rounds if (each.baseline and each.target) or not options.common_tokens]
