"""The disk cache and the host compiler. Each needs a process of its own, since a process keeps its kernels."""

import json
import os
import shutil
import subprocess
import sys
import textwrap

import pytest

# NumPy, because it starts far sooner than PyTorch.
PRELUDE = """
import json, os, signal, warnings
import numpy as np
import postlude

warnings.simplefilter("always")
a, b = np.float32([[1, 2], [3, 4]]), np.float32([[1, 0, -1], [0, 1, -1]])

def plus(number):
    return postlude.fuse(lambda accum: accum + number)(a, b).tolist()

def report(*values):
    print(json.dumps([*values, postlude.stats()]))
"""
PLUS_1, PLUS_2 = [[2, 3, -2], [4, 5, -6]], [[3, 4, -1], [5, 6, -5]]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def process(cache):
    def run(code, warning=None, **environment):
        finished = subprocess.run(
            [sys.executable, "-c", PRELUDE + textwrap.dedent(code)],
            env={**os.environ, "POSTLUDE_CACHE_DIR": str(cache), **environment},
            capture_output=True,
            text=True,
        )
        assert finished.returncode == 0, finished.stderr
        assert finished.stderr.count("RuntimeWarning") == (warning is not None), finished.stderr
        assert warning is None or warning in finished.stderr
        return json.loads(finished.stdout)

    return run


def test_a_second_process_compiles_nothing_and_mixes_nothing_up(process):
    code = "report(plus(1), plus(2), plus(1))"
    assert process(code) == [PLUS_1, PLUS_2, PLUS_1, {"compiles": 2, "disk_hits": 0}]
    assert process(code) == [PLUS_1, PLUS_2, PLUS_1, {"compiles": 0, "disk_hits": 2}]


def test_damaged_entries_are_rebuilt(process, cache):
    process("report(plus(1))")
    for entry in cache.iterdir():
        damaged = bytearray(entry.read_bytes())
        damaged[-1000] ^= 1
        entry.write_bytes(damaged)
    assert process("report(plus(1))") == [PLUS_1, {"compiles": 1, "disk_hits": 0}]
    assert process("report(plus(1))") == [PLUS_1, {"compiles": 0, "disk_hits": 1}]


def test_a_cache_that_cannot_be_made_warns_once(process, cache):
    cache.write_text("a file is in the way")
    assert process("report(plus(1))", warning="not cached on disk") == [PLUS_1, {"compiles": 1, "disk_hits": 0}]


def test_no_compiler_warns_once_and_interprets(process, tmp_path):
    found = process("report(plus(1), plus(2))", warning="no C++ compiler", PATH=str(tmp_path), CXX="")
    assert found == [PLUS_1, PLUS_2, {"compiles": 0, "disk_hits": 0}]


def test_a_failing_compiler_is_reported_and_can_be_replaced(process, tmp_path):
    compiler = tmp_path / "broken c++"
    compiler.write_text("#!/bin/sh\necho out of cheese >&2\nexit 1\n")
    compiler.chmod(0o700)
    code = """
        try:
            plus(1)
        except postlude.TargetError as error:
            del os.environ["CXX"]
            report(str(error), plus(1))
    """
    message, result, _ = process(code, CXX=str(compiler))
    assert "out of cheese" in message
    assert result == PLUS_1


def test_a_forked_child_does_not_hang(process):
    code = """
        ones = np.ones((512, 512), np.float32)
        fused = postlude.fuse(lambda accum: accum + 1)
        fused(ones, ones)  # starts the threads that the child will lack
        if (child := os.fork()) == 0:
            signal.alarm(120)
            os._exit(0 if (fused(ones, ones) == 513).all() and plus(2)[0][0] == 3 else 1)
        report(os.waitpid(child, 0)[1])
    """
    assert process(code, OMP_NUM_THREADS="2")[0] == 0


@pytest.mark.skipif(shutil.which("clang++") is None, reason="needs clang++")
def test_clang_compiles_the_kernels(process):
    code = """
        def function(accum, bias):
            x = accum + bias
            low, high = np.split(x, 2, -1)
            return np.tanh(x / 8), np.where(low > 0, low * high, 0), x.sum(0), x.argmax(1), x - x.max(1, keepdims=True)

        generator = np.random.default_rng(0)
        fused = postlude.fuse(function)
        for dtype, rows in ((np.float32, 37), (np.float16, 1), (np.float64, 37)):
            x, weight, bias = (generator.integers(-2, 3, shape).astype(dtype) for shape in ((rows, 40), (70, 40), 70))
            found, expected = fused(x, weight.T, bias), function(x @ weight.T, bias)
            np.testing.assert_array_max_ulp(found[0], np.tanh((x @ weight.T + bias) / np.float64(8)).astype(dtype), 4)
            for ours, theirs in zip(found[1:], expected[1:], strict=True):
                np.testing.assert_array_equal(ours, theirs, strict=True)
        report()
    """
    assert process(code, CXX="clang++")[0]["compiles"] >= 3
