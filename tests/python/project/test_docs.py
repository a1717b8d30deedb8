"""The manual is true: its examples run and print what it shows, its links lead somewhere, and nothing is stale."""

import os
import pathlib
import re
import runpy
import shlex
import subprocess
import sys
from typing import NamedTuple

import pytest

import chart
import peers
import postlude

ROOT = pathlib.Path(__file__).parents[3]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    text: str
    lines_before: int


def blocks(page, *languages):
    text = (ROOT / page).read_text()
    found = (Block(each[1], each[2], text.count("\n", 0, each.start(2))) for each in FENCE.finditer(text))
    return [block for block in found if block.language in languages]


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


def assert_shows(shown, printed):
    """A line of `...` stands for any lines."""
    pattern = "".join(r"(?:.*\n)*?" if line == "..." else re.escape(line) + r"\n" for line in shown.splitlines())
    assert re.fullmatch(pattern + r"\n*", printed), f"the manual shows\n{shown}\nbut this is printed\n{printed}"


@pytest.mark.parametrize("page", pages_with("python"))
def test_the_python_examples_run(page, capsys):
    """They hold assertions of their own, and a page's examples share their names."""
    peers.backend()
    names = {"__name__": "example"}
    for block in blocks(page, "python", "output"):
        printed = capsys.readouterr().out
        if block.language == "output":
            assert_shows(block.text, printed)
        else:  # padded, so that a traceback has the page's line numbers
            exec(compile("\n" * block.lines_before + block.text, ROOT / page, "exec"), names)


@pytest.mark.parametrize("page", pages_with("console"))
def test_the_commands_print_what_is_shown(page):
    environment = os.environ | {"PYTHONPATH": os.path.dirname(postlude.__path__[0])}
    script = f'postlude() {{ {shlex.quote(sys.executable)} -m postlude "$@"; }}\n'
    for block in blocks(page, "console"):
        for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block.text, re.MULTILINE):
            if command.startswith("alias "):
                script += command + "\n"
                continue
            done = subprocess.run(["sh", "-c", script + command], cwd=ROOT, env=environment, capture_output=True)
            assert done.returncode == 0, done.stderr.decode()
            assert_shows(shown, done.stdout.decode())


def test_the_cpp_example_runs(cmake_build, tmp_path):
    (program,) = blocks("docs/api.md", "cpp")
    (tmp_path / "main.cpp").write_text(program.text)
    words = ["c++", "-std=c++20", f"-I{ROOT}/include", "main.cpp", cmake_build / "libpostlude.a", "-pthread", "-ldl"]
    subprocess.run(words, cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "a.out"], check=True)


def test_the_architectures_code_is_the_projects_own():
    files = "include/postlude/detail/operations.def", "src/transforms/drop_detaches.cpp"
    for block, file in zip(blocks("docs/architecture.md", "cpp"), files, strict=True):
        assert " ".join(block.text.split()) in " ".join((ROOT / file).read_text().split())


def prose(path):
    return FENCE.sub("", path.read_text())


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(ROOT / page)) if "://" not in link]


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_lead_somewhere(page):
    for link in links(page):
        file, _, anchor = link.partition("#")
        path = (ROOT / page).parent / file if file else ROOT / page
        assert path.exists() and (not anchor or anchor in anchors(path)), link
    for path in re.findall(
        r"[` ]((?:src|include|python|tests|docs|benchmarks|examples)/[\w/.]*\w)", prose(ROOT / page)
    ):
        assert (ROOT / path).exists(), path


def test_the_readme_lists_every_page():
    assert set(PAGES) - {"README.md"} <= set(links("README.md"))


def test_the_operations_page_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "operations.py"))
    assert [name for name, _, _ in script["rows"]()] == postlude._core.operation_names()
    assert script["PAGE"].read_text() == script["current"](), "run docs/operations.py"


def test_the_chart_is_current():
    assert chart.CHART.read_text() == chart.draw(), "run benchmarks/chart.py"
