"""Rules of the agent's layout that import-linter cannot hold, since they are about attributes."""

import re
from pathlib import Path

import pytest

import dumpd

PACKAGE = Path(dumpd.__file__).parent


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (
            r"\b(torch|dist)(\.\w+)*\._[A-Za-z]|\._(version|base|modules|parameters|buffers|schema|local_tensor)\b",
            "runtime",
        ),
        (r"\.is_(cuda|cpu)\b|\.device\.type (==|!=|in)", "staging"),
    ],
    ids=["private torch APIs", "branches on the device"],
)
def test_one_folder_alone_has(pattern, home):
    files = [file for package in ("agent", "engines", "analysis") for file in (PACKAGE / package).rglob("*.py")]
    # An attribute of `self` is dumpd's own.
    users = [file for file in files if re.search(pattern, file.read_text().replace("self._", "self."))]
    assert {file.relative_to(PACKAGE).parts[:2] for file in users} == {("agent", home)}
