"""Includes follow the pipeline: no stage includes a later one."""

import os
import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parents[3]

# Earliest first. Those that share a line may not include each other. A folder within one of them is part of it.
PIPELINE = [
    "support",
    "sizes",
    "ir",
    "frontend reference",
    "loops transforms",
    "lowering",
    "codegen",
    "targets/cpu targets/cuda",
    "compile",
    "runtime",
    "export",
    "cli",
]
RANKS = {stage: rank for rank, line in enumerate(PIPELINE) for stage in line.split()}
# The stage that implements each public header, which is the first that may include it.
PUBLIC = {
    "postlude/error.hpp": "support",
    "postlude/tensor.hpp": "support",
    "postlude/size.hpp": "sizes",
    "postlude/detail/operations.def": "ir",
    "postlude/value.hpp": "frontend",
    "postlude/loops.hpp": "loops",
    "postlude/stats.hpp": "compile",
    "postlude/fused.hpp": "runtime",
    "postlude/postlude.hpp": "cli",
}


def stage_of(path):
    return PUBLIC.get(path) or next((stage for stage in RANKS if path.startswith(f"{stage}/")), None)


def faults_in(path, text):
    if (stage := stage_of(path)) is None:
        yield f"{path} has no place in the pipeline"
        return
    for bracket, name in re.findall(r'^\s*#\s*include\s*([<"])(.+?)[>"]', text, re.MULTILINE):
        other = stage_of(name)
        if bracket == "<" and other is None:
            continue
        if other is None or name != os.path.normpath(name):
            yield f"{path} includes {name}, which is not a plain path from src or include"
        elif other != stage and RANKS[other] >= RANKS[stage]:
            yield f"{path} includes {name}, but {other} does not come before {stage}"
        elif path in PUBLIC and name not in PUBLIC:
            yield f"{path} includes {name}, which is not installed"
        elif "/kernel/" in path and "/kernel/" not in name:
            yield f"{path} includes {name}, which is not embedded"


def test_no_stage_includes_a_later_one():
    roots = ROOT / "src", ROOT / "include"
    files = {str(path.relative_to(root)): path for root in roots for path in root.rglob("*.*")}
    assert {stage_of(name) for name in files} >= set(RANKS)
    assert [fault for name, path in files.items() for fault in faults_in(name, path.read_text())] == []


@pytest.mark.parametrize(
    ("path", "line", "message"),
    [
        ("ir/graph.cpp", '#include "codegen/plan.hpp"', "codegen does not come before ir"),
        ("ir/graph.cpp", "#  include <postlude/fused.hpp>", "runtime does not come before ir"),
        ("targets/cpu/emit/emit.cpp", '#include "targets/cuda/emit/emit.hpp"', "does not come before"),
        ("ir/graph.cpp", '#include "support/../codegen/plan.hpp"', "not a plain path"),
        ("postlude/fused.hpp", '#include "ir/graph.hpp"', "not installed"),
        ("targets/cpu/kernel/math.hpp", '#include "support/text.hpp"', "not embedded"),
        ("elsewhere/new.cpp", "", "no place in the pipeline"),
    ],
)
def test_the_check_finds_a_fault(path, line, message):
    (fault,) = faults_in(path, line)
    assert message in fault
