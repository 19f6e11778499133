"""The HTML report, opened from a file. It opens on the fault, and its pictures agree with its verdict."""

import random
import re
from functools import partial

import msgspec
import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import dumpd
from dumpd.analysis.replay.replay import replay
from dumpd.comparator.explain.figures import FigureCollector
from dumpd.comparator.model.figures import Figures
from dumpd.comparator.model.options import Options
from dumpd.comparator.pipeline.comparison import compare
from dumpd.report.html import HtmlReport
from dumpd.report.json_lines import json_line
from tests.support import serving
from tests.support.browsers import in_chromium_only, new_page
from tests.support.captures import compared, dumped, new_folder, recorded
from tests.support.models import Function, llama, prompt
from tests.support.processes import run_dumpd
from tests.support.rewritten_llama import Rewritten
from tests.support.vllm_shaped import reference

pytestmark = pytest.mark.browser

HOSTILE = '</script><img src=x onerror="document.title=1">{{ 7 * 7 }}'
DOWN = "model.layers.1.mlp.down_proj"
PIXELS = """(canvas, tone) => {
  const probe = Object.assign(new OffscreenCanvas(1, 1).getContext("2d"), {
    fillStyle: getComputedStyle(canvas).getPropertyValue(`--${tone}`),
  });
  probe.fillRect(0, 0, 1, 1);
  const wanted = probe.getImageData(0, 0, 1, 1).data;
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const found = { count: 0, top: Infinity, bottom: -Infinity, strongest: 0 };
  for (let at = 0; at < data.length; at += 4) {
    if (data[at + 3] < 20 || [0, 1, 2].some((part) => Math.abs(data[at + part] - wanted[part]) > 8)) continue;
    const y = Math.floor(at / 4 / canvas.width);
    Object.assign(found, { count: found.count + 1, top: Math.min(found.top, y), bottom: y });
    found.strongest = Math.max(found.strongest, data[at + 3]);
  }
  return found;
}"""


def written(folder, baseline, target, run=compare, decode=None, **options):
    report, collector = HtmlReport(), FigureCollector(2**24)
    for record in run(baseline, target, Options(**options), decode=decode, figure_collector=collector):
        report.add(json_line(record))
    (file := new_folder(folder).with_suffix(".html")).write_text(report.render(collector.figures), "utf-8")
    return file.as_uri()


def pixels(page, selector, tone):
    """Where a canvas has the theme's colour of that name."""
    expect(page.locator("#tensor h3").first).to_be_visible()
    return page.locator(selector).evaluate(PIXELS, tone)


def expect_open(page, name):
    expect(page.locator("#tensor h3 .name")).to_have_text(name)


def spoiled(path, change, layers=2):
    model = llama(layers=layers)
    model.get_submodule(path).register_forward_hook(lambda module, args, output: change(output))
    return model


@pytest.fixture(scope="module")
def one_bad_token(tmp_path_factory):
    place = tuple(torch.tensor([[0], [217], [7]]))
    folder = tmp_path_factory.mktemp("report")
    models = (
        llama(layers=2),
        spoiled(DOWN, lambda output: output.index_put(place, torch.tensor(3.0))),
    )
    return folder, *(recorded(folder, each, prompt(300)) for each in models)


@pytest.fixture(scope="module")
def long_report(one_bad_token):
    return written(*one_bad_token, decode=lambda ids: "".join(f"<b>{each}" for each in ids))


def test_it_opens_on_the_fault_and_every_picture_leads_to_a_tensor(page, long_report):
    page.goto(long_report)
    expect(page.locator("h1")).to_contain_text(f"Diverged at {DOWN}")
    expect(page.locator(".verdict")).to_contain_text("token 217 ('<b>93')")
    expect_open(page, f"{DOWN}.output")
    expect(page.locator("#tensor .worst tbody tr")).to_have_text([re.compile(r'^\[0, 217, 7\].*217, "<b>93"$')])
    story = page.locator("#tensor .story").inner_text()
    assert "where rounding in float32 allows" in story
    expect(page.locator(".evidence")).to_contain_text(story)
    expect(page.locator("#order .readout")).to_contain_text(story)

    heat, readout = page.locator("#heat .scrolls"), page.locator("#heat .readout")
    expect(readout).to_contain_text(f'layer 1, step 0, sequence 0, position 217, "<b>93": {DOWN}.output')
    assert pixels(page, "#heat .scrolls canvas", "bad")["count"] > 100
    heat.press("ArrowLeft")
    expect(readout).to_have_text(re.compile(r"position 216.*error 0$"))
    for key in ("ArrowRight", "ArrowDown", "Enter"):
        heat.press(key)
    expect_open(page, "model.norm.input.0")
    expect(page.locator("#tensor")).to_be_in_viewport()
    page.locator("#order canvas").press("Home")
    page.locator("#order canvas").press("Enter")
    expect_open(page, "input.0")
    page.locator("#heat .scrolls canvas").click(position={"x": 400, "y": 92 + 2 * 20 + 10})
    expect_open(page, "model.layers.1.input_layernorm.output")

    expect(page.locator("#outputs .readout")).to_contain_text('position 217: the log-prob of "<b>130" is off by')
    expect(page.locator("#outputs tbody tr").first).to_contain_text("'<b>130'")
    page.locator("#outputs canvas").click()
    expect_open(page, "output.logits")
    page.locator(".verdict a").first.click()
    expect_open(page, f"{DOWN}.output")
    assert page.locator("b").count() == 0


