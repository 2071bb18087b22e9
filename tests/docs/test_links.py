"""Every link and every path in the docs leads somewhere."""

import re

import pytest

from tests.support.commands import ROOT, write_files

DOCS = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "artifacts/README.md", *DOCS]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def links(page):
    found = re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [link for link in found if not link.startswith("https://")]


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    titles = re.findall(r"(?m)^#+ (.*)", prose(target))
    return anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def broken_links(page):
    return [link for link in links(page) if not leads_somewhere(page, link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_paths_lead_somewhere(page):
    assert broken_links(page) == []
    folders = "benchmarks|builder|docs|examples|runtime|scripts|specs|tests"
    paths = re.findall(rf"`((?:{folders})/[\w./-]*)`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_a_broken_link_would_be_seen(tmp_path):
    pages = {
        "a/a.md": "[x](../b.md#the-one) [x](b.md) [`x`](../b.md#comment) [x](#the-one)",
        "b.md": "# The `one`\n```sh\n# comment\n```\n",
    }
    page = write_files(tmp_path, pages) / "a/a.md"
    assert broken_links(page) == ["b.md", "../b.md#comment", "#the-one"]


def test_the_readme_links_to_every_page():
    linked = {ROOT / link for link in links(ROOT / "README.md")}
    assert [page for page in DOCS if page not in linked] == []
