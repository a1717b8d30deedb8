"""Lists what a user can reach, a declaration to a line. Run it to rewrite public_surface.txt."""

import dataclasses
import inspect
import json
import pathlib
import re
import subprocess

import numpy as np

import postlude
from postlude import _core

ROOT = pathlib.Path(__file__).parents[2]
RECORD = pathlib.Path(__file__).with_suffix(".txt")
INTERNAL_NAMESPACES = {"detail", "frontend", "sizes"}


def visible(owner):
    return sorted(name for name in dir(owner) if not name.startswith("_"))


def signature(function):
    whole = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in whole.parameters.values() if each.name != "self"]
    return str(inspect.Signature(parameters))


def describe(name, thing):
    if inspect.ismodule(thing):
        for member in visible(thing):
            yield from describe(f"{name}.{member}", getattr(thing, member))
    elif inspect.isclass(thing) and issubclass(thing, Exception):
        yield f"class {name}({thing.__base__.__name__})"
    elif inspect.isclass(thing):
        yield f"class {name}"
        fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        for member in [*fields, *visible(thing), *vars(thing).keys() & {"__call__"}]:
            yield from describe(f"{name}.{member}", getattr(thing, member, None))
    else:
        yield name + (signature(thing) if inspect.isfunction(thing) else "")


def python():
    yield from describe("postlude", postlude)
    square = np.ones((8, 8), np.float32)
    fused = postlude.fuse("accum")
    report = fused.explain(square, square)
    for name, instance in (("Fused", fused), ("Report", report), ("Report.copies[0]", report.copies[0])):
        yield from (f"postlude.{name}.{member}" for member in sorted(vars(instance)) if not member.startswith("_"))
    yield from (f"postlude.stats()[{key!r}]" for key in postlude.stats())


def command():
    for subcommand in _core.usage().subcommands:
        yield " ".join(["postlude", subcommand.name, *(name for flag in subcommand.flags for name in flag.names)])


def declarations(node, scope):
    """Members keep their order, on which aggregate initialisation depends."""
    kind, name = node["kind"], node.get("name", "")
    if node.get("isImplicit") or name in INTERNAL_NAMESPACES:
        return
    if kind in ("NamespaceDecl", "CXXRecordDecl", "EnumDecl"):
        if kind != "NamespaceDecl":
            yield f"{node.get('tagUsed', 'enum')} {scope}{name}"
        is_public = node.get("tagUsed") != "class"
        for inner in node.get("inner", []):
            if inner["kind"] == "AccessSpecDecl":
                is_public = inner["access"] == "public"
            elif is_public:
                yield from declarations(inner, f"{scope}{name}::")
    elif kind.endswith("TemplateDecl"):
        yield from declarations(next(x for x in node["inner"] if x.get("name") == name), scope)
    elif kind == "EnumConstantDecl":
        yield scope + name
    elif kind.endswith("Decl") and "type" in node:
        spelled = re.sub(r"\w+::", "", node["type"]["qualType"])  # versions of clang qualify names differently
        optional = sum("init" in x for x in node.get("inner", []) if x["kind"] == "ParmVarDecl")
        yield f"{scope}{name}: {spelled}" + (f", {optional} optional" if optional else "")


def cpp():
    dump = ["-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=postlude"]
    words = ["clang++", "-std=c++20", "-fsyntax-only", f"-I{ROOT}/include", *dump, "-x", "c++", "-"]
    source = "".join(f"#include <postlude/{path.name}>\n" for path in sorted(ROOT.glob("include/postlude/*.hpp")))
    text = subprocess.run(words, input=source, stdout=subprocess.PIPE, text=True, check=True).stdout
    for namespace in re.findall(r"^\{.*?^\}", text, re.MULTILINE | re.DOTALL):
        yield from declarations(json.loads(namespace), "")


PARTS = {"Python": python, "The command": command, "C++": cpp}


def recorded(part):
    return RECORD.read_text().split(f"# {part}\n")[1].split("\n\n")[0].splitlines()


if __name__ == "__main__":
    RECORD.write_text("\n".join("\n".join([f"# {part}", *lines(), ""]) for part, lines in PARTS.items()))
