"""However an engine schedules the same requests, every token that it keeps is compared."""

import itertools
import random

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.captures import compared, during
from tests.support.examples import examples
from tests.support.packed_engine import Engine, Scheduler, Work, alone

A, B = (random.Random(seed).sample(range(250), 20) for seed in range(2))
FEATURES = st.frozensets(st.sampled_from(["chunks", "drafts", "cache", "preemption"]), max_size=2)


def served(tmp_path, steps, wrong=None, **options):
    """`wrong` is the step and the row in which the head errs."""
    engine, calls = Engine(), itertools.count()
    if wrong:
        engine.head.register_forward_hook(
            lambda module, args, out: (
                out * (1 + (torch.arange(len(out)) == wrong[1]) * (next(calls) == wrong[0]))[:, None]
            )
        )
    return during(tmp_path, engine, lambda engine: engine.serve(steps, **options))


@settings(max_examples=examples(40), phases=[Phase.generate])
@given(seed=st.integers(0, 2**16), features=st.tuples(FEATURES, FEATURES), has_ids=st.booleans())
def test_two_schedules_match_and_any_wrong_token_is_found(tmp_path, seed, features, has_ids):
    chance = random.Random(seed)
    tokens = iter(chance.sample(range(0, 250, 2), 100))
    shared, requests = list(itertools.islice(tokens, chance.choice([0, 9]))), {}
    for name in "abc":
        prompt = shared + list(itertools.islice(tokens, chance.randint(2, 9)))
        requests[name] = prompt + list(itertools.islice(tokens, chance.randint(3, 9))), len(prompt)
    ours, theirs = (Scheduler(chance, each).steps_for(requests) for each in features)
    # Without request ids, too little may be left of a preempted request to tell whose tokens those are.
    tells = ("cu_seqlens", "request_ids")[: 1 + (has_ids or any("preemption" in each for each in features))]
    baseline = served(tmp_path, ours, tells=tells)
    report = compared(baseline, served(tmp_path, theirs, tells=tells))
    assert (report.verdict, report.problems) == ("match", [])

    step = chance.randrange(len(theirs))
    rows = [(at, at < len(work.ids) - work.wrong) for work in theirs[step] for at in range(work.start, len(work.ids))]
    row = chance.choice([row for row, (_, is_kept) in enumerate(rows) if is_kept])
    cause = compared(baseline, served(tmp_path, theirs, (step, row), tells=tells), common_tokens=True).cause
    assert (cause.module, cause.step, cause.tokens) == ("head", step, [rows[row][0]])


@pytest.mark.parametrize("tells", [(), ("request_ids",)])
def test_requests_at_neighbouring_positions_need_no_bounds(tmp_path, tells):
    steps = [[Work("a", 0, A[:6]), Work("b", 0, B[:7])]]
    steps += [[Work("a", at, A[: at + 1]), Work("b", at + 1, B[: at + 2])] for at in range(6, 10)]
    baseline = served(tmp_path, alone("a", A[:10], 6) + alone("b", B[:11], 7), tells=tells)
    assert compared(baseline, served(tmp_path, steps, tells=tells)).verdict == "match"


def test_positions_that_are_not_rolled_back_are_the_cause(tmp_path):
    steps = [[Work("a", 0, A[:8])], [Work("a", 8, [*A[:10], 251, 252])], [Work("a", 10, A[:14])]]
    cause = compared(served(tmp_path, alone("a", A[:14], 8)), served(tmp_path, steps, shifts={2: 2})).cause
    assert (cause.name, cause.step) == ("input.positions", 2)


def test_a_token_that_is_fed_twice_is_compared_twice(tmp_path):
    baseline, steps = served(tmp_path, [[Work("a", 0, A)]]), [[Work("a", 0, A[:10])], [Work("a", 9, A)]]
    assert [compared(baseline, served(tmp_path, steps, wrong)).cause.step for wrong in ((0, 9), (1, 0))] == [0, 1]


ENDINGS = {
    "a prefill loses the last token": ([A[:8], A[:14]], "incomplete"),
    "a prompt's last chunk is corrupt": ([A[:4], A[:6] + B[:9]], "incomplete"),
    "a wrong draft is kept": ([A[:8], A[:12], A[:13] + B[:2]], "incomplete"),
    "only the last drafts are wrong": ([A[:8], A[:12], A[:15] + B[:2]], "match"),
    "the last drafts go past the end": ([A[:8], A[:12], A[:17]], "match"),
}


@pytest.mark.parametrize("case", ENDINGS)
def test_only_drafts_and_a_token_that_was_sampled_last_may_lack_a_counterpart(tmp_path, case):
    chunks, verdict = ENDINGS[case]
    steps = [[Work("a", len(before), ids)] for before, ids in zip([[], *chunks], chunks, strict=False)]
    baseline = [[Work("a", 0, A[:15])]] if "prefill" in case else alone("a", A[:15], 8)
    assert compared(served(tmp_path, baseline), served(tmp_path, steps)).verdict == verdict


def test_common_tokens_loses_no_pair_to_a_shared_system_prompt(tmp_path):
    first, second = A[:14], A[:8] + B[:6]
    baseline = served(tmp_path, [[Work("a", 0, first)], [Work("b", 8, second)]])
    target = served(tmp_path, [[Work("b", 0, second)], [Work("a", 8, first)]], wrong=(1, 2))
    assert [compared(baseline, target, common_tokens=each).cause.tokens for each in (False, True)] == [[10], [10]]
