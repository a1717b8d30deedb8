"""What only a GPU can show."""

import pytest
import torch

import postlude
import workloads
from helpers import assert_same, integers


def everything(accum, bias, residual, scale):
    x = (accum + bias + residual).float() * scale
    return x.to(accum.dtype), x.sum(0), x.amax(1)


@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize("share", range(4))
def test_every_schedule(gpu, by_rows, share):
    a, b = gpu.operands(5000, 1000, 136, exact=True)
    a, b = (a.T.contiguous().T, b.contiguous()) if by_rows else (a, b)
    inputs = gpu.put(a, b, *(integers(*shape, dtype=gpu.dtype) for shape in ((1000,), (5000, 1000), (5000, 1))))
    expected = everything(inputs[0] @ inputs[1], *inputs[2:])
    fused = gpu.fuse(everything)
    for schedule in fused._request(*inputs).launches()[0].schedules[share::4]:
        for found, wanted in zip(fused._with_switches(schedule=schedule)(*inputs), expected, strict=True):
            assert_same(found, wanted)


def test_work_goes_on_the_current_stream_and_never_synchronises(gpu):
    fused, (a, b) = gpu.fuse(lambda accum: (accum, accum.sum(0))), gpu.put(*gpu.operands(300, 136, exact=True))
    late = torch.zeros_like(a)
    fused(late, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        fused(late, b)  # the allocator's first use of a stream may wait
        torch.cuda._sleep(200_000_000)
        found = fused(late.copy_(a), b)
        assert not stream.query()
    stream.synchronize()
    assert_same(found[0], a @ b)


def test_a_first_call_can_be_captured(gpu):
    a, b = gpu.put(*gpu.operands(300, 136, exact=True))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = gpu.fuse(lambda accum: torch.where(accum > 1, accum, 0.0).float().sum(0) - 77)(a, b)
    a.neg_()
    graph.replay()
    assert_same(found, torch.where(a @ b > 1, a @ b, 0.0).float().sum(0) - 77)


def test_each_call_of_a_chain_sees_the_last_ones_result(gpu):
    """Kernels start before their predecessors end, and must wait before they read."""
    x, shuffle = gpu.put(integers(4096, 512, dtype=gpu.dtype), torch.eye(512, dtype=gpu.dtype).roll(1, 0))
    fused, found = gpu.fuse(lambda accum, old: torch.maximum(accum, old - 1)), x
    for _ in range(50):
        found = fused(found, shuffle, found)
    for _ in range(50):
        x = torch.maximum(x @ shuffle, x - 1)
    assert_same(found, x)


def test_devices(gpu):
    a, b = gpu.put(*gpu.operands(exact=True))
    fused = postlude.fuse(lambda accum, x: accum * x)
    assert_same(fused(a, b, torch.tensor(2.0)), a @ b * 2)
    assert_same(fused.with_options(target="reference")(a, b, 2.0), a @ b * 2)
    with pytest.raises(postlude.ArgumentError, match="one device"):
        fused(a, b, torch.ones(136))
    with pytest.raises(postlude.ArgumentError, match="on a GPU"):
        fused.with_options(target="cpu")(a, b, 2.0)


def test_autocast(gpu):
    inputs = gpu.put(*gpu.operands(dtype=torch.float32))
    with torch.autocast("cuda", torch.bfloat16):
        found, expected = gpu.fuse(workloads.router_softmax)(*inputs), (inputs[0] @ inputs[1]).softmax(-1)
    torch.testing.assert_close(found, expected, rtol=0.05, atol=1e-4)