def test_on_a_dark_phone_the_fault_stands_out_and_the_panel_is_at_hand(browser, long_report):
    with new_page(browser, width=400, dark=True) as page:
        page.goto(long_report)
        harmless, failed = (pixels(page, "#heat .scrolls canvas", tone) for tone in ("accent", "bad"))
        assert page.evaluate("matchMedia('(prefers-color-scheme: dark)').matches")
        assert failed["strongest"] > 2 * harmless["strongest"]
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.locator("#tensor").bounding_box()["y"] < page.locator("#tree").bounding_box()["y"]
        page.locator("#tree .tensor").last.click()
        expect(page.locator("#tensor h3").first).to_be_in_viewport()
        assert page.errors == []


def test_what_fails_with_a_small_error_is_drawn_above_the_band(page, tmp_path):
    def capture(*changes, noise=1e-7):
        """One rank for each change to the projection's result."""
        folder, random = new_folder(tmp_path), torch.Generator().manual_seed(0)
        whole, part, factors = torch.randn(3, 8, 64, generator=random)
        for rank, change in enumerate(changes):
            first, proj = Function(lambda x: x * (1 + noise * factors)), Function(partial(change, part=part))
            model = Function(lambda x, first=first, proj=proj: x + proj(first(x)), first=first, proj=proj)
            with dumpd.record(folder, model, parallel={"tp": (rank, len(changes))}):
                model(whole)
        return dumpd.load(folder)

    baseline, nans = capture(lambda x, part: x * 2, noise=0), torch.arange(512).view(8, 64) // 6 == 22
    targets = {
        "nothing reduces them": capture(lambda x, part: x + part, lambda x, part: x - part),
        "NaN or Inf differs at 6 elements": capture(lambda x, part: x.masked_fill(nans, torch.nan) * 2),
    }
    for said, target in targets.items():
        page.goto(written(tmp_path, baseline, target))
        failed, band = (pixels(page, "#order canvas", tone) for tone in ("bad", "band"))
        assert 0 < failed["top"] <= failed["bottom"] < band["top"] < band["bottom"]
        expect(page.locator("#order .readout")).to_contain_text(said)
        expect(page.locator("#heat .readout .badge")).to_have_text("failed")
    expect(page.locator("#heat .readout")).to_contain_text("position 2: proj.output: NaN, Inf or unequal")


@in_chromium_only
def test_tags_tell_tensors_apart_and_steps_keep_the_panel_in_step(page, tmp_path):
    def capture(wrong):
        with dumpd.record(folder := new_folder(tmp_path)):
            for step in range(2):
                dumpd.dump("input_ids", torch.tensor([7268, 12, 5]) + step)
                for layer in range(4):
                    values = torch.ones(3, 16)
                    values[1, layer] += wrong * (step == 1 and layer in (1, 3))
                    dumpd.dump("mlp_out", values, layer_id=layer, note=HOSTILE)
                dumpd.step()
        return dumpd.load(folder)

    page.goto(written(tmp_path, capture(0), capture(1)))
    expect(page.locator("h1")).to_contain_text("layer_id=1]")
    expect(page.locator("#tensor .worst tbody")).to_have_text(re.compile(r"^\[1, 1\]121, id 13$"))
    page.locator("#tensors").get_by_label("Step").select_option("0")
    expect(page.locator("#tensor")).to_contain_text(re.compile(r"layer_id=1\] passed\s*step 0"))
    expect(page.locator("#order select")).to_have_value("0")
    page.locator("#tree .tensor").first.click()
    expect(page.locator("#tensor")).to_contain_text("Max72687268")
    page.locator("#order select").select_option("1")
    page.get_by_label("Search names").fill("layer_id=3")
    page.locator("#tree .tensor").click()
    expect(page.locator("#tensor .worst")).to_contain_text("[1, 3]")
    assert page.locator("img").count() == 0


