"""Makes captures through `dumpd.record`, and compares them."""

import itertools
from dataclasses import dataclass

import pytest
import torch
from msgspec.structs import asdict

import dumpd
from dumpd.comparator.model.options import Options
from dumpd.comparator.pipeline.comparison import compare

_numbers = itertools.count()


def new_folder(parent):
    return parent / f"capture{next(_numbers)}"


def recorded(parent, model, *args, settings=None, **kwargs):
    folder = new_folder(parent)
    with torch.no_grad(), dumpd.record(folder, model, **(settings or {})):
        model(*args, **kwargs)
    return dumpd.load(folder)


def dumped(parent, *ranks, steps=1, skip=()):
    """One rank for each dict of names to values."""
    folder = new_folder(parent)
    for rank, values in enumerate(ranks):
        if rank not in skip:
            with dumpd.record(folder, parallel={"tp": (rank, len(ranks))} if len(ranks) > 1 else None):
                for _ in range(steps):
                    for name, value in values.items():
                        dumpd.dump(name, value)
                    dumpd.step()
    return dumpd.load(folder)


def on_a_mesh(parent, axes, dump):
    """Calls `dump` with each rank's index along the axes, as keywords."""
    folder = new_folder(parent)
    for place in itertools.product(*map(range, axes.values())):
        parallel = {axis: (index, size) for (axis, size), index in zip(axes.items(), place, strict=True)}
        with dumpd.record(folder, parallel=parallel or None):
            dump(**dict(zip(axes, place, strict=True)))
    return dumpd.load(folder)


def in_steps(parent, *steps, dims=None):
    """One rank, and one step for each dict of names to values."""
    with dumpd.record(folder := new_folder(parent)):
        for values in steps:
            for name, value in values.items():
                dumpd.dump(name, value, dims=(dims or {}).get(name))
            dumpd.step()
    return dumpd.load(folder)


def during(parent, model, run, **settings):
    with torch.no_grad(), dumpd.record(folder := new_folder(parent), model, **settings):
        run(model)
    return dumpd.load(folder)


def zigzag(tensor, rank, size, dim=0):
    chunks = tensor.chunk(2 * size, dim)
    return torch.cat([chunks[rank], chunks[-1 - rank]], dim)


def sharded(parent, shards, **options):
    return dumped(parent, *({"x": shard} for shard in shards), **options)


@dataclass
class Report:
    records: list

    def __getattr__(self, name):
        return getattr(self.records[-1], name)

    def of(self, name):
        return next(record for record in self.comparisons if record.name == name)

    @property
    def comparisons(self):
        return [record for record in self.records if hasattr(record, "status")]

    @property
    def gaps(self):
        return " ".join(self.problems)


def compared(baseline, target, noise=None, **options):
    return Report(list(compare(baseline, target, Options(**options), noise=noise)))


def assert_same_statistics(brief, whole, rel):
    """Those that the agent worked out, against those of the stored tensors."""
    for name in whole.names():
        for key, expected in asdict(whole.stats(name)).items():
            close = None if expected is None else pytest.approx(expected, rel=rel, abs=1e-6)
            assert getattr(brief.stats(name), key) == close, (name, key)
