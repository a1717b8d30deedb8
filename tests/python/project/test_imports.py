"""Imports run one way in the Python package, and one module holds PyTorch's private names."""

import ast
import graphlib
import pathlib
import re

PACKAGE = pathlib.Path(__file__).parents[3] / "python" / "postlude"
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in PACKAGE.rglob("*.py")
}


def imports_of(tree):
    """Those inside functions and type-checking blocks too. Each is a module, or a module and a name in it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_modules_import_one_another_in_a_circle():
    def modules(tree):
        found = (
            name if name in SOURCES else name.rpartition(".")[0]
            for name in imports_of(tree)
            if name != "postlude._core"
        )
        return {name for name in found if name in SOURCES}

    order = list(graphlib.TopologicalSorter({name: modules(tree) for name, tree in SOURCES.items()}).static_order())
    assert order.index("postlude._call") < order.index("postlude._fused") < order.index("postlude")


def test_one_module_holds_the_private_names_of_pytorch():
    def paths(tree):
        return [*imports_of(tree), *(ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))]

    is_private = re.compile(r"torch(?!\.ops\.)(\.\w+)*\._[A-Za-z]").match
    assert {name for name, tree in SOURCES.items() if any(map(is_private, paths(tree)))} == {"postlude._torch.private"}
