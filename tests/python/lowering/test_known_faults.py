"""The smallest input for each kind of fault that other epilogue compilers have shipped."""

import ctypes
import math
import mmap

import pytest
import torch
import torch.nn.functional as F

import postlude
from helpers import assert_same, integers

ACCUM = [[1, 2, -3], [3, 4, -7]]


# float32 takes the mma.sync kernel on every GPU, so each case runs in bfloat16 too.
@pytest.fixture(params=[torch.float32, torch.bfloat16])
def case(request, any_target):
    class Case:
        target, dtype = any_target, request.param

        def tensor(self, values):
            return torch.tensor(values, dtype=self.dtype, device=any_target.device)

        def operands(self):
            return self.tensor([[1, 2], [3, 4]]), self.tensor([[1, 0, -1], [0, 1, -1]])

        def __call__(self, function, *arguments, **keywords):
            results = any_target.fuse(function)(*self.operands(), *arguments, **keywords)
            return [x.tolist() for x in results] if isinstance(results, tuple) else results.tolist()

    return Case()


def test_a_result_may_be_used_again(case):
    assert case(lambda d: (d, d.relu())) == [ACCUM, [[1, 2, 0], [3, 4, 0]]]
    assert case(lambda d: (d.relu(), d)) == [[[1, 2, 0], [3, 4, 0]], ACCUM]


def test_dead_code_and_repeated_operands(case):
    def function(accum, bias):
        x = accum.relu()
        unused = x * bias  # noqa: F841
        return x * (x + 1)

    assert case(function, case.tensor([1, 2, 3])) == [[2, 6, 0], [12, 20, 0]]


def test_augmented_assignment(case):
    def function(accum):
        x = accum
        x += 2
        return x.relu()

    assert case(function) == [[3, 4, 0], [5, 6, 0]]


def test_broadcasts_run_along_the_right_axis(case):
    out = case.tensor([[0, 0]] * 3).T
    assert case(lambda accum, bias: accum + bias, case.tensor([10, 20, 30]), out=out) == [[11, 22, 27], [13, 24, 23]]
    assert case(lambda accum, bias: accum.T + bias, case.tensor([10, 20])) == [[11, 23], [12, 24], [7, 13]]


@pytest.mark.parametrize("strided", range(4))
def test_a_view_is_not_read_as_dense(case, strided):
    tensors = [*case.operands(), case.tensor([[1, 2, 3], [4, 5, 6]]), case.tensor([[0] * 3] * 2)]
    wide = torch.full_like(tensors[strided].repeat(1, 2), 99)
    tensors[strided] = wide[:, ::2].copy_(tensors[strided])
    found = case.target.fuse(lambda accum, c: accum * c)(*tensors[:3], out=tensors[3])
    assert found.tolist() == [[1, 4, -9], [12, 20, -42]]
    assert (wide[:, 1::2] == 99).all()


def at_the_end_of_memory(values, device):
    """On the host a guard page follows; on a GPU the allocation ends, which compute-sanitizer checks."""
    if device == "cuda":
        return values.cuda()
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    flat = torch.frombuffer(memory, dtype=values.dtype, count=values.numel(), offset=mmap.PAGESIZE - values.nbytes)
    return flat.view(values.shape).copy_(values)


@pytest.mark.parametrize("m", [1, 257])
def test_no_read_passes_the_edge(case, m):
    inputs = [integers(*shape, dtype=case.dtype) for shape in ((m, 2), (2, 3), (m, 1), (3,))]
    found = case.target.fuse(lambda accum, x, y: accum * x + y)(
        *(at_the_end_of_memory(x, case.target.device) for x in inputs)
    )
    assert_same(found, inputs[0] @ inputs[1] * inputs[2] + inputs[3])


def test_padding_never_enters_a_reduction(case):
    assert case(lambda accum: ((accum + 1).sum(0), (accum - 10).amax(1))) == [[6, 8, -8], [-8, -6]]


@pytest.mark.parametrize("n", [129, 193, 257, 513])
def test_a_reduction_does_not_stop_at_the_tile(case, n):
    case.target.check(lambda accum: accum.square().sum(1).sqrt(), *case.target.operands(5, n, 8, dtype=case.dtype))


def test_alignment_is_not_assumed(any_target):
    a, b = any_target.operands(9, 8, 8, exact=True, dtype=torch.float16)
    bias = integers(16, dtype=torch.float16)[1:9]
    assert_same(any_target.run(lambda accum, bias: accum + bias, a, b, bias), a @ b + bias)
    a, b = any_target.operands(9, 17, 19, exact=True, dtype=torch.float8_e4m3fn)
    assert_same(any_target.run(lambda accum: accum.to(a.dtype), a, b), (a.float() @ b.float()).to(a.dtype))


