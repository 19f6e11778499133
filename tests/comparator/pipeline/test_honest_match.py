"""Nothing that was not measured counts towards `match`, unless what it feeds was."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dumpd
from dumpd.report.wording import place_of, scope_line
from tests.support.captures import compared, dumped, during, new_folder, recorded, sharded
from tests.support.models import Function, llama, prompt
from tests.support.processes import run_dumpd

IDS = torch.arange(1, 17).view(2, 8)
MASK = (torch.arange(8) < torch.tensor([[8], [4]])).long()
HIDDEN = torch.randn(16, 32, generator=torch.Generator().manual_seed(0))


class Opaque:
    pass


def headed(tmp_path, finish, dtype=torch.float32, settings=None, **inputs):
    """An embedding and a linear, and then `finish` as the root's own code."""
    torch.manual_seed(0)
    table, linear = nn.Embedding(20, 32), nn.Linear(32, 32)
    model = Function(lambda input_ids, **_: finish(linear(table(input_ids))), table=table, linear=linear).to(dtype)
    return recorded(tmp_path, model.eval(), input_ids=IDS, settings=settings, **inputs)


UNCHECKED_RESULTS = {
    "None": (lambda h: h * 2, lambda h: None),
    "None in a dict": (lambda h: {"logits": h * 2, "h": h}, lambda h: {"logits": None, "h": h}),
    "None in a tuple": (lambda h: (h * 2, h), lambda h: (None, h)),
    "an object in one run": (lambda h: (h, h * 2), lambda h: (h, Opaque())),
    "an object in both": (lambda h: (h, Opaque()), lambda h: (h, Opaque())),
    "a lost first token": (lambda h: h, lambda h: h[:, 1:]),
    "all but the last token lost": (lambda h: h, lambda h: h[:, -1:]),
    "all NaN": (lambda h: h * math.nan, lambda h: (h + 1) * math.nan),
    "one token NaN": (lambda h: h.index_fill(1, torch.tensor(3), math.nan),) * 2,
    "all Inf": (lambda h: h.abs() * math.inf,) * 2,
}


@pytest.mark.parametrize("case", UNCHECKED_RESULTS)
def test_nothing_covers_the_roots_result(tmp_path, case):
    sides = [headed(tmp_path, finish) for finish in UNCHECKED_RESULTS[case]]
    assert [compared(*order).verdict for order in (sides, sides[::-1])] == ["incomplete"] * 2


def test_logits_that_the_head_was_not_asked_for_are_left_out_unless_they_are_nan(tmp_path):
    model = llama("transformers")
    last = recorded(tmp_path, model, prompt(), logits_to_keep=1)
    for keep in (0, 4):
        report = compared(last, recorded(tmp_path, model, prompt(), logits_to_keep=keep))
        assert (report.verdict, report.scope.left_out[-1]) == ("match", "logits that one run's head was not asked for")
    model.lm_head.register_forward_hook(lambda module, args, out: out.index_fill(1, torch.tensor(2), math.nan))
    assert compared(last, recorded(tmp_path, model, prompt())).verdict == "incomplete"


def with_an_inner_value(tmp_path, inner, factor=1, **settings):
    child = Function(lambda x: (x.tanh(), inner))
    block = Function(lambda x: child(x)[0] * factor, child=child)
    return recorded(tmp_path, nn.Sequential(block, nn.Tanh()), HIDDEN, settings=settings)


@pytest.mark.parametrize("other", [None, Opaque(), HIDDEN[:5, :7], HIDDEN.where(HIDDEN < 2, math.nan)])
def test_an_inner_value_is_covered_by_what_it_feeds_and_by_nothing_else(tmp_path, other):
    own = other if torch.is_tensor(other) and other.shape == HIDDEN.shape else HIDDEN

    def report(factor=1, **settings):
        baseline = with_an_inner_value(tmp_path, own, **settings)
        return compared(baseline, with_an_inner_value(tmp_path, other, factor, **settings))

    assert (report().verdict, report(1.01).cause.module) == ("match", "0")
    assert report(filter="module == '0.child'").verdict == "incomplete"


