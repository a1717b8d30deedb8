import collections
import concurrent.futures
import functools
import math
import os
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import postlude
from helpers import assert_same, integers
from processes import Processes

A, B = integers(5, 4), integers(4, 6)
SCALE = 2.0


@postlude.fuse
def scaled_by_global(accum):
    return accum * SCALE


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3, 9, 8), (8, 16)),
        ((9, 8), (3, 8, 16)),
        ((2, 1, 9, 8), (3, 8, 16)),
        ((8,), (2, 8, 16)),
        ((2, 9, 8), (8,)),
        ((8,), (8,)),
    ],
)
def test_batches_and_vectors_follow_matmul(target, a, b):
    a, b = integers(*a, dtype=target.dtype), integers(*b, dtype=target.dtype)
    other = integers(*(a @ b).shape, dtype=target.dtype)
    assert_same(target.run(lambda accum, x: accum + x, a, b, other, strict=True), a @ b + other)


def test_every_load_kind(target):
    def function(accum, source, tile, row, column, pointer, number, per_batch):
        return accum * number + source + tile + row + column + pointer + per_batch

    shapes = [(2, 70, 136), (136, 70), (136,), (70, 1), (), (2, 1, 136)]
    source, tile, row, column, pointer, per_batch = (integers(*shape, dtype=target.dtype) for shape in shapes)
    inputs = *target.operands(batch=(2,), exact=True), source, tile.T, row, column, pointer, 0.5, per_batch
    target.check(function, *inputs)
    assert target.fuse(function).explain(*target.put(*inputs)).loads == {
        "accum": ("accumulator",),
        "source": ("source",),
        "tile": ("tile",),
        "row": ("row",),
        "column": ("column",),
        "pointer": ("scalar",),
        "number": ("scalar",),
        "per_batch": ("row",),
    }


def test_load_kinds_go_by_strides_and_not_by_shape():
    report = postlude.fuse(lambda accum, x, y: accum + x + y).explain(
        A, B, torch.ones(6).expand(5, 6), torch.ones(5, 1).expand(5, 6)
    )
    assert (report.loads["x"], report.loads["y"]) == (("row",), ("column",))


def test_missing_reads_as_its_default(any_target):
    a, b = any_target.operands(exact=True)
    absent = postlude.missing(torch.float32), postlude.missing("bfloat16", 2)
    found = any_target.run(lambda accum, bias, scale: (accum + bias) * scale[:, None], a, b, *absent)
    assert_same(found, (a @ b).float() * 2)


def test_out_is_returned_and_its_dtype_honoured(target):
    a, b = target.put(*target.operands(exact=True))
    out = (
        torch.empty(70, 136, dtype=torch.float64, device=target.device),
        torch.empty(70, dtype=torch.int16, device=target.device),
    )
    found = target.fuse(lambda accum: (accum / 512 + 1, accum.sum(1)))(a, b, out=out)
    assert found[0] is out[0]
    assert found[1] is out[1]
    assert_same(out[0], (a @ b).double() / 512 + 1)
    assert_same(out[1], (a @ b).float().sum(1).short())


def test_results_are_contiguous_and_distinct():
    bias = integers(6)
    results = postlude.fuse(lambda accum, bias: (accum, accum, accum.T, bias))(A, B, bias)
    assert all(x.is_contiguous() for x in results)
    assert len({x.data_ptr() for x in (*results, bias)}) == 5


def test_results_keep_their_structure():
    assert isinstance(postlude.fuse(lambda accum: (accum,))(A, B), tuple)
    assert torch.equal(postlude.fuse(lambda accum: accum.max(1))(A, B).indices, (A @ B).argmax(1))


