"""Plants bugs by program in small models of every family, and counts what dumpd and the floor make of them.

A mutant counts where the relative L2 error of the model's result, whole or in its worst token, is at least 4 times the
same figure of the same two runs without the fault, and at least 4 times bf16's rounding. That is measured without
dumpd, as is the check that the first value to change is made by the expected module.

The `same-batch` pairs differ in dtype or in attention. The `served` ones are one pass against decoding, and requests
alone against a padded batch. A mutant among those is a false match if it passes with or without `common_tokens`.
The `ported` ones are a model against a port of it with other names, fusions and layouts, in which the mutants are.
A port in bf16 may equal its model bit for bit, and any other rounding would then pass for an effect. So a mutant of
a port must also move the result of the float32 port, by 1e-3.
"""

import argparse
import gc
import importlib
import os
import random
import shutil
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

# These are read on import. Some configs would ask the hub, and a pool of threads does not survive a fork.
os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")

import msgspec

from tests.support.zoo.catalog import Architecture, architectures
from tests.support.zoo.index import GROUPS, SAME_BATCH, SERVED, read_index, write_index
from tests.support.zoo.isolation import each_apart
from tests.support.zoo.verdicts import OF_CLEAN_PAIRS, OF_MUTANTS, OF_SERVED_MUTANTS, ON_LINEARS, judged


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=("tuning", "held-out", "all"), default="held-out")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="These architectures, from either half.")
    parser.add_argument("--sample", type=int, metavar="N", help="Only so many of the half, drawn by the seed.")
    parser.add_argument("--depths", nargs="+", type=int, help="By default each architecture has one, by the seed.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--group", choices=GROUPS, help="Only these pairs. By default all groups run.")
    parser.add_argument("--clean-only", action="store_true")
    parser.add_argument("--no-floor", action="store_true")
    parser.add_argument("--fused", action="store_true", help="Shows the judge only what compiled code would.")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=int, default=300, help="Seconds for one group of one architecture.")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="Keeps captures here, and only judges those kept.")
    return parser.parse_args()


def chosen(root, group, options):
    """Each architecture with a depth, and its folder."""
    if not (file := root / "architectures.json").exists():
        file.write_bytes(msgspec.json.encode(architectures()))
    known = msgspec.json.decode(file.read_bytes(), type=list[Architecture])
    if unknown := set(options.only or ()) - {each.name for each in known}:
        raise SystemExit(f"No architecture is named {', '.join(sorted(unknown))}.")
    ending = "" if group == SAME_BATCH else f"-{group}"
    wanted = [it for it in known if (it.name in options.only if options.only else options.half in (it.half, "all"))]
    wanted = random.Random(options.seed).sample(wanted, options.sample) if options.sample else wanted
    return [
        (each, depth, root / f"{each.name}-depth{depth}-seed{options.seed}{ending}")
        for each in wanted
        for depth in options.depths or [each.depth(options.seed)]
    ]


def kept(folder, options):
    index = read_index(folder)
    return index if index and (options.clean_only or not index.clean_only) else None


def run(group, options, case):
    architecture, depth, folder = case
    if not (index := kept(folder, options)):
        from tests.support.zoo.pairs import capture_pairs

        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        index = capture_pairs(folder, architecture, depth, options.seed, options.clean_only, group)
        write_index(folder, index)
    pairs = [pair for pair in index.pairs if pair.expected is None or not options.clean_only]
    judges = [ON_LINEARS if options.fused else "dumpd"]
    judges += ["the floor"] * (group == SAME_BATCH and not (options.no_floor or options.fused))
    return index, [judged(folder, pair, judge) for judge in judges for pair in pairs]


def print_table(title, columns, counts):
    print(f"\n| {title} | all |", " | ".join(columns), "|")
    for row, outcomes in counts.items():
        cells = (f"{outcomes[column]} ({outcomes[column] / outcomes.total():.1%})" for column in columns)
        print(f"| {row} | {outcomes.total()} |", " | ".join(cells), "|")


def report(results, group, options):
    print(f"\n# The {group} pairs\n", flush=True)
    mutants, clean, ran, left_out, failures = defaultdict(Counter), defaultdict(Counter), Counter(), Counter(), []
    for (architecture, depth, folder), result, problem in results:
        title = f"{architecture.name}, depth {depth}"
        if not options.keep:
            shutil.rmtree(folder, ignore_errors=True)
        if problem:
            # It may be the judge that hung, so this must not pass for a model that cannot be built.
            print(f"{title}: lost, {problem}", flush=True)
            left_out["all of an architecture's, which was lost"] += 1
            continue
        index, verdicts = result
        if index.failure:
            failures.append(f"  {title}: {index.failure}")
            continue
        ran[architecture.kind] += 1
        left_out.update(reason.partition(":")[0] for reason in index.left_out)
        for each in verdicts:
            (clean if each.pair.expected is None else mutants)[each.pair.served or each.judge][each.outcome] += 1
            if not each.is_right:
                print(f"{title}: {each}", flush=True)
    print(f"\nCould not be built or run: {len(failures)}", *failures, sep="\n")
    print(f"\nRan: {ran.total()}", *(f"  {count} {kind}" for kind, count in ran.items()), sep="\n")
    print(f"Pairs left out: {left_out.total()}", *(f"  {count}: {why}" for why, count in left_out.items()), sep="\n")
    print_table("Mutants", OF_SERVED_MUTANTS if group == SERVED else OF_MUTANTS, mutants)
    print_table("Clean pairs", OF_CLEAN_PAIRS, clean)


def main():
    options, start = parse(), time.monotonic()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        (root := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        groups = {group: chosen(root, group, options) for group in GROUPS if options.group in (group, None)}
        if not all(kept(folder, options) for cases in groups.values() for *_, folder in cases):
            # Imported once here, and not again by each process.
            for name in (
                "tests.support.zoo.pairs",
                "transformers.models.llama.modeling_llama",
                "dumpd.agent.control.record",
            ):
                importlib.import_module(name)
        gc.freeze()  # Or each process would copy the parent's memory, by collecting it.
        for group, cases in groups.items():
            report(each_apart(partial(run, group, options), cases, options.jobs, options.timeout), group, options)
    print(f"\n{time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
