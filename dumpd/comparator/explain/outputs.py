"""What the difference between two runs comes to in the end: log-probs, KL and top tokens."""

import contextlib
import heapq
import math
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from dumpd.comparator.align.tokens.coverage import Schedule
from dumpd.comparator.align.tokens.locating import place_of, steps_of
from dumpd.comparator.align.tokens.next_tokens import NextTokens
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.align.tokens.sequences import UNKNOWN
from dumpd.comparator.explain.figures import FigureCollector
from dumpd.comparator.explain.inventory import Decode
from dumpd.comparator.explain.sampler import not_greedy
from dumpd.comparator.measure.distributions import Distances, distances
from dumpd.comparator.measure.logits import Logits, logits_in
from dumpd.comparator.measure.rounds import MeasuredRound
from dumpd.comparator.model.records import Outputs, Summary, TokenOutput
from dumpd.comparator.pairing.bundles import Side
from dumpd.core.errors import DumpdError
from dumpd.store.format.dtypes import Array

_WORST = 5
_MAX_STRETCHES = 1024


class OutputMetrics:
    """Sums each round's figures. It keeps only the worst tokens, overall and of each stretch of positions."""

    def __init__(
        self, sides: tuple[Side, Side], schedule: Schedule, decode: Decode | None, greedy_from: int | None
    ) -> None:
        self._sides, self._schedule, self._decode, self._greedy_from = sides, schedule, decode, greedy_from
        self._not_greedy: list[str] = []
        self._name, self._tokens, self._next_tokens, self._top1_changed = "", 0, 0, 0
        self._kl_sum = self._kl_max = self._logprob_sum = self._logprob_max = 0.0
        self._worst: list[TokenOutput] = []
        self._by_stretch: tuple[dict[int, TokenOutput], dict[int, TokenOutput]] = {}, {}
        """The worst by log-prob, and by KL."""

    def add(self, measured: MeasuredRound) -> None:
        for logits in logits_in(measured.measurements, measured.round):
            with contextlib.suppress(DumpdError):  # The file was sound a moment ago, and its record stands.
                self._add(logits, measured.round)

    def add_to(self, summary: Summary, figure_collector: FigureCollector | None) -> None:
        if figure_collector:
            figure_collector.figures.outputs = self._by_position()
        summary.outputs = self._outputs() if self._tokens else None
        summary.problems += self._not_greedy[:1]
        if self._not_greedy and summary.verdict == "match":
            summary.verdict = "incomplete"

    def _outputs(self) -> Outputs:
        count = self._next_tokens
        return Outputs(
            name=self._name,
            tokens=self._tokens,
            next_tokens=count,
            logprob_max_abs=self._logprob_max if count else None,
            logprob_mean_abs=self._logprob_sum / count if count else None,
            kl_mean=self._kl_sum / self._tokens,
            kl_max=self._kl_max,
            top1_changed=self._top1_changed,
            worst=[self._with_text(each) for each in self._worst if any(_severity(each))],
        )

    def _by_position(self) -> list[TokenOutput]:
        tokens = {id(each): each for worst in self._by_stretch for each in worst.values()}.values()
        return sorted(map(self._with_text, tokens), key=lambda each: (each.position or 0, each.step, each.sequence))

    @cached_property
    def _following(self) -> NextTokens:
        return NextTokens(self._schedule)

    @cached_property
    def _predicts_the_next(self) -> bool:
        """A masked language model does not. One that attends both ways in its prompt shows by decoding that it does."""
        setups = (replica.ranks[0].manifest.setup for side in self._sides for replica in side.replicas)
        batches = (batch for side in self._schedule.batches for held in side.values() for batch in held)
        is_decoding = (each.is_decoders or not each.begins_a_sequence for each in batches)
        return any(each.get("causal", True) for each in setups) or any(is_decoding)

    @cached_property
    def _stretch(self) -> int:
        batches = (batch for held in self._schedule.batches[1].values() for batch in held)
        return max((int(batch.position.max(initial=0)) for batch in batches), default=0) // _MAX_STRETCHES + 1

    def _add(self, logits: Logits, round: Round) -> None:
        rows, chosen = np.arange(logits.rows), np.full(logits.rows, UNKNOWN)
        if logits.numbers is not None and round.target_batches:
            fits = self._following.fit(logits.width)
            rows = np.flatnonzero(
                self._following.of_one_text(round, logits.width if fits else math.inf)[logits.numbers]
            )
            if fits and self._predicts_the_next:
                chosen = self._following.of(round)[logits.numbers]
                if self._greedy_from is not None and len(rows):
                    self._not_greedy += not_greedy(logits, rows, round, self._following, self._greedy_from)
        if not len(rows):
            return
        found = Distances(*(each[rows] for each in _distances_of(logits, chosen)))
        is_known = (chosen := chosen[rows]) != UNKNOWN
        kl, gaps = (np.where(np.isnan(it), np.inf, it) for it in (found.kl, np.abs(found.logprob_diff)))
        gaps[~is_known] = 0
        self._name, self._tokens = logits.name, self._tokens + len(rows)
        self._next_tokens += int(is_known.sum())
        self._top1_changed += int(found.top1_changed.sum())
        self._kl_sum, self._kl_max = self._kl_sum + float(kl.sum()), max(self._kl_max, float(kl.max()))
        self._logprob_sum += float(gaps.sum())
        self._logprob_max = max(self._logprob_max, float(gaps.max()))
        places = _places_of(logits, rows, round)

        def token_at(at: int) -> TokenOutput:
            token = TokenOutput(*places[at], None, None, None, float(kl[at]), bool(found.top1_changed[at]))
            if is_known[at]:
                token.next_id, token.baseline_logprob = int(chosen[at]), float(found.baseline_logprob[at])
                token.logprob_diff = math.copysign(gaps[at], found.logprob_diff[at])
            return token

        by_logprob, by_kl = np.lexsort((-kl, -gaps)), np.argsort(-kl, kind="stable")
        self._worst = heapq.nlargest(_WORST, [*self._worst, *map(token_at, by_logprob[:_WORST])], key=_severity)
        stretches = np.minimum([(position or 0) // self._stretch for *_, position in places], _MAX_STRETCHES)
        firsts = [order[np.unique(stretches[order], return_index=True)[1]].tolist() for order in (by_logprob, by_kl)]
        tokens = {at: token_at(at) for at in {*firsts[0], *firsts[1]}}
        for worst, own, key in zip(self._by_stretch, firsts, (_severity, lambda each: (each.kl,)), strict=True):
            for at in own:
                worst[stretches[at]] = max(worst.get(stretches[at], tokens[at]), tokens[at], key=key)

    def _with_text(self, token: TokenOutput) -> TokenOutput:
        if self._decode is None or token.next_id is None:
            return token
        return replace(token, next_text=self._decode([token.next_id]))


def _distances_of(logits: Logits, chosen: Array) -> Distances:
    chosen[chosen >= logits.width] = UNKNOWN
    if logits.is_equal:
        zeros = np.zeros(logits.rows)
        return Distances(zeros, zeros > 0, zeros + math.nan, zeros)
    baseline, target = logits.read()
    chosen[chosen >= sum(shard.shape[1] for shard in target)] = UNKNOWN
    return distances(baseline, target, np.maximum(chosen, 0))


def _places_of(logits: Logits, rows: Array, round: Round) -> list[tuple[int, int, int | None]]:
    """Each row's step, sequence and position."""
    if logits.numbers is None:
        return [(round.place.step, row, None) for row in rows.tolist()]
    numbers = logits.numbers[rows].tolist()
    return list(zip(steps_of(round, numbers), *place_of(round, logits.shards[0].tokens, numbers), strict=True))


def _severity(token: TokenOutput) -> tuple[float, ...]:
    return abs(token.logprob_diff or 0.0), token.kl or 0.0
