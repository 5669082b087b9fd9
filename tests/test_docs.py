"""Every link and source path in the docs exists, and so does every page that the source mentions."""

import re

import pytest

from tests.support.checkout import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
FOLDERS = ("src", "tests", "benchmarks", "examples", "docs")
MODULES = [file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")]
PACKAGE = ROOT / "src" / "plait"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text("utf-8"))


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@each_page
def test_a_pages_links_lead_somewhere(page):
    broken = []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        file = page.parent / (target or page.name)
        if not file.exists() or (anchor and anchor not in anchors(file)):
            broken.append(f"{target}#{anchor}")
    assert broken == []


@each_page
def test_a_pages_source_paths_exist(page):
    """A module may be named by the end of its path. Other paths start at the checkout or at the package."""
    missing = []
    for path in re.findall(r"`([\w./-]+)`", prose(page)):
        if path.endswith(".py"):
            if not any(module.match(path) for module in MODULES):
                missing.append(path)
        elif first := re.match(r"(\w+)/", path):
            base = ROOT if first[1] in FOLDERS else PACKAGE
            is_source = base == ROOT or (path.endswith("/") and (PACKAGE / first[1]).is_dir())
            if is_source and not (base / path).exists():
                missing.append(path)
    assert missing == []


def test_the_pages_that_the_source_mentions_exist():
    files = [*MODULES, *(ROOT / "examples").rglob("*.yaml"), ROOT / "Makefile"]
    pages = {page for file in files for page in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text("utf-8"))}
    assert pages
    assert [page for page in pages if not (ROOT / page).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    pages = [page.relative_to(ROOT).as_posix() for page in PAGES if page.parent != ROOT]
    assert [page for page in pages if f"]({page})" not in readme] == []
