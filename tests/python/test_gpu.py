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
    for schedule in fused._request(*inputs).launches()[0].schedules[share::19]:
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


@pytest.mark.parametrize("m", [1, 16, 17, 64])
@pytest.mark.parametrize(("n", "k"), [(4096, 1000), (200, 4104), (30000, 136)])
def test_few_rows_take_any_epilogue(gpu, m, n, k):
    a, b = gpu.operands(m, n, k, exact=True)
    inputs = gpu.put(a, b, *(integers(*shape, dtype=gpu.dtype) for shape in ((n,), (m, n), (m, 1))))
    product = inputs[0].float() @ inputs[1].float()
    for found, wanted in zip(gpu.fuse(everything)(*inputs), everything(product, *inputs[2:]), strict=True):
        assert_same(found, wanted.to(found.dtype))


@pytest.mark.parametrize("shape", [(1, 8192, 64), (5000, 1000, 136), (700, 8192, 72), (300, 4099, 64)])
def test_hopper_exchanges_wide_rows_in_one_kernel(hopper, shape):
    def function(accum, weight):
        normed = torch.nn.functional.layer_norm(accum + weight, weight.shape, weight)
        return (
            normed,
            accum.float().mean(-1),
            accum - accum.argmax(-1, keepdim=True),
            accum / (accum > 0).sum(-1, keepdim=True),
        )

    inputs = *hopper.operands(*shape, exact=True), integers(shape[1], dtype=hopper.dtype)
    hopper.check(function, *inputs, strict=True)
    assert hopper.fuse(function).explain(*hopper.put(*inputs)).kernels == 1


def test_an_exchange_in_batches_beside_partial_results(hopper):
    def function(accum):
        x = accum.float()
        return x.softmax(-1), x.var((0, 2)), x.sum(1), x.amax()

    hopper.check(function, hopper.normal(3, 200, 64), hopper.normal(3, 64, 1100), strict=True)


def test_an_exchange_keeps_no_state_between_replays(hopper):
    fused, inputs = (
        hopper.fuse(lambda accum: accum - accum.amax(1, keepdim=True)),
        hopper.put(*hopper.operands(3000, 2000, 8, exact=True)),
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = fused(*inputs)
    for _ in range(3):
        inputs[0].copy_(inputs[0].roll(1, 0))
        graph.replay()
        assert_same(found, inputs[0] @ inputs[1] - (inputs[0] @ inputs[1]).amax(1, keepdim=True))


def test_tuning_writes_nothing_and_is_remembered(gpu, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("POSTLUDE_CACHE_DIR", str(tmp_path))
    a, b, c = gpu.put(*gpu.operands(600, 400, 64, exact=True), integers(600, 400, dtype=gpu.dtype))
    fused, expected = gpu.fuse(lambda accum, c: accum + c, tune=True), a @ b * 3 + c
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fused(a, b, c, out=c)
    graph.replay()
    assert capfd.readouterr().err == ""
    fused(a, b, c, out=c)
    chosen = capfd.readouterr().err.split("and chose ")[1].strip()
    assert_same(fused.with_options()(a, b, c, out=c), expected)
    assert capfd.readouterr().err == ""
    assert chosen in str(fused.explain(a, b, c, out=c))
