"""The README and the pages under docs/ against the tree."""

import re

import pytest

from lab.tools import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = {"src": "*.rs", "plugins": "*.py", "roles": "*.yml", "playbooks": "*.yml"}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^#)]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_message_in_the_manual_is_in_the_source():
    files = [file for folder, kind in SOURCES.items() for file in (ROOT / folder).rglob(kind)]
    # Joins the pieces of a string that runs over several lines, in Rust and in Python.
    source = re.sub(r'\\\n\s*|"\n\s*f?"', "", "".join(file.read_text() for file in files))
    messages = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/messages.md").read_text(), re.M)
    assert messages
    assert [message for message in messages if message not in source] == []