@in_chromium_only
def test_a_match_says_what_it_allowed_and_left_out(page, one_bad_token):
    folder, baseline, target = one_bad_token
    page.goto(written(folder, baseline, target, allow_failed_pattern=".*"))
    said = run_dumpd("compare", baseline.path, target.path, "--allow-failed-pattern", ".*").stdout
    expect(page.locator("h1")).to_have_text(said.partition(" (")[0].capitalize())
    expect(page.locator(".verdict .badge").last).to_contain_text("failed, allowed")
    assert [pixels(page, "#order canvas", tone)["count"] > 0 for tone in ("bad", "warn")] == [False, True]
    page.goto(written(folder, baseline, target, filter=r"layers\.0"))
    expect(page.locator("#scope")).to_contain_text("comparison filter")


@in_chromium_only
def test_what_was_undecided_leads_to_what_covered_it(page, tmp_path):
    def model(is_fused):
        first, act = nn.Sigmoid(), nn.Tanh()
        return Function(lambda x: (torch.tanh if is_fused else act)(first(x)) * 2, first=first, act=act)

    page.goto(written(tmp_path, *(recorded(tmp_path, model(each), torch.ones(3, 8)) for each in (False, True))))
    expect(page.locator("h1")).to_contain_text("Match")
    page.get_by_text("What was undecided").click()
    page.locator("#undecided a").last.click()
    expect(page.locator("#tensor h3").first).to_have_text("act.output undecided, covered")
    page.locator("#tensor a").click()
    expect(page.locator("#tensor h3").first).to_have_text("output passed")


@in_chromium_only
def test_pairs_found_by_value_show_both_names(page, tmp_path):
    theirs, tokens = reference(), prompt(24) % 100
    port = Rewritten(theirs)
    port.blocks[1].ffn.w31.register_forward_hook(lambda module, args, output: output * 1.5)
    page.goto(written(tmp_path, recorded(tmp_path, theirs, tokens), recorded(tmp_path, port, tokens)))
    expect(page.locator(".verdict")).to_contain_text("The baseline calls it model.layers.1.mlp.")
    expect(page.locator("#tensor")).to_contain_text(re.compile(r"blocks\.1\.ffn\.w31\.output"))
    expect(page.locator("#tensor")).to_contain_text(re.compile(r"failed.*Paired by value with"))
    expect(page.locator("#heat .readout")).to_contain_text("layer 1")
    expect(page.locator("#outputs")).to_be_visible()
    page.get_by_text("Pairs found by value").click()
    expect(page.locator("#pairs tr", has_text="w31.output")).to_contain_text("model.layers.{i}.mlp.up_proj.output")
    page.get_by_label("Search names").fill("blocks.0.ffn.w31.output")
    expect(page.locator("#tree .tensor").first).to_be_visible()


@in_chromium_only
@pytest.mark.parametrize(("stack", "given"), [("encoder", "input_ids"), ("decoder", "decoder_input_ids")])
def test_an_encoders_layers_and_tokens_are_told_from_the_decoders(page, tmp_path, stack, given):
    inputs = serving.padded(serving.prompt(7), serving.prompt(4, 1), side="right")
    inputs["decoder_input_ids"] = torch.arange(10, 22).reshape(2, 6)
    wrong, first = serving.t5(), (torch.tensor(0), torch.tensor(0))
    linear = wrong.get_submodule(f"{stack}.block.1.layer.0.SelfAttention.o")
    linear.register_forward_hook(lambda module, args, output: output.index_put(first, 3 * output[first]))
    page.goto(written(tmp_path, *(recorded(tmp_path, each, **inputs) for each in (serving.t5(), wrong))))
    token, position = f"id {inputs[given][0, 0]}", "source " * (stack == "encoder") + "position 0"
    expect(page.locator(".verdict")).to_contain_text(f"token 0 ({token})")
    expect(page.locator("#heat .readout")).to_contain_text(f"{stack}.block.1, step 0, sequence 0, {position}, {token}:")
    # The plot of log-probs has the decoder's positions, so only there is the cause marked.
    assert (pixels(page, "#outputs canvas", "bad")["count"] > 0) == (stack == "decoder")


@in_chromium_only
def test_a_wrong_backward_shows_in_the_heat_map(page, tmp_path):
    def capture(model):
        with dumpd.record(folder := new_folder(tmp_path), model, grads=True):
            model(prompt())["logits"].square().mean().backward()
        return dumpd.load(folder)

    wrong = llama(layers=2)
    wrong.model.layers[1].mlp.act_fn.register_full_backward_hook(lambda module, given, _: (given[0] * 2,))
    page.goto(written(tmp_path, capture(llama(layers=2)), capture(wrong)))
    expect(page.locator("#heat .readout")).to_contain_text(re.compile(r"^layer 1, backward, .*\.grad.* failed$"))
    assert pixels(page, "#heat .scrolls canvas", "bad")["count"] > 1000


