"""The simplest judge that works. Whatever dumpd's own does beyond it has to earn its place against this."""

import torch

LEAST, MEDIAN_GAIN, TOKEN_GAIN, COLUMNS = 0.004, 4, 6, 32


def floor_cause(baseline, target):
    """The module at fault and the tensor that shows it, or None.

    A tensor fails if its median token's error is far above every earlier median, or if a token's is far above every
    earlier error of that token and those before it. A token whose integer outputs differ is set aside from there on.
    Tensors with as many rows are taken to have the same tokens. After a router has chosen differently, those with
    another number of rows are passed over, as they may be sorted by expert.
    """
    median, worst, aside = LEAST, {}, {}
    for tags, ours, theirs in _in_order(baseline, target):
        count = len(ours)
        if not ours.is_floating_point():
            if tags["kind"] == "output" and not torch.equal(ours, theirs):
                differs = (ours.long().sort().values != theirs.long().sort().values).any(1)
                aside[count] = differs | aside.get(count, False)
        elif ours.shape[1] >= COLUMNS and (count in aside or not aside):
            ours, theirs = (each.float().where(ours.abs() < 1e30, 0) for each in (ours, theirs))
            error = ((ours - theirs).norm(dim=1) / ours.norm(dim=1).clamp(min=1e-30)).nan_to_num(torch.inf)
            is_kept = ~aside.get(count, torch.tensor(False)).expand(count)
            if not is_kept.any():
                continue
            # The rows of a new shape have no history of their own.
            error, earlier = error.where(is_kept, 0), worst.get(count, torch.full((count,), median))
            middle = float(error[is_kept].median())
            if middle > MEDIAN_GAIN * median or (error > TOKEN_GAIN * earlier.cummax(0).values).any():
                return (tags["parent"] if tags["kind"] == "input" else tags["module"]) or "", tags["name"]
            median, worst[count] = max(median, middle), earlier.maximum(error)
    return None


def _in_order(baseline, target):
    """The tensors that both have in one shape, as rows."""
    known, shared = {(tags["name"], tags["call"]) for tags in baseline.tags()}, set(baseline.names())
    shared &= set(target.names())
    for tags in sorted(target.tags(), key=lambda tags: (tags["step"], tags["order"])):
        name, call = tags["name"], tags["call"]
        if tags["kind"] in ("input", "output") and name in shared and (name, call) in known:
            ours, theirs = (each.tensor(name, step=tags["step"], call=call) for each in (baseline, target))
            if not (torch.is_tensor(ours) and torch.is_tensor(theirs)) or ours.is_complex():
                continue
            # A mask is of floats for one attention, and of booleans for another.
            is_alike = ours.shape == theirs.shape and ours.is_floating_point() == theirs.is_floating_point()
            if is_alike and ours.ndim and ours.numel():
                yield tags, ours.reshape(-1, ours.shape[-1]), theirs.reshape(-1, ours.shape[-1])
