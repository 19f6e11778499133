"""Steps that the tests of the operator's page share."""

import contextlib
import signal

from playwright.sync_api import expect

from tests.support.processes import freeze


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def confirm(page, text, verb):
    expect(page.get_by_role("dialog")).to_contain_text(text)
    press(page.get_by_role("dialog"), verb)
    expect(page.get_by_role("dialog")).to_have_count(0)


def field(page, label):
    return page.locator("#capture").get_by_label(label, exact=True)


def job_card(page, job):
    return page.get_by_role("group", name=f"Job {job}", exact=True)


def capture_row(page, capture):
    return page.locator("#captures tbody tr").filter(has=page.get_by_role("link", name=f"Open {capture}", exact=True))


def sign_in(page, token):
    expect(page.get_by_label("Token")).to_be_focused()
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


@contextlib.contextmanager
def frozen(controller):
    freeze(controller.process.pid)
    try:
        yield
    finally:
        controller.process.send_signal(signal.SIGCONT)


def leave_after_refusals(page):
    """Chromium logs each request that fails, and the page must not poll a controller that has gone."""
    page.close()
    page.errors[:] = [error for error in page.errors if not error.startswith("Failed to load resource")]
