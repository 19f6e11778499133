"""The operator's page, against live jobs."""

import os

import pytest
import torch
from playwright.sync_api import expect

import dumpd
from tests.support.browsers import in_chromium_only
from tests.support.models import llama, prompt
from tests.support.processes import Controller

pytestmark = [pytest.mark.browser, in_chromium_only]


@pytest.mark.parametrize("token", [None, "a-token-for-the-page"])
def test_from_filter_to_capture_to_report(page, tmp_path, monkeypatch, token):
    if token:
        monkeypatch.setenv("DUMPD_TOKEN", token)
    with Controller(tmp_path / "dumps", **({"DUMPD_TOKEN": token} if token else {})) as controller:
        page.goto(controller.url)
        if token:
            expect(page.get_by_label("Token")).to_be_focused()
            page.keyboard.type(f"{token}\n")
        expect(page.locator("#jobs")).to_contain_text("No job has attached")

        stable, canary = llama(), llama()
        canary.get_submodule("model.layers.1.mlp.up_proj").weight.data *= 1.5
        controller.attach(stable, "stable"), controller.attach(canary, "canary")
        expect(page.locator("#jobs .badge.good")).to_have_count(2)
        page.get_by_label("Filter").fill('layer_id == 1 and search("mlp", name)')
        expect(page.locator("#preview .modules").first).to_contain_text("model.layers.1.mlp.up_proj")
        expect(page.locator("#preview")).not_to_contain_text("model.layers.0")
        assert controller.client.captures() == []

        page.get_by_label("How many steps").fill("2")
        page.get_by_label("Filter").press("Enter")
        expect(page.locator("#capture .outcome")).to_contain_text("Armed")
        for shown in ("1 of 2", "complete"):
            with torch.no_grad():
                stable(prompt()), canary(prompt())
            expect(page.locator("#captures tbody tr").filter(has_text=shown)).to_have_count(2)

        page.get_by_label("stable/c1 as the baseline").press("Space")
        page.get_by_label("canary/c1 as the target").press("Space")
        page.get_by_role("button", name="Compare").press("Enter")
        expect(page.locator("#captures .outcome")).to_contain_text("diverged at model.layers.1.mlp.up_proj")
        with page.context.expect_page() as opening:
            page.get_by_role("link", name="Open the report").press("Enter")
        expect(opening.value.locator("#tensor h3").first).to_contain_text("layers.1.mlp.up_proj.weight")
        expect(opening.value.locator(".verdict")).to_contain_text("canary/c1 against stable/c1")

        page.bring_to_front()
        page.get_by_label("Scan canary/c1").press("Enter")
        expect(page.locator("#captures .outcome")).to_contain_text("Scan of canary/c1: no NaN or Inf arose")
        page.get_by_label("Statistics of canary/c1").click()
        expect(page.locator("#statistics .outcome")).to_contain_text("Steps 0 to 1")
        page.get_by_role("button", name="Check for a hang").click()
        expect(page.locator("#jobs .outcome")).to_contain_text("canary: healthy")
        page.get_by_label("Operators").check()
        page.get_by_label("Trigger").fill("nan")
        page.get_by_role("button", name="Enable", exact=True).click()
        expect(page.locator("#capture .outcome")).to_contain_text("Capturing")
        settings = controller.job("canary").settings
        assert (settings["ops"], settings["grads"], settings["trigger"]["when"]) == (True, False, ["nan"])
        for button, is_enabled in (("Enable", True), ("Disable", False), ("Enable", True), ("Reset", False)):
            page.get_by_role("button", name=button, exact=True).click()
            expect(page.locator("#jobs .badge.warn")).to_have_count(2 * is_enabled)
        expect(page.get_by_label("Filter")).to_have_value("")


