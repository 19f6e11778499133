"""How long pairing by value takes on two wide models, and how that grows with their depth.

The modules return random tensors of a real model's shapes, since computing them would take far longer than pairing.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import dumpd
from dumpd.comparator.align.tokens.schedule import plan_rounds
from dumpd.comparator.measure.metrics import relative_error
from dumpd.comparator.model.options import Options
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.pipeline.comparison import compare
from dumpd.comparator.ports.finding import find_port
from tests.benchmarks.timing import conditions
from tests.support.models import Function

TOKENS, WIDTH, INNER, HEAD, VOCABULARY = 64, 4096, 11008, 128, 32000


class Values:
    """The same random tensor for the same name in both runs, with each run's own rounding."""

    def __init__(self, shape):
        self._shape = shape

    def __call__(self, name, width=WIDTH):
        generator = torch.Generator().manual_seed(hash(name) % 2**32)
        exact = torch.randn(TOKENS, width, generator=generator)
        return (exact * (1 + torch.randn(TOKENS, 1) / 1000)).bfloat16().view(*self._shape, width)


def returning(make):
    return Function(lambda *given: make())


def original_layer(at):
    values = Values((1, TOKENS))
    widths = {"norm1": WIDTH, "q": WIDTH, "k": WIDTH, "v": WIDTH, "o": WIDTH, "norm2": WIDTH, "gate": INNER}
    widths |= {"act": INNER, "up": INNER, "down": WIDTH}
    parts = {
        name: returning(lambda name=name, width=width: values((name, at), width)) for name, width in widths.items()
    }

    def forward(x):
        normed = parts["norm1"](x)
        for name in "qkv":
            parts[name](normed)
        x = x + parts["o"](values(("mixed", at)))
        normed = parts["norm2"](x)
        parts["act"](parts["gate"](normed))
        parts["up"](normed)
        return x + parts["down"](values(("product", at), INNER))

    return Function(forward, **parts)


def ported_layer(at):
    """It fuses the projections, and interleaves the halves of each head of the queries and keys."""
    values = Values((TOKENS,))

    def interleaved(name):
        return values((name, at)).unflatten(-1, (-1, 2, HEAD // 2)).transpose(-1, -2).flatten(-3)

    parts = {
        name: returning(lambda key=key: values((key, at)))
        for name, key in (("a", "norm1"), ("c", "o"), ("d", "norm2"), ("f", "down"))
    }
    parts["b"] = returning(lambda: torch.cat([interleaved("q"), interleaved("k"), values(("v", at))], -1))
    parts["e"] = returning(lambda: torch.cat([values((name, at), INNER) for name in ("up", "gate")], -1))

    def forward(x):
        parts["b"](parts["a"](x))
        x = x + parts["c"](values(("mixed", at)))
        parts["e"](parts["d"](x))
        return x + parts["f"](values(("product", at), INNER))

    return Function(forward, **parts)


def captured(folder, name, layer, shape, depth):
    values = Values(shape)
    ends = returning(lambda: values("embedding")), returning(lambda: values("logits", VOCABULARY))
    body = nn.Sequential(ends[0], *map(layer, range(depth)), ends[1])
    model = Function(lambda ids: body(ids), **{name: body}).eval()
    with dumpd.record(folder / name, model):
        model(torch.arange(TOKENS).view(shape))
    return dumpd.load(folder / name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", nargs="+", type=int, default=[8, 16, 32, 64])
    print(
        f"| Layers | Paired | Verdict | Pairing, CPU s | Whole comparison, CPU s | Peak RSS so far | ({conditions()})"
    )
    for depth in parser.parse_args().depths:
        with tempfile.TemporaryDirectory() as scratch:
            baseline = captured(Path(scratch), "layers", original_layer, (1, TOKENS), depth)
            target = captured(Path(scratch), "blocks", ported_layer, (TOKENS,), depth)
            start, sides = (
                time.process_time(),
                (Side("baseline", baseline, Options()), Side("target", target, Options())),
            )
            find_port(sides, plan_rounds(*sides, Options(), relative_error).rounds, Options())
            middle = time.process_time()
            *_, summary = compare(baseline, target, Options())
            seconds = f"{middle - start:.1f} | {time.process_time() - middle:.1f}"
        peak = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB"
        print(f"| {depth} | {summary.pairs.found} of {summary.pairs.total} | {summary.verdict} | {seconds} | {peak} |")


if __name__ == "__main__":
    main()
