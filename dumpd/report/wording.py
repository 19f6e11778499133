"""Puts records into the words that the terminal report and the HTML report share."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from dumpd.comparator.model.names import HEADS, in_any_layer
from dumpd.comparator.model.records import (
    Bitwise,
    Cause,
    Comparison,
    Coverage,
    Effect,
    Inexact,
    InputRow,
    Outputs,
    Scope,
    StatisticsComparison,
    Summary,
    TensorComparison,
    TensorInfo,
    TokenOutput,
    ValueComparison,
)
from dumpd.core.wording import counted, listing, numbered, shortened, tagged

_SCAN_HEADLINES = {
    "match": "no NaN or Inf arose",
    "incomplete": "no NaN or Inf was seen, but not everything was checked",
}
_OR_UNSEEN = {
    None: "",
    "children": ", or a module inside that was fused or not compared",
    "cache": ", or a cache of tokens that were not compared",
}
_ALIGNERS = {
    "per_step": "step by step",
    "concat_steps": "in order",
    "smart": "by their ids",
    "samples": "as whole samples, by their values",
}


def headline(summary: Summary, *, is_scan: bool, is_by_statistics: bool) -> str:
    """What follows the verdict, and the place of its cause."""
    if summary.cause:
        return kind_of(summary.cause)
    if is_scan:
        return _SCAN_HEADLINES[summary.verdict]
    if summary.verdict != "match":
        return "nothing differs, but not everything was checked"
    agreeing = f"all {summary.total:,} tensors and values agree" if summary.total > 1 else "the one tensor agrees"
    if summary.passed < summary.total:
        agreeing = (
            f"{summary.passed:,} of {summary.total:,} tensors and values agree, and the rest are covered or allowed"
        )
    return agreeing + ", as far as statistics show" * is_by_statistics


def place_of(cause: Cause) -> str:
    place = cause.module or "the root module"
    return named(cause) if cause.module is None else f"{place}, in {named(cause)}" if cause.tags else place


def named(cause: Cause) -> str:
    return tagged(cause.name, cause.tags)


def scope_line(scope: Scope) -> str:
    filters = scope.filters
    if len(set(filters.values())) == 1 and {"baseline", "target"} <= filters.keys():
        filters = {"capture": filters["target"]}
    parts = [f"{whose} filter {shortened(text, 60)}" for whose, text in filters.items()] or ["no filter"]
    parts += (
        [f"step {scope.steps[0]}" if len(set(scope.steps)) == 1 else "steps {} to {}".format(*scope.steps)]
        if scope.steps
        else []
    )
    for side, ranks in scope.ranks.items():
        if len(ranks) < scope.sizes[side]:
            parts.append(f"{side}'s {numbered('rank', ranks)} of {scope.sizes[side]}")
    parts += ["all ranks"] * all(len(ranks) == scope.sizes[side] for side, ranks in scope.ranks.items())
    if (share := scope.tokens_checked) is not None:
        parts.append(f"{math.floor(share * 100 + 1e-9)}% of tokens")
    return "; ".join(parts)


def kind_of(cause: Cause) -> str:
    return cause.kind.replace("_", " ")


def where_of(cause: Cause) -> str:
    tokens = f"; {numbered('token', dict.fromkeys(cause.tokens))}" if cause.tokens else ""
    tokens += f" of {numbered('sequence', dict.fromkeys(cause.sequences))}" if any(cause.sequences) else ""
    return f"step {cause.step}; {numbered('rank', cause.ranks)}{tokens}"


def bitwise_line(bitwise: Bitwise) -> str:
    return f"{bitwise.equal:,} of {bitwise.total:,} equal bit for bit"


def outputs_line(outputs: Outputs) -> str:
    source = f", by {outputs.name}, which the model may yet cap or scale" * bool(re.search(HEADS, outputs.name))
    if not outputs.worst and not outputs.top1_changed:
        return f"the same log-probs at {counted(outputs.tokens, 'position')}{source}"
    most, mean = figure(outputs.logprob_max_abs), figure(outputs.logprob_mean_abs)
    return (
        f"log-prob difference {most} at most, {mean} on average; " * bool(outputs.next_tokens)
        + f"KL {figure(outputs.kl_max)} at most, {figure(outputs.kl_mean)} on average; "
        + f"top token changed at {outputs.top1_changed:,} of {counted(outputs.tokens, 'position')}{source}"
    )


def token_output_line(token: TokenOutput) -> str:
    place = f"row {token.sequence}" if token.position is None else f"position {token.position}"
    if token.sequence or token.position is None:
        place += f" of sequence {token.sequence}" * (token.position is not None) + f" in step {token.step}"
    if token.next_id is None:
        return f"at {place}: KL {figure(token.kl)}"
    return f"{next_token_of(token)} after {place}: {figure(token.logprob_diff, '+')}"


def next_token_of(token: TokenOutput) -> str | None:
    if token.next_id is None:
        return None
    return f"id {token.next_id}" if token.next_text is None else shortened(token.next_text, 30)


def inexact_line(inexact: Inexact) -> str:
    """Modules that differ only in their layer's number are named once, with `#` for it."""
    alike = Counter(map(in_any_layer, inexact.modules))
    places = (in_any_layer(each) if alike[in_any_layer(each)] > 1 else each for each in inexact.modules)
    named = listing(dict.fromkeys(each or "the root module" for each in places), 4)
    return f"{inexact.module_class}: {named}{_OR_UNSEEN[inexact.unseen]}"


