"""torch.compile(backend="postlude") on layers of grouped products."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import layers
import peers
import postlude
from helpers import assert_same, integers
from peers import as_tuple
from postlude._torch.inductor import vendor

pytestmark = pytest.mark.usefixtures("fresh_dynamo", "on_any_gpu")

EXPERTS, CHOSEN, WIDTH = 4, 2, 16


def layer_inputs(tokens=24, device="cpu", training=True):
    """Sparse integers, so that bfloat16 holds every value and gradient exactly. The last expert gets no rows."""

    def sparse(*shape):
        values = integers(*shape, dtype=torch.bfloat16, bound=1) * (torch.rand(shape) < 0.4)
        return values.to(device).requires_grad_(training)

    chosen = torch.randint(EXPERTS - 1, (tokens, CHOSEN), device=device)
    return sparse(tokens, WIDTH), chosen, sparse(tokens, CHOSEN), *(sparse(EXPERTS, WIDTH, WIDTH) for _ in range(2))


def routed(chosen):
    experts, order = chosen.flatten().sort(stable=True)
    return experts, order, (experts[:, None] <= torch.arange(EXPERTS, device=chosen.device)).sum(0, dtype=torch.int32)


def both_products(rows, ends, up, down):
    return torch._grouped_mm(torch._grouped_mm(rows, up.mT, offs=ends).relu(), down.mT, offs=ends)


def with_gather(x, chosen, weights, up, down):
    """As transformers 5.17 has it: masks, writes in place, and a permutation that is inverted on the way."""
    experts, order, ends = routed(chosen)
    rows, scales = x[order // CHOSEN], weights.flatten()[order]
    mask = (experts >= EXPERTS)[:, None]
    experts.clamp_(max=EXPERTS - 1)
    bias = up[:, 0][experts]
    rows.masked_fill_(mask, 0.0)
    hidden = torch._grouped_mm(rows, up.mT, offs=ends)
    hidden.add_(bias)
    y = torch._grouped_mm(F.relu(hidden, True), down, offs=ends).masked_fill(mask, 0.0) * scales[:, None]
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(y.size(0), device=x.device)
    return y[inverse].view(x.shape[0], CHOSEN, -1).sum(1)


def with_index_copy(x, chosen, weights, up, down):
    _, order, ends = routed(chosen)
    y = both_products(x[order // CHOSEN], ends, up, down)
    return (torch.empty_like(y).index_copy_(0, order, y).view(*weights.shape, -1) * weights[..., None]).sum(1)


def with_index_add(x, chosen, weights, up, down):
    _, order, ends = routed(chosen)
    total, tokens = torch.zeros_like(x), order // CHOSEN
    total.index_add_(0, tokens, both_products(x[tokens], ends, up, down) * weights.flatten()[order, None])
    return total


def with_weights_apart(x, chosen, weights, up, down):
    _, order, ends = routed(chosen)
    rows = x.index_select(0, order // CHOSEN)
    y = torch._grouped_mm(rows, up, offs=ends).relu() * torch._grouped_mm(rows, down, offs=ends)
    return (y[order.argsort()].unflatten(0, weights.shape) * weights[..., None]).sum(1)


def step(function, inputs):
    results = as_tuple(function(*inputs))
    wanted, outputs = [x for x in inputs if x.requires_grad], [x for x in results if x.requires_grad]
    seeds = [(torch.arange(x.numel(), device=x.device) % 3 - 1).view(x.shape).to(x.dtype) for x in outputs]
    gradients = torch.autograd.grad(outputs, wanted, seeds, materialize_grads=True) if outputs else ()
    return [x.detach().clone() for x in (*results, *gradients)]


def check(function, *input_sets, **options):
    compiled = torch.compile(function, backend=peers.backend(), fullgraph=True, **options)
    for inputs in input_sets or [layer_inputs()]:
        for found, expected in zip(step(compiled, inputs), step(function, inputs), strict=True):
            assert_same(found, expected)


def row_sized(graphs, rows):
    """The operations that Inductor would be left with, and that give a vector for each row."""
    values = [(node, node.meta.get("val")) for graph in graphs for node in graph.graph.nodes]
    return [x.name for x, value in values if getattr(value, "shape", ()) == (rows, WIDTH)]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("layer", [with_gather, with_index_copy, with_index_add, with_weights_apart])
def test_a_layer_is_one_call(target, layer, training, log, uncompiled):
    check(layer, layer_inputs(device=target.device, training=training))
    assert len(log("fused")) == 1 and not log("left")
    assert row_sized(uncompiled, 24 * CHOSEN) == []


def test_training_through_inductor_is_as_accurate_as_eager(target, log):
    _, order, ends = routed(torch.randint(EXPERTS, (64, CHOSEN), device=target.device))
    shapes = (64, 32), (64, CHOSEN), (EXPERTS, 64, 32), (EXPERTS, 32, 32)
    values = [torch.randn(shape, device=target.device).bfloat16() for shape in shapes]

    def run(function, dtype):
        x, *rest = (x.to(dtype).detach().requires_grad_() for x in values)
        return step(function, (x, order, order.argsort(), ends, *rest))

    found = run(torch.compile(layers.experts, backend=peers.backend(), fullgraph=True), torch.bfloat16)
    peers.check_accuracy(found, run(layers.experts, torch.bfloat16), run(layers.experts, torch.float32))
    assert len(log("fused")) == 1


@pytest.mark.parametrize("layer", [with_gather, with_index_add])
def test_one_graph_serves_any_number_of_tokens(target, layer, log, uncompiled):
    input_sets = [layer_inputs(tokens, target.device) for tokens in (24, 40, 9)]
    check(layer, *input_sets, dynamic=True)
    assert len(log("fused")) == 1


def test_a_checkpointed_layer_keeps_nothing(target, log, uncompiled):
    check(lambda *inputs: checkpoint(with_gather, *inputs, use_reentrant=False), layer_inputs(device=target.device))
    assert len(log("fused")) == 1 and log("postlude: checkpointed graph")
    assert ["postlude.forward" in graph.code for graph in uncompiled] == [True, True]


def test_autocast_and_grad_mode_inside_the_graph(target, log, uncompiled):
    def layer(x, chosen, *rest):
        with torch.no_grad():
            frozen = with_gather(x, chosen, *rest)
        with torch.autocast(target.device, torch.bfloat16):
            return frozen, with_gather(x, chosen, *rest)

    check(layer, layer_inputs(device=target.device))
    assert len(log("fused")) == 2


def test_cuda_graphs_replay_with_new_routing(gpu, log):
    check(with_gather, *(layer_inputs(device=gpu.device) for _ in range(4)), mode="reduce-overhead")
    assert len(log("fused")) == 1


def rows_are_returned_too(x, order, ends, up):
    rows = x[order]
    return torch._grouped_mm(rows, up, offs=ends).relu(), rows


def tokens_change_after_the_gather(x, order, ends, up):
    x = x * 2
    rows = x[order]
    x.add_(1)
    return torch._grouped_mm(rows, up, offs=ends).relu(), x


def weights_change_after_the_product(x, order, ends, up):
    up = up.detach() * 2
    y = torch._grouped_mm(x.detach()[order], up, offs=ends)
    up.zero_()
    return y.relu(), up


def views_of_a_result_still_alias(x, order, ends, up):
    y = torch._grouped_mm(x[order], up, offs=ends) + 1
    half = y[:, ::2]
    total = y.detach().cumsum(1)
    half.mul_(2)
    return y, half, total


def rows_are_dropped(x, order, ends, up):
    y = torch._grouped_mm(x[order], up, offs=ends).relu()
    return y * (torch.rand_like(y) < 2)


def a_result_is_added_to_an_outside_tensor(x, order, ends, up):
    total = x[order].cumsum(1)
    total += torch._grouped_mm(x[order], up, offs=ends).relu()
    return total


def a_result_is_read_between_the_products(x, order, ends, up):
    hidden = torch._grouped_mm(x[order], up, offs=ends).relu()
    return torch._grouped_mm(hidden * hidden.detach().cumsum(1).sign(), up, offs=ends).relu()


def gradients_stop_after_the_product(x, order, ends, up):
    y = torch._grouped_mm(x[order], up, offs=ends)
    with torch.no_grad():
        signs = y.sign()
    return y * signs


def a_view_takes_its_shape_from_a_result(x, order, ends, up):
    y = torch._grouped_mm(x[order], up, offs=ends).relu()
    return y + 1, x[:, :1].repeat(CHOSEN, 1).expand_as(y)


@pytest.mark.parametrize(
    ("function", "calls", "words"),
    [
        (rows_are_returned_too, 1, "with relu:"),
        (tokens_change_after_the_gather, 1, "with relu:"),
        (weights_change_after_the_product, 1, "it changes a tensor that the layer has read"),
        (views_of_a_result_still_alias, 1, "cumsum is not supported"),
        (rows_are_dropped, 1, "it draws random numbers"),
        (a_result_is_added_to_an_outside_tensor, 1, "it writes to a tensor from outside"),
        (a_result_is_read_between_the_products, 2, "jit refuses it"),
        (gradients_stop_after_the_product, 1, "its effects are not known"),
        (a_view_takes_its_shape_from_a_result, 1, "it stops at output"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_what_cannot_move_stays_outside(function, calls, words, log, uncompiled):
    x, chosen, _, up, _ = layer_inputs()
    _, order, ends = routed(chosen)
    check(function, (x, order // CHOSEN, ends, up))
    assert len(log("fused")) == calls and words in log("fused")[0]


def test_a_layer_may_ask_about_the_gpu_as_transformers_does(log, uncompiled, monkeypatch):
    def layer(x, order, ends, up):
        rows = x[order]
        for _ in range(2):
            assert torch.cuda.get_device_capability(0) >= (8, 0)
            rows = torch._grouped_mm(rows, up, offs=ends).relu()
        return rows

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(major=9, minor=0))
    x, chosen, _, up, _ = layer_inputs()
    _, order, ends = routed(chosen)
    check(layer, (x, order // CHOSEN, ends, up))
    assert len(log("fused")) == 1 and "2 kernels" in log("fused")[0] and " with rows, " in log("fused")[0]


def test_the_log_says_why_a_product_is_left(log, uncompiled, monkeypatch):
    x, _, _, up, _ = layer_inputs(training=False)
    check(lambda x, up, ends: torch._grouped_mm(x, up.mT, offs=ends), (x, up, torch.tensor([8, 8, 16, 24]).int()))
    assert "fusing it would save nothing" in log("left")[0] and "only with its layer" in log("left")[1]
    check(with_gather, layer_inputs(training=False), options={"emulate_precision_casts": True})
    assert "emulate_precision_casts" in log("left all")[0]
    monkeypatch.setattr(vendor, "can_match", lambda _: False)
    check(with_index_add, layer_inputs(training=False))
    assert "neither a CPU nor a Hopper GPU" in log("left")[-3] and not log("fused")


def test_a_fault_of_ours_warns_and_the_users_error_is_raised(uncompiled, monkeypatch):
    def layer(x, chosen, weights, up, down):
        return with_index_add(x, chosen, weights, up, down), (x.repeat(64, 1) @ up[0].repeat(1, 64)).relu()

    def plan(*_, **__):
        raise error

    monkeypatch.setattr("postlude._torch.inductor.function.Function.plan", plan)
    error = KeyError("ours")
    with pytest.warns(RuntimeWarning, match=r"could not fuse .*KeyError\('ours'\)"):
        check(layer, layer_inputs(training=False))
    torch.compiler.reset()
    error = postlude.Error("the user's")
    with pytest.raises(Exception, match="the user's"):
        check(layer, layer_inputs(training=False))


def test_quantised_experts_are_decoded_inside_the_call(target, log, uncompiled):
    def layer(x, order, ends, codes, scales):
        return torch._grouped_mm(x[order], (codes.to(x.dtype) * scales).mT, offs=ends).relu()

    x, chosen, *_ = layer_inputs(device=target.device, training=False)
    _, order, ends = routed(chosen)
    weights = integers(EXPERTS, 32, WIDTH, dtype=torch.int8), integers(EXPERTS, 32, 1, dtype=torch.bfloat16)
    check(layer, (x, order // CHOSEN, ends, *target.put(*weights)))
    assert "aten.mul" not in uncompiled[0].code


def test_one_expert_for_all_no_tokens_and_a_bad_index(log, uncompiled):
    x, chosen, *rest = layer_inputs(training=False)
    check(with_index_add, (x, torch.ones_like(chosen), *rest), layer_inputs(0, training=False), dynamic=False)
    assert len(log("fused")) == 1 and "it is empty" in log("left")[0]
    compiled = torch.compile(lambda at, ends: both_products(x[at], ends, *rest[1:]), backend=peers.backend())
    with pytest.raises(IndexError):
        compiled(torch.tensor([0, len(x)]), torch.tensor([0, 1, 2, 2]).int())