def test_keywords_defaults_and_tuples():
    def function(accum, pair, mode="add", *, a=None, scale=3.0):
        return (accum + pair[0] - pair[1] if mode == "add" else accum * a) * scale

    fused, x, y = postlude.fuse(function), integers(6), integers(5, 1)
    assert torch.equal(fused(A, B, (x, y)), function(A @ B, (x, y)))
    assert torch.equal(fused(A, B, None, a=y, mode="mul", scale=2), A @ B * y * 2)


def test_numbers_are_run_time_values():
    def function(accum, alpha, count):
        assert isinstance(alpha, float)
        return (accum * (1 - alpha) + alpha / 2).clamp(min=alpha) + count * accum

    fused = postlude.fuse(function)
    keys = set()
    for alpha, count in ((0.5, 1), (-2.0, 7)):
        assert torch.equal(fused(A, B, alpha, count), function(A @ B, alpha, count))
        keys.add(fused.explain(A, B, alpha, count).key)
    assert len(keys) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda accum, n: accum * 2 if n > 2 else accum,
        lambda accum, n: accum.reshape(5, n, -1),
        lambda accum, n: accum[:, :n],
        lambda accum, n: accum.chunk(n, -1)[0],
        lambda accum, n: accum * math.sqrt(n),
        lambda accum, n: F.layer_norm(accum, (6,), eps=n * 0.5),
        lambda accum, n: F.leaky_relu(accum, n),
        lambda accum, n: torch.add(accum, accum, alpha=n),
        lambda accum, n: accum + torch.tensor(n),
        lambda accum, n: accum.sum(n - 2),
    ],
)
def test_a_number_that_is_needed_becomes_a_constant(function):
    fused = postlude.fuse(function, target="reference")
    for n in (2, 3, 2):
        torch.testing.assert_close(fused(A, B, n), function(A @ B, n))


def test_a_failed_call_leaves_numbers_as_run_time_values():
    fused = postlude.fuse(lambda accum, bias, alpha: accum * alpha + bias)
    with pytest.raises(postlude.ArgumentError, match="broadcast"):
        fused(A, B, torch.ones(7), 2.0)
    assert fused.explain(A, B, torch.ones(6), 2.0).key == fused.explain(A, B, torch.ones(6), 3.0).key


def test_dicts_and_named_tuples_carry_arguments():
    pair = collections.namedtuple("pair", "bias scale")
    fused = postlude.fuse(lambda accum, p, d: (accum + p.bias) * p.scale - d["x"] * d["y"], target="reference")
    for scale in (2.0, 3.0):
        bias, x = integers(6), integers(5, 1)
        assert torch.equal(fused(A, B, pair(bias, scale), {"x": x, "y": 4}), (A @ B + bias) * scale - x * 4)
        assert torch.equal(fused(A, B, pair(bias, scale), {"y": x, "x": 4}), (A @ B + bias) * scale - x * 4)


class Scale(torch.nn.Module):
    def forward(self, accum, shift=0.0):
        return accum * SCALE + shift


@pytest.mark.parametrize("function", [Scale(), Scale().forward, functools.partial(Scale(), shift=1.0)])
def test_any_callable_sees_a_rebound_global(function, monkeypatch):
    fused = postlude.fuse(function, target="reference")
    for scale in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert torch.equal(fused(A, B), function(A @ B))


def test_a_function_passed_as_an_argument_sees_a_rebound_capture():
    def activation(x):
        return x * slope

    fused = postlude.fuse(lambda accum, activation: activation(accum), target="reference")
    for slope in (2.0, 3.0):
        assert torch.equal(fused(A, B, activation), A @ B * slope)


def test_a_capture_may_hold_itself():
    settings = {"scale": 2}
    settings["parent"] = settings
    assert torch.equal(postlude.fuse(lambda accum: accum * settings["scale"], target="reference")(A, B), A @ B * 2)


def test_rebinding_a_capture_retraces(monkeypatch):
    shift = 1.0
    fused = postlude.fuse(lambda accum: accum + shift)
    assert torch.equal(fused(A, B), A @ B + 1)
    shift = 5.0
    assert torch.equal(fused(A, B), A @ B + 5)
    assert torch.equal(scaled_by_global(A, B), A @ B * 2)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert torch.equal(scaled_by_global(A, B), A @ B * 3)


