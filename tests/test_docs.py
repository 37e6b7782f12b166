"""Each page's Python runs, top to bottom, as one script in an empty folder."""

import re

import pytest

import torchdata_ext
from tests.hdf5.files import write
from tests.helpers import ROOT, run_python
from torchdata_ext import integrations

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


def snippets(page):
    """Blocks marked `py` instead of `python` are fragments that need a cluster or a model."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=name_of)
def test_snippets(page, tmp_path):
    if page.name == "README.md":  # It speaks of the reader's own files.
        (tmp_path / "shards").mkdir()
        write(tmp_path / "shards/0.h5", images=[[1.0]] * 9, labels=range(9))
    run_python("\n".join(snippets(page)), tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def test_the_reference_has_every_public_name():
    pages = "\n".join(page.read_text() for page in PAGES)
    listed = re.findall(r"^::: torchdata_ext\S*\.(\w+)$", pages, re.MULTILINE)
    assert {*torchdata_ext.__all__, *integrations.__all__} - set(listed) == set()
