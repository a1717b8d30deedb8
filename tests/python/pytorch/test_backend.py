"""torch.compile(backend="postlude"), on small graphs."""

import importlib.metadata
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import peers
from helpers import integers
from peers import as_tuple, relative_error
from postlude._options import Options
from postlude._torch import inductor as backend
from postlude._torch.dynamo import operators
from postlude._torch.inductor import vendor

pytestmark = pytest.mark.usefixtures("fresh_dynamo", "on_any_gpu")


def operations(graph):
    return [node.target.__name__.split(".")[0] for node in graph.graph.nodes if node.op == "call_function"]


def step(function, inputs, parameters=()):
    results = as_tuple(function(*inputs))
    wanted = [x for x in (*inputs, *parameters) if torch.is_tensor(x) and x.requires_grad]
    if not wanted or not torch.is_grad_enabled():
        return results
    seeds = [torch.arange(x.numel(), device=x.device).cos().view(x.shape).to(x.dtype) for x in results]
    return (*(x.detach().clone() for x in results), *(x.clone() for x in torch.autograd.grad(results, wanted, seeds)))


def assert_agrees(compiled, function, *inputs, bound=1e-5):
    parameters = list(function.parameters()) if isinstance(function, nn.Module) else []
    for found, expected in zip(step(compiled, inputs, parameters), step(function, inputs, parameters), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert relative_error(found.detach(), expected.detach()) <= bound


def check(function, *inputs, **options):
    assert_agrees(torch.compile(function, backend=peers.backend(), fullgraph=True, **options), function, *inputs)


class Block(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(width, 2 * width), nn.Linear(2 * width, width), nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(x + self.down(F.gelu(self.up(x))))


def test_the_entry_point():
    try:
        entry_points = importlib.metadata.distribution("postlude").entry_points
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("postlude is not installed")
    assert entry_points.select(group="torch_dynamo_backends")["postlude"].load() is backend.compile_model


@pytest.mark.parametrize("switch", ["0", "1"])
def test_the_log_switch(switch, monkeypatch, capsys, uncompiled):
    monkeypatch.setenv("POSTLUDE_LOG", switch)
    check(lambda x: (x @ x).relu(), torch.randn(16, 16))
    assert ("fused mm [16x16] with relu: 1 kernel" in capsys.readouterr().err) == (switch == "1")


def test_training_through_inductor_at_any_size(target, log):
    model = Block().to(target.device, target.dtype)
    compiled = torch.compile(model, backend=peers.backend(), dynamic=True, fullgraph=True)
    for shape, stance in (((3, 50, 64), "default"), ((5, 21, 64), "fail_on_recompile")):
        x = target.normal(*shape).to(target.device).requires_grad_()
        with torch.compiler.set_stance(stance):
            assert_agrees(compiled, model, x, bound=1e-5 if target.device == "cpu" else 2e-2)
    assert len(log("fused")) == 4


def test_cuda_graphs(gpu, log):
    model = Block().to("cuda", gpu.dtype)
    compiled = torch.compile(model, backend=peers.backend(), mode="reduce-overhead")
    counters = torch._dynamo.utils.counters["inductor"]
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_agrees(compiled, model, gpu.normal(3, 50, 64).cuda().requires_grad_(), bound=2e-2)
    manager = torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
    assert log("fused") and not counters["cudagraph_skips"] and list(manager.get_roots())


def test_autocast(target, log, uncompiled):
    model = Block().to(target.device)
    with torch.autocast(target.device, torch.bfloat16):
        compiled = torch.compile(model, backend=peers.backend(), fullgraph=True)
        assert_agrees(compiled, model, torch.randn(4, 40, 64, device=target.device, requires_grad=True), bound=2e-2)
    assert len(log("fused")) >= 4


def test_nothing_of_a_block_is_left(uncompiled):
    with torch.no_grad():
        check(Block(), torch.randn(3, 50, 64))
    assert [name for name in operations(*uncompiled) if name not in ("view", "permute", "getitem")] == ["call", "call"]


def test_the_backward_pass_computes_its_own_slopes(uncompiled):
    check(lambda x, w, v: F.gelu(x @ w) @ v, *(torch.randn(32, 32, requires_grad=True) for _ in range(3)))
    assert not {"erf", "exp", "mul"} & {name for graph in uncompiled for name in operations(graph)}


def test_a_residual_sum_is_saved_in_place_of_its_product(uncompiled):
    def function(x, w):
        hidden = x + x @ w
        return hidden + F.rms_norm(hidden, (32,)) @ w

    check(function, torch.randn(48, 32, requires_grad=True), torch.randn(32, 32, requires_grad=True))
    first = uncompiled[0].graph.find_nodes(op="call_function", target=torch.ops.postlude.call.default)[0]
    assert sum(x.shape == (48, 32) for x in first.meta["val"]) == 2


def test_sibling_products_become_one_call(target, log, uncompiled):
    class Siblings(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v, self.gate, self.up = (nn.Linear(64, n) for n in (64, 32, 32, 96, 96))

        def forward(self, x):
            q, k, v = (layer(x).unflatten(-1, (-1, 16)).transpose(1, 2) for layer in (self.q, self.k, self.v))
            x = F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2)
            return F.silu(self.gate(x)) * self.up(x)

    model, x = Siblings().to(target.device, target.dtype), target.normal(2, 50, 64).to(target.device)
    with torch.no_grad():
        compiled = torch.compile(model, backend=peers.backend(), fullgraph=True)
        assert_agrees(compiled, model, x, bound=1e-5 if target.device == "cpu" else 2e-2)
    assert [line.count("addmm") for line in log("fused")] == [3, 2]
    assert not {"addmm", "cat", "mul"} & set(operations(*uncompiled))


def test_a_product_that_needs_its_sibling_stays_apart(log, uncompiled):
    check(lambda x, w: (x @ (x @ w).tanh()).relu(), torch.randn(32, 32), torch.randn(32, 32))
    assert len(log("fused")) == 2


def test_a_product_is_not_held_back_for_a_later_one(log, uncompiled):
    check(lambda x, y, w: x @ w + (y @ w).sort().values @ w, *(torch.randn(32, 32) for _ in range(3)))
    assert "waits for a later product" in log("left")[0]
    assert "with add" in log("fused")[0]


def test_no_cycle_is_formed(log, uncompiled):
    def function(x, w):
        hidden = (x @ w).relu()
        return hidden * hidden.sort().values + (hidden @ w).tanh()

    check(function, torch.randn(32, 32), torch.randn(32, 32))
    assert "would form a cycle" in log("fused")[0]
    assert operations(*uncompiled).count("call") == 2


def test_an_epilogue_that_would_split_is_cut_short(log, uncompiled):
    def function(x, w):
        hidden = (x @ w).relu()
        return hidden - hidden.amax(0)

    check(function, torch.randn(300, 32), torch.randn(32, 32))
    assert "would store the product" in log("fused")[0]
    assert "sub" in operations(*uncompiled)


def test_a_bare_product_is_left(log, uncompiled):
    check(lambda x, w: (x @ w).T.sort().values, torch.randn(32, 32), torch.randn(32, 32))
    assert "would save nothing; it stops at sort" in log("left")[0]
    assert "mm" in operations(*uncompiled)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: torch.addmm(w[0], x[0], w, beta=2, alpha=0.5).relu(),
        lambda x, w: torch.addmm(w[0] * torch.nan, x[0], w, beta=0).relu(),
        lambda x, w: (x @ x.mT / 4).softmax(-1) @ x,
        lambda x, w: torch.baddbmm(w, x, x).tanh(),
        lambda x, w: (x @ w).view(2, 16, 4, 4).transpose(1, 2).sigmoid(),
        lambda x, w: F.cross_entropy(x[0] @ w, w.argmax(0)),
        lambda x, w: (x @ w / x.shape[0]).sin().mean(1),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_products_and_layouts(function, dynamic, log, uncompiled):
    check(function, torch.randn(2, 16, 16), torch.randn(16, 16), dynamic=dynamic)
    assert log("fused")


def loss_and_logits(x, w, bias, labels):
    logits = F.linear(x, w, bias)
    return F.cross_entropy(logits.flatten(0, 1).float(), labels), logits


def head_inputs(dtype, device, vocabulary):
    x, w, bias = (torch.randn(shape) / 4 for shape in ((2, 40, 32), (vocabulary, 32), (vocabulary,)))
    return *(t.to(device, dtype).requires_grad_() for t in (x, w, bias)), torch.randint(vocabulary, (80,)).to(device)


def test_a_loss_over_a_long_row_fuses(target, log, uncompiled):
    compiled = torch.compile(loss_and_logits, backend=peers.backend(), fullgraph=True)
    assert_agrees(compiled, loss_and_logits, *head_inputs(torch.bfloat16, target.device, 20000), bound=2e-2)
    assert not {"amax", "exp", "log"} & set(operations(uncompiled[0]))


@pytest.mark.parametrize("vocabulary", [64, 20000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_loss_over_a_row_that_is_masked_whole(vocabulary, dtype, uncompiled):
    def function(x, w, bias, labels):
        masked = F.linear(x, w, bias).flatten(0, 1).float().masked_fill(labels[:, None] % 2 == 0, -1e9)
        return F.cross_entropy(masked, labels, reduction="none")

    compiled = torch.compile(function, backend=peers.backend(), fullgraph=True)
    assert_agrees(compiled, function, *head_inputs(dtype, "cpu", vocabulary), bound=2e-2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, mask: torch.addmm(mask, x, w).float().log_softmax(-1),
        lambda x, w, mask: torch.addmm(mask[:, :1], x, w).float().log_softmax(-1),
        lambda x, w, mask: torch.addmm(mask[0, :1], x, w).float().log_softmax(-1),
        lambda x, w, mask: torch.baddbmm(mask, x[None], w[None]).float().log_softmax(-1),
        lambda x, w, mask: torch.addmm(mask[:, 0], x, w).float().log_softmax(0),
        lambda x, w, mask: torch.addmm(mask[:, 0], x, w).float().T.log_softmax(-1),
        lambda x, w, mask: torch.addmm(mask[:, 0], x, w).float().view(64, 2, 32).log_softmax(-1),
    ],
)
def test_a_bias_that_masks_a_row_whole(function, log, uncompiled):
    x, w = (torch.randn(shape).div(4).bfloat16().requires_grad_() for shape in ((64, 32), (32, 64)))
    mask = torch.zeros(64, 64, dtype=torch.bfloat16)
    mask[:32] = torch.finfo(mask.dtype).min
    assert_agrees(torch.compile(function, backend=peers.backend(), fullgraph=True), function, x, w, mask, bound=2e-2)
    assert log("fused")


@pytest.mark.parametrize("in_one_graph", [True, False])
def test_a_ragged_gradient_is_aligned_once(target, in_one_graph, log, monkeypatch):
    monkeypatch.setattr(vendor, "is_for_gpu", lambda *_: True)
    strides, run = [], operators._run
    monkeypatch.setattr(operators, "_run", lambda *call: strides.append(call[3][0].stride()) or run(*call))
    function = loss_and_logits if in_one_graph else lambda x, w, bias, _: F.linear(x, w, bias)
    compiled = torch.compile(function, backend=peers.backend(), fullgraph=True)
    assert_agrees(compiled, function, *head_inputs(torch.bfloat16, target.device, 1001), bound=2e-2)
    assert len(log("fused")) == 3
    assert sorted(strides[1:]) == [(1, 1024), *[(1001, 1)] * (not in_one_graph), (1024, 1)]


def test_a_ragged_result_takes_any_view(monkeypatch):
    def function(x, w):
        product = x @ w
        return product.view(-1).sort().values, product.view(-1), x @ w.neg()

    monkeypatch.setattr(vendor, "is_for_gpu", lambda *_: True)
    x, w = torch.randint(-3, 3, (6, 16)).bfloat16(), torch.randint(-3, 3, (16, 9)).bfloat16()
    found = torch.compile(function, backend=peers.backend(), fullgraph=True)(x, w)
    torch.testing.assert_close(found, function(x, w), rtol=0, atol=0, check_stride=True)


@torch.library.custom_op("tests::increment", mutates_args=["x"])
def increment(x: torch.Tensor) -> None:
    x.add_(1)


def test_a_ragged_result_keeps_strides_that_the_graph_spells_out(monkeypatch):
    def function(x, w):
        viewed, copied, assigned, zeroed, incremented = (x @ (w * factor) for factor in range(1, 6))
        assigned[:, 2] = 1
        zeroed.as_strided((3,), (11,)).zero_()
        increment(incremented[1:, 2:5])
        windows = [y.as_strided((5, 4), (9, 2), 1) * 2 for y in (viewed.split(2)[1].T, copied.clone(), assigned)]
        return *windows, zeroed * 2, incremented * 2

    monkeypatch.setattr(vendor, "is_for_gpu", lambda *_: True)
    x, w = torch.randint(-2, 2, (6, 16)).bfloat16(), torch.randint(-2, 2, (16, 10)).bfloat16()
    found = torch.compile(function, backend=peers.backend(), fullgraph=True)(x, w)
    torch.testing.assert_close(found, function(x, w), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "shape", "precision", "word"),
    [
        (torch.bfloat16, (256, 256, 4096), "highest", "fused"),
        (torch.bfloat16, (32, 64, 4096), "highest", "left"),
        (torch.float32, (2048, 2048, 64), "highest", "fused"),
        (torch.float32, (2048, 2048, 64), "high", "left"),
        (torch.float32, (128, 128, 64), "highest", "left"),
    ],
)
def test_deep_and_float32_products_are_taken_where_they_are_faster(
    hopper, dtype, shape, precision, word, log, uncompiled
):
    def function(a, b):
        return (a @ b).relu().float() * 2

    a, b = hopper.put(*hopper.operands(*shape, exact=True, dtype=dtype))
    torch.set_float32_matmul_precision(precision)
    try:
        assert_agrees(torch.compile(function, backend=peers.backend(), fullgraph=True), function, a, b, bound=1e-2)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert log(word)


def test_a_warm_call_follows_its_tensors(uncompiled):
    def function(x, w, first, second):
        return (x @ w + first) * second

    compiled = torch.compile(function, backend=peers.backend(), fullgraph=True, dynamic=False)
    x, w, first, second = (torch.randn(16, 16) for _ in range(4))
    assert_agrees(compiled, function, x, w, first, second)
    (node,) = uncompiled[0].graph.find_nodes(op="call_function", target=torch.ops.postlude.call.default)
    shifted = torch.randn(257)[1:].view(16, 16)
    for tensors in ([w.T, x, x, x], [x.T, w, first, second], [x, w, shifted, second], [second, shifted, w, first.T]):
        (found,) = node.target(node.args[0], tensors, *node.args[2:])
        torch.testing.assert_close(found, function(*tensors))


def test_a_cast_to_eight_bits_rounds(log, uncompiled):
    check(lambda x, w: (x @ w).to(torch.float8_e5m2).float() + 1, torch.randn(16, 16), torch.randn(16, 16))
    assert log("fused")


def test_an_input_is_read_before_it_is_changed(uncompiled):
    def function(x, w, cache):
        result = (x @ w + cache).relu()
        cache.add_(1)
        return result

    x, w, cache = (torch.randn(16, 16) for _ in range(3))
    expected, after = (x @ w + cache).relu(), cache + 1
    torch.testing.assert_close(torch.compile(function, backend=peers.backend())(x, w, cache), expected)
    assert torch.equal(cache, after) and "call" in operations(*uncompiled)


def test_dropout_keeps_one_mask_for_both_passes(log, uncompiled):
    x, w = torch.rand(64, 32) + 1, torch.eye(32, requires_grad=True)
    options = {"fallback_random": True}
    y = torch.compile(lambda x, w: F.dropout(x @ w, 0.5) * 3, backend=peers.backend(), options=options)(x, w)
    assert 0.3 < (y == 0).float().mean() < 0.7
    torch.testing.assert_close(torch.autograd.grad(y.sum(), w)[0], x.T @ ((y != 0) * 6.0))


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="no_such_option"):
        torch.compile(torch.sin, backend=peers.backend(), options={"no_such_option": 1})(torch.ones(2))


@pytest.mark.parametrize(
    ("factors", "dtype"),
    [
        *itertools.product([{"alpha": 0}, {"beta": 0}, {"alpha": 0.0, "beta": 2}], [torch.float32, torch.bfloat16]),
        ({"alpha": 0, "beta": 0}, torch.float32),  # in bfloat16, eager's baddbmm then returns uninitialised memory
    ],
)
def test_a_zero_factor_hides_what_it_does_in_eager(target, factors, dtype, uncompiled):
    def function(p, a, b):
        return torch.addmm(p, a, b, **factors).relu(), torch.baddbmm(p, a[None], b[None], **factors).relu()

    p, a, b = (integers(32, 32, dtype=dtype).to(target.device) for _ in range(3))
    a[0, 0], p[1, 1] = torch.inf, torch.nan
    found = torch.compile(function, backend=peers.backend(), fullgraph=True)(p, a, b)
    torch.testing.assert_close(found, function(p, a, b), rtol=0, atol=0, equal_nan=True)


def test_a_product_of_bytes_wraps(log, uncompiled):
    check(lambda x, w: (x @ w).float().relu(), *(integers(16, 16, dtype=torch.int8, bound=100) for _ in range(2)))
    assert "only 8 bits" in log("left")[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x @ w).abs() - 256,
        lambda x, w: (torch.addmm(w[1], x, w) + 1) - 256,
        lambda x, w: ((x @ w).clamp(max=256) + 1).float() - 256,
        lambda x, w: torch.minimum((x @ w)[:, :16], x).sum(-1) - 256,
    ],
)
def test_emulated_casts_round_each_operation(target, function, log, uncompiled):
    x, w = torch.zeros(64, 16), torch.ones(16, 64)
    x[:, 0], x[:, 1] = 256, 1
    x, w = (t.to(target.device, torch.bfloat16) for t in (x, w))
    found = torch.compile(function, backend=peers.backend(), options={"emulate_precision_casts": True})(x, w)
    assert torch.equal(found, function(x, w)) and log("fused")