def test_empty_shapes(case):
    fused, bias = case.target.fuse(lambda accum, bias: (accum + bias, accum.sum(0))), case.tensor([10, 20, 30])
    found = fused(bias.new_ones(2, 0), bias.new_ones(0, 3), bias)
    assert [x.tolist() for x in found] == [[[10, 20, 30]] * 2, [0, 0, 0]]
    found = fused(bias.new_ones(0, 2), bias.new_ones(2, 3), bias)
    assert (found[0].shape, found[1].tolist()) == ((0, 3), [0, 0, 0])
    assert [x.shape for x in fused(bias.new_ones(2, 2), bias.new_ones(2, 0), bias[:0])] == [(2, 0), (0,)]


def test_offsets_are_64_bit(any_target):
    dense, b, c = (integers(*shape, dtype=torch.int8) for shape in ((3, 16), (16, 16), (3, 16)))
    memory = torch.empty(2**31 + 64, dtype=torch.int8, device=any_target.device)
    a, far_c, out = (memory.as_strided((3, 16), (2**30, 1), offset) for offset in (0, 16, 32))
    any_target.fuse(lambda accum, c: accum + c)(a.copy_(dense), b.to(a.device), far_c.copy_(c), out=out)
    assert_same(out, (dense.int() @ b.int() + c).to(torch.int8))


def test_rounding_happens_only_where_it_is_written(any_target):
    a, b = torch.tensor([[256.0, 1]]), torch.ones(2, 1)
    assert any_target.run(lambda accum: accum - 256, a.bfloat16(), b.bfloat16()).item() == 1
    assert any_target.run(lambda accum: accum.bfloat16().float(), a, b).item() == 256


def test_each_gelu_is_its_own(case):
    exact, approximate = case(lambda accum: (F.gelu(accum).float(), F.gelu(accum, approximate="tanh").float()))
    assert (exact[0][2], approximate[0][2]) == pytest.approx((-0.00405, -0.00364), abs=5e-6)


def test_fp8_overflow(case):
    found = case(lambda x: ((x * 1000).to(torch.float8_e4m3fn).float(), (x * 1e6).to(torch.float8_e5m2).float()))
    assert (found[0][0], found[1][0]) == ([448, 448, -448], [math.inf, math.inf, -math.inf])


def test_nan_does_not_vanish(case):
    def function(accum, beta, c):
        return accum + beta * c, (accum + c).relu(), (accum + c).amax(1, keepdim=True), 0 * c

    for found in case(function, 0.0, case.tensor([[math.nan, 1, 2]] * 2)):
        assert math.isnan(found[0][0])


def test_the_epilogue_waits_for_the_whole_sum(case):
    a = torch.zeros(8, 8192, dtype=case.dtype)
    a[:, 0], a[:, -1] = 1, -1
    assert (case.target.run(lambda accum: (accum + 1).relu(), a, torch.ones(8192, 8, dtype=case.dtype)) == 1).all()


def test_old_state_does_not_leak_in(case):
    fused, operands, out = case.target.fuse(lambda accum: accum.sum(0)), case.operands(), case.tensor([0] * 3)

    def poison():
        out.fill_(math.nan)
        [torch.full((size,), math.nan, device=out.device) for size in (64, 128) * 8]  # workspace reuses these

    for _ in range(2):
        poison()
        assert fused(*operands, out=out).tolist() == [4, 6, -10]
    if case.target.name.startswith("sm"):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            poison()
            fused(*operands, out=out)
        for _ in range(2):
            graph.replay()
            assert out.tolist() == [4, 6, -10]


def test_copies_do_not_race_with_the_epilogue(case):
    inputs = case.target.put(
        *case.target.operands(64, 64, 16, dtype=case.dtype), case.target.normal(64, 64, dtype=case.dtype)
    )
    fused = case.target.fuse(lambda accum, c: accum + c)
    results = torch.stack([fused(*inputs) for _ in range(1000)])
    assert (results == results[0]).all()


def test_an_output_may_overwrite_an_argument_but_not_an_operand(case):
    c = case.tensor([[1, 2, 3], [4, 5, 6]])
    assert case(lambda accum, c: accum * c, c, out=c) == [[1, 4, -9], [12, 20, -42]]
    a = case.operands()[0]
    with pytest.raises(postlude.ArgumentError, match="overlaps a"):
        case.target.fuse(lambda accum: accum)(a, a.clone(), out=a)


def test_cached_kernels_do_not_collide(case):
    for shift in (1, 2, 1):
        assert case(lambda accum, shift=shift: accum + shift)[0] == [1 + shift, 2 + shift, -3 + shift]
