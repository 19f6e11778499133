import contextlib
import functools

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.browsers import PROGRAMS, launch, new_page

expect.set_options(timeout=60_000)


@pytest.fixture(scope="session")
def running_browser():
    """Gives the browser of a name. Each starts once, however the tests are ordered."""
    with sync_playwright() as playwright, contextlib.ExitStack() as running:
        yield functools.cache(lambda name: running.enter_context(contextlib.closing(launch(playwright, name))))


@pytest.fixture(params=PROGRAMS)
def browser(running_browser, request):
    """Each test runs in each browser. `-k firefox` chooses one."""
    return running_browser(request.param)


@pytest.fixture
def page(browser):
    """A test that expects errors in the console takes them out of `page.errors`."""
    with new_page(browser) as tab:
        tab.set_default_timeout(60_000)
        yield tab
    assert tab.errors == []
