"""The page's captures and charts are live, or say how old they are."""

import os
import re
import shutil

import pytest
import torch
from playwright.sync_api import expect

import dumpd
from tests.support.browsers import in_chromium_only
from tests.support.models import mlp
from tests.support.operator_page import capture_row, confirm, frozen, leave_after_refusals, press

pytestmark = pytest.mark.browser


def record_losses(folder, *losses):
    with dumpd.record(folder, auto_step=False):
        for loss in losses:
            dumpd.dump("mask", torch.tensor([0, -torch.inf])), dumpd.dump("loss", loss), dumpd.step()


def test_a_recording_capture_is_followed_and_a_frozen_controller_is_told_of(page, own_controller):
    own_controller.attach(model := mlp(), "job")
    own_controller.client.enable(mode="stats")
    for _ in range(3):
        model(torch.ones(4))
    page.goto(f"{own_controller.url}#capture=job/c1")
    expect(page.locator(".finding")).to_contain_text("so far. All values are finite")
    row = capture_row(page, "job/c1")
    row.get_by_label("Pin job/c1").hover()
    page.mouse.down()

    for value in (torch.nan, 1.0):
        model(torch.full((4,), value))
    expect(page.locator(".finding .bad")).to_contain_text("NaN or Inf first shows in step 3")
    expect(row.locator("[data-label=Steps]")).to_have_text(re.compile("[45]"))
    page.mouse.up()  # The row has changed since the button went down, and the click must still count.
    expect(row).to_contain_text("pinned")

    with frozen(own_controller):
        expect(page.locator("#link")).to_contain_text("has not answered since")
        expect(page.locator("#jobs .age")).to_contain_text("s ago")
        expect(page.locator("#captures .age")).to_contain_text("s ago")
    expect(page.locator("#link, .age")).to_have_count(0)
    own_controller.kill()
    expect(page.locator("#link")).to_contain_text("has not answered since")
    leave_after_refusals(page)


@in_chromium_only
def test_statistics_are_the_open_captures_own_and_vouch_for_nothing_unread(page, own_controller):
    for name in ("whole", "cut", "gone"):
        record_losses(own_controller.folder / "job" / name, 2.0, torch.nan, 1.0)
    cut = max((own_controller.folder / "job/cut").rglob("*.safetensors"))
    os.truncate(cut, cut.stat().st_size - 4)
    page.goto(own_controller.url)
    for capture, tensor, tone, said in (
        ("whole", "mask", "", "All values are finite but for -inf"),
        ("whole", "loss", ".bad", "NaN or Inf first shows in step 1"),
        ("cut", "mask", ".warn", "cannot be read"),
    ):
        page.get_by_label(f"Open job/{capture}").click()
        expect(page.locator("#details h2")).to_have_text(f"Capture job/{capture}")
        expect(page.locator("#names option")).to_have_count(2)
        page.get_by_label("Tensor", exact=True).fill(tensor)
        expect(page.locator(f".finding .notice{tone}")).to_contain_text(said)

    link = page.get_by_label("Open job/gone").get_attribute("href")
    own_controller.client.delete_capture("job/gone")
    page.goto(own_controller.url + link)
    expect(page.locator("#details")).to_contain_text("No capture fits 'job/gone'")
    expect(page.locator(".chart")).to_have_count(0)

    for address in ("../state", "job/whole/tensors", "job"):
        page.goto(f"{own_controller.url}#capture={address}&captures-from={'9' * 30}")
        expect(page.locator("#details")).to_contain_text(f"{address} is no capture's id")
    page.route("**/captures/job/whole", lambda route: route.fulfill(json={"id": "job/whole"}))
    page.get_by_label("Open job/whole").click()
    expect(page.locator("section", has_text="This part cannot be shown")).to_have_count(1)
    page.get_by_label("Open job/cut").click()
    expect(page.locator("section h2")).to_have_text(["Jobs", "Captures", "Capture job/cut", "Results"])
    leave_after_refusals(page)


@in_chromium_only
def test_every_capture_can_be_reached_pinned_and_deleted(page, own_controller):
    record_losses(first := own_controller.folder / "old/first", 1.0)
    record_losses(later := own_controller.folder / "job/c0", 1.0)
    for number in range(1, 24):
        shutil.copytree(later, later.with_name(f"c{number}"))
    page.goto(own_controller.url)
    pages = page.get_by_role("navigation", name="Pages of captures")
    expect(pages).to_contain_text("1 to 20 of 25")
    press(pages, "Older")
    expect(page.locator("#captures tbody tr").last).to_contain_text("old/first")
    page.get_by_label("Search captures").fill("OLD complete")
    page.reload()
    expect(page.locator("#captures tbody tr")).to_have_count(1)

    press(page, "Pin old/first")
    expect(page.get_by_label("Delete old/first")).to_be_disabled()
    press(page, "Unpin old/first")
    press(page, "Delete old/first")
    confirm(page, "old/first", "Cancel")
    assert first.exists()
    press(page, "Delete old/first")
    confirm(page, "old/first", "Delete")
    expect(page.locator("#captures")).to_contain_text("No capture fits the search")
    assert not first.exists()
    leave_after_refusals(page)
