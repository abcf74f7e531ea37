"""The README, the changelog and the pages under docs/ against the tree."""

import re

import pytest
import yaml

from lab.tools import ROOT

FOR_OPERATORS = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOR_DEVELOPERS = [ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs/development").glob("*.md"))]
PAGES = [*FOR_OPERATORS, *FOR_DEVELOPERS, ROOT / "CHANGELOG.md"]
SOURCES = {"src": "*.rs", "plugins": "*.py", "roles": "*.yml", "playbooks": "*.yml"}
MOST_WORDS = 15_000


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings}


def source_files():
    return [file for folder, kind in SOURCES.items() for file in (ROOT / folder).rglob(kind)]


def operators_manual():
    return "\n".join(page.read_text() for page in FOR_OPERATORS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^#)]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("pages", [FOR_OPERATORS, FOR_DEVELOPERS], ids=lambda pages: pages[0].name)
def test_the_first_page_lists_the_others(pages):
    index, *others = pages
    paths = [page.relative_to(ROOT) for page in others]
    assert [path for path in paths if f"({path})" not in index.read_text()] == []


def test_every_page_that_the_source_names_exists():
    files = [*source_files(), *(ROOT / "tests").rglob("*.py"), ROOT / "Makefile"]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_operators_pages_stay_short():
    assert len(operators_manual().split()) <= MOST_WORDS


def test_the_operators_pages_name_every_variable_of_the_roles():
    declared = {
        name
        for file in ROOT.glob("roles/*/meta/argument_specs.yml")
        for spec in yaml.safe_load(file.read_text())["argument_specs"].values()
        for name in spec.get("options", {})
    }
    assert declared
    assert declared - set(re.findall(r"unproxy_\w+", operators_manual())) == set()


def test_every_message_in_the_manual_is_in_the_source():
    # Joins the pieces of a string that runs over several lines, in Rust and in Python.
    source = re.sub(r'\\\n\s*|"\n\s*f?"', "", "".join(file.read_text() for file in source_files()))
    messages = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/messages.md").read_text(), re.M)
    assert messages
    assert [message for message in messages if message not in source] == []
