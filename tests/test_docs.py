"""Every Python snippet in the manual and every docstring example runs."""

import doctest
import re

import pytest
from helpers import ROOT, snippets

import chainer_sharedlinear
from chainer_sharedlinear import function, link, report
from chainer_sharedlinear.clustering import cluster
from chainer_sharedlinear.sharing import share

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "benchmarks/README.md",
    *sorted(ROOT.glob("docs/*.md")),
]


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda p: p.name)
def test_snippets(page, tmp_path, monkeypatch):
    """A page's snippets build on each other, and carry their own assertions."""
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in snippets(page):
        if "chainer_sharedlinear.onnx" in code:
            pytest.importorskip("onnxruntime", reason="the rest of the page needs onnxruntime")
        if "chainermn" not in code:  # test_chainermn.py runs that one
            exec(compile(code, page.name, "exec"), names)


@pytest.mark.parametrize("module", [function, link, cluster, share, report])
def test_docstrings(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in titles]


def test_the_version_is_the_changelogs_newest():
    newest = re.search(
        r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    assert chainer_sharedlinear.__version__ == newest[1]
