"""A whole job on the operator's page: from signing in to the report of a bug on three ranks, and clearing up."""

import contextlib
import io
import ssl
import tarfile

import pytest
import torch
import trustme
from playwright.sync_api import expect

from tests.support.models import llama, prompt
from tests.support.operator_page import capture_row, confirm, field, job_card, leave_after_refusals, press, sign_in
from tests.support.processes import Controller, Ranks
from tests.support.proxy import behind_nginx

pytestmark = pytest.mark.browser

TOKEN = "a-token-for-the-page"
OVERFLOWING = """[...document.querySelectorAll("html, section, td")]
    .filter((each) => each.scrollWidth > each.clientWidth + 1).map((each) => each.id || each.tagName)"""


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DUMPD_TOKEN", TOKEN)
        started = Ranks(3, tmp_path_factory.mktemp("ranks"))
    with started:
        started.call("build")
        started.bug = started.call("plant_bug")[0]
        yield started


@pytest.fixture
def served(request, tmp_path, monkeypatch):
    """A controller with a token, and the page's address."""
    monkeypatch.setenv("DUMPD_TOKEN", TOKEN)
    authority, tls = trustme.CA(), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate := tmp_path / "own.pem")
    authority.configure_trust(tls)
    flags = ("--ssl-certfile", certificate) if request.param == "own TLS" else ()
    with Controller(tmp_path / "dumps", *flags, tls=tls, DUMPD_TOKEN=TOKEN) as controller:
        front = contextlib.nullcontext(controller.url) if flags else behind_nginx(tmp_path, controller.url, certificate)
        with front as url:
            yield controller, url


def downloaded(page, link):
    with page.expect_download() as saving:
        link.click()
    return saving.value.path().read_bytes()


@pytest.mark.parametrize(("browser", "served"), [("chromium", "own TLS"), ("firefox", "nginx")], indirect=True)
def test_from_signing_in_to_the_report_of_a_bug(page, served, ranks):
    controller, url = served
    asked = []
    page.context.on("request", lambda request: asked.append(request.url))
    page.goto(url)
    sign_in(page, "wrong")
    expect(page.locator("#login")).to_contain_text("That is not this controller's token")
    sign_in(page, TOKEN)
    expect(page.locator("#jobs")).to_contain_text(f"dumpd run --controller {controller.address}")

    controller.attach(model := llama(), "stable")
    canary = ranks.attach(controller)
    expect(job_card(page, canary)).to_contain_text("3 of 3 ranks alive")
    expect(job_card(page, canary).locator("tbody tr").last).to_contain_text("tp 2/3")
    field(page, "Job").select_option("stable")
    field(page, "Filter").fill("layer_id in (1, 2)")
    expect(page.locator("#preview .modules")).to_contain_text(ranks.bug)
    expect(page.locator("#preview")).not_to_contain_text("model.layers.0")
    press(page, "Step")
    expect(capture_row(page, "stable/c1")).to_contain_text("0 of 1")
    field(page, "Job").select_option(canary)
    press(page, "Copy settings from stable")
    press(page, "Step")
    expect(capture_row(page, f"{canary}/c1")).to_contain_text("tensors where layer_id in (1, 2)")
    with torch.no_grad():
        model(prompt()), ranks.call("forward")
    expect(page.locator("#captures .badge")).to_have_text(["complete"] * 2)

    page.get_by_label("stable/c1 as the baseline").press("Space")
    page.get_by_label(f"{canary}/c1 as the target").press("Space")
    page.get_by_role("button", name="Compare").press("Enter")
    expect(page.locator("#result")).to_be_focused()
    expect(page.locator("#result .verdict")).to_contain_text(f"diverged at {ranks.bug}")
    expect(page.locator("#result")).to_contain_text("target's filter layer_id in (1, 2)")
    expect(page.locator("#results tbody tr")).to_contain_text("target's filter layer_id in (1, 2)")
    address = page.url
    press(page, f"Scan {canary}/c1 for NaN and Inf")
    expect(page.locator("#result .verdict")).to_contain_text("no NaN or Inf arose")
    expect(page.locator("#results tbody tr")).to_have_count(2)
    page.goto(address)
    page.reload()
    expect(page.locator("#result .verdict")).to_contain_text(f"diverged at {ranks.bug}")

    report = page.locator("#result").get_by_role("link", name="Open the report").evaluate("(link) => link.href")
    for link, text in ((report, ranks.bug), (f"{url.rstrip('/')}/docs", "DELETE /compare/{id}")):
        with contextlib.closing(page.context.new_page()) as tab:
            tab.goto(link)
            expect(tab.locator("body")).to_contain_text(text)
    page.bring_to_front()
    assert ranks.bug.encode() in downloaded(page, page.locator("#result").get_by_label("Download the report"))
    with tarfile.open(fileobj=io.BytesIO(downloaded(page, page.get_by_label(f"Download {canary}/c1")))) as archive:
        assert sum(name.endswith("journal.jsonl") for name in archive.getnames()) == 3
    assert [each for each in asked if not each.startswith((url, "data:", "blob:"))] == []

    page.get_by_label(f"Open {canary}/c1").click()
    expect(page.locator(".chart figcaption span")).to_have_text(["rank 0", "rank 1", "rank 2"])
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate(OVERFLOWING) == []

    press(page.locator("#result"), f"Delete the result: {canary}/c1 against stable/c1")
    confirm(page, "The captures stay", "Delete")
    expect(page.locator("#results tbody tr")).to_have_count(1)
    ranks.call("detach")
    press(job_card(page, canary), "Remove")
    confirm(page, f"Remove the job {canary}", "Remove")
    expect(job_card(page, canary)).to_have_count(0)

    (cookie,) = page.context.cookies()
    assert (cookie["httpOnly"], cookie["secure"], TOKEN in cookie["value"]) == (True, True, False)
    assert cookie["path"] == ("/tools/dumpd" if "/tools/" in url else "/")
    press(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_visible()
    assert (page.context.cookies(), page.evaluate("sessionStorage.length")) == ([], 0)
    leave_after_refusals(page)
