"""Every link in the manual, and every page that the source names, leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
SOURCES = ["Makefile", "Dockerfile", "scripts/*", "charts/**/*", "examples/**/*", "[a-z]*/kvcairn*/**/*.py"]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def links(page):
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"(?m)^#+ (.*)$", prose(target))
    return anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_s_links_and_anchors_resolve(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_the_pages_that_the_source_names_exist():
    files = [file for pattern in SOURCES for file in ROOT.glob(pattern) if file.is_file()]
    named = {
        link
        for file in files
        for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text(errors="replace"))
    }
    assert named and [link for link in named if not resolves(link, ROOT / "README.md")] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert set(ROOT.glob("docs/**/*.md")) - {index.parent / link for link in links(index)} == {index}
