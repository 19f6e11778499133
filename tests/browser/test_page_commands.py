"""The page's commands reach the chosen job alone, with the settings that the form shows."""

import pytest
import torch
from playwright.sync_api import expect

from dumpd.protocol.settings import Settings
from tests.support.browsers import in_chromium_only
from tests.support.models import mlp
from tests.support.operator_page import capture_row, confirm, field, frozen, job_card, leave_after_refusals, press

pytestmark = pytest.mark.browser


def test_a_job_that_dies_stays_chosen_and_is_shown_dead(page, own_controller, servers):
    own_controller.attach(_model := mlp(), "stable")
    canary, ranks = servers.replica(own_controller)
    own_controller.client.enable()
    page.goto(own_controller.url)
    expect(field(page, "Job")).to_have_value("")
    field(page, "Job").select_option(canary)
    card = job_card(page, canary)
    press(card, "Check for a hang")
    expect(card.locator(".diagnosis")).to_contain_text("s ago: healthy")
    card.locator("h3").select_text()

    ranks[1].kill()
    expect(card).to_contain_text("1 of 2 ranks alive")
    expect(card.locator("tbody tr").first).to_contain_text("silent for")
    expect(card).not_to_contain_text("healthy")
    assert page.evaluate("String(getSelection())").strip() == canary
    ranks[0].kill()
    expect(page.locator("#capture")).to_contain_text(f"{canary} has no live ranks")
    expect(card).to_contain_text("not capturing")
    press(page, "Disable")
    expect(page.locator("#capture .outcome")).to_contain_text(f"Disabled {canary}")
    assert own_controller.job("stable").enabled
    leave_after_refusals(page)


def test_enter_previews_and_ending_a_watch_is_asked_for(page, own_controller):
    own_controller.attach(model := mlp(), "job")
    own_controller.client.enable(trigger="nan")
    page.goto(own_controller.url)
    expect(capture_row(page, "job/c1")).to_contain_text("watching for nan")
    field(page, "Filter").fill('module == "2"')
    height = page.locator("#capture").bounding_box()["height"]
    field(page, "Filter").press("Enter")
    expect(page.locator("#preview .modules")).to_have_text("2")
    assert page.locator("#capture").bounding_box()["height"] == height  # No button has moved under the pointer.
    for button in ("Step", "Enable", "Reset"):
        press(page, button)
        confirm(page, "job/c1 is watching for nan", "Cancel")
        expect(page.locator("#capture .outcome")).to_be_empty()
    assert [(each.id, each.status) for each in own_controller.client.captures()] == [("job/c1", "recording")]

    model(torch.full((4,), torch.nan))
    expect(capture_row(page, "job/c1")).to_contain_text("The trigger fired on rank 0")
    expect(page.locator("#capture .badge")).to_have_text("not capturing")

    field(page, "Trigger").fill("none")
    page.get_by_label("How many steps").fill("10")
    press(page, "Step")
    expect(page.locator("#capture .outcome")).to_contain_text("Started job/c2, for 10 steps")
    for _ in range(4):
        model(torch.ones(4))
    press(page, "Step")
    confirm(page, "job/c2 is still recording", "End it")
    expect(capture_row(page, "job/c2")).to_contain_text("after 4 of 10 steps, because a second command began")
    expect(capture_row(page, "job/c2").locator(".badge")).to_have_text("incomplete")
    leave_after_refusals(page)


@in_chromium_only
def test_the_form_shows_every_setting_of_the_chosen_job_and_takes_its_own_advice(page, own_controller):
    models = {job: mlp() for job in ("stable", "canary")}
    for job, model in models.items():
        own_controller.attach(model, job)
    client = own_controller.client
    client.configure(job="canary", trigger={"when": "nan", "keep": 7}, ranks=[0], fingerprints=False)
    page.goto(f"{own_controller.url}#job=canary")
    expect(field(page, "Trigger")).to_have_value('{"when":["nan"],"keep":7,"sigmas":8,"history":20}')
    expect(field(page, "Ranks")).to_have_value("0")
    expect(field(page, "Fingerprints")).not_to_be_checked()
    # The buttons stand for `enable`, and the job's own box makes up the count.
    expect(page.locator("#capture :is(input, select)")).to_have_count(len(Settings.model_fields))

    field(page, "Job").select_option("stable")
    expect(field(page, "Trigger")).to_have_value("")
    client.configure(job="stable", max_bytes=3 * 2**20)
    expect(field(page, "Most bytes a rank")).to_have_value("3 MiB")
    press(page, "Step")
    expect(capture_row(page, "stable/c1")).to_contain_text("0 of 1")
    models["stable"](torch.ones(4))
    expect(capture_row(page, "stable/c1").locator(".badge")).to_have_text("complete")
    assert (client.get_capture("stable").steps, client.captures(job="canary")) == (1, [])

    field(page, "Trigger").fill("never")
    press(page, "Enable")
    advice = '{"when": "nan,norm", "keep": 8}'
    expect(page.locator("#capture .outcome .bad")).to_contain_text(advice)
    field(page, "Trigger").fill(advice)
    field(page, "Most bytes a rank").fill("2GB")
    field(page, "Ranks").fill("null")
    press(page, "Enable")
    expect(page.locator("#capture .badge")).to_have_text("armed watch stable/c2")
    settings = own_controller.job("stable").settings
    assert (settings["trigger"]["when"], settings["trigger"]["keep"]) == (["nan", "norm"], 8)
    assert settings["max_bytes"] == 2 * 10**9
    press(page, "Reset")
    confirm(page, "stable/c2", "End it")
    expect(field(page, "Most bytes a rank")).to_have_value("")
    leave_after_refusals(page)


@in_chromium_only
def test_no_press_is_lost_and_none_ends_what_was_not_asked_about(page, own_controller):
    for job in ("stable", "canary"):
        own_controller.attach(mlp(), job)
    client, outcome = own_controller.client, page.locator("#capture .outcome")
    client.configure(job="stable", mode="stats")
    page.goto(f"{own_controller.url}#job=stable")
    field(page, "Filter").fill("step < 5")
    press(page, "Enable")
    expect(page.locator("#capture .badge")).to_have_text("capturing stable/c1")
    press(page, "Enable")
    confirm(page, "stable/c1", "End it")
    expect(outcome).to_contain_text("stable/c1 already has these settings, so it goes on")

    page.get_by_label("Open stable/c1").click()
    field(page, "Job").select_option("canary")
    page.go_back()
    expect(field(page, "Job")).to_have_value("stable")
    expect(page.locator("#details")).to_be_visible()  # Back has undone the choice, and did not merely close this.
    field(page, "Job").select_option("canary")
    press(page, "Copy settings from stable")

    with frozen(own_controller):
        press(page, "Enable"), press(page, "Enable"), press(page, "Disable")
    expect(outcome.locator(".notice")).to_contain_text(["Started canary/c1", "Disabled canary"])
    assert own_controller.job("canary").settings == own_controller.job("stable").settings | {"enable": False}

    client.enable(job="canary")
    with page.expect_response("**/state?job=canary"), frozen(own_controller):
        press(page, "Reset"), press(page.locator("#captures"), "Delete stable/c1")
    dialog = page.get_by_role("dialog")
    client.disable(job="canary")
    client.enable(job="canary", name="theirs")
    for question, answer in (("Delete the capture", "Cancel"), ("canary/c2", "End it"), ("canary/theirs", "Cancel")):
        expect(dialog).to_contain_text(question)
        press(dialog, answer)
    expect(outcome).to_be_empty()
    assert own_controller.job("canary").enabled
    press(page.locator("#captures"), "Pin stable/c1")
    expect(capture_row(page, "stable/c1")).to_contain_text("pinned")
    leave_after_refusals(page)


@in_chromium_only
def test_the_preview_sizes_a_step_and_names_stay_text(page, own_controller):
    model = torch.nn.Sequential()
    model.add_module("a\u202e<img src=x>", torch.nn.Linear(256, 256))
    job = own_controller.attach(model)
    own_controller.client.configure(mode="stats")
    with own_controller.client.capture(job=job), torch.no_grad():
        model(torch.ones(1024, 256))
    page.goto(own_controller.url)
    expect(page.locator("#preview")).to_contain_text("B a step, as in")
    field(page, "Keep").select_option("tensors")
    expect(page.locator("#preview")).to_contain_text("About 4 MiB a step")
    field(page, "Weights").check()
    field(page, "Filter").fill('module != ""')
    expect(page.locator("#preview .modules")).to_have_text("a\\u202e<img src=x>")
    expect(page.locator("#preview")).not_to_contain_text("a step")
    field(page, "Filter").fill("<img src=x>")
    expect(page.locator("#preview .bad")).to_contain_text("<img src=x>")
    press(page, "Step")
    expect(page.locator("#capture .outcome .bad")).to_contain_text("<img src=x>")
    assert page.locator("img").count() == 0
    leave_after_refusals(page)


@in_chromium_only
def test_a_diagnosis_shows_every_finding_with_its_replica(page, own_controller):
    findings = [{"verdict": "never_joined", "replica": each, "ranks": [1], "evidence": "Why."} for each in "ab"]
    job = own_controller.attach(_model := mlp())
    answer = {"jobs": [{"job": job, **findings[0], "findings": findings, "notes": []}]}
    page.route(f"**/diagnose?job={job}", lambda route: route.fulfill(json=answer))
    page.goto(own_controller.url)
    press(page, "Check for a hang")
    said = [f"never joined, rank 1 of replica {each}. Why." for each in "ab"]
    expect(page.locator(".diagnosis .notice")).to_contain_text(said)
    leave_after_refusals(page)