def test_the_key_ignores_names_order_and_m():
    def first(accum, bias, gate):
        x = accum + bias
        y = gate.sigmoid()
        return x * y, x.mean(0)

    def second(product, u, v):
        s = v.sigmoid()
        unused = product * s  # noqa: F841
        return (product + u) * s, (product + u).mean(0)

    def key(function, *rows):
        return postlude.fuse(function).explain(torch.ones(*rows, 4), B, torch.ones(6), torch.ones(*rows, 6)).key

    assert key(first, 100) == key(second, 100) == key(first, 333)
    assert key(first, 100) != key(lambda x, u, v: ((x - u) * v.sigmoid(), (x - u).mean(0)), 100)


def test_a_new_m_or_batch_compiles_nothing():
    fused = postlude.fuse(lambda accum, bias: (accum + bias).relu() * 3)
    fused(torch.ones(20, 4), B, torch.ones(6))
    before = postlude.stats()
    for rows in ((21,), (500,), (3, 17)):
        fused(torch.ones(*rows, 4), B, torch.ones(6))
    assert postlude.stats() == before


def test_passes_can_be_dumped():
    dumps = dict(postlude.fuse(lambda accum: (accum * 1).exp() + accum.exp())._request(A, B).dumps())
    assert (dumps["trace"].count("exp"), dumps["canonicalise"].count("exp"), dumps["stage"].count("exp")) == (2, 1, 1)


def test_report():
    report = postlude.fuse(lambda accum, bias: accum + bias).explain(A, B.T.contiguous().T, torch.ones(6))
    assert (report.kernels, report.workspace_bytes) == (1, 0)
    assert [copy.intrinsic for copy in report.copies] == ["pack.in_place", "pack.transpose"]
    assert "load bias: row" in str(report)
    assert "bias" in report.dot
    assert "static void epilogue" in report.source


def test_autocast_and_inference_mode():
    fused = postlude.fuse(lambda accum, bias: F.gelu(accum + bias).reshape(-1).float().softmax(0))
    with torch.inference_mode():
        torch.testing.assert_close(fused(A, B, torch.ones(6)), F.gelu(A @ B + 1).reshape(-1).softmax(0))
    with torch.autocast("cpu"):
        assert_same(postlude.fuse(lambda accum: accum + 1)(A, B), A @ B + 1)


