"""Turns the first NaN or Inf of a step into a cause: the module, the ranks and the evidence."""

import math
from collections.abc import Set

from dumpd.analysis.scan.checks import FiniteCheck
from dumpd.analysis.scan.operators import kind_of
from dumpd.analysis.scan.origins import FirstNonFinite, place_of, senders_of
from dumpd.comparator.judges.fused_code import enclosing
from dumpd.comparator.model.records import Cause
from dumpd.core.wording import counted, numbered
from dumpd.store.format.records import OWN_SUFFIX, Manifest

_NEVER_EXCHANGING = ("simple", "norm", "activation", "softmax")
"""These kinds of module may all-reduce, but that leaves a NaN on every rank, and not on one alone."""


def cause_of(onsets: list[FirstNonFinite], manifest: Manifest, fused: Set[str], *, has_all_ranks: bool) -> Cause:
    """Words the cause. `onsets` has each rank's first NaN or Inf, the earliest first."""
    onset, entry, stored = onsets[0], onsets[0].entry, onsets[0].first.stored
    ranks = sorted(each.rank for each in onsets if place_of(each.entry) == place_of(entry))
    module, reason = _blame_fused_code(onset, manifest, fused) or _blame(onset, manifest)
    sentences = [contents_in_words(onset.first), reason, _line(onset), _remark(onset)]
    if manifest.size > 1:
        sentences.append(_across_ranks(onsets, ranks, manifest, has_all_ranks))
    evidence = " ".join(filter(None, sentences))
    cause = Cause(module, entry.name, "non_finite", stored.step, stored.replica, ranks, [], [], evidence)
    if entry.op and entry.op.file:
        cause.source, cause.code = entry.op.source, entry.op.code
    return cause


def contents_in_words(check: FiniteCheck) -> str:
    if not check.entry.is_tensor:
        return f"It holds {check.found}."
    return f"It holds {check.found} among {counted(math.prod(check.entry.shape), 'value')}."


def _blame_fused_code(onset: FirstNonFinite, manifest: Manifest, fused: Set[str]) -> tuple[str, str] | None:
    """Blames the innermost module that holds all the code which has run since the last finite tensor."""
    parents = {module.path: module.parent for module in manifest.modules}
    is_fused = onset.maker in fused or any(parents.get(path) == onset.maker for path in fused)
    if not is_fused or onset.entry.kind not in ("input", "output") or onset.entry.is_of_root("input"):
        return None
    last = next((each.entry.module for each in reversed(onset.earlier) if each.entry.is_tensor), None)
    module = enclosing(onset.maker or "", last, parents.get)
    return module, 'It arises in code that the compiler fused, here or in a child. "eager": true may show where.'


def _blame(onset: FirstNonFinite, manifest: Manifest) -> tuple[str | None, str]:
    entry = onset.entry
    module, reason = _blame_backward(onset) if entry.kind in ("grad", "optimizer") else (onset.maker, "")
    if entry.kind == "param":
        return module, "The weight was so when the step began."
    if entry.is_of_root("input"):
        return module, "The model was given it, so it arose before the model ran."
    if unseen := sum(each.gap is not None for each in onset.earlier):
        return module, f"It may start earlier: {counted(unseen, 'tensor')} before it could not be read."
    if manifest.settings.get("filter") and (reason or not _is_seen_whole(onset, manifest)):
        return module, "It may start earlier, in something that the filter left out."
    if reason:
        return module, reason
    if entry.recompute:
        return module, "It arose in a recompute, and the first pass was finite."
    if entry.kind == "manual":
        return module, "Everything captured before it is finite."
    if entry.kind == "input":
        return module, "It first shows at a child's input, so it comes from this module's own code."
    if any(each.is_in_padding for each in onset.sources):
        return module, "The module was given such values only in padding, and spreads them to real tokens."
    sizes = [max(-stats.min, stats.max) for each in onset.sources if (stats := each.stats) and stats.min and stats.max]
    reach = f", up to {max(sizes):.3g} in size" if sizes else ""
    masks = " but for -inf" * any(each.found.negative_inf for each in onset.sources)
    weights = "" if manifest.settings.get("params") else ' "params": true would show whether its weights are.'
    return module, f"The module's inputs are finite{masks}{reach}.{weights}"


def _blame_backward(onset: FirstNonFinite) -> tuple[str | None, str]:
    entry = onset.entry
    if entry.kind == "optimizer":
        return entry.module, "The gradients are finite, so it comes from the optimizer."
    if entry.is_per_weight:
        late = " It was read after any reduction or clipping, which spread one NaN." if entry.replaces else ""
        return entry.module, f"It is the first such gradient in the order of the backward pass.{late}"
    if entry.of == "output" and entry.module == "":
        return "", "The model's results are finite and their gradient is not, so it comes from the loss."
    own = entry.name + OWN_SUFFIX, entry.call
    if entry.of == "input" and not any((each.entry.name, each.entry.call) == own for each in onset.earlier):
        return (
            entry.module,
            "The forward pass and the gradients before it are finite, so this module's backward made it.",
        )
    return entry.parent, "The forward pass is finite, so it comes from the backward of this module's own code."


def _is_seen_whole(onset: FirstNonFinite, manifest: Manifest) -> bool:
    """Whether its maker's inputs were captured, and no child can have run unseen."""
    seen = {each.entry.module for each in onset.step if each.entry.kind == "output"}
    children = {module.path for module in manifest.modules if module.parent == onset.maker}
    return children <= seen and any(each.entry.kind == "input" and each.entry.selected for each in onset.sources)


def _line(onset: FirstNonFinite) -> str:
    if (op := onset.entry.op) is None:
        return ""
    verb = "is first given to" if onset.entry.of == "input" else "first shows in"
    return f"It {verb} {op.name}, at {op.source}" + (f": `{op.code}`." if op.code else ".")


def _remark(onset: FirstNonFinite) -> str:
    if onset.first.is_in_padding:
        return "It lies only in padding, and no real token has any."
    if onset.first.is_fault:
        return ""
    fault = next(each for each in onset.step[onset.at :] if each.is_fault)
    return f"That is no mask: it becomes {fault.found} in {fault.entry.name}."


def _across_ranks(onsets: list[FirstNonFinite], ranks: list[int], manifest: Manifest, has_all_ranks: bool) -> str:
    entry, later = onsets[0].entry, [each for each in onsets if each.rank not in ranks]
    sentences = []
    if not has_all_ranks:
        sentences.append("A rank that the capture lacks may have sent it.")
    elif senders_of(entry):
        sentences.append("No rank was seen to give it any, so the reduction may have overflowed.")
    elif entry.kind in ("input", "output") and not entry.is_of_root("input"):
        advice = "" if manifest.settings.get("ops") else ' "ops": true shows which.'
        if len(ranks) > 1:
            sentences.append(f"A collective here may have spread one rank's to the others.{advice}")
        elif advice and (entry.kind == "input" or kind_of(entry.module_class, "") not in _NEVER_EXCHANGING):
            sentences.append(f"If ranks exchange tensors here, another may have made it.{advice}")
    if later:
        who, first = numbered("rank", sorted(each.rank for each in later)), later[0].entry
        how = f"through {first.op.name}" if first.op and senders_of(first) else f"later, at {first.name}"
        sentences.append(f"It reaches {who} {how}.")
    return " ".join(sentences)
