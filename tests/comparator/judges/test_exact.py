"""With `exact`, only equal bits agree, and the modules that make other bits are told from those that pass them on."""

import pytest
import torch
from torch import nn

from dumpd.analysis.replay.replay import replay
from dumpd.comparator.model.options import Options
from dumpd.core.errors import InvalidValueError
from dumpd.report.wording import inexact_line
from tests.support.captures import Report, compared, dumped, during, recorded
from tests.support.models import Function, llama, prompt
from tests.support.packed_engine import Engine, alone
from tests.support.processes import run_dumpd

UP, NORM = "model.layers.0.mlp.up_proj", "model.layers.1.post_attention_layernorm"


def nudged(tensor):
    return torch.nextafter(tensor, torch.tensor(torch.inf))


def with_last_bits(**tokens):
    """A model in which each of these modules is one bit off in these tokens."""
    model = llama(layers=2)
    for path, where in tokens.items():

        def nudge(module, args, output, where=where):
            output[0, where] = nudged(output[0, where])

        model.get_submodule(path).register_forward_hook(nudge)
    return model


def kinds(report):
    return {each.module_class: each.modules for each in report.inexact}


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("exact"), llama(layers=2), prompt())


def test_equal_runs_match(tmp_path, baseline):
    report = compared(baseline, recorded(tmp_path, llama(layers=2), prompt()), exact=True)
    assert (report.verdict, report.inexact, report.bitwise.equal) == ("match", [], report.bitwise.total)


def test_a_later_module_shows_in_the_tokens_that_an_earlier_one_left_equal(tmp_path, baseline):
    target = recorded(tmp_path, with_last_bits(**{UP: [9], NORM: [2]}), prompt())
    assert compared(baseline, target).verdict == "match"
    report = compared(baseline, target, exact=True)
    assert (report.verdict, report.cause.module, report.cause.tokens) == ("diverged", UP, [9])
    assert "Its bits differ in 1 of 12 tokens" in report.cause.evidence
    assert kinds(report) == {"Linear": [UP], "RMSNorm": [NORM]}


def test_a_replay_tries_every_module_on_equal_bits(tmp_path, baseline):
    every = slice(None)
    target = recorded(tmp_path, with_last_bits(**{"model.embed_tokens": every, UP: every, NORM: every}), prompt())
    report = compared(baseline, target, exact=True)
    assert kinds(report) == {"Embedding": ["model.embed_tokens"]}
    assert any("never given equal bits" in each and "RMSNorm" in each for each in report.notes)
    report = Report(list(replay(target, llama(layers=2), Options(exact=True))))
    assert kinds(report) == {"Embedding": ["model.embed_tokens"], "Linear": [UP], "RMSNorm": [NORM]}


def test_a_replay_repeats_the_bits_of_a_16_bit_capture(tmp_path):
    capture = recorded(tmp_path, llama(dtype=torch.bfloat16, layers=1), prompt())
    report = Report(list(replay(capture, llama(layers=1), Options(exact=True))))
    assert (report.verdict, report.outputs.kl_max) == ("match", 0)


@pytest.mark.parametrize("length", [7, 16], ids=["step by step", "joined"])
def test_a_cache_that_holds_other_bits_does_not_make_attention_inexact(tmp_path, length):
    def served(is_variant):
        engine = Engine()
        for linear in (engine.attention.qkv, engine.head):  # Row by row, which is the same in any batch.
            linear.forward = lambda x, it=linear: torch.stack([it.weight @ row.clone() + it.bias for row in x])
        engine.attention.qkv.register_forward_hook(
            lambda module, args, output: nudged(output) if is_variant and len(output) > 1 else None
        )
        return during(tmp_path, engine, lambda it: it.serve(alone("r", list(range(3, 3 + length)), 4)))

    report = compared(served(False), served(True), exact=True)
    assert (report.cause.step, report.cause.tokens, kinds(report)) == (0, [0, 1, 2, 3], {"Linear": ["attention.qkv"]})


def test_a_cache_that_was_not_compared_is_named_beside_its_attention(tmp_path):
    def served(is_variant):
        engine = Engine()
        engine.attention.qkv.register_forward_hook(
            lambda module, args, output: output * 1.00001 if is_variant and len(output) > 1 else None
        )
        return during(tmp_path, engine, lambda it: it.serve(alone("r", list(range(3, 10)), 4)))

    report = compared(served(False), served(True), exact=True, start_step=1)
    assert list(map(inexact_line, report.inexact)) == [
        "Attention: attention, or a cache of tokens that were not compared"
    ]
    assert "It may come from a cache" in report.cause.evidence


def test_a_module_is_not_blamed_alone_for_children_that_a_filter_left_out(tmp_path):
    models, settings = (llama(layers=2), with_last_bits(**{UP: slice(None)})), {"filter": "layer_id is None"}
    report = compared(*(recorded(tmp_path, each, prompt(), settings=settings) for each in models), exact=True)
    assert [(each.modules, each.unseen) for each in report.inexact] == [(["model"], "children")]


def test_a_module_that_mixes_tokens_is_not_blamed_for_one_that_it_saw(tmp_path):
    def model(is_variant):
        torch.manual_seed(0)
        first, shift = nn.Linear(64, 64), Function(lambda x: x.roll(-1, 1).square())
        factors = 1 + 1e-6 * is_variant * (torch.arange(6) == 3)[:, None]
        first.register_forward_hook(lambda module, args, output: output * factors)
        return Function(lambda x: shift(first(x)), first=first, shift=shift)

    given = torch.randn(1, 6, 64)
    report = compared(*(recorded(tmp_path, model(each), given) for each in (False, True)), exact=True)
    assert kinds(report) == {"Linear": ["first"]}


@pytest.mark.parametrize(
    ("baseline", "target", "said"),
    [
        (torch.tensor([0.0, 1.0]), torch.tensor([-0.0, 1.0]), "zeros or NaNs have other bits"),
        (torch.ones(2), torch.ones(2, dtype=torch.bfloat16), "float32 in the baseline and bfloat16 in the target"),
        (1.0, 1.0 + 1e-9, "1.000000001"),
    ],
)
def test_equal_values_are_not_enough(tmp_path, baseline, target, said):
    pair = dumped(tmp_path, {"x": baseline}), dumped(tmp_path, {"x": target})
    report = compared(*pair, exact=True)
    assert (compared(*pair).verdict, report.verdict, report.bitwise.equal) == ("match", "diverged", 0)
    assert said in report.cause.evidence


def test_options_that_allow_for_errors_are_refused(tmp_path, baseline):
    brief = recorded(tmp_path, llama(layers=2), prompt(), settings={"mode": "stats"})
    with pytest.raises(InvalidValueError, match="Statistics do not show bits"):
        compared(baseline, brief, exact=True)
    with pytest.raises(InvalidValueError, match="noise allows for more"):
        compared(baseline, brief, noise=baseline, exact=True)
    assert "quantized allows for more" in run_dumpd("compare", "a", "b", "--exact", "--quantized").stderr


def test_the_flag_and_the_config_key_list_the_modules(tmp_path, baseline):
    target = recorded(tmp_path, with_last_bits(**{UP: [9], UP.replace("0", "1"): [2]}), prompt())
    (config := tmp_path / "options.yaml").write_text("exact: true")
    for words in (["--exact"], ["--config", config]):
        done = run_dumpd("compare", baseline.path, target.path, *words)
        assert (done.returncode, "inexact   Linear: model.layers.#.mlp.up_proj" in done.stdout) == (1, True), (
            done.stdout
        )
