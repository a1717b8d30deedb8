"""Assignments through indices to an argument, which store only the places that the indices name."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import layers
import postlude
from helpers import Target, assert_same, integers
from postlude import _core
from postlude._specialisation import find_nvrtc

BF16 = torch.bfloat16
SLOTS, HEADS, WIDTH = 40, 2, 16
CPU = Target("cpu")


def assign(cache, slots, rows):
    cache[slots] = rows


def two_indices(cache, slots, rows):
    cache.view(4, 10, HEADS, WIDTH)[slots // 10, slots % 10] = rows


def two_indices_apart(cache, slots, rows):
    cache.view(4, HEADS, 10, WIDTH)[slots // 10, :, slots % 10] = rows


def halves(cache, slots, rows):
    cache[:, 0][slots] = rows[:, 1]
    cache[slots, 1] = rows[:, 0]


def inner_slice(cache, slots, rows):
    cache[3:23, :, 2:7].index_put_((slots % 20,), rows[..., :5])


def last_dimension(cache, slots, rows):
    cache.view(-1, SLOTS)[:, slots.int()] = rows.flatten(1).T


def elements(cache, slots, rows):
    cache.scatter_(0, (slots[:, None, None] + torch.arange(WIDTH, device=slots.device)) % SLOTS, rows[:, :1])


def fill(cache, slots, rows):
    cache.index_fill_(0, slots, 7)


def a_slice(cache, slots, rows):
    cache[3:9] = rows


def inner_slices(cache, slots, rows):
    cache[-1, :, 2:7] = rows[0, :, :5]
    cache[:6, 1] = rows[:, 0]


def shifts_a_slice(cache, slots, rows):
    cache[1:7] = cache[:6] + rows


def reads_first(cache, slots, rows):
    total = cache.sum(0)
    cache[slots] = rows
    return total


def reads_after(cache, slots, rows):
    cache[slots] = rows
    return cache.flatten(1) @ rows.flatten(1).T


def moves_rows(cache, slots, rows):
    cache[slots] = cache[slots.flip(0)] + rows


def twice(cache, slots, rows):
    cache[slots] = rows
    cache[slots.roll(1)[:3]] = -rows[:3]


def scales_too(cache, slots, rows):
    cache[slots - SLOTS] = rows
    cache *= 2


DIRECT = [assign, two_indices, two_indices_apart, halves, inner_slice, last_dimension, elements, fill, a_slice]
LAST = [reads_first, reads_after, moves_rows, twice]


def inputs(dtype=torch.float32):
    """The slots are distinct modulo 20 too."""
    slots = torch.tensor([37, 0, 8, 23, 39, 4])
    return integers(SLOTS, HEADS, WIDTH, dtype=dtype), slots, integers(6, HEADS, WIDTH, dtype=dtype) + 10


def agree(target, function, *given, switches=None):
    plain, placed = [x.clone() for x in given], target.put(*(x.clone() for x in given))
    expected, found = function(*plain), target.jit(function)._with_switches(**switches or {})(*placed)
    for ours, theirs in zip([found, *placed], [expected, *plain], strict=True):
        if theirs is not None:
            assert_same(ours, theirs)


def kernels_of(report):
    return [line.split(": ", 1)[1] for line in str(report).splitlines() if line.startswith("kernel ")]


def hugging_face(keys, positions, new):
    return keys.index_copy_(2, positions, new)


@pytest.mark.parametrize("function", [*DIRECT, *LAST, inner_slices, shifts_a_slice, scales_too])
def test_spellings(any_target, function):
    agree(any_target, function, *inputs(any_target.dtype))


@pytest.mark.parametrize("function", DIRECT)
def test_only_the_indexed_places_are_stored(function):
    report = CPU.jit(function).explain(*inputs())
    assert set(kernels_of(report)) == {"loop, writing cache at its indices"} and report.workspace_bytes == 0


@pytest.mark.parametrize("function", LAST)
def test_a_cache_that_is_used_again_is_written_last(function):
    kernels = kernels_of(CPU.jit(function).explain(*inputs()))
    assert kernels[-1] == "loop, writing cache at its indices" and "copy of" not in "".join(kernels)


def test_a_cache_that_is_stored_whole_is_reported():
    line = str(CPU.jit(scales_too).explain(*inputs())).splitlines()[-1]
    assert line == "stored: all of cache: it changes other than by assignments through indices"


@pytest.mark.parametrize("dtype", [BF16, torch.bool])
def test_a_strided_cache_at_any_count_of_positions(target, dtype):
    for count in (5, 1):
        keys = integers(2, 30, HEADS, WIDTH).to(dtype).transpose(1, 2)
        agree(target, hugging_face, keys, torch.randperm(30)[:count], integers(2, HEADS, count, WIDTH).to(dtype))


def project(x, weights, cos, keys, values, slots):
    query, key, value = (x @ weights.T).unflatten(-1, (3, HEADS, -1)).unbind(1)
    low, high = key.chunk(2, -1)
    keys[slots] = torch.cat([low * cos - high, high * cos + low], -1)
    values[0].index_copy_(1, slots % values.shape[2], value.transpose(0, 1))
    return query.relu()


def projection(target, m, width=64):
    x, weights = target.operands(m, 3 * HEADS * width, 24, exact=True)
    caches = integers(300, HEADS, width, dtype=x.dtype), integers(2, HEADS, 300, width, dtype=x.dtype)
    return x, weights.T, integers(m, 1, width // 2, dtype=x.dtype, bound=1), *caches, torch.randperm(300)[:m] - 300


@pytest.mark.parametrize(("m", "width"), [(1, 64), (150, 64), (37, 6)])
def test_a_product_stores_into_its_caches(target, m, width):
    given = projection(target, m, width)
    agree(target, project, *given)
    report = target.jit(project, strict=True).explain(*target.put(*given))
    assert all(kernel.startswith("product") for kernel in kernels_of(report))


def test_the_general_path(target):
    agree(target, project, *projection(target, 37, 6), switches={"general": True})


def columns(x, weights, table, slots):
    table[:, slots] = x @ weights


def row_sums(x, weights, table, slots):
    table[slots[: len(x)] % len(table), 0] = (x @ weights).sum(1)


def winners(x, weights, table, slots):
    table.scatter_(1, (x @ weights).argmax(1, keepdim=True), 9)


def after_a_second_product(x, weights, table, slots):
    y = table[:, :24] @ weights
    table[:, slots] = x @ weights
    return y


@pytest.mark.parametrize("function", [columns, row_sums, winners, after_a_second_product])
def test_other_writes_from_a_product(target, function):
    x, weights = target.operands(20, 40, 24, exact=True)
    slots = torch.cat([torch.randperm(20), torch.randperm(30)[:20] + 20])
    agree(target, function, x, weights, integers(20, 50, dtype=x.dtype, bound=1), slots)


@pytest.mark.parametrize("name", ["cpu", "sm90"])
def test_attention_inputs_need_no_kernel_for_their_caches(name):
    def meta(*shape):
        return torch.empty(shape, dtype=BF16, device="meta")

    weights = meta(4096, 4096), meta(1024, 4096), meta(1024, 4096)
    caches = meta(16384, 8, 128), meta(16384, 8, 128)
    slots = torch.empty(64, dtype=torch.int64, device="meta")
    report = postlude.jit(layers.attention_inputs, target=name).explain(
        meta(64, 4096), meta(4096), *weights, meta(64, 1, 64), meta(64, 1, 64), *caches, slots
    )
    writers = [kernel for kernel in kernels_of(report) if "keys" in kernel or "values" in kernel]
    assert writers and all(kernel.startswith("product") and "at its indices" in kernel for kernel in writers)
    assert report.workspace_bytes < caches[0].nbytes // 4


@pytest.mark.parametrize("function", [assign, two_indices])
@pytest.mark.parametrize("bad", [SLOTS, -SLOTS - 1, 2**40])
def test_a_bad_slot_writes_nowhere(function, bad):
    _, slots, rows = inputs()
    memory, slots[1] = torch.zeros(3 * SLOTS, HEADS, WIDTH), bad
    with pytest.raises(IndexError, match="out of bounds"):
        CPU.jit(function)(memory[SLOTS : 2 * SLOTS], slots, rows)
    memory[SLOTS + slots[slots != bad]] = 0
    assert not memory.any()


def test_a_bad_slot_in_an_epilogue_writes_nowhere():
    x, weights, cos, _, values, slots = projection(CPU, 37, 6)
    memory, slots[5] = torch.zeros(302, HEADS, 6), 300
    with pytest.raises(IndexError, match="300 is out of bounds"):
        CPU.jit(project)(x, weights, cos, memory[1:-1], values, slots)
    memory[slots[slots != 300] + 301] = 0
    assert not memory.any()


def test_each_element_of_a_repeated_slot_comes_from_one_of_its_writers(target):
    cache, _, rows = inputs(target.dtype)
    found, slots = target.put(cache.clone(), torch.full((6,), 3))
    target.jit(assign)(found, slots, *target.put(rows))
    assert (found[3].cpu() == rows).any(0).all()
    cache[3] = found[3].cpu()
    assert_same(found, cache)


def test_a_cache_that_overlaps_its_rows_is_refused():
    cache, slots, _ = inputs()
    with pytest.raises(postlude.ArgumentError, match="shares memory with rows"):
        CPU.jit(assign)(cache, slots, cache[:6])


def test_a_call_makes_no_copy_of_the_cache(monkeypatch):
    cache, slots, rows = (x.numpy() for x in inputs())
    expected = cache.copy()
    assign(expected, slots, rows)
    monkeypatch.delattr(type(postlude._arrays.framework_of(cache)), "moved")
    CPU.jit(assign)(cache, slots, rows)
    np.testing.assert_array_equal(cache, expected)


def test_gradients_pass_through_a_cache_and_the_report_names_its_copy():
    def gradient(function):
        cache, slots, rows = (x.clone() for x in given)
        function(cache, slots, rows.requires_grad_())
        return torch.autograd.grad(cache.square().sum(), rows)[0]

    given, fused = inputs(), postlude.jit(assign, target="reference")
    assert_same(gradient(fused), gradient(assign))
    assert "stored: all of cache: " in str(fused.explain(*given[:2], given[2].requires_grad_()))


@pytest.mark.usefixtures("fresh_dynamo")
def test_a_compiled_graph_lets_the_kernels_write_the_cache(target):
    graphs = []

    def keep(graph, _):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    given, fused = projection(target, 37, 6), target.jit(project)
    plain, placed = [x.clone() for x in given], target.put(*given)
    compiled = torch.compile(lambda *x: fused(*x) + 1, fullgraph=True, backend=aot_autograd(fw_compiler=keep))
    for ours, theirs in zip([compiled(*placed), *placed], [project(*plain) + 1, *plain], strict=True):
        assert_same(ours, theirs)
    assert "postlude.write" in graphs[0]


def test_the_gradient_of_a_lookup_is_summed_by_our_own_kernels(any_target):
    table, _, seed = any_target.put(*inputs())
    (positions,) = any_target.put(torch.tensor([3, 0, 3, -1, 3, 0]))
    expected = torch.zeros_like(table).index_put((positions,), seed, accumulate=True)
    found = any_target.jit(lambda table, positions: table[positions])(table.requires_grad_(), positions)
    with torch.autograd.profiler.profile() as profile:
        found.backward(seed)
    assert_same(table.grad, expected)
    assert not [event.name for event in profile.function_events if "index" in event.name or "scatter" in event.name]


@pytest.mark.parametrize("function", [columns, row_sums])
def test_epilogues_compile_for_hopper(function):
    find_nvrtc()
    x, weights = Target("sm90").operands(20, 40, 24)
    fused = postlude.jit(function, target="sm90")
    (launch,) = fused._request(x, weights, torch.zeros(20, 50, dtype=BF16), torch.arange(40)).launches()
    log = _core.ptxas_log(launch.source, 90)
    assert " 0 bytes spill stores" in log and "Performance Loss" not in log


CHILD = """
import torch, postlude
def write(x, cache, slots):
    cache[slots] = {values}
