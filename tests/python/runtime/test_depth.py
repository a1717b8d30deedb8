"""Functions of many layers. benchmarks/depth.py measures how long they take to compile."""

import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import postlude
from depth import decoder, decoder_inputs, step
from helpers import assert_same, integers, relative_error
from processes import PRELUDE, script


def test_a_deep_decoder_agrees_and_needs_no_kernel_that_a_shallow_one_lacks():
    fused, inputs = postlude.jit(decoder), decoder_inputs(12, "plain")
    fused(*decoder_inputs(3, "plain"))
    kernels, copies = postlude.stats(), tree_map(torch.clone, inputs)
    found, expected = fused(*inputs), decoder(*copies)
    assert postlude.stats() == kernels
    torch.testing.assert_close((found, inputs), (expected, copies), rtol=1e-4, atol=1e-4)


def test_a_deep_decoders_gradients():
    inputs = decoder_inputs(4, "training")
    copies = tree_map(lambda x: x.detach().requires_grad_(x.requires_grad), inputs)
    step(postlude.jit(decoder, target="reference"), inputs)
    step(decoder, copies)
    for found, expected in zip(tree_leaves(inputs), tree_leaves(copies), strict=True):
        assert not found.requires_grad or relative_error(found.grad, expected.grad) < 1e-4


# Each merges two products, which some layouts make the planner take apart again.
MEETINGS = {
    "sum": lambda x, y, v, w: x @ v + y @ w,
    "joint": lambda x, y, v, w: torch.maximum(x @ v, y @ w),
}


@pytest.mark.parametrize("meeting", MEETINGS)
def test_each_layer_is_planned_as_it_would_be_alone(target, meeting):
    def function(x, layers):
        for y, v, w in layers:
            x = MEETINGS[meeting](x, y, v, w).clamp(-1, 1)
        return x

    x, y, v, w = target.put(*(integers(64, 64, dtype=target.dtype, bound=1) for _ in range(4)))
    layers, fused = [(y, v, w), (y, v.T, w)] * 3, target.jit(function)
    alone = [fused.explain(x, [layer]).kernels for layer in layers[:2]]
    assert alone[0] < alone[1]
    assert fused.explain(x, layers).kernels == 3 * sum(alone)
    assert_same(fused(x, layers), function(x, layers))


def test_slow_compiles_show_progress_only_on_a_terminal(tmp_path):
    compiler = script(tmp_path / "slow", 'case "$*" in *-lm*) sleep 2;; esac\nexec c++ "$@"\n')
    code = "assert postlude.jit(lambda x: x - x.sum(0))(a).tolist() == [[-3, -4], [-1, -2]]"

    def shown(reader, writer):
        environment = {**os.environ, "CXX": compiler, "POSTLUDE_CACHE_DIR": str(tmp_path / str(reader))}
        subprocess.run([sys.executable, "-c", PRELUDE + code], stderr=writer, env=environment, check=True)
        os.close(writer)
        with open(reader, "rb", buffering=0) as stream:
            return stream.read(4096)

    with ThreadPoolExecutor() as pool:
        on_terminal, in_pipe = pool.map(shown, *zip(pty.openpty(), os.pipe(), strict=True))
    line = b"postlude: compiling kernels, 1 of 2"
    assert on_terminal == b"\r" + line + b"\r" + b" " * len(line) + b"\r"
    assert not in_pipe
