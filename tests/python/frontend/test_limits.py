"""Each limit: at it a call works, and far past it the refusal is quick and takes little memory."""

import os
import time

import numpy as np
import pytest
import torch

import postlude
from helpers import assert_same, integers
from processes import Processes

A, B = integers(5, 4), integers(4, 6)


def repeated(step, count):
    def function(accum):
        for index in range(count):
            accum = step(accum, index)
        return accum

    return function


def unchained(count):
    """Text, which is traced sooner than PyTorch's operations."""
    return "def f(accum):\n" + " x = -accum\n" * count + " return x"


def products(count):
    return "def f(x, w):\n" + " x = x @ w\n" * count + " return x"


def test_a_long_epilogue_runs(target):
    a, b = target.operands(exact=True)
    chain = repeated(lambda x, _: x + 1, 1500)
    assert_same(target.run(lambda accum: chain(accum.float()), a, b), (a @ b).float() + 1500)


def test_the_longest_chain():
    function = repeated(lambda x, _: torch.maximum(-x, x).tanh().sin(), 1024)
    torch.testing.assert_close(postlude.fuse(function, strict=True)(A, B), function(A @ B))


def test_the_most_nodes():
    assert_same(postlude.fuse(unchained(65535))(A, B), -(A @ B))


def test_the_most_products():
    identity = torch.eye(4)
    assert_same(postlude.jit(products(4096), target="reference")(A, identity), A)


def test_many_arguments_in_one_kernel(target):
    a, b = target.operands(exact=True)
    arguments = [integers(*[(70, 136), (136,), (70, 1), ()][index % 4]) for index in range(64)]
    found = target.run(lambda accum, *rest: sum(rest, accum.float()), a, b, *arguments)
    assert_same(found, sum(arguments, (a @ b).float()))


def test_the_most_results():
    found = postlude.fuse(lambda accum: [accum + index for index in range(256)], target="reference")(A, B)
    assert_same(torch.stack(found), A @ B + torch.arange(256)[:, None, None])


def test_many_results_in_one_kernel(target):
    def function(accum):
        return *(accum + index for index in range(30)), accum.float().sum(0), accum.amax(1)

    a, b = target.operands(exact=True)
    for found, expected in zip(target.run(function, a, b), function(a @ b), strict=True):
        assert_same(found, expected)


def test_the_most_arguments_beside_the_most_matrices():
    fused = postlude.fuse(lambda accum, *rest: sum(rest, accum), target="reference")
    b = postlude.grouped((B[None],) * 16, torch.tensor([5], dtype=torch.int32))
    assert_same(fused(A, b, *[1.0] * 4096), (A @ B).repeat(1, 16) + 4096)


def test_the_deepest_arguments_and_results():
    found = postlude.fuse(lambda accum, x: x, target="reference")(A, B, repeated(lambda x, _: (x,), 200)(A))
    assert_same(repeated(lambda x, _: x[0], 200)(found), A)


def test_the_highest_rank(target):
    a, b = integers(2, 1, 2, 1, 2, 3, 9, 8, dtype=target.dtype), integers(3, 1, 2, 1, 3, 8, 16, dtype=target.dtype)
    other = integers(*reversed((a @ b).shape), dtype=target.dtype)
    found = target.run(lambda accum, x: accum.permute(*range(7, -1, -1)) + x, a, b, other)
    assert_same(found, (a @ b).permute(*range(7, -1, -1)) + other)


@pytest.mark.parametrize(
    "text",
    [
        ("def f(accum):\n" + " accum = accum\n" * 69_000 + " return accum + 1 #").ljust(2**20, "."),
        "(" * 198 + "accum + 1" + ")" * 198,
    ],
    ids=["longest", "deepest"],
)
def test_the_most_text(text):
    assert_same(postlude.fuse(text)(A, B), A @ B + 1)


# Each step is two nodes.
STEPS = {
    "pointwise": lambda x, _: np.maximum(-x, x),
    "transposes": lambda x, _: x + x.T,
    "phases": lambda x, _: x - x.max(1, keepdims=True),
    "stages": lambda x, index: x.max(index % 2, keepdims=True) - x,
}


@pytest.mark.parametrize("step", STEPS)
def test_planning_is_linear(step):
    def cost(count):
        ones, start = np.ones((16, 16), np.float32), time.process_time()
        report = postlude.fuse(repeated(STEPS[step], count)).explain(ones, ones)
        return time.process_time() - start, len(report.source)

    (seconds, size), (most_seconds, most_size) = cost(256), cost(2048)
    assert most_size < 9 * size
    assert most_seconds < 24 * seconds  # 8 if it is linear, and 64 if it is quadratic


