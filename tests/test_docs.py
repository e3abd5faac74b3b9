"""The links, repository paths and Python names in the manual exist."""

import pkgutil
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), flags=re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@for_each_page
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.is_file()
        assert not anchor or anchor in list_anchors(target)


@for_each_page
def test_repository_paths_exist(page):
    paths = re.findall(r"(?<![\w/])(?:gramsld_ray|benchmarks|cluster|jobs|tests|\.ci)/[\w./-]*", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


@for_each_page
def test_module_paths_exist(page):
    paths = re.findall(r"`([\w/]+\.py)`", page.read_text())
    bases = ROOT, ROOT / "gramsld_ray", ROOT / "gramsld_ray/method"
    assert [path for path in paths if not any((base / path).is_file() for base in bases)] == []


@for_each_page
def test_qualified_names_import(page):
    for name in re.findall(r"\bgramsld_ray(?:\.\w+)+", page.read_text()):
        assert pkgutil.resolve_name(name) is not None


def test_architecture_names_are_defined():
    source = "\n".join(file.read_text() for file in (ROOT / "gramsld_ray").rglob("*.py"))
    defined = set(re.findall(r"^\s*(?:def |class |(?=\w+(?::| =)))(\w+)", source, flags=re.MULTILINE))
    names = re.findall(r"`([\w.]+)`", (ROOT / "docs/architecture.md").read_text())
    identifiers = {part for name in names if not re.search(r"\.(py|json|toml|html)$", name) for part in name.split(".")}
    assert identifiers
    assert identifiers - defined == set()
