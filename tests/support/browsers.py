"""Debian's browsers, driven by Playwright."""

import contextlib
import shutil

import pytest

PROGRAMS = {"chromium": "chromium-headless-shell", "firefox": "firefox-esr"}
"""The whole Chromium would also draw a window for each tab, at several times the cost."""

in_chromium_only = pytest.mark.parametrize("browser", ["chromium"], indirect=True)
"""For a test whose result cannot depend on the browser, since CI pays for each run."""


_FIREFOX_PREFERENCES = {
    # A running Firefox cannot be told to change its colour scheme, and a second one takes seconds to start.
    "ui.systemUsesDarkTheme": 1,
    # The rest only saves CPU time: on frames that nobody sees, on spare processes, and on the browser's own features.
    "layout.frame_rate": 20,
    "ui.prefersReducedMotion": 1,
    "ui.caretBlinkTime": 0,
    "dom.ipc.processPrelaunch.enabled": False,
    "browser.newtab.preload": False,
    "browser.newtabpage.enabled": False,
    "browser.translations.enable": False,
    "browser.ml.enable": False,
    "browser.download.alwaysOpenPanel": False,
    "extensions.webcompat.enable_interventions": False,
    "extensions.webcompat.enable_shims": False,
}


def launch(playwright, name):
    if (program := shutil.which(PROGRAMS[name])) is None:
        pytest.skip(f"needs {PROGRAMS[name]}")
    if name == "chromium":
        return playwright.chromium.launch(executable_path=program)
    # This channel speaks WebDriver BiDi to an ordinary Firefox. Playwright's default needs a build of its own.
    return playwright.firefox.launch(
        channel="moz-firefox", executable_path=program, firefox_user_prefs=_FIREFOX_PREFERENCES
    )


@contextlib.contextmanager
def new_page(browser, width=1240, height=900, *, dark=False):
    """A tab with cookies of its own. Its `errors` are those of the console, also of the tabs that it opens."""
    scheme = "dark" if dark and browser.browser_type.name == "chromium" else "null"  # Firefox is always dark.
    # The tests' certificates come from an authority that no browser knows.
    options = {"viewport": {"width": width, "height": height}, "color_scheme": scheme, "ignore_https_errors": True}
    with contextlib.closing(browser.new_context(**options)) as context:
        errors = []
        context.on("console", lambda message: message.type == "error" and errors.append(message.text))
        context.on("weberror", lambda error: errors.append(str(error.error)))
        (page := context.new_page()).errors = errors
        yield page
