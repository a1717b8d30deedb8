"""Rewrites the generated parts of operations.md, from the operation table and the NumPy tracer's tables."""

import pathlib
import re
import textwrap

import numpy as np

from postlude._trace.numpy import rewrites as numpy_rewrites
from postlude._trace.numpy import table as numpy_table

PAGE = pathlib.Path(__file__).with_suffix(".md")
TABLE = PAGE.parents[1] / "include" / "postlude" / "detail" / "operations.def"

TYPINGS = {
    "Number": "Any numbers",
    "Rounding": "Any numbers",
    "Real": "Floats, converting integers first",
    "Integer": "Integers",
    "Bits": "Integers or bools",
    "Comparison": "Any numbers, giving bools",
    "Selection": "A bool, and two values",
}


def in_numpy(name: str) -> list[str]:
    renamed = [theirs for theirs, ours in numpy_table.RENAMED.items() if ours == name]
    return [spelling for spelling in renamed or [name] if hasattr(np, spelling)]


def as_code(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def rows() -> list[tuple[str, str, str]]:
    return re.findall(r"^POSTLUDE_OPERATION\(\w+, (\w+), (\d), (\w+),", TABLE.read_text(), re.MULTILINE)


def pointwise() -> str:
    groups: dict[str, list[str]] = {}
    for name, _, typing in rows():
        others = [spelling for spelling in in_numpy(name) if spelling != name]
        groups.setdefault(TYPINGS[typing], []).append(f"`{name}` ({as_code(others)})" if others else f"`{name}`")
    lines = [f"| {takes} | {', '.join(names)} |" for takes, names in groups.items()]
    return "\n".join(["| Inputs | Operations |", "|---|---|", *lines])


def numpy() -> str:
    tables = numpy_table.UFUNCS, numpy_table.REDUCTIONS, numpy_table.VIEWS, numpy_table.FUNCTIONS
    names = {name for table in (*tables, numpy_rewrites.REWRITES) for name in table}
    listed = {spelling for name, _, _ in rows() for spelling in (name, *in_numpy(name))}
    return textwrap.fill(as_code(sorted(name for name in names - listed if hasattr(np, name))) + ".", 120)


def current() -> str:
    page = PAGE.read_text()
    for part in (pointwise, numpy):
        marker = f"<!-- operations.py writes this: {part.__name__} -->"
        before, rest = page.split(marker)
        page = f"{before}{marker}\n\n{part()}\n\n{rest[rest.index('<!-- end -->') :]}"
    return page


if __name__ == "__main__":
    PAGE.write_text(current())
