"""The error that a value may inherit: from its sources, from the weights, and through a cache from earlier steps."""

import math
from dataclasses import replace

import numpy as np

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judges.calls import Call
from dumpd.comparator.judges.choices.rows import holds_weights_of_picks
from dumpd.comparator.judges.context import ASSUMED_QUANTIZATION_ERROR, Context
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.decisions import Decision, Decisions, Excuse
from dumpd.comparator.judges.limits import MOST_TYPICAL, Limit
from dumpd.comparator.judges.mixing import Cached, Mixing
from dumpd.comparator.judges.noise import ANY_NOISE, NO_NOISE, Noise, flat_noise
from dumpd.comparator.judges.operations import Operation
from dumpd.comparator.judges.training.updates import Updates
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.metrics import median
from dumpd.comparator.measure.precision import is_coarse, rounding
from dumpd.store.format.dtypes import Array
from dumpd.store.format.roles import role_by_name

_MIXING_ROUNDINGS = 1.5
"""Some kernels also round the scores and the probabilities."""
_POSITIONS_A_ROUNDING = 64
_UNEVEN_DRIFT = 3
"""An optimizer moves a few elements much further apart than the rest, and a token may rest on those."""


History = dict[tuple[str, int], Cached]
"""For each value of a module that mixes tokens, what earlier rounds have brought into its cache."""