@pytest.mark.parametrize(("step", "count"), [("phases", 20), ("stages", 20)])
def test_many_reductions_give_the_right_values(step, count):
    function, a = repeated(STEPS[step], count), integers(16, 16).numpy()
    np.testing.assert_array_equal(postlude.fuse(function)(a, a), function(a @ a))


def test_more_reductions_than_are_fused_give_the_right_values():
    def function(accum):
        return sum((accum + index).amax(0) for index in range(70))

    assert "too many reductions" in str(postlude.fuse(function).explain(A, B))
    assert_same(postlude.fuse(function)(A, B), function(A @ B))


@pytest.mark.parametrize(
    ("function", "count", "message"),
    [
        (repeated(lambda x, _: -x, 4097), 0, "4096 nodes"),
        (unchained(65537), 0, "65536 nodes"),
        (lambda accum, *rest: accum, 4097, "4096 arguments"),
        (lambda accum: (accum,) * 257, 0, "limit of 256"),
        (lambda accum: accum.reshape(5, 6, *[1] * 7), 0, "rank 8"),
        ("accum".ljust(2**20 + 1), 0, "1 MiB"),
        ("(" * 201 + "accum" + ")" * 201, 0, "nesting 200"),
    ],
    ids=["chain", "nodes", "arguments", "results", "rank", "text", "nesting"],
)
def test_just_past_a_limit(function, count, message):
    with pytest.raises(postlude.UnsupportedError, match=message):
        postlude.fuse(function)(A, B, *[A] * count)


def test_past_the_most_products():
    with pytest.raises(postlude.UnsupportedError, match="4096 products"):
        postlude.jit(products(4097))(A, torch.eye(4))


def test_past_the_parameters_of_a_gpus_kernel():
    fused = postlude.jit(lambda *arrays: sum(arrays[1:], arrays[0]), target="sm90")
    with pytest.raises(postlude.UnsupportedError, match="parameters are past the GPU's limit"):
        fused.explain(*[A] * 4096)


FAR_PAST = {
    "fuse(lambda x: reduce(lambda x, _: -x, range(10**12), x))(a, b)": "4096 nodes",
    "fuse('accum' + '+1' * 30_000)(a, b)": "4096 nodes",
    "fuse(lambda x: np.concatenate([x] * 20_000))(a, b)": "4096 pieces",
    "fuse(lambda x, *rest: x)(a, b, *[a] * 3_000_000)": "4096 arguments",
    "fuse(lambda x, **rest: x)(a, b, **dict.fromkeys(map(str, range(300_000)), a))": "4096 arguments",
    "fuse(lambda x, y: x)(a, b, [[[1.0] * 60] * 60] * 10**6)": "4096 arguments",
    "fuse('accum' + ''.join(f'+x{i}' for i in range(20_000)))(a, b)": "4096 arguments",
    "fuse(lambda x: (x,) * 10**6)(a, b)": "limit of 256",
    "fuse(lambda x: reduce(lambda x, _: (x, x), range(100), x))(a, b)": "limit of 256",
    "fuse(lambda x: x)(a, b, out=[a] * 10**6)": "limit of 256",
    "fuse(lambda x: reduce(lambda x, _: (x,), range(5_000), x))(a, b)": "nesting 200",
    "fuse('accum,' * 20_000)(a, b)": "limit of 256",
    "fuse(lambda x: x)(a, (b,) * 10**6)": "16 matrices",
    "fuse(lambda x: x)(a.reshape(*[1] * 30, 2, 2), b)": "rank 8",
    "fuse('accum.reshape(2, 3' + ', 1' * 20_000 + ')')(a, b)": "rank 8",
    "fuse('accum' + ' ' * 2**25)": "1 MiB",
    "fuse('(' * 30_000 + 'accum' + ')' * 30_000)": "nesting 200",
    "fuse(lambda x, y: x)(a, b, reduce(lambda x, _: (x,), range(100_000), a))": "nesting 200",
}


def test_far_past_a_limit():
    code = f"""
        import memory, time
        from functools import reduce
        from postlude import fuse

        def refusal(call):
            start = time.process_time()
            try:
                eval(call)
            except postlude.UnsupportedError as error:
                return str(error), time.process_time() - start

        plus(1)
        memory.cap(256 << 20)
        report(*map(refusal, {list(FAR_PAST)!r}))
    """
    refusals = Processes(os.environ["POSTLUDE_CACHE_DIR"])(code)[:-1]
    for (call, limit), (message, seconds) in zip(FAR_PAST.items(), refusals, strict=True):
        assert limit in message, call
        assert seconds < 1, call
