"""An operation in place writes to the argument, as it does plainly."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import postlude
from helpers import assert_same, integers, plain_product, to
from peers import as_tuple

M, N, K = 24, 40, 16


def residual_sum(accum, residual):
    residual += accum
    return residual.relu()


def returns_it(accum, residual):
    return residual.add_(accum), accum


def returns_nothing(accum, residual):
    residual.mul_(2).sub_(accum)


def through_views(accum, buffer):
    buffer[:, :8] += accum[:, 8:16]
    buffer.T[9] = 5
    buffer[::2].neg_()
    return buffer + 1


def through_a_mask(accum, buffer):
    buffer[accum > 0] = 7
    return accum


def through_out(accum, buffer):
    torch.maximum(accum, buffer, out=buffer)
    return accum


def reads_before_writing(accum, buffer):
    before = buffer.flip(0) + accum
    buffer.copy_(accum)
    return before


def through_contiguous(accum, buffer):
    buffer.contiguous().mul_(2)
    return accum + buffer


def through_reshape(accum, buffer):
    buffer.reshape(-1).add_(1)
    return accum + buffer


def through_an_elementwise_result(accum, buffer):
    doubled = buffer * 2
    doubled.contiguous().add_(1)
    return accum + doubled


LAYOUTS = {"dense": lambda x: x, "transposed": lambda x: x.T.contiguous().T, "sliced": lambda x: x.repeat(1, 2)[:, :N]}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "function",
    [
        *(residual_sum, returns_it, returns_nothing, through_views, through_a_mask, through_out, reads_before_writing),
        *(through_contiguous, through_reshape, through_an_elementwise_result),
    ],
)
def test_an_argument_is_written_as_it_is_plainly(target, function, layout):
    a, b = target.operands(M, N, K, exact=True)
    start = integers(M, N, dtype=target.dtype)
    ours, theirs = to(target.device, LAYOUTS[layout](start.clone())), LAYOUTS[layout](start.clone())
    fused = target.fuse(function)
    for _ in range(2):
        found, expected = fused(*target.put(a, b), ours), function(plain_product(a, b), theirs)
        assert_same(ours, theirs)
        assert (found is None) == (expected is None)
        for x, y in zip(as_tuple(found), as_tuple(expected), strict=True) if found is not None else ():
            assert_same(x, y)
            assert (x is ours) == (y is theirs)


def test_it_takes_one_kernel_and_no_copy(target):
    a, b, residual = target.put(*target.operands(M, N, K), target.normal(M, N))
    fused = target.fuse(returns_nothing)
    fused(a, b, residual)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fused(a, b, residual)
    assert not [event.name for event in profile.events() if "copy" in event.name]
    assert fused.explain(a, b, residual).kernels == 1


def test_numpy_arrays_are_written_even_at_odd_addresses():
    def function(accum, total, counts):
        total[1:] -= accum[1:]
        np.add(counts, (accum > 0).sum(0), out=counts)
        return total

    a, b = (x.numpy() for x in (integers(M, K), integers(K, N)))
    unaligned = np.zeros(M * N * 4 + 1, np.uint8)[1:].view(np.float32).reshape(M, N)
    for total in (np.zeros((M, N), np.float32), np.zeros((M, N), np.float32)[::-1], unaligned):
        counts, expected = np.ones(N, np.int64), (np.zeros((M, N), np.float32), np.ones(N, np.int64))
        assert postlude.fuse(function)(a, b, total, counts) is total
        function(a @ b, *expected)
        np.testing.assert_array_equal(total, expected[0])
        np.testing.assert_array_equal(counts, expected[1])
    total.flags.writeable = False
    with pytest.raises(postlude.ArgumentError, match="total is read-only"):
        postlude.fuse(function)(a, b, np.broadcast_to(np.float32(0), (M, N)), counts)


def test_an_operand_may_be_the_argument_that_is_written(target):
    x, w = target.put(*target.operands(300, 64, 64, exact=True))
    expected = x + (x.float() @ w.float()).to(x.dtype)
    assert_same(target.fuse(residual_sum)(x, w, x), expected.relu())
    assert_same(x, expected)


def test_out_and_writes_go_together():
    a, b, residual, out = integers(M, K), integers(K, N), integers(M, N), torch.empty(M, N)
    expected = residual + a @ b
    assert postlude.fuse(residual_sum)(a, b, residual, out=out) is out
    assert_same(out, expected.relu())
    assert_same(residual, expected)
    other = torch.empty(M, N)
    assert postlude.fuse(returns_it)(a, b, residual, out=(out, other))[0] is out
    assert_same(residual, expected + a @ b)
    assert_same(out, residual)
    with pytest.raises(postlude.ArgumentError, match="out has shapes"):
        postlude.fuse(residual_sum)(a, b, residual, out=out[1:])
    assert_same(residual, expected + a @ b)


def test_what_cannot_be_written_is_refused_and_left_alone(tmp_path):
    def both(accum, x, y):
        x += accum
        return y + 1

    a, b, buffer = integers(M, K), integers(K, N), integers(M + 1, N)
    before = buffer.clone()
    for x, y in ((buffer[1:], buffer[1:]), (buffer[1:], buffer[:-1]), (buffer[1:], buffer[3])):
        with pytest.raises(postlude.ArgumentError, match="writes to x, which shares memory with y"):
            postlude.fuse(both)(a, b, x, y)
    with pytest.raises(postlude.ArgumentError, match="several of its elements in one place"):
        postlude.fuse(residual_sum)(a, b, buffer[:1].expand(M, N))
    with pytest.raises(postlude.UnsupportedError, match="changes the shape or the memory of x"):
        postlude.fuse(lambda accum, x: accum + x.unsqueeze_(0))(a, b, buffer[0])
    with pytest.raises(postlude.UnsupportedError, match="writes to residual"):
        postlude.fuse(residual_sum).explain(a, b, buffer[1:]).export(tmp_path / "layer")
    assert_same(buffer, before)
    postlude.fuse(both)(a, b, buffer[1:], buffer[0])
    assert_same(buffer[1:], before[1:] + a @ b)


@pytest.mark.parametrize("function", [residual_sum, returns_it, lambda accum, x: x.mul_(accum).tanh(), through_views])
def test_gradients_pass_through_a_written_argument(target, function):
    def run(call):
        torch.manual_seed(0)
        a, b, start = (
            torch.randn(shape, device=target.device, requires_grad=True) for shape in ((M, K), (K, N), (M, N))
        )
        x = start * 2
        results = as_tuple(call(a, b, x))
        (sum(y.sin().sum() for y in results) + x.cos().sum()).backward()
        return x, a.grad, b.grad, start.grad

    found, expected = run(target.fuse(function)), run(lambda a, b, x: function(a @ b, x))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_autograd_learns_of_a_write():
    a, b, weight = integers(M, K), integers(K, N), integers(M, N).requires_grad_()
    saved = weight.exp()
    with torch.no_grad():
        postlude.fuse(returns_nothing)(a, b, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()
    with pytest.raises(RuntimeError, match="a leaf Variable that requires grad"):
        postlude.fuse(returns_nothing)(a, b, weight)


def test_running_statistics_are_updated():
    def function(accum, mean, variance, average):
        with torch.no_grad():
            average.lerp_(accum.mean(0), 0.1)
        return F.batch_norm(accum, mean, variance, training=True) * average

    def run(call):
        torch.manual_seed(0)
        a, b = torch.randn(M, K, requires_grad=True), torch.randn(K, N)
        state = torch.zeros(N), torch.ones(N), torch.ones(N, requires_grad=True)
        result = call(a, b, *state)
        result.square().sum().backward()
        return result, state, a.grad, state[2].grad

    expected = run(lambda a, b, *state: function(a @ b, *state))
    torch.testing.assert_close(run(postlude.fuse(function)), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("norm", [torch.nn.BatchNorm1d(4), torch.nn.InstanceNorm1d(4, track_running_stats=True)])
def test_running_statistics_carry_no_history_into_the_next_step(norm):
    plain = torch.nn.Sequential(torch.nn.Linear(8, 6), norm)
    module = copy.deepcopy(plain)
    fused = postlude.jit(module, target="reference")
    for batch in (5, 5, 3):
        x = torch.randn(batch, 4, 8)
        for call in (plain, fused):
            call(x).relu().sum().backward()
    assert not any(buffer.requires_grad for buffer in module.buffers())
    torch.testing.assert_close(module.state_dict(), plain.state_dict())
    torch.testing.assert_close(module[0].weight.grad, plain[0].weight.grad, rtol=1e-3, atol=1e-3)


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("function", [residual_sum, returns_it, through_contiguous, lambda accum, x: x.mul_(accum) + 1])
def test_compiled_code_writes_too(function, needs_gradient):
    fused = postlude.fuse(function)

    def run(call):
        torch.manual_seed(0)
        a, b, x = integers(M, K).requires_grad_(needs_gradient), integers(K, N), integers(N, M).T
        results = as_tuple(call(a, b, x))
        return results, x, needs_gradient and torch.autograd.grad(results[0].sum() + x.sum(), a)

    compiled = torch.compile(lambda a, b, x: fused(a, b, x), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run(compiled), run(lambda a, b, x: function(a @ b, x)))


def test_repeated_calls_write_their_own_arrays_and_still_refuse_overlaps(target):
    """The first call finds that `count` has to be a constant, and later ones take a shorter path."""

    def function(count, x, arrays):
        weight, residual, other = arrays
        for _ in range(count):
            residual += x @ weight
        return residual + other

    fused = postlude.jit(function, target=target.name)
    for _ in range(3):
        x, weight, residual, other = integers(4, 16, 16).to(target.device).unbind()
        expected = residual + 2 * x @ weight
        assert torch.equal(fused(2, x, (weight, residual, other)), expected + other) and torch.equal(residual, expected)
    with pytest.raises(postlude.ArgumentError, match="shares memory"):
        fused(2, x, (weight, residual, residual.view(16, 16)))
