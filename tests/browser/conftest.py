import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """Its `errors` are those of every tab's console. A test that expects some takes them out."""
    context, errors = browser.new_context(viewport={"width": 1240, "height": 900}), []
    context.on("console", lambda message: message.type == "error" and errors.append(message.text))
    context.on("weberror", lambda error: errors.append(str(error.error)))
    (page := context.new_page()).errors = errors
    yield page
    context.close()
    assert errors == []