def test_a_module_that_one_run_lacks_is_covered_and_one_that_was_filtered_out_is_not(tmp_path):
    def run(name=None, factor=1, **settings):
        children = {name: Function(lambda x: x * factor)} if name else {}
        block = Function(lambda x: (children[name](x) if name else x).sin(), **children)
        return recorded(tmp_path, nn.Sequential(block, nn.Tanh()), HIDDEN, settings=settings)

    assert (compared(run(), run("scale")).verdict, compared(run(), run("scale", 1.1)).cause.module) == ("match", "0")
    assert compared(run("scale"), run("scaler")).verdict == "match"
    assert compared(run("scale"), run("scaler", 1.1)).cause.module == "0.scaler"
    assert compared(run("scale"), run("scale", filter="module != '0.scale'")).verdict == "incomplete"


def test_rows_are_padding_only_where_something_shows_that_they_are_tokens(tmp_path):
    wrong = torch.cat([HIDDEN[:12], HIDDEN[12:] * -100])

    def report(**dims):
        finishes = (lambda h, each=each: dumpd.dump("w", each, **dims) or h for each in (HIDDEN, wrong))
        return compared(*(headed(tmp_path, finish, attention_mask=MASK) for finish in finishes))

    assert (report().verdict, "override_dims" in report().gaps) == ("incomplete", True)
    assert (report(dims="t h").verdict, report(dims="t h").scope.left_out) == ("match", ["padding"])
    assert report(dims="out in").verdict == "diverged"


@pytest.mark.parametrize(("huge", "count"), [(500, 1), (-5000, 1), (3000, 3), (-5000, 20)])
def test_huge_entries_hide_no_others(tmp_path, huge, count):
    def finish(factor):
        return lambda h: (h * factor).index_fill(2, torch.arange(count), huge)

    baseline = headed(tmp_path, finish(1), torch.bfloat16)
    assert compared(headed(tmp_path, finish(1)), baseline).verdict == "match"
    for factor in (-1, 1.3):
        assert compared(baseline, headed(tmp_path, finish(factor), torch.bfloat16)).cause.name == "output"


@pytest.mark.parametrize(
    ("loss", "attention"),
    [
        (lambda x, y: F.cross_entropy(x, y), "sdpa"),
        (lambda x, y: F.cross_entropy(x[:-1], y[1:], reduction="sum") / len(y), "sdpa"),
        (lambda x, y: F.cross_entropy(x[:-1], y[1:], reduction="sum") / len(y), "eager"),
    ],
    ids=["unshifted", "denominator", "denominator among noise"],
)
def test_a_float32_loss_is_not_given_the_room_of_bfloat16(tmp_path, loss, attention):
    def run(attention, loss=None):
        model = llama("transformers", torch.bfloat16, attention)
        if loss:
            model.loss_function = lambda logits, labels, **_: loss(logits[0].float(), labels[0])
        return recorded(tmp_path, model, prompt(24), labels=prompt(24))

    assert compared(run("sdpa"), run(attention)).verdict == "match"
    assert compared(run("sdpa"), run(attention, loss)).cause.name == "output.loss"


def test_a_limit_that_would_pass_a_doubled_value_is_no_check(tmp_path):
    def run(noise):
        generator = torch.Generator().manual_seed(1)
        sizes = [noise * 2.2**layer for layer in range(7)]
        layers = [
            Function(lambda x, size=size: x.roll(1, 1) + size * torch.randn(16, 32, generator=generator).to(x))
            for size in sizes
        ]
        return recorded(tmp_path, nn.Sequential(*layers), HIDDEN.bfloat16())

    report = compared(run(0), run(0.008))
    assert (report.verdict, report.of("output").diff.rel_l2 > 0.5) == ("incomplete", True)