@torch.library.custom_op("tests::row_stride", mutates_args=[], tags=[torch.Tag.needs_fixed_stride_order])
def row_stride(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(x.stride(-2))


row_stride.register_fake(lambda x: torch.empty((), dtype=torch.int64))


@pytest.mark.parametrize("training", [False, True])
def test_the_user_sees_eager_strides_at_an_odd_width(target, training, log, monkeypatch):
    def function(x, w, bias, labels):
        sliced, transposed, passed = (F.linear(x * factor, w) for factor in (2, 3, 4))
        return *loss_and_logits(x, w, bias, labels), sliced[:, 1:], transposed.mT, row_stride(passed.detach())

    monkeypatch.setattr(vendor, "is_for_gpu", lambda *_: True)
    inputs = head_inputs(torch.bfloat16, target.device, 101)
    with torch.set_grad_enabled(training):
        found, expected = torch.compile(function, backend=peers.backend(), fullgraph=True)(*inputs), function(*inputs)
    assert [x.stride() for x in found] == [x.stride() for x in expected] and log("fused")
    torch.testing.assert_close(found, expected, rtol=2e-2, atol=2e-2)


def test_a_ragged_result_that_stays_in_the_graph_is_aligned(monkeypatch, uncompiled):
    monkeypatch.setattr(vendor, "is_for_gpu", lambda *_: True)
    x, w = integers(2, 6, 16, dtype=torch.bfloat16), integers(16, 9, dtype=torch.bfloat16)
    torch.compile(lambda x, w: (x[0] @ w).sort().values, backend=peers.backend(), fullgraph=True)(x, w)
    (call,) = uncompiled[0].graph.find_nodes(op="call_function", target=torch.ops.postlude.call.default)
    assert call.meta["val"][0].stride() == (64, 1)


@pytest.mark.parametrize(
    ("capability", "rocm", "is_taken"),
    [((9, 0), None, True), ((9, 0), "7.0", False), *(((major, 0), None, False) for major in (8, 10, 12))],
)
def test_only_hopper_takes_products_from_the_vendor(capability, rocm, is_taken, monkeypatch):
    with FakeTensorMode():
        x = torch.empty(512, 512, dtype=torch.bfloat16, device="cuda")
    graph = torch.fx.Graph()
    operand = graph.placeholder("x")
    product = graph.call_function(torch.ops.aten.mm.default, (operand, operand))
    operand.meta["val"] = product.meta["val"] = x
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.version, "hip", rocm)
    assert (vendor.obstacle(product, Options("auto", False, False, False, False)) is None) == is_taken
