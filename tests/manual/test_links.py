import re

import pytest

from tests.support.processes import ROOT

PAGES = [page for folder in (".", "docs", "deploy", "client") for page in sorted((ROOT / folder).glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / path if path else page).exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/\w+\.md)\)", (ROOT / "README.md").read_text().partition("## Docs")[2]))
    assert listed == {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}


def test_every_page_that_the_source_names_exists():
    files = [file for folder in ("dumpd", "client", "examples") for file in (ROOT / folder).rglob("*.py")]
    named = {page for file in [*files, ROOT / ".ci/run"] for page in re.findall(r"docs/\w+\.md", file.read_text())}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []
