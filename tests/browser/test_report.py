"""The HTML report, opened from a file with no network."""

import random

import msgspec
import pytest
import torch
from playwright.sync_api import expect

from dumpd.comparator.explain.figures import Figures
from dumpd.report.html import HtmlReport
from tests.support.captures import compared, dumped, recorded
from tests.support.models import llama, prompt
from tests.support.processes import run_dumpd

pytestmark = pytest.mark.browser

HOSTILE = '</script><img src=x onerror="document.title=1">{{ 7 * 7 }}'


def opened(page, folder, baseline, target):
    done = run_dumpd("compare", baseline.path, target.path, "--html", file := folder / "report.html")
    page.context.set_offline(True)
    page.goto(file.as_uri())
    return done.returncode


def test_a_divergence_opens_on_its_cause_down_to_the_element(page, tmp_path):
    model = llama()
    baseline = recorded(tmp_path, model, prompt())

    def spoil(module, args, output):
        output[0, 5, 7] += 3

    model.get_submodule("model.layers.1.mlp.down_proj").register_forward_hook(spoil)
    assert opened(page, tmp_path, baseline, recorded(tmp_path, model, prompt())) == 1

    expect(page.locator("h1")).to_contain_text("Diverged at model.layers.1.mlp.down_proj")
    expect(page.locator("#tensor h3").first).to_contain_text("model.layers.1.mlp.down_proj.output")
    expect(page.locator("#tensor table").last.locator("tbody tr")).to_have_count(1)
    expect(page.locator("#tensor table").last).to_contain_text("[0, 5, 7]")
    heat = page.locator("#heat canvas")
    for token, error in ((4, ": 0"), (5, ": 0.")):
        heat.hover(position={"x": 150 + 48 * token + 5, "y": 70 + 18 * 2 + 5})
        expect(page.locator("#heat .readout")).to_contain_text(
            f'layer 1, step 0, sequence 0, position {token}, "{token * 37}"{error}'
        )
    page.get_by_label("Search names").fill("mlp.output")
    everything = page.locator("#tree .tensor").count()
    page.get_by_label("Failures only").check()
    expect(page.locator("#tree .tensor")).to_have_count(everything - 1)
    page.locator("#tree .tensor").last.press("Enter")
    expect(page.locator("#tensor h3").first).to_contain_text(f"model.layers.{everything - 1}.mlp.output")


@pytest.mark.parametrize(
    ("target", "headline", "said"),
    [
        ({HOSTILE: torch.ones(2, 3), "x": 1}, "Match", "Nothing that was selected is missing"),
        ({"x": 1}, "Incomplete", "only in the baseline"),
        ({HOSTILE: torch.full((2, 3), torch.nan), "x": HOSTILE}, "Diverged", HOSTILE),
    ],
)
def test_each_verdict_is_shown_and_names_stay_text(page, tmp_path, target, headline, said):
    opened(page, tmp_path, dumped(tmp_path, {HOSTILE: torch.ones(2, 3), "x": 1}), dumped(tmp_path, target))
    expect(page.locator("h1")).to_contain_text(headline)
    expect(page.locator(".verdict")).to_contain_text(said)
    expect(page.locator("#tree")).to_contain_text(HOSTILE.partition(".")[0])
    assert (page.locator("img").count(), page.title().startswith("dumpd: ")) == (0, True)


def test_a_hundred_thousand_tensors_stay_small_and_searchable(page, tmp_path):
    real = compared(dumped(tmp_path, {"x": torch.ones(2, 3)}), dumped(tmp_path, {"x": torch.ones(2, 3) * 2}))
    record, report, noise = msgspec.to_builtins(real.of("x")), HtmlReport(), random.Random(0)
    for number in range(100_000):
        record.update(
            name=f"layers.{number // 50}.part{number % 50}.output", status="failed" if number % 2 else "passed"
        )
        for figures in (record["diff"], record["baseline"]["stats"], record["target"]["stats"]):
            figures.update({key: 10 ** noise.uniform(-8, 2) for key, old in figures.items() if type(old) is float})
        report.add(msgspec.json.encode(record))
    report.add(msgspec.json.encode(real.records[-1]))
    (file := tmp_path / "report.html").write_text(report.render(Figures()))

    assert file.stat().st_size < 10_000_000
    page.goto(file.as_uri())
    page.get_by_label("Search names").fill("layers.1999.part49")
    page.locator("#tree .tensor").click()
    expect(page.locator("#tensor")).to_contain_text("Relative L2")
    expect(page.locator(".verdict")).not_to_contain_text("leaves out")


def test_a_tensor_of_nans_is_not_shown_as_a_perfect_fit(page, tmp_path):
    opened(page, tmp_path, *(dumped(tmp_path, {"x": torch.full((2, 3), each)}) for each in (1.0, torch.nan)))
    expect(page.locator("#tensor")).to_contain_text("infinities that differ: 6")
    expect(page.locator("#tensor")).not_to_contain_text("Cosine")
    page.locator("#order canvas").hover()
    expect(page.locator("#order .readout")).to_have_text("x: unequal")


def test_a_scan_lists_its_tensors_and_charts_no_errors(page, tmp_path):
    run_dumpd("scan", dumped(tmp_path, {"x": torch.full((2,), torch.nan)}).path, "--html", file := tmp_path / "r.html")
    page.goto(file.as_uri())
    expect(page.locator("#tensor")).to_contain_text("2 NaNs")
    expect(page.locator("#step")).to_be_visible()
    expect(page.locator("canvas:visible")).to_have_count(0)
