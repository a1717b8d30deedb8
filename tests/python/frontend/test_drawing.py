"""Reports in a notebook, and users' names wherever they are written out."""

import shutil
from xml.etree import ElementTree

import pytest
import torch

import postlude

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")

AWKWARD = [
    '"]; x -> y; z [label="',
    "\\N \\",
    "<script>alert(1)</script>",
    "&amp; &#65;",
    "*/ #error $(id) `id`",
    "偏置",
]


def explain(name, **options):
    def epilogue(accum, **named):
        return accum + named[name]

    return postlude.fuse(epilogue, **options).explain(torch.ones(8, 8), torch.ones(8, 8), **{name: torch.ones(8)})


def labels_in(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


@needs_graphviz
@pytest.mark.parametrize("name", ["bias", *AWKWARD])
def test_a_report_draws_itself_with_names_as_text(name):
    report = explain(name)
    page = ElementTree.fromstring(f"<div>{report._repr_html_()}</div>")
    assert page[0].text.rstrip() == str(report)
    assert page[1].tag.endswith("svg")
    assert labels_in(report._repr_svg_()) == [
        label.replace("bias", name) for label in labels_in(explain("bias")._repr_svg_())
    ]
    assert {name, "a", "b", "matmul", "add"} <= set(labels_in(report._repr_svg_()))


@needs_graphviz
def test_a_name_that_cannot_be_shown_still_draws():
    assert r"a\x0ab\x00" + "c" * 196 in labels_in(explain("a\nb\0" + "c" * 20000)._repr_svg_())


def test_with_no_graphviz_a_report_says_so(monkeypatch):
    report = explain("bias")
    monkeypatch.setenv("PATH", "")
    assert report._repr_svg_() is None
    assert "Install Graphviz" in report._repr_html_()


@pytest.mark.parametrize("target", ["cpu", "sm80", "sm90"])
def test_names_never_reach_a_kernel(target):
    assert len({explain(name, target=target).source for name in ["bias", *AWKWARD]}) == 1