@in_chromium_only
def test_the_cause_is_shown_among_800_flat_names(page, tmp_path):
    values = {f"x{number}": torch.ones(2, 4) for number in range(800)}
    page.goto(written(tmp_path, dumped(tmp_path, values), dumped(tmp_path, {**values, "x650": torch.zeros(2, 4)})))
    expect(page.locator("#heat .readout")).to_contain_text("x650")
    page.locator("#tree").scroll_into_view_if_needed()
    expect(page.locator("#tree [aria-current]")).to_be_in_viewport()
    page.get_by_text("Show earlier of 600").click()
    expect(page.locator("#tree .tensor")).to_have_count(500)


@in_chromium_only
def test_a_replay_shows_its_effects(page, one_bad_token):
    folder = one_bad_token[0]
    capture = recorded(folder, spoiled(DOWN, lambda output: output * 1.1), prompt())
    page.goto(written(folder, capture, llama(layers=2), replay, effects=True))
    expect(page.locator("#effects tbody tr").first).to_contain_text(re.compile(rf"{DOWN}\s*100.0%"))
    page.locator("#order canvas").press("Home")
    page.locator("#order canvas").press("Enter")
    page.locator("#effects a").first.click()
    expect_open(page, f"{DOWN}.output")


@pytest.mark.parametrize(
    ("target", "headline", "said"),
    [
        ({HOSTILE: torch.ones(2, 3), "x": 1}, "Match", "Nothing that was selected is missing"),
        ({"x": 1}, "Incomplete", "only in the baseline"),
        ({HOSTILE: torch.full((2, 3), torch.nan), "x": HOSTILE}, "Diverged", HOSTILE),
    ],
)
@in_chromium_only
def test_each_verdict_is_shown_and_names_stay_text(page, tmp_path, target, headline, said):
    page.goto(written(tmp_path, dumped(tmp_path, {HOSTILE: torch.ones(2, 3), "x": 1}), dumped(tmp_path, target)))
    expect(page.locator("h1")).to_contain_text(headline)
    expect(page.locator(".verdict")).to_contain_text(said)
    expect(page.locator("#tree")).to_contain_text(HOSTILE.partition(".")[0])
    if headline == "Diverged":  # A tensor of NaNs has no finite element that differs, and is no perfect fit.
        expect(page.locator("#tensor")).not_to_contain_text("Cosine")
    assert (page.locator("img").count(), page.title().startswith("dumpd: ")) == (0, True)


@in_chromium_only
def test_a_hundred_thousand_tensors_stay_small_and_searchable(page, tmp_path):
    count = 100_000
    real = compared(dumped(tmp_path, {"x": torch.ones(2, 3)}), dumped(tmp_path, {"x": torch.ones(2, 3) * 2}))
    record, report, noise = msgspec.to_builtins(real.of("x")), HtmlReport(), random.Random(0)
    for number in range(count):
        record.update(
            name=f"layers.{number // 50}.part{number % 50}.output", status="failed" if number % 2 else "passed"
        )
        for figures in (record["diff"], record["baseline"]["stats"], record["target"]["stats"]):
            figures.update({key: 10 ** noise.uniform(-8, 2) for key, old in figures.items() if type(old) is float})
        report.add(msgspec.json.encode(record))
    report.add(msgspec.json.encode(real.records[-1]))
    (file := tmp_path / "report.html").write_text(report.render(Figures(), ("a", "b")))

    assert file.stat().st_size < 90 * count + 100_000  # The page itself takes the rest.
    page.goto(file.as_uri())
    page.get_by_label("Search names").fill(record["name"])
    page.locator("#tree .tensor").click()
    expect(page.locator("#tensor")).to_contain_text("Relative L2")
    expect(page.locator(".verdict")).not_to_contain_text("leaves out")


@in_chromium_only
def test_a_scan_says_that_it_lists_failures_only_and_needs_no_network(page, tmp_path):
    capture = dumped(tmp_path, {"fine": torch.ones(2), "x": torch.full((2,), torch.nan)})
    run_dumpd("scan", capture.path, "--html", file := tmp_path / "r.html")
    page.context.set_offline(True)
    page.goto(file.as_uri())
    expect(page.locator("#tensor")).to_contain_text("2 NaNs")
    expect(page.locator("#tensors")).to_contain_text("A scan lists only the tensors that hold NaN or Inf")
    expect(page.locator("#step")).to_be_visible()
    expect(page.locator("canvas:visible")).to_have_count(0)
