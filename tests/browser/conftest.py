import contextlib

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.browsers import PROGRAMS, launch, new_page

expect.set_options(timeout=60_000)


@pytest.fixture(scope="session")
def playwright():
    with sync_playwright() as running:
        yield running


@pytest.fixture(scope="session", params=PROGRAMS)
def browser(playwright, request):
    """Each test runs in each browser. `-k firefox` chooses one."""
    with contextlib.closing(launch(playwright, request.param)) as running:
        yield running


@pytest.fixture
def page(browser):
    """A test that expects errors in the console takes them out of `page.errors`."""
    with new_page(browser) as tab:
        tab.set_default_timeout(60_000)
        yield tab
    assert tab.errors == []
