"""The manual's Python examples, which hold assertions of their own. A page's examples share their names."""

import pathlib
import re

import pytest

import peers

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python\n" in page.read_text()]


@pytest.mark.parametrize("page", [str(page.relative_to(ROOT)) for page in PAGES])
def test_the_examples_run(page):
    text = (ROOT / page).read_text()
    examples = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert examples
    peers.backend()
    names = {"__name__": "example"}
    for example in examples:
        padding = "\n" * text.count("\n", 0, example.start(1))  # so that a traceback has the page's line numbers
        exec(compile(padding + example[1], ROOT / page, "exec"), names)