def test_under_a_filter_one_far_token_of_a_dense_model_is_no_match(tmp_path):
    model, settings = llama("transformers", torch.bfloat16), {"filter": "name == 'model.layers.2.output'"}
    baseline = recorded(tmp_path, llama("transformers", torch.bfloat16, "eager"), prompt(32), settings=settings)
    assert compared(baseline, recorded(tmp_path, model, prompt(32), settings=settings)).verdict == "match"
    factors = torch.ones(32, 1).index_fill(0, torch.tensor(9), 1.4).bfloat16()
    model.model.layers[2].register_forward_hook(lambda module, args, out: out * factors)
    assert compared(baseline, recorded(tmp_path, model, prompt(32), settings=settings)).verdict == "incomplete"


def test_replicas_of_different_shapes_disagree(tmp_path):
    for baseline in ([HIDDEN], [HIDDEN] * 3):
        cause = compared(sharded(tmp_path, baseline), sharded(tmp_path, [HIDDEN, HIDDEN[:, :30], HIDDEN])).cause
        assert (cause.kind, cause.ranks) == ("replicas_disagree", [1])


def test_tags_are_part_of_a_tensors_identity(tmp_path):
    def run(wrong=None, layers=3):
        with dumpd.record(folder := new_folder(tmp_path)):
            for layer in range(layers):
                dumpd.dump("x", HIDDEN * (2 if layer == wrong else 1), layer_id=layer)
        return dumpd.load(folder)

    cause = compared(run(), run(wrong=1)).cause
    assert (cause.name, cause.tags, place_of(cause)) == ("x", {"layer_id": 1}, "x[layer_id=1]")
    assert "(x[layer_id=2]): only in the baseline" in compared(run(), run(layers=2)).gaps


def test_the_first_line_states_the_scope_and_the_summary_counts_equal_bits(tmp_path):
    def run(attention):
        model = llama("transformers", attention=attention)
        return during(tmp_path, model, lambda it: [it(prompt(size)) for size in (5, 7, 9)], filter="layer_id == 0")

    baseline, target = run("sdpa"), run("eager")
    report = compared(baseline, target, filter="self_attn|0.output", start_step=1)
    filters = {"baseline": "layer_id == 0", "target": "layer_id == 0", "comparison": "self_attn|0.output"}
    assert (report.verdict, report.scope.filters, report.scope.steps) == ("match", filters, [1, 2])
    assert 0 < report.bitwise.equal < report.bitwise.total
    assert compared(baseline, run("sdpa")).bitwise.equal == compared(baseline, run("sdpa")).bitwise.total
    first_line = run_dumpd("compare", baseline.path, target.path, "--verbosity", "minimal").stdout
    assert "(capture filter 'layer_id == 0'; steps 0 to 2; all ranks; 100% of tokens)" in first_line
    with dumpd.record(tmp_path / "one", parallel={"tp": (0, 2)}, ranks=[0]):
        dumpd.dump("x", HIDDEN)
    assert "target's rank 0 of 2" in scope_line(
        compared(dumped(tmp_path, {"x": HIDDEN}), dumpd.load(tmp_path / "one")).scope
    )


def test_an_activation_may_amplify_noise_but_stays_one_function(tmp_path):
    def run(dtype, factor):
        model = llama("transformers", dtype)
        factors = torch.ones(32, 1).index_fill(0, torch.tensor(9), factor).to(dtype)
        model.model.layers[2].mlp.act_fn.register_forward_hook(lambda module, args, out: out * factors)
        return recorded(tmp_path, model, prompt(32))

    baseline = run(torch.float32, 1)
    cause = compared(baseline, run(torch.bfloat16, 1.06)).cause
    assert (cause.module, cause.tokens[0]) == ("model.layers.2.mlp.act_fn", 9)