def test_errors_show_in_place_and_stay_text(page, tmp_path, monkeypatch):
    monkeypatch.setenv("DUMPD_TOKEN", "right")
    with Controller(tmp_path / "dumps", DUMPD_TOKEN="right") as controller:
        controller.attach(llama())
        page.goto(controller.url)
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#login .outcome")).to_contain_text("The token is wrong")
        page.get_by_label("Token").fill("right")
        page.keyboard.press("Enter")
        page.get_by_label("Filter").fill("<img src=x>")
        expect(page.locator("#preview .bad")).to_contain_text("<img src=x>")
        page.get_by_label("Filter").press("Enter")
        expect(page.locator("#capture .outcome .bad")).to_contain_text("<img src=x>")
        assert page.locator("img").count() == 0
    expect(page.locator("#link")).to_contain_text("does not answer")
    page.close()
    page.errors[:] = [error for error in page.errors if not error.startswith("Failed to load resource")]


def test_statistics_raise_no_alarm_at_a_mask_and_vouch_for_nothing_unread(page, tmp_path):
    with Controller(tmp_path / "dumps") as controller:
        for name in ("whole", "cut"):
            with dumpd.record(tmp_path / "dumps/job" / name, auto_step=False):
                for loss in (2.0, torch.nan, 1.0):
                    dumpd.dump("mask", torch.tensor([0, -torch.inf])), dumpd.dump("loss", loss), dumpd.step()
        cut = max((tmp_path / "dumps/job/cut").rglob("*.safetensors"))
        os.truncate(cut, cut.stat().st_size - 4)
        page.goto(controller.url)
        for capture, tensor, tone, said in (
            ("whole", "mask", "faint", "All values are finite but for -inf"),
            ("whole", "loss", "bad", "NaN or Inf first shows in step 1"),
            ("cut", "mask", "warn", "cannot be read"),
        ):
            page.get_by_label(f"Statistics of job/{capture}").click()
            expect(page.locator("#names option")).to_have_text(["mask", "loss"])
            page.get_by_label("Tensor", exact=True).fill(tensor)
            page.keyboard.press("Enter")
            expect(page.locator(f"#statistics .outcome .{tone}")).to_contain_text(said)
        page.close()


def test_the_size_of_a_step_follows_the_settings_and_names_cannot_reorder_text(page, tmp_path):
    model = torch.nn.Sequential()
    model.add_module("a\u202eb", torch.nn.Linear(256, 256))
    with Controller(tmp_path / "dumps") as controller:
        job = controller.attach(model)
        controller.client.configure(mode="stats")
        with controller.client.capture(job=job), torch.no_grad():
            model(torch.ones(1024, 256))
        page.goto(controller.url)
        expect(page.locator("#preview")).to_contain_text("B a step, as in")
        page.get_by_label("Keep").select_option("tensors")
        expect(page.locator("#preview")).to_contain_text("About 4 MiB a step")
        page.get_by_label("Weights").check()
        expect(page.locator("#preview")).not_to_contain_text("a step")
        page.get_by_label("Filter").fill('module != ""')
        expect(page.locator("#preview .modules")).to_have_text("a\\u202eb")
        page.close()


def test_a_diagnosis_shows_every_finding_with_its_replica(page, tmp_path):
    findings = [{"verdict": "never_joined", "replica": each, "ranks": [1], "evidence": "Why."} for each in "ab"]
    with Controller(tmp_path / "dumps") as controller:
        controller.attach(llama())
        page.goto(controller.url)
        for jobs, said in (
            (
                [{"job": "j", **findings[0], "findings": findings, "notes": []}],
                [f"j: never joined, rank 1 of replica {each}. Why." for each in "ab"],
            ),
            ([], ["No job has live ranks."]),
        ):
            page.route("**/diagnose", lambda route, _, jobs=jobs: route.fulfill(json={"jobs": jobs}))
            page.get_by_role("button", name="Check for a hang").click()
            expect(page.locator("#jobs .outcome .notice")).to_have_text(said)
        page.close()