def effect_line(effect: Effect) -> str:
    kl = "" if effect.kl is None else f", a KL of {effect.kl:.2g}"
    return f"{effect.module or 'the root module'}: {effect.share:.1%}{kl}"


def source_line(cause: Cause) -> str:
    """Empty where the evidence has given it already."""
    is_new = cause.source and cause.source not in cause.evidence
    return ": ".join(filter(None, (cause.source, cause.code))) if is_new else ""


def gist_of(record: Comparison) -> str:
    if record.reason:
        return record.reason
    if isinstance(record, ValueComparison):
        left, right = shortened(record.baseline_value, 20), shortened(record.target_value, 20)
        return right if record.values_equal else f"{left} became {right}"
    if isinstance(record, TensorComparison) and (diff := record.diff):
        return f"{diff.mismatches:,} unequal" if diff.mismatches else f"error {diff.rel_l2:.2g}"
    if isinstance(record, StatisticsComparison):
        return f"error about {record.estimate.rel_l2:.2g}"
    return record.status


def details(record: Comparison) -> Iterator[str]:
    if not isinstance(record, TensorComparison | StatisticsComparison):
        return
    if isinstance(record, TensorComparison) and (diff := record.diff) and diff.max_abs_diff:
        yield (
            f"rel_diff {diff.rel_diff:.2g}, cosine {diff.cosine:.6f}, worst token {diff.worst_token_l2:.2g}, "
            f"mean abs {diff.mean_abs_diff:.2g}, max abs {diff.max_abs_diff:.2g} at {list(diff.max_diff_coord)}"
        )
    for label, held in (("baseline", record.baseline), ("target", record.target)):
        words = [f"{held.dtype}{list(held.shape)}", _layout(held)]
        if stats := held.stats:
            words.append(f"mean {stats.mean:.3g}, std {stats.std:.3g}, from {stats.min:.3g} to {stats.max:.3g}")
        if held.nan or held.inf:
            words.append(f"{held.nan:,} NaN, {held.inf:,} Inf")
        yield f"{label}: {'; '.join(words)}"


def layouts_line(record: TensorComparison) -> str:
    sides = (("baseline", record.baseline), ("target", record.target))
    return ". ".join(f"{label}: {_layout(held)}" for label, held in sides if len(held.ranks) > 1)


def coverage_line(coverage: Coverage) -> str:
    counts = (
        f"{coverage.target_compared:,} of the target's {coverage.target_total:,} and "
        f"{coverage.baseline_compared:,} of the baseline's {coverage.baseline_total:,}"
    )
    if len({coverage.target_compared, coverage.target_total, coverage.baseline_compared, coverage.baseline_total}) == 1:
        counts = f"all {coverage.target_total:,}"
    return f"{counts}, paired {_ALIGNERS[coverage.aligner]}"


def rank_line(row: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in row.items())


def inputs_line(row: InputRow) -> str:
    held = f"ids {listing(row.input_ids, 12)}" if row.decoded_text is None else shortened(row.decoded_text, 120)
    positions = f"positions {listing(row.positions, 4)}"
    return f"step {row.step}, rank {row.rank}: {counted(row.num_tokens, 'token')}: {held}; {positions}"


def layout_line(layout: str, origin: str, ranks: list[int]) -> str:
    source = {"whole": "", "inferred": " (inferred)"}.get(origin, f" (from {origin})")
    return f"{layout}{source} on {numbered('rank', ranks)}"


def figure(value: float | None, sign: str = "") -> str:
    return f"{value:{sign}.2g}" if value is not None and math.isfinite(value) else "not finite"


def _layout(held: TensorInfo) -> str:
    return layout_line(held.layout, held.layout_from, held.ranks)
