"""A public name changes only on purpose, and nothing becomes public by accident."""

import re
import shutil

import pytest

import postlude
from postlude import formats, loops, ops
from public_surface import PARTS, ROOT, recorded, visible


@pytest.mark.parametrize("part", PARTS)
def test_the_surface_is_the_recorded_one(part):
    if part == "C++" and not shutil.which("clang++"):
        pytest.skip("needs clang++")
    advice = "to change it on purpose, run tests/python/public_surface.py, and put any upgrade step in CHANGELOG.md"
    assert list(PARTS[part]()) == recorded(part), advice


@pytest.mark.parametrize("module", [postlude, formats, loops, ops])
def test_a_module_shows_only_what_it_exports(module):
    assert visible(module) == sorted(module.__all__)


def test_the_manual_names_all_of_it():
    pages = ("api", "operations", "language", "copy-pass", "command", "export", "quantised")
    manual = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in pages)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))
    names = {re.search(r"(\w+)('\])?(\(.*|: .*)?$", line)[1] for line in recorded("Python")} - {"__call__"}
    names |= {match[1] for line in recorded("C++") if (match := re.fullmatch(r"(?:\w+ )?[\w:]*::(\w+)(: .*)?", line))}
    names |= {flag for line in recorded("The command") for flag in line.split() if flag.startswith("--")}
    assert {name for name in names if not re.search(rf"(?<![\w-]){name}\b", code)} == set()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda program: loops.parse(b""), "text must be a string, not bytes"),
        (lambda program: loops.statement(None), "text must be a string, not NoneType"),
        (lambda program: loops.intrinsic(program), "copy must be a descriptor from inject_copies, not Program"),
        (lambda program: loops.inject_copies(str(program)), "program must be what parse returns, not str"),
        (lambda program: loops.inject_copies(program, loops.intrinsic), "pragma must be a string, not function"),
        (lambda program: loops.inject_copies(program, lower="dma"), "lower must be a function or None, not str"),
    ],
)
def test_loops_names_an_argument_of_the_wrong_type(call, message):
    with pytest.raises(postlude.ArgumentError, match=message):
        call(loops.parse("def f(n: int):\n    pass"))
