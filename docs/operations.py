"""Rewrites the generated parts of operations.md, from the operation table and the NumPy tracer's tables."""

import pathlib
import re
import textwrap

import numpy as np
import torch
import torch.nn.functional as F

from postlude._trace.numpy import rewrites as numpy_rewrites
from postlude._trace.numpy import table as numpy_table

PAGE = pathlib.Path(__file__).with_suffix(".md")
TABLE = PAGE.parents[1] / "include" / "postlude" / "detail" / "operations.def"

TYPINGS = {
    "Number": "numbers",
    "Real": "floats",
    "Rounding": "numbers",
    "Integer": "integers",
    "Bits": "integers or bools",
    "Comparison": "numbers, giving bool",
    "Selection": "a bool, then anything",
}
# Where PyTorch's function has another name.
TORCH_SPELLINGS = {
    "gelu_tanh": 'F.gelu(x, approximate="tanh")',
    "trunc_divide": 'torch.div(x, y, rounding_mode="trunc")',
}


def in_torch(name: str) -> str:
    found = [f"{prefix}.{name}" for prefix, module in (("torch", torch), ("F", F)) if hasattr(module, name)]
    return TORCH_SPELLINGS.get(name, found[0] if found else "")


def in_numpy(name: str) -> list[str]:
    renamed = [theirs for theirs, ours in numpy_table.RENAMED.items() if ours == name]
    return [spelling for spelling in renamed or [name] if hasattr(np, spelling)]


def as_code(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names if name)


def rows() -> list[tuple[str, str, str]]:
    return re.findall(r"^POSTLUDE_OPERATION\(\w+, (\w+), (\d), (\w+),", TABLE.read_text(), re.MULTILINE)


def pointwise() -> str:
    lines = ["| Operation | Takes | PyTorch | NumPy |", "|---|---|---|---|"]
    for name, arity, typing in rows():
        call = f"{name}({', '.join('xyz'[: int(arity)])})"
        lines.append(f"| `{call}` | {TYPINGS[typing]} | {as_code([in_torch(name)])} | {as_code(in_numpy(name))} |")
    return "\n".join(lines)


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