def test_many_threads(target):
    fused, b = target.fuse(lambda accum, x: (accum * x).relu()), B.to(target.device, target.dtype)
    inputs = [(integers(20 + i % 5, 4, dtype=target.dtype).to(target.device), b, float(i % 3)) for i in range(40)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for (a, b, x), found in zip(inputs, pool.map(lambda call: fused(*call), inputs), strict=True):
            assert torch.equal(found, (a @ b * x).relu())


def test_pickling():
    assert pickle.loads(pickle.dumps(scaled_by_global)) is scaled_by_global
    for fused in (scaled_by_global.with_options(target="reference"), postlude.fuse(torch.relu)):
        assert torch.equal(pickle.loads(pickle.dumps(fused))(A, B), fused(A, B))


CAPTURED = torch.ones(6)
CAPTURED_ARRAY = CAPTURED.numpy()


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda accum: accum.cumsum(1), "cumsum"),
        (lambda accum: accum.sort().values, "sort is not supported; use postlude.ops.topk"),
        (lambda accum: torch.multinomial(accum, 1), "multinomial is not supported; .*exponential_"),
        (lambda accum: torch.distributions.Categorical(logits=accum, validate_args=True).entropy(), "validate_args=F"),
        (lambda accum: torch.lgamma(accum), "lgamma"),
        (lambda accum: F.rrelu(accum, training=True), "rrelu"),
        (lambda accum: accum + torch.randint(3, (6,)), "randint"),
        (lambda accum: accum[accum > 0], "mask"),
        (lambda accum: accum if accum.sum() > 0 else -accum, "branch"),
        (lambda accum: accum * accum[0, 0].item(), "item"),
        (lambda accum: scaled_by_global(accum, accum.T), "fused call.*__wrapped__"),
        (lambda accum: accum.to(torch.complex64), "complex64"),
        (lambda accum: torch.exp(accum, out=torch.empty(2, 5, 6)), "resize"),
        (lambda accum: np.exp(accum), "frameworks are mixed: NumPy cannot"),
        (lambda accum: accum + CAPTURED, "pass that tensor"),
        (lambda accum: accum + torch.as_tensor(CAPTURED_ARRAY), "pass that tensor"),
    ],
)
def test_refusals_name_the_operation_and_the_line(function, message):
    with pytest.raises(postlude.UnsupportedError, match=message) as refusal:
        postlude.fuse(function)(A, B)
    assert f"test_calls.py:{function.__code__.co_firstlineno}:" in str(refusal.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f(A, B.T, CAPTURED), "inner dimensions"),
        (lambda f: f(A, B.double(), CAPTURED), "cast one"),
        (lambda f: f(A.int(), B.int(), CAPTURED), "cast them"),
        (lambda f: f(A, B.numpy(), CAPTURED), "must be one too"),
        (lambda f: f(A, [B, B], CAPTURED), "as a tuple"),
        (lambda f: f(A, B, postlude.missing(CAPTURED)), "^an array was given where a dtype is needed"),
        (lambda f: f([[1.0]], B, CAPTURED), "not list"),
        (lambda f: f(A, B), "missing a required argument"),
        (lambda f: f(A, B, torch.ones(5)), "do not broadcast"),
        (lambda f: f(A, B, CAPTURED.cfloat()), "complex64"),
        (lambda f: f(A, B, CAPTURED.to_sparse()), "dense"),
        (lambda f: f(A, B, CAPTURED.to("meta")), "meta"),
        (lambda f: f(A, B, freed(torch.ones(6))), "no memory"),
        (lambda f: f(A, B, postlude.missing(torch.half, None)), "must be a number"),
        (lambda f: postlude.fuse(lambda accum, out: accum)(A, B, out=torch.ones(5, 6)), "by position"),
        (lambda f: f(A, B, CAPTURED, out=torch.ones(6, 5)), "has shape"),
        (lambda f: f(A, B, CAPTURED, out=(torch.ones(5, 6), torch.ones(5, 6))), "1 result"),
        (lambda f: f.with_options(target="sm90")(A, B, CAPTURED), "on the host"),
        (lambda f: f.with_options(target="tpu"), "one of auto"),
        (lambda f: f.with_options(fast=True), "no option fast"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(postlude.ArgumentError, match=message):
        call(postlude.fuse(lambda accum, bias: accum + bias))


def test_error_classes():
    assert all(
        issubclass(e, postlude.Error) for e in (postlude.UnsupportedError, postlude.ArgumentError, postlude.TargetError)
    )


def test_a_child_that_is_forked_while_another_thread_traces_can_call():
    code = """
        import threading

        parent, tracing, forked = os.getpid(), threading.Lock(), threading.Lock()

        def function(accum):
            if os.getpid() == parent:
                tracing.release()
                forked.acquire()
            return accum + 1

        fused = postlude.fuse(function, target="reference")
        tracing.acquire(), forked.acquire()
        thread = threading.Thread(target=fused, args=(a, b))
        thread.start()
        tracing.acquire()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(not np.array_equal(fused(a, b), a @ b + 1))
        forked.release()
        report(os.waitpid(child, 0)[1])
    """
    assert Processes(os.environ["POSTLUDE_CACHE_DIR"])(code)[0] == 0
