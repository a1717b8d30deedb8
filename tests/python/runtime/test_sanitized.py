"""What `make sanitize` runs. The library and its CPU kernels then have ASan and UBSan."""

import pathlib
import random
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import postlude
import processors
from helpers import SANITIZED, Target, assert_same, integers
from postlude import _core
from random_calls import compare, results_of_pytorch, run, seeds
from random_graphs import RandomGraph
from targets.cpu.test_cpu_decoding import LAYOUTS, assert_decodes, exactly, product_with

pytestmark = pytest.mark.skipif(not SANITIZED, reason="needs `make sanitize`")

OVERRUN = """
import numpy as np, postlude
short = np.lib.stride_tricks.as_strided(np.ones({width} - 1, np.float32), (1, {width}))
a, b = np.ones((1, 8), np.float32), np.ones((8, {width}), np.float32)
postlude.fuse("accum + bias")(a, b, {arguments})
"""


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", seeds(metafunc.config))


def test_the_sanitizers_are_in_the_library():
    library = pathlib.Path(_core.__file__).read_bytes()
    assert b"__asan_report_load" in library and b"__ubsan_handle" in library


@pytest.mark.parametrize("width", [1024, 1003], ids=["whole vector", "ragged vector"])
@pytest.mark.parametrize("arguments", ["short", "b[0], out=short"], ids=["load", "store"])
def test_a_kernel_that_overruns_an_array_is_caught(width, arguments):
    program = OVERRUN.format(width=width, arguments=arguments)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode != 0 and f"{4 * (width - 1)}-byte region" in done.stderr, done.stderr
    assert re.search(r"#0 .*/[0-9a-f]{16,}\.so", done.stderr), done.stderr  # a kernel is named by its digest


@pytest.mark.parametrize(
    ("processor", "dtype", "shape", "words"),
    [
        ("avx2", torch.float32, (53, 81, 4300), "register tiles"),
        ("avx2", torch.float16, (3, 21, 2101), "dot products"),
        ("avx512", torch.int8, (70, 150, 77), "vnni"),
        ("amx", torch.bfloat16, (70, 150, 77), "amx"),
    ],
)
def test_each_instruction_on_ragged_tiles(monkeypatch, processor, dtype, shape, words):
    def function(accum, residual):
        return (accum + residual).float().amax(0), accum.float() - residual

    processors.use(monkeypatch, processor)
    a, b, residual = *Target("cpu").operands(*shape, exact=True, dtype=dtype), integers(*shape[:2])
    fused = postlude.fuse(function)
    assert words in str(fused.explain(a, b, residual))
    for found, expected in zip(fused(a, b, residual), function(a.float() @ b.float(), residual), strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize(("name", "rows"), [("from an odd nibble", 3), ("awq", 3), ("q4_0", 40)])
def test_each_decoding_mainloop_on_a_ragged_weight(name, rows):
    layout = LAYOUTS[name]
    function, inputs = product_with(layout, False), (integers(rows, layout.k), *layout.draw(layout.n, layout.k))
    fused = postlude.jit(function)
    assert_decodes(fused, *inputs)
    assert_same(fused(*inputs), exactly(function, *inputs))


def test_math_and_casts_on_edge_values():
    def function(accum, x):
        y = accum + x
        return y.exp(), y.log(), y.sin(), y.tanh(), y.erf(), F.gelu(y), y.int(), y.to(torch.float8_e4m3fn).float()

    edges = torch.tensor([0, 1e-42, 0.3, 89, 3e9, 3e38, torch.inf, torch.nan])
    inputs = torch.zeros(1, 8), torch.zeros(8, 16), torch.cat([edges, -edges])
    found, expected = (Target(name).run(function, *inputs) for name in ("cpu", "reference"))
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_a_random_graph_runs_on_the_cpu_and_is_planned_for_a_gpu(seed):
    print(graph := RandomGraph(seed))
    compare(graph, run(graph, postlude.fuse(graph.function), "cpu", random.Random(seed)), results_of_pytorch(graph))
    inputs = [place.allocate("cpu")[1] for place in graph.placements]
    report = postlude.fuse(graph.function, target=["sm90", "sm80"][seed % 2]).explain(*inputs)
    assert report.source.count("__global__") == report.kernels
