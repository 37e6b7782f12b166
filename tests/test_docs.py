"""Each page's Python runs, top to bottom, as one script in an empty folder."""

import re

import pytest

from tests.hdf5.files import write
from tests.helpers import ROOT, run_python
from tests.speech.corpus import corpus

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    """Blocks marked `py` instead of `python` are fragments that need a cluster or a model."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name
)
def test_snippets(page, tmp_path):
    if page.name == "README.md":  # It speaks of the reader's own files.
        (tmp_path / "shards").mkdir()
        write(tmp_path / "shards/0.h5", images=[[1.0]] * 9, labels=range(9))
        corpus(tmp_path)[0].rename(tmp_path / "train.jsonl")
    run_python("\n".join(snippets(page)), tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"