x, cache = (torch.ones(64, 64, device="cuda", dtype=torch.bfloat16) for _ in range(2))
slots, fused = torch.arange(64, device="cuda"), postlude.jit(write, target={target!r})
fused(x, cache, slots)
torch.cuda.synchronize()
print("passed", flush=True)
slots[9] = 64
fused(x, cache, slots)
torch.cuda.synchronize()
"""


@pytest.mark.parametrize("values", ["x", "x @ x"])
def test_a_bad_slot_fails_an_assertion_on_a_gpu(gpu, values):
    code = CHILD.format(values=values, target=gpu.name)
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (child.returncode, child.stdout.split()[0]) == (1, "passed"), child.stderr
    assert "CUDA error" in child.stderr and "is out of bounds" in child.stdout + child.stderr


def assigns_at(cache, at, rows):
    cache[at] = rows[0]


def copies_into_a_view(cache, at, rows):
    cache[at].copy_(rows[0])


def adds_at(cache, at, rows):
    cache[..., at] += rows[0, :, 0]


def assigns_within_a_view(cache, at, rows):
    cache[at][1, 2:5] = rows[0, 0, :3]


def sees_a_later_write(cache, at, rows):
    view = cache[None, at, :, at]
    cache *= 2
    return view + 1


def beside_other_indices(cache, at, rows):
    lines = torch.arange(HEADS, device=at.device)
    return cache.unflatten(0, (4, 10))[lines, at, lines] + cache[[3, 1], ..., at][..., :1]


ONE_POSITION = [assigns_at, copies_into_a_view, adds_at, assigns_within_a_view, sees_a_later_write]


@pytest.mark.parametrize("function", [*ONE_POSITION, beside_other_indices])
@pytest.mark.parametrize("position", [3, -2])
def test_a_0d_index_gives_a_view(any_target, function, position):
    cache, _, rows = inputs(any_target.dtype)
    agree(any_target, function, cache, torch.tensor(position), rows)


@pytest.mark.parametrize("function", [assigns_at, copies_into_a_view])
def test_a_0d_index_stores_only_its_place(function):
    cache, _, rows = inputs()
    report = CPU.jit(function).explain(cache, torch.tensor(3), rows)
    assert kernels_of(report) == ["loop, writing cache at its indices"]
    with pytest.raises(IndexError, match=str(SLOTS)):
        CPU.jit(function)(cache, torch.tensor(SLOTS), rows)


@pytest.mark.parametrize("function", ONE_POSITION)
def test_gradients_through_a_0d_index(function):
    def squares(cache, at, rows):
        cache = cache + 1
        returned = function(cache, at, rows)
        with torch.no_grad():
            constant = cache[at].sum()
        return (cache if returned is None else returned).square().sum() + constant + rows.sum()

    cache, _, rows = inputs()
    given = cache.requires_grad_(), torch.tensor(3), rows.requires_grad_()
    found, expected = (
        torch.autograd.grad(f(*given), (cache, rows)) for f in (postlude.jit(squares, target="reference"), squares)
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs)


def test_a_numpy_scalar_as_an_index_gives_a_view():
    def clear_best(table, scores):
        table[:, scores.argmax()][1:] = 0
        return table[scores.argmin(), [0, 2]]

    ours, theirs, scores = *np.arange(12.0).reshape(1, 4, 3).repeat(2, 0), np.array([1.0, 0.0, 5.0])
    np.testing.assert_array_equal(postlude.jit(clear_best)(ours, scores), clear_best(theirs, scores))
    np.testing.assert_array_equal(ours, theirs)