class Inheritance:
    """Works out the error to expect of each value. Only rounding is inherited, so a bug never widens a limit."""

    def __init__(
        self, context: Context, history: History, updates: Updates, flow: Dataflow, decisions: Decisions, round: Round
    ) -> None:
        self._context, self._cached, self._updates = context, history, updates
        self._flow, self._decisions = flow, decisions
        self._last_position = max((int(batch.position.max(initial=0)) for batch in round.target_batches), default=0)
        batches = round.target_batches
        starts = (batch.position[run.tokens[0]] for batch in batches for run in batch.runs)
        self._goes_on = not batches or bool(round.blocks) or any(starts)
        is_causal = batches and all(manifest.setup.get("causal") for manifest in context.manifests)
        self._sequences = np.concatenate([batch.sequence_ids for batch in batches]) if is_causal else None
        self._noises: dict[Measurement, Noise] = {}
        self._usual = 0.0
        self.agreed = 0.0, 0.0
        """The worst errors of a whole value and of a unit that have agreed."""

    def limit_for(self, value: Measurement, operation: Operation, dtype: str, aside: Array | None) -> Limit:
        """The value's limit, with its expected error and no gains yet."""
        maker = self._flow.maker_of(value)
        assert maker is not None
        inherited = [self._from_weights(value, maker, operation)]
        for at, source in enumerate(() if self._context.is_replay else operation.sources):
            noise = self._real_noise(source) if self._is_followed_anyway(source, maker) else self._noises[source]
            inherited.append(
                replace(noise, coefficient=operation.coefficients[at]) if operation.coefficients else noise
            )
        inherited = [each for each in inherited if each.worst]
        mixing = None
        if operation.mixes_units:
            key = value.entry.name, value.entry.call
            cached = self._cached.get(key, Cached()) if self._goes_on else Cached()
            mixing = Mixing(cached, self._sequences)
            if value.tensor and not any(map(self.excuse_of, maker.inputs)):
                self._cached[key] = cached.after(inherited, value.tensor.figures.rows)
        return Limit(dtype, own=self._own(value, operation, dtype), inherited=inherited, mixing=mixing, aside=aside)

    def with_real_errors(self, limit: Limit, operation: Operation) -> Limit:
        """The limit that the sources' real errors would give, however wrong they are."""
        real = [] if self._context.is_replay else list(map(self._real_noise, operation.sources))
        return replace(limit, inherited=[*limit.inherited, *real])

    def learn(self, value: Measurement, decision: Decision) -> None:
        self._noises[value] = noise = self._trusted_noise(value, decision)
        is_trained = value.entry.kind == "param" and self._updates.noise
        if (
            value.tensor
            and noise.measures
            and decision.is_measured_alike
            and value.entry.kind != "manual"
            and not is_trained
        ):
            self._usual = max(self._usual, noise.typical)
            self.agreed = max(self.agreed[0], value.tensor.figures.error), max(self.agreed[1], noise.worst)

    def excuse_of(self, source: Measurement) -> Excuse | None:
        """Where the runs hold it differently, and it says more than how they were batched."""
        is_held = source in self._decisions and not self._flow.fused.hides(source)
        excuse = self._decisions[source].excuse if is_held else None
        if excuse is None or excuse.is_noise or (excuse.is_partial and self._noises[source].measures):
            return None
        return (
            excuse
            if (source.is_activation and not (excuse.is_setup and source.obstacle))
            or source.entry.role
            or _is_positions(source)
            else None
        )

    def excuse_of_inputs(self, value: Measurement) -> Excuse | None:
        maker = self._flow.maker_of(value)
        given = (each for each in maker.inputs if self._is_followed_anyway(each, maker)) if maker else ()
        return next(filter(None, map(self.excuse_of, given)), None)

    def is_unknown(self, source: Measurement) -> bool:
        """An activation whose error was not measured, or not as an error."""
        excuse = self.excuse_of(source)
        return source.is_activation and excuse is not None and not (excuse.is_setup or self._context.is_replay)

    def has_a_doubtful_source(self, operation: Operation) -> bool:
        if self._context.is_replay:
            return False
        return any(self._decisions[each].differs or self.excuse_of(each) for each in operation.sources)

    def _is_followed_anyway(self, source: Measurement, maker: Call) -> bool:
        """Inside the call that it is given to, an input that is held differently is followed unit by unit.

        What only describes the batch is not, beyond a module without children: it has to cancel.
        """
        if source not in maker.inputs or not self.excuse_of(source):
            return False
        excuse = self._decisions[source].excuse
        return not (maker.children and excuse and excuse.is_setup)

    def _real_noise(self, value: Measurement) -> Noise:
        if value.tensor is None or value.tensor.figures.exact:
            return (
                NO_NOISE
                if self._decisions[value].outcome == "agrees"
                or not (self._decisions[value].differs or self.excuse_of(value))
                else ANY_NOISE
            )
        return Noise.of([trial.measure for trial in value.tensor.trials])

    def _trusted_noise(self, value: Measurement, decision: Decision) -> Noise:
        tensor, excuse, limit = value.tensor, decision.excuse, decision.limit
        if tensor is None or tensor.figures.exact or tensor.is_equal:
            return NO_NOISE
        noise = Noise.of([trial.measure for trial in tensor.trials])
        if decision.differs or (excuse and not (excuse.is_noise or (excuse.is_partial and noise.worst < MOST_TYPICAL))):
            usual = max(self._usual / 2, 3 * rounding(limit.dtype if limit else None))
            return flat_noise(min(noise.typical, usual))
        found = tensor.figures
        # The weights of picks that changed places are far apart, and what is made with them need not be.
        if limit and limit.aside is not None and holds_weights_of_picks(value):
            errors = found.own_errors[limit.is_counted(found)]
            return Noise(median(errors), min(float(errors.max(initial=0)), 1.0))
        return noise

    def _own(self, value: Measurement, operation: Operation, dtype: str) -> float:
        tensor = value.tensor
        assert tensor is not None
        terms = max(
            (each.tensor.shape[-1] for each in operation.sources if each.tensor and each.tensor.shape), default=0
        )
        ranks = max(len(layout.copies) for layout in tensor.layouts.values())
        # Each step of an all-reduce rounds again.
        own = rounding(dtype, terms) * math.sqrt(1 + math.log2(ranks) / 2) * tensor.figures.offset_ratio
        is_wide = not any(is_coarse(bundle.entry.dtype) for bundle in value.pair.bundles)
        if math.prod(tensor.shape) == 1 and is_coarse(dtype) and is_wide and operation.kind == "own_code":
            return own / 8  # A loss is a mean, taken in float32.
        return own * _MIXING_ROUNDINGS if operation.score_size else own

    def _from_weights(self, value: Measurement, maker: Call, operation: Operation) -> Noise:
        if operation.kind == "handed_on":
            return NO_NOISE
        context, tree = self._context, self._flow.trees[1]
        errors = [drift := self._updates.drift_of(maker.module, value.size)]
        if context.weights.is_quantized and operation.kind != "sum":
            holders = self._holders(maker)
            known = [each for path in holders for each in context.weights_of(path)]
            errors += (each.error for each in known if each.outcome != "differs")
            is_unread = all(each.outcome == "undecided" and not each.error for each in known)
            modules = (it.modules[path] for it in self._flow.trees for path in holders if path in it.modules)
            if is_unread and any(len(shape) > 1 for each in modules for shape in each.weights.values()):
                errors.append(ASSUMED_QUANTIZATION_ERROR)
        # `model.to(dtype)` also rounds rotary frequencies, and a position multiplies their error.
        if context.precision.buffer_spacing and not (
            maker.module in tree.modules and tree.modules[maker.module].weights
        ):
            is_given_positions = not maker.children and any(map(_is_positions, maker.inputs))
            if is_given_positions or any(each.error for each in context.weights_of(maker.module)):
                last = max(
                    [
                        self._last_position,
                        value.tensor.figures.rows if value.tensor and not self._last_position else 0,
                        *(_highest(each) for each in maker.inputs if _is_positions(each)),
                    ]
                )
                errors.append(context.precision.buffer_spacing * last / _POSITIONS_A_ROUNDING)
        return Noise(max(errors), max(*errors, _UNEVEN_DRIFT * drift))

    def _holders(self, maker: Call) -> list[str]:
        """The module, and those within it that were not seen to run, whose weights it may use itself."""
        tree = self._flow.trees[1]
        paths, waiting = [maker.module], list(tree.children.get(maker.module, set()) - maker.children)
        while waiting:
            paths.append(waiting.pop())
            waiting += tree.children.get(paths[-1], ())
        return paths


def _is_positions(value: Measurement) -> bool:
    return role_by_name(value.entry.alias or value.entry.name) == "positions"


def _highest(value: Measurement) -> float:
    stats = value.tensor and value.tensor.figures.stats[0]
    return stats.max if stats else 0.0
