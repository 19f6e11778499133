"""Debian's browsers, driven by Playwright."""

import contextlib
import shutil

import pytest

PROGRAMS = {"chromium": "chromium", "firefox": "firefox-esr"}

in_chromium_only = pytest.mark.parametrize("browser", ["chromium"], indirect=True)
"""For a test whose result cannot depend on the browser, since CI pays for each run."""


def launch(playwright, name, *, dark=False):
    """Dark is chosen here, because a running Firefox cannot be told to change its colour scheme."""
    if (program := shutil.which(PROGRAMS[name])) is None:
        pytest.skip(f"needs {PROGRAMS[name]}")
    if name == "chromium":
        return playwright.chromium.launch(executable_path=program, args=["--force-dark-mode"] * dark)
    # This channel speaks WebDriver BiDi to an ordinary Firefox. Playwright's default needs a build of its own.
    preferences = {"ui.systemUsesDarkTheme": int(dark)}
    return playwright.firefox.launch(channel="moz-firefox", executable_path=program, firefox_user_prefs=preferences)


@contextlib.contextmanager
def new_page(browser, width=1240, height=900):
    """A tab with cookies of its own. Its `errors` are those of the console, also of the tabs that it opens."""
    # The tests' certificates come from an authority that no browser knows.
    options = {"viewport": {"width": width, "height": height}, "color_scheme": "null", "ignore_https_errors": True}
    with contextlib.closing(browser.new_context(**options)) as context:
        errors = []
        context.on("console", lambda message: message.type == "error" and errors.append(message.text))
        context.on("weberror", lambda error: errors.append(str(error.error)))
        (page := context.new_page()).errors = errors
        yield page
