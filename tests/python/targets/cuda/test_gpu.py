"""What only a GPU can show."""

import collections
import re

import pytest
import torch

import postlude
import workloads
from helpers import assert_same, integers


def everything(accum, bias, residual, scale):
    x = (accum + bias + residual).float() * scale
    return x.to(accum.dtype), x.sum(0), x.amax(1)


def each_kind_of_schedule(fused, inputs, share, shares):
    """A kind is a warp schedule with a cluster shape. The tile and subtile vary from one kind to the next."""
    kinds = collections.defaultdict(list)
    for name in max((launch.schedules for launch in fused._request(*inputs).launches()), key=len):
        kinds[re.sub(r"^\d+(?=.*swapped)|x\d+(?=[a-z][-/])|(?<=split)\d|/\d+", "", name)].append(name)
    for index, names in list(enumerate(kinds.values()))[share::shares]:
        variant = fused._with_switches(schedule=(name := names[7 * index % len(names)]))
        assert name in str(variant.explain(*inputs))
        yield variant


@pytest.mark.parametrize(
    ("shape", "transposed"),
    [((5000, 1000, 136), ""), ((5000, 1000, 136), "ab"), ((129, 1000, 4104), ""), ((13, 712, 4104), "b")],
)
@pytest.mark.parametrize("share", range(4))
def test_every_kind_of_schedule(gpu, shape, transposed, share):
    (m, n, _), (a, b) = shape, gpu.operands(*shape, exact=True)
    a, b = a.T.contiguous().T if "a" in transposed else a, b.contiguous() if "b" in transposed else b
    inputs = gpu.put(a, b, *(integers(*shape, dtype=gpu.dtype) for shape in ((n,), (m, n), (m, 1))))
    expected = everything(inputs[0].float() @ inputs[1].float(), *inputs[2:])
    for variant in each_kind_of_schedule(gpu.fuse(everything), inputs, share, 4):
        for found, wanted in zip(variant(*inputs), expected, strict=True):
            assert_same(found, wanted.to(found.dtype))


@pytest.mark.parametrize(("share", "dtype"), list(enumerate([torch.float16, torch.int8, torch.float8_e4m3fn] * 2)))
def test_every_kind_of_schedule_with_parts_and_batches(hopper, share, dtype):
    def function(accum):
        gate, up = accum.float().chunk(2, -1)
        return gate.relu() - up, up.amax(-1)

    a, weight = hopper.put(integers(3, 40, 4112, dtype=dtype), integers(3, 560, 4112, dtype=dtype))
    expected = function(a.double() @ weight.double().mT)
    for variant in each_kind_of_schedule(hopper.fuse(function), (a, weight.mT), share % 4, 4):
        for found, wanted in zip(variant(a, weight.mT), expected, strict=True):
            assert_same(found, wanted)


def test_a_split_sum_is_whole_before_the_epilogue_and_repeats_its_bits(hopper):
    a, b = hopper.put(hopper.normal(5, 8192), hopper.normal(512, 8192).T)
    fused = hopper.fuse(lambda accum: (accum.float() + 1).relu())
    assert "-split" in str(fused.explain(a, b))
    first = fused(a, b)
    torch.testing.assert_close(first.double(), (a.double() @ b.double() + 1).relu(), rtol=1e-4, atol=1e-3)
    assert all(torch.equal(fused(a, b), first) for _ in range(300))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.exp(-0.5 * x * x) * 0.39,
        lambda x: -3 * torch.exp(-x / 7) * x,
        lambda x: (1 + torch.erf(x / 2**0.5)) * -0.5,
        lambda x: 1000 * (torch.erf(-0.1 * x) + 1) / 3,
        lambda x: x * torch.sigmoid(1.702 * x) + 2 * torch.sigmoid(-x) * torch.exp(x * 1e-4),
        lambda x: (y := torch.exp(2 * x)) * 0.25 - y * x * 0 + (x * x) * (x * 0.5 * x) * torch.exp(x) ** 2,
    ],
)
def test_constant_factors_fold_into_fast_math(gpu, function):
    a, b = gpu.put(torch.linspace(-3, 3, 200, dtype=gpu.dtype)[:, None], torch.ones(1, 64, dtype=gpu.dtype))
    found = gpu.fuse(lambda accum: function(accum.float()))(a, b)
    torch.testing.assert_close(found.double(), function((a @ b).double()), rtol=1e-4, atol=1e-5)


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
