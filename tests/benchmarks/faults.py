"""Plants bugs in real models, and counts what each method makes of them and of runs that have none."""

import argparse
import shutil
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import transformers

from tests.support.architectures import HELD_OUT, RANDOM, TUNING, WHOLE
from tests.support.bugs import BUGS
from tests.support.trials import Bench, bug_trials, clean_trials

METHODS = ("SGLang's threshold", "comparison", "--noise", "replay")
MODELS = {**RANDOM, **TUNING, **HELD_OUT, **WHOLE}
COLUMNS = ("located", "wrong place", "missed", "false alarm", "incomplete", "match")


def run(name, options, counts):
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), MODELS[name], options.prompt)
        trials = [
            each for dtype in options.dtypes for each in bug_trials(bench.parts, dtype, bench.layers, options.prompt)
        ]
        for trial in (*clean_trials(bench.parts), *trials):
            if options.only and not any(word in (trial.bug or "clean") for word in options.only):
                continue
            if not trial.bug and bench.overflows(trial):
                print(f"{name}, {trial.target.dtype}, {trial.label}: left out, as the model returns NaN", flush=True)
                continue
            target = bench.target(trial)
            for method in options.methods:
                # In float32 a second run has nothing to add.
                if method == "--noise" and trial.target.dtype == "float32":
                    continue
                summary = bench.judged(trial, target, method)
                counts[trial.target.dtype, method][outcome := bench.outcome(trial, summary)] += 1
                if method == "comparison":
                    counts[trial.target.dtype, METHODS[0]][bench.outcome_by_threshold(trial, summary)] += 1
                kinds = BUGS[trial.bug].kinds if outcome == "located" else ()
                is_misnamed = kinds and summary.cause.kind not in kinds
                if outcome not in ("located", "match") or is_misnamed or summary.other_causes:
                    cause = summary.other_causes[0] if outcome == "located" and not is_misnamed else summary.cause
                    said = f"{cause.name}: {cause.kind}. {cause.evidence}" if cause else " ".join(summary.problems)
                    also = ", and also" * (cause is not summary.cause)
                    print(
                        f"{name}, {trial.target.dtype}, {trial.label}, {method}: {outcome}{also} {said[:260]}",
                        flush=True,
                    )
            if trial.bug:
                shutil.rmtree(target.path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*HELD_OUT, *WHOLE])
    parser.add_argument(
        "--methods", nargs="+", type=lambda word: next(m for m in METHODS[1:] if word in m), default=METHODS[1:]
    )
    parser.add_argument("--dtypes", nargs="*", default=["float32", "bfloat16"], help="Those to plant bugs in.")
    parser.add_argument("--only", nargs="+", help="Words in the names of bugs, or `clean`.")
    parser.add_argument("--prompt", type=int, default=3, help="Chooses prompts and layers. The rule was set on 0 to 2.")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for title, names in {"Models": MODELS.keys() - WHOLE.keys(), "Whole models": WHOLE}.items():
        counts = defaultdict(Counter)
        for name in (each for each in options.models if each in names):
            run(name, options, counts)
        if counts:
            print_table(title, counts)


def print_table(title, counts):
    print(f"\n{title}\n\n| Dtype | Method |", " | ".join(COLUMNS), "|")
    for (dtype, method), outcomes in sorted(counts.items(), key=lambda item: (item[0][0], METHODS.index(item[0][1]))):
        print(f"| {dtype} | {method} |", " | ".join(str(outcomes[column]) for column in COLUMNS), "|")


if __name__ == "__main__":
    main()
