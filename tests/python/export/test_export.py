"""The native export: built by the plain compiler, and called through its C interface at other values of M."""

import copy
import gc
import math
import re
import shutil
import subprocess
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import layers
import postlude
import workloads
from exports import Export, aligned_bytes, build_command, nvcc
from helpers import Target, assert_same, integers
from peers import as_tuple, check_accuracy

N, K = 48, 32
# Around each change of plan.
ROWS = (0, 1, 2, 17, N, 64, 65, 129, 511, 512, 513, 1500, 2048, 2049, 16384 + 512 + 77)
CPU = Target("cpu")
OK, BAD_SIZE, BAD_POINTER, BAD_WORKSPACE, TARGET_ERROR, BAD_DATA = range(6)


def across_rows(accum, weight):
    weighted = accum * weight
    return weighted, weighted.sum(0), accum.amax(0), accum.argmin(0), accum.argmax(), accum.shape[0] * accum.amin()


def statistics(accum):
    return accum.mean(0), accum.var(0), accum.logsumexp(0), accum.sign().prod(0)


def masked_columns(accum, mask):
    return (accum + mask).log_softmax(0)


def causal(accum, table, positions):
    visible = torch.arange(accum.shape[0])[:, None] % 50 >= torch.arange(N)
    heads = torch.where(visible, accum + table[positions], torch.tensor([1.0, 2.0, 3.0]).repeat(N // 3))
    return heads.reshape(-1, 16).flip(-1), accum.T.contiguous()


def scattered(accum, places):
    sums = accum.new_zeros(N, N, dtype=torch.float32).index_add(0, places, accum.sign().float())
    return sums, accum.new_zeros(N).index_fill(0, places, 1)


def loss(accum, labels):
    return F.cross_entropy(accum.float().flatten(0, 1), labels.flatten())


# Each function, its batch, and its arguments at m rows. Small integers make these exact in any order.
EXACT = {
    "across rows": (across_rows, (), lambda m, dtype: (integers(m, 1, bound=1),)),
    "rows used again": (lambda x, shift: x - x.amax(0) + shift, (), lambda m, dtype: (3,)),
    "positions": (causal, (), lambda m, dtype: (integers(N, N), torch.randint(N, (m,)))),
    "scatters": (scattered, (), lambda m, dtype: (torch.randint(N, (m,)),)),
    "batches": (lambda x, y: (x + y, x.sum((0, 1))), (3,), lambda m, dtype: (integers(3, N, m, dtype=dtype).mT,)),
}
ROUNDED = {
    "layer norm": (
        workloads.residual_layer_norm,
        (),
        lambda m, dtype: [torch.randn(s).to(dtype) for s in (N, (m, N), N, N)],
    ),
    "swiglu": (lambda x, alpha: workloads.swiglu(alpha * x), (), lambda m, dtype: (0.75,)),
    "statistics": (statistics, (), lambda m, dtype: ()),
    "masked columns": (masked_columns, (), lambda m, dtype: (-1e30 * (torch.arange(N) % 2),)),
    "entropy": (workloads.log_probability_and_entropy, (), lambda m, dtype: (torch.randint(N, (m,)),)),
    "loss": (loss, (2,), lambda m, dtype: (torch.randint(N, (2, m)),)),
}


def inputs_for(target, case, m):
    _, batch, arguments = {**EXACT, **ROUNDED}[case]
    return *target.operands(m, N, K, batch, exact=case in EXACT), *arguments(m, target.dtype)


def export_case(target, case):
    """The example's M equals N, so extents alone cannot say which dimensions grow."""
    return Export(target.fuse({**EXACT, **ROUNDED}[case][0]).explain(*inputs_for(target, case, N)))


def call(target, export, inputs, like):
    """Fresh results like `like`. Workspace starts as NaNs, and a guard follows it and each result."""
    m = inputs[0].shape[-2]
    sizes = [export.workspace_bytes(m), *(x.nbytes for x in like)]
    memory = [aligned_bytes(size + 256, torch.device(target.device)).fill_(255) for size in sizes]
    results = [bytes_[: x.nbytes].view(x.dtype).view(x.shape) for bytes_, x in zip(memory[1:], like, strict=True)]
    assert export.status(m, [*target.put(*inputs), *results], memory[0][: sizes[0]]) == OK
    assert all((bytes_[-256:] == 255).all() for bytes_ in memory)
    return tuple(x.cpu() for x in results)


@pytest.mark.parametrize("case", EXACT)
def test_any_m_gives_exactly_what_pytorch_does(target, case):
    function, export = EXACT[case][0], export_case(target, case)
    for m in ROWS[1:] if "m: from 1 " in export.header else ROWS:
        a, b, *arguments = inputs = inputs_for(target, case, m)
        plain = as_tuple(function(a @ b, *arguments))
        exact = as_tuple(function(a.double() @ b.double(), *arguments))
        for found, truth in zip(call(target, export, inputs, plain), exact, strict=True):
            assert_same(found, truth.to(found.dtype))


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("case", ROUNDED)
def test_any_m_is_as_accurate_as_promised(target, case):
    function, export = ROUNDED[case][0], export_case(target, case)
    for m in ROWS:
        a, b, *arguments = inputs = inputs_for(target, case, m)
        plain = as_tuple(function(a @ b, *arguments))
        exact = tuple(torch.empty(x.shape, dtype=torch.float64) for x in plain)
        postlude.fuse(function, target="reference")(*inputs, out=exact)
        check_accuracy(call(target, export, inputs, plain), plain, exact)


def test_a_top_k_holds_at_any_m(target):
    export = Export(target.fuse(lambda x: tuple(x.float().topk(5))).explain(*target.operands(N, 1100, K)))
    for m in (1, N, 700):
        a, b = target.operands(m, 1100, K, exact=True)
        expected = [x[:, :5] for x in (a.float() @ b.float()).sort(descending=True, stable=True)]
        for found, truth in zip(call(target, export, (a, b), expected), expected, strict=True):
            assert_same(found, truth)


def test_a_whole_layer_holds_at_any_m(target):
    def layer(x, gate, up, down):
        y = F.linear(F.linear(x.sign(), gate).relu() * F.linear(x, up).sign(), down)
        return x + y, y.amax(0)

    weights = [integers(*shape, dtype=target.dtype, bound=1) for shape in ((N, K), (N, K), (K, N))]
    export = Export(target.jit(layer).explain(integers(N, K, dtype=target.dtype), *weights))
    for m in (1, N, 700):
        inputs = integers(m, K, dtype=target.dtype), *weights
        expected = [x.to(target.dtype) for x in layer(*(x.double() for x in inputs))]
        for found, truth in zip(call(target, export, inputs, expected), expected, strict=True):
            assert_same(found, truth)


def test_a_quantised_layer_holds_at_any_m(gpu):
    def layer(x, packed, scales, table):
        return F.linear(x, layers.scale_groups(table[layers.nibbles(packed).int()], scales)).relu()

    weight = (
        torch.randint(256, (96, 128), dtype=torch.uint8),
        integers(96, 4, dtype=gpu.dtype),
        integers(16, dtype=gpu.dtype),
    )
    export = Export(gpu.jit(layer).explain(integers(5, 256, dtype=gpu.dtype), *weight))
    for m in (1, 16, 70, 700, 1100):
        inputs = integers(m, 256, dtype=gpu.dtype), *weight
        expected = layer(*(x.double() if x.is_floating_point() else x for x in inputs)).to(gpu.dtype)
        assert_same(call(gpu, export, inputs, [expected])[0], expected)


@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_modules_export_holds_at_any_m(with_gradients, tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(K, N), torch.nn.Hardswish(), torch.nn.Linear(N, 8))
    with torch.set_grad_enabled(with_gradients):
        report = CPU.jit(module).explain(torch.randn(20, K))
    assert "shape (m, 8)" in report.export(tmp_path / "layer").with_suffix(".h").read_text()


def test_each_matrix_of_a_tuple_is_passed_apart():
    gate, up = integers(2, K, N)
    export = Export(CPU.fuse(lambda x: x[:, :N] * x[:, N:]).explain(integers(64, K), (gate, up)))
    a = integers(300, K)
    expected = (a @ gate) * (a @ up)
    assert_same(*call(CPU, export, (a, gate, up), [expected]), expected)


@pytest.mark.parametrize("first", [2.0, torch.tensor(2.0), torch.ones(K)])
def test_a_first_argument_with_no_rows(first, tmp_path):
    report = CPU.jit(lambda scale, x, w: (x * scale) @ w).explain(first, *CPU.operands(8, N, K))
    with pytest.warns(RuntimeWarning, match="takes only m = 1"):
        assert "shape (8, 32)" in report.export(tmp_path / "scaled").with_suffix(".h").read_text()


def in_place_export(target):
    a, b = target.operands(100, N, K, exact=True)
    residual = integers(100, N, dtype=target.dtype)
    fused = target.fuse(lambda x, residual, absent: (x + residual + absent, x.float().sum(0)))
    return Export(fused.explain(a, b, residual, postlude.missing(a.dtype, 1), out=(residual, torch.empty(N))))


def test_every_plan_updates_in_place(target):
    export = in_place_export(target)
    assert "result_0 may be the same pointer as argument_0" in export.header
    tallest = (1 << 19) + 3
    a, b = target.put(*target.operands(tallest, N, K, exact=True))
    product, sums = a @ b, torch.empty(N, device=target.device)
    for m in (*range(1100), *range(1536, 16385, 512), 1 << 15, 1 << 16, 1 << 17, tallest):
        residual = torch.ones_like(product[: m + 1])
        export(a[:m], b, residual, residual, sums)
        assert torch.equal(residual[:m], product[:m] + 2) and (residual[m:] == 1).all(), m
        assert torch.equal(sums, product[:m].double().sum(0).float()), m


def test_a_cache_is_written_only_at_its_indices(target):
    fused = target.fuse(lambda accum, cache, slots: cache.index_copy(0, slots, accum))
    a, b, cache, slots = target.put(
        *target.operands(70, N, K, exact=True), integers(90, N, dtype=target.dtype), torch.randperm(90)[:70]
    )
    export = Export(fused.explain(a[:20], b, cache, slots[:20], out=cache))
    assert "result_0 must be the same pointer as argument_0" in export.header
    assert export.status(70, [a, b, cache, slots, cache.clone()], None) == BAD_POINTER
    expected = cache.index_copy(0, slots, a @ b)
    export(a, b, cache, slots, cache)
    assert_same(cache, expected)


def test_a_bad_call_returns_its_status_and_writes_nothing():
    export = in_place_export(CPU)
    a, b = CPU.operands(10, N, K)
    residual, sums = torch.zeros(11, N), torch.zeros(N)
    workspace = aligned_bytes(export.workspace_bytes(10) + 8, a.device)
    good = (a, b, residual, residual, sums)
    assert export.status(-1, good, workspace) == export.status(1 << 62, good, workspace) == BAD_SIZE
    assert export.status(10, (a, None, *good[2:]), workspace) == BAD_POINTER
    assert export.status(10, (*good[:3], residual.flatten()[1:], sums), workspace) == BAD_POINTER
    for bad in (None, workspace[:-9], workspace[8:]):
        assert export.status(10, good, bad) == BAD_WORKSPACE
    assert not residual.any() and not sums.any()
    sizes = [export.workspace_bytes(m) for m in range(0, 1 << 20, 97)]
    assert sizes == sorted(sizes)


def test_a_bad_index_returns_its_status():
    a, b = CPU.operands(700, N, K)
    table, positions, out = torch.ones(5, N), torch.zeros(700, dtype=torch.int64), torch.empty(700, N)
    export = Export(postlude.fuse(lambda accum, table, at: accum + table[at]).explain(a[:9], b, table, positions[:9]))
    for last, status in ((5, BAD_DATA), (4, OK)):
        positions[-1] = last
        assert export.status(700, (a, b, table, positions, out), aligned_bytes(1 << 20, a.device)) == status


def test_wide_rows_and_graph_capture(gpu):
    def function(x):
        return x.softmax(-1), x.float().sum(0)

    export = Export(gpu.fuse(function).explain(*gpu.operands(300, 1024, 4096)))
    for m in (1, 16, 100, 300, 700, 5000):
        a, b = gpu.put(*gpu.operands(m, 1024, 4096))
        plain = function(a @ b)
        found = tuple(torch.empty_like(x) for x in plain)
        export(a, b, *found)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            export(a, b, *found)
        for result in found:
            result.zero_()
        graph.replay()
        exact = a.double() @ b.double()
        check_accuracy(found, plain, (exact.softmax(-1), exact.sum(0)))


@pytest.mark.parametrize(
    ("function", "takes", "warning"),
    [
        (lambda x: x + x.T, lambda m: m == N, f"takes only m = {N}, because M is also a product's N"),
        (lambda x: x.reshape(2, -1, N).sum(0), lambda m: m % 2 == 0, r"needs m == 2 \* .* for its shapes$"),
        (
            lambda x: x.relu() if x.shape[0] > 8 else x.abs(),
            lambda m: m > 8,
            "m >= 9 for the branch in test_export.py:",
        ),
        (lambda x: x if len(x) % 8 else -x, lambda m: m % 8 == 0, "m == 8 .* for the branch in test_export.py:"),
        (lambda x: x[20], lambda m: m > 20, "needs m >= 21 for its shapes$"),
    ],
)
def test_a_guard_is_named_and_a_call_that_fails_it_is_refused(function, takes, warning):
    with pytest.warns(RuntimeWarning, match=warning):
        export = Export(CPU.fuse(function).explain(*CPU.operands(N, N, K)))
    for m in (2, 3, 8, 9, 20, 21, N - 1, N, 200):
        a, b = CPU.operands(m, N, K, exact=True)
        if takes(m):
            assert_same(*call(CPU, export, (a, b), [function(a @ b)]), function(a @ b))
        else:
            assert export.status(m, (a, b, torch.empty(m, N)), aligned_bytes(1 << 20, a.device)) == BAD_SIZE


def test_rows_may_meet(target):
    def function(x):
        return x[1:] - x[:-1], x[::2].flip(0), x[-1]

    export = Export(target.fuse(function).explain(*target.operands(N, N, K)))
    for m in (1, 2, 3, N, 65, 700):
        a, b = target.operands(m, N, K, exact=True)
        for found, truth in zip(call(target, export, (a, b), function(a @ b)), function(a @ b), strict=True):
            assert_same(found, truth)


def test_a_grouped_product_holds_at_any_m(target):
    def inputs_at(m):
        return (
            integers(m, K, dtype=target.dtype),
            integers(3, K, N, dtype=target.dtype, bound=1),
            torch.tensor([m // 3, m // 3, m]).int(),
        )

    a, b, ends = inputs_at(64)
    export = Export(target.fuse(torch.relu).explain(a, postlude.grouped(b, ends)))
    for m in (1, 5, 64, 700):
        a, b, ends = inputs = inputs_at(m)
        expected = torch.cat([a[: m // 3] @ b[0], a[m // 3 :] @ b[2]]).relu()
        assert_same(*call(target, export, inputs, [expected]), expected)


TABLE = {16: 2}


def torch_and_numpy(needs, *functions):
    return [(framework, function, needs) for function in functions for framework in (torch.as_tensor, np.asarray)]


@pytest.mark.parametrize(
    ("framework", "function", "needs"),
    [
        *torch_and_numpy(
            "needs m >= 33 for the branch in test_export.py:\\d+$", lambda z: z * 2 if 8 <= len(z) <= 32 else z
        ),
        *torch_and_numpy("needs m >= 18 for", lambda z: z * min(abs(len(z) - 16), 1)),
        *torch_and_numpy("needs .* != 1 for", lambda z: z * (len(z) % 1000 // 16 == 1)),
        *torch_and_numpy(
            "needs m >= 32 for the branch in its text",
            "accum * (1, 2)[(accum.shape[0] > 8) & (accum.shape[0] < 32) | 0]",
        ),
        *torch_and_numpy(
            "needs m != 16 for",
            lambda z: z * 2 if z.shape[0] == 16 else z,
            lambda z: z * 2 if (z + 1).T.shape == (N, 16) else z,
            lambda z: z * 2 if len(z[1:]) == 15 else z,
            lambda z: z * 2 if 16 in map(len, [z]) else z,
            "accum * (accum.shape[0] == 16)",
        ),
        *torch_and_numpy(
            "takes only m = 64, because it needs M as a plain number, in test_export.py:",
            lambda z: z * 2 if 4 <= 0.5 * z.__len__() <= 16 else z,
            lambda z: z * 2 if 3 <= math.log2(len(z)) <= 5 else z,
            lambda z: z * TABLE.get(len(z), 1),
            lambda z: z * math.gcd(len(z), 5),
            lambda z: z * int(np.isin(len(z), [16])),
        ),
        (torch.as_tensor, lambda z: z * 2 if z.size(0) == 16 else z, "m != 16"),
        (torch.as_tensor, lambda z: z * 2 if z.numel() == 16 * N else z, "m != 16"),
        (torch.as_tensor, lambda z: z * 2 if z.size()[:1].numel() == 16 else z, "only m = 64"),
        (torch.as_tensor, lambda z: z * 2 if z.T.contiguous().stride(0) == 16 else z, "m != 16"),
        (np.asarray, lambda z: z * 2 if z.size == 16 * N else z, "m != 16"),
        (np.asarray, lambda z: z * 2 if np.shape(z)[0] == 16 else z, "m != 16"),
        (np.asarray, lambda z: z * np.full(N, 1 / len(z)), "only m = 64"),
    ],
)
def test_every_way_to_use_m_leaves_its_guard(framework, function, needs, tmp_path):
    report = postlude.fuse(function).explain(*map(framework, CPU.operands(64, N, K)))
    with pytest.warns(RuntimeWarning, match=needs):
        report.export(tmp_path / "rows")
    assert len.__module__ == "builtins"


def uses_m_plainly(z, s):
    m, n = z.shape
    assert z.shape == (z + 1).shape and len(z) == m and n > 8 and isinstance(m, int)
    halves = z.reshape(m, 2, n // 2)[:m].reshape(*z.shape[:-1], -1).reshape((math.prod(z.shape) // n, n))
    return halves.sum(0) / len(z), (2 * m + 1) * z * (m * n) ** -0.5, postlude.ops.reshape(z, (m * 2, -1)) * (s * m)


@pytest.mark.parametrize("framework", [torch.as_tensor, np.asarray])
def test_sums_and_products_of_m_hold_at_any_m(framework):
    export = Export(postlude.fuse(uses_m_plainly).explain(*map(framework, CPU.operands(64, N, K)), 0.5))
    for m in (1, 16, 200):
        a, b = CPU.operands(m, N, K, exact=True)
        expected = uses_m_plainly(a @ b, 0.5)
        torch.testing.assert_close(call(CPU, export, (a, b, 0.5), expected), expected)


def test_a_c_program_links_two_exports_whatever_their_arguments_are_called(tmp_path):
    hostile = {'*/ $ \\\n#error no\n"??/': np.ones(4, np.float32), "int": 2.0}
    a = np.ones((3, 4), np.float32)
    scaled = postlude.fuse(lambda x, **named: sum(x * value for value in named.values())).explain(a, a.T @ a, **hostile)
    sources = [
        scaled.export(tmp_path / "scaled-sum"),
        postlude.fuse(lambda x: x.sum()).explain(a, a.T @ a).export(str(tmp_path / "exp.cc")),
    ]
    assert [source.name for source in sources] == ["scaled-sum.cpp", "exp.cc"]
    (tmp_path / "main.c").write_text("""
        #include "scaled-sum.h"
        #include "exp.h"
        _Alignas(256) static float a[8] = {1, 2, 3, 4, 5, 6, 7, 8}, b[16] = {1}, c[4] = {3};
        _Alignas(256) static float out[8], total[1], spare[4096];
        int main(void) {
          if (scaled_sum_run(2, a, b, c, 0.5, out, 0, 0, 0) != POSTLUDE_OK) return 1;
          if (exp_run(2, a, b, total, spare, sizeof spare, 0) != POSTLUDE_OK) return 2;
          return out[0] == 3.5f && out[4] == 17.5f && total[0] == 6 ? 0 : 3;
        }""")
    strict = ["-Wall", "-Wextra", "-Werror"]
    subprocess.run(["gcc", "-std=c11", "-pedantic", *strict, "-c", "main.c"], cwd=tmp_path, check=True)
    subprocess.run(["g++", *strict, "main.o", *sources, "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "main"]).returncode == 0


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_the_flags_of_a_cpu_export_make_clang_wrap_integers(tmp_path):
    a = np.ones((1, 32), np.int8)
    with pytest.warns(RuntimeWarning, match="takes only m = 1"):
        source = postlude.fuse(lambda x: x + 1).explain(a, a.T).export(tmp_path / "wraps")
    command = ["clang++", *build_command(source)[1:], "-std=c++17", "-O0", "-S", "-emit-llvm", source, "-o", "-"]
    operations = re.findall(r"= (?:add|sub|mul)( nsw)? i32", subprocess.check_output(command, text=True))
    assert set(operations) == {""}  # nsw is a promise of no signed wrap


@pytest.mark.skipif(not nvcc(), reason="needs nvcc")
@pytest.mark.parametrize("name", ["sm80", "sm90"])
def test_gpu_exports_build_with_plain_nvcc(name, tmp_path):
    target = Target(name)
    a, b = target.operands(300, 512, 64)
    source = target.fuse(lambda x: x.softmax(-1) * torch.tensor([2.0])).explain(a, b).export(tmp_path / "wide")
    command = build_command(source)
    subprocess.run([*command, "-Werror=all-warnings", source.name], cwd=tmp_path, check=True)
    older = subprocess.run([command[0], "-arch=sm_75", "-c", source.name], cwd=tmp_path, capture_output=True, text=True)
    assert f"build this file with: nvcc -arch={name.replace('sm', 'sm_')}" in older.stderr


def test_a_bad_export_names_its_cause_and_touches_nothing(tmp_path):
    a, b = CPU.operands(8, N, K)
    report = CPU.fuse(torch.relu).explain(a, b)
    (tmp_path / "mine.h").write_text("precious")
    for path, options, message in [
        (tmp_path / "mine.cpp", {}, "mine.h.* exists and is not an earlier export"),
        (tmp_path / "relu.cu", {}, "ends in .cpp"),
        (tmp_path / "3d.cpp", {}, "start it with a letter"),
        (tmp_path / "a;b.cpp", {}, "only ASCII letters"),
        (tmp_path / "absent" / "relu.cpp", {}, "there is no folder"),
        (f"{tmp_path}/", {}, "not the name of a file"),
        (tmp_path / "relu.cpp", {"format": "onnx"}, "'native' or 'cutlass'"),
        (None, {}, "takes a path"),
    ]:
        with pytest.raises(postlude.ArgumentError, match=message):
            report.export(path, **options)
    with pytest.raises(postlude.ArgumentError, match="reference"):
        postlude.fuse(torch.relu, target="reference").explain(a, b).export(tmp_path / "relu")
    with pytest.raises(postlude.ArgumentError, match="call explain again"):
        copy.deepcopy(report).export(tmp_path / "relu")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("mine.h", "precious")]


def test_a_report_keeps_no_array_alive_and_exports_the_same_text_again(tmp_path):
    a, b = CPU.operands(8, N, K)
    bias = torch.randn(N)
    report = CPU.fuse(workloads.bias_gelu).explain(a, b, bias=bias)
    watched = [weakref.ref(x) for x in (a, b, bias)]
    del a, b, bias
    gc.collect()
    assert not any(alive() is not None for alive in watched)
    assert report.export(tmp_path / "gelu").read_text() == report.export(tmp_path / "gelu").read_text()
