"""A report as a notebook shows it."""

import functools
import html
import shutil
import subprocess


@functools.lru_cache(maxsize=1)  # a notebook asks for each format in turn
def _run_graphviz(program: str, dot: str) -> str:
    drawn = subprocess.run([program, "-Tsvg"], input=dot, encoding="utf-8", stdout=subprocess.PIPE, check=True).stdout
    return drawn[drawn.index("<svg") :]


def as_svg(dot: str) -> str | None:
    """None if Graphviz is not installed."""
    program = shutil.which("dot")
    return None if program is None else _run_graphviz(program, dot)


def as_html(text: str, dot: str) -> str:
    drawing = as_svg(dot) or "<p>Install Graphviz, and this report will draw its graph too.</p>"
    return f"<pre>{html.escape(text)}</pre>\n{drawing}"
