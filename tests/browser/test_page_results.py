"""The page offers the comparison's options, and shows what they found."""

from collections import OrderedDict

import pytest
import torch
import yaml
from playwright.sync_api import expect

from dumpd.comparator.model.option_files import pairs_as_yaml
from tests.support.browsers import in_chromium_only
from tests.support.captures import recorded
from tests.support.models import llama, mlp, prompt
from tests.support.operator_page import leave_after_refusals, press
from tests.support.processes import Controller

pytestmark = [pytest.mark.browser, in_chromium_only]

BUG = "model.layers.1.mlp.down_proj"


def fact(page, term):
    return page.locator(f"#result dt:text-is('{term}') + dd")


def test_options_reach_the_comparison_and_its_result_says_what_they_were(page, tmp_path):
    wrong = llama()
    wrong.get_submodule(BUG).register_forward_hook(lambda module, args, output: output * 1.5)
    (job := tmp_path / "dumps/job").mkdir(parents=True)
    for name, model in (("good", llama()), ("bad", wrong)):
        with recorded(tmp_path, model, prompt()) as capture:
            capture.path.rename(job / name)
    with Controller(tmp_path / "dumps", "--reference", "small=tests.support.models:llama") as controller:
        page.goto(f"{controller.url}#baseline=job/good&target=job/bad")
        page.locator("#compare summary").click()
        page.get_by_label("Only equal bits agree").check()
        page.get_by_label("Other options").fill('{"exakt": true}')
        press(page, "Compare")
        expect(page.locator("#compare .bad")).to_contain_text("Did you mean 'exact'")
        page.get_by_label("Other options").fill("")
        press(page, "Compare")
        expect(page.locator("#result .verdict")).to_contain_text(f"diverged at {BUG}")
        summary = controller.client.get_comparison(controller.client.comparisons().comparisons[0].id)
        expect(fact(page, "Options")).to_have_text("exact=true")
        expect(fact(page, "Not exact")).to_have_text(f"Linear: {BUG}")
        expect(fact(page, "Equal bits")).to_have_text("{equal} of {total} tensors".format(**summary.bitwise))
        expect(fact(page, "Outputs")).to_contain_text(f"changed at {summary.outputs['top1_changed']} of 12 positions")

        page.get_by_label("Only equal bits agree").uncheck()
        page.get_by_label("Compare against").select_option("small")
        page.get_by_label("Rank modules by their effect").check()
        press(page, "Compare")
        expect(page.locator("#result h2")).to_have_text("job/bad replayed on small")
        expect(fact(page, "Effects").locator("div").first).to_have_text(f"{BUG}: 100.0%")

        page.get_by_label("Search results").fill("replay")
        expect(page.locator("#results tbody tr")).to_have_count(1)
        controller.client.delete_comparison(controller.client.comparisons(search="replay").comparisons[0].id)
        expect(page.locator("#result")).to_contain_text("It was deleted")
        expect(page.locator("#result .verdict")).to_have_count(0)
        leave_after_refusals(page)


def test_pairs_that_were_found_by_value_can_be_saved_and_given_again(page, own_controller, tmp_path):
    good, port = mlp(), mlp()
    port[2].bias.data += 1
    port = torch.nn.Sequential(OrderedDict(zip(("up", "act", "down"), port, strict=True)))
    (job := own_controller.folder / "job").mkdir()
    for name, model in (("good", good), ("port", port)):
        with recorded(tmp_path, model, torch.linspace(-2, 2, 48).sin().view(12, 4)) as capture:
            capture.path.rename(job / name)
    page.goto(f"{own_controller.url}#baseline=job/good&target=job/port")
    press(page, "Compare")
    expect(page.locator("#result .verdict")).to_contain_text("diverged at down")
    expect(fact(page, "Where")).to_contain_text("in the baseline")
    with page.expect_download() as saving:
        page.get_by_role("link", name="Download the pairs").click()
    text = saving.value.path().read_text()
    rules = yaml.safe_load(text)["pairs"]
    assert "down.output" in str(rules)

    page.locator("#compare summary").click()
    page.get_by_label("Pairs", exact=True).fill(pairs_as_yaml(rules))
    press(page, "Compare")
    expect(fact(page, "Options")).to_have_text(f"pairs={len(rules)} given")
    expect(page.locator("#result .verdict")).to_contain_text("diverged at down")

    page.get_by_label("Pairs", exact=True).fill(text)
    page.get_by_label("Names that may differ").fill(".*")
    press(page, "Compare")
    expect(fact(page, "Checked")).to_contain_text("failed. What did not pass is covered or allowed")
    downloaded, written, _ = own_controller.client.comparisons().comparisons
    assert downloaded.options["pairs"] == written.options["pairs"]
    leave_after_refusals(page)
