"""torch.compile(backend="postlude") on norms, quantised weights, adapters, dropout, caches and losses."""

import uuid

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import peers
from helpers import assert_same, integers
from peers import relative_error
from postlude import formats
from postlude._torch import private
from postlude._torch.inductor import sites

pytestmark = pytest.mark.usefixtures("fresh_dynamo", "on_any_gpu")

PLUMBING = {"view", "permute", "getitem", "call"}


def compiled(function, **options):
    return torch.compile(function, backend=peers.backend(), fullgraph=True, **options)


def operations(graph):
    return {node.target.__name__.split(".")[0] for node in graph.graph.nodes if node.op == "call_function"}


def preview(function, *shapes, training=False):
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=training) for shape in shapes]
    return compiled(function, options={"postlude.target": "sm90"})(*inputs)


def test_an_adapter_shares_its_layers_call_in_both_passes(target, log, uncompiled):
    def lora(x, weight, down, up):
        return F.linear(x, weight) + F.linear(F.linear(x, down), up) * 2

    shapes = (32, 64), (64, 64), (8, 64), (64, 8)
    inputs = [
        (integers(*shape, bound=1) * (torch.rand(shape) < 0.2)).to(target.device, target.dtype) for shape in shapes
    ]
    inputs[0].requires_grad_()
    found, expected = ((y := f(*inputs), *torch.autograd.grad(y, inputs[0], inputs[0])) for f in (compiled(lora), lora))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert [log("fused")[at].count("[") for at in (0, -1)] == [3, 2]
    assert operations(uncompiled[0]) <= PLUMBING


def test_a_quantised_weight_is_decoded_in_the_call(target, log, uncompiled):
    def layer(x, packed, scales):
        return F.linear(x, formats.int4(packed, scales))

    x, scales = integers(4, 128, dtype=target.dtype, bound=1), torch.ones(32, 2, dtype=target.dtype)
    inputs = target.put(x, torch.randint(-(2**31), 2**31, (32, 16), dtype=torch.int32), scales)
    assert_same(compiled(layer)(*inputs), layer(*inputs))
    assert "1 kernel" in log("fused")[0] and "mm" not in operations(*uncompiled)
    assert all(getattr(node.meta.get("val"), "shape", ()) != (32, 128) for node in uncompiled[0].graph.nodes)


def test_a_norm_between_two_products_is_in_their_call(target, log, uncompiled):
    def block(x, first, gain, second):
        return F.silu(F.rms_norm(x + x @ first, gain.shape, gain) @ second)

    inputs = target.put(*(target.normal(*shape) for shape in ((8, 64), (64, 64), (64,), (64, 32))))
    assert relative_error(compiled(block)(*inputs), block(*inputs)) < (1e-5 if target.device == "cpu" else 2e-2)
    assert len(log("fused")) == 1 and operations(*uncompiled) <= PLUMBING


def test_a_router_is_one_call(target, log, uncompiled):
    def router(x, w):
        weights, experts = F.linear(x, w).softmax(-1, dtype=torch.float32).topk(2)
        return weights / weights.sum(-1, keepdim=True), experts

    inputs = target.put(torch.rand(32, 16).argsort().to(target.dtype), torch.eye(16, dtype=target.dtype))
    torch.testing.assert_close(compiled(router)(*inputs), router(*inputs), rtol=1e-3, atol=0)
    assert operations(*uncompiled) <= PLUMBING


@pytest.mark.parametrize(("rows", "is_taken"), [(4, True), (4096, False)])
def test_a_norm_before_a_product_is_taken_if_it_costs_no_kernel(rows, is_taken, log):
    preview(lambda x, gain, w: F.silu(F.rms_norm(x, gain.shape, gain) @ w), (rows, 2048), (2048,), (2048, 2048))
    assert "1 kernel" in log("fused")[0] and ("rsqrt" in log("fused")[0]) == is_taken


@pytest.mark.skipif(not private.early_backward(), reason="this PyTorch compiles a backward graph only when it runs")
def test_a_preview_covers_the_backward_graph_and_runs_eagerly(log):
    def block(x, w):
        q = F.gelu(x @ w) @ w
        return F.scaled_dot_product_attention(*[q.view(4, 512, 16, 64).transpose(1, 2)] * 3, dropout_p=0.1)

    assert preview(block, (2048, 1024), (1024, 1024), training=True).is_meta
    assert log("postlude: backward graph with 4 products") and len(log("fused")) == 3
    x = torch.randn(16, 16).bfloat16()
    assert_same(compiled(lambda x: (x @ x).relu(), options={"postlude.target": "sm90"})(x), (x @ x).relu())


def test_options_reach_the_regions(uncompiled):
    def function(x):
        return (x @ x).relu()

    x = integers(16, 16)
    assert_same(compiled(function, options={"postlude.target": "reference", "postlude.precise": True})(x), function(x))
    (call,) = uncompiled[0].graph.find_nodes(op="call_function", target=torch.ops.postlude.call.default)
    options = sites._site_from_key(call.args[0]).fused._options
    assert (options.target, options.precise) == ("reference", True)
    with pytest.raises(Exception, match="there is no option fast"):
        compiled(function, options={"postlude.fast": True})(x)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_dropout_stores_no_mask(target, is_checkpointed, uncompiled):
    def layer(x, w):
        return F.dropout(x @ w, 0.25)

    x, w = (t.to(target.device, target.dtype) for t in (torch.ones(256, 64), torch.eye(64)))
    function = compiled(lambda *xs: checkpoint(layer, *xs, use_reentrant=False) if is_checkpointed else layer(*xs))
    y, other = (function(x.requires_grad_(), w) for _ in range(2))
    kept = (y != 0).float()
    assert abs(kept.mean() - 0.75) < 0.02 and abs((kept * (other != 0)).mean() - 0.75**2) < 0.02
    assert all(abs((kept * kept.roll(1, dim)).mean() - 0.75**2) < 0.02 for dim in (0, 1))
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0] != 0, y != 0)
    assert operations(uncompiled[0]).isdisjoint({"ge", "gt", "inductor_random"})


def test_a_static_cache_is_written_in_place(target, log):
    def step(x, keys, values, at, key_cache, value_cache):
        value_cache.index_copy_(1, at, (x @ values).view(2, 1, 16))
        key_cache[:, at] = (x @ keys).relu().view(2, 1, 16)
        return (x @ keys.T).relu(), key_cache[0] @ keys

    inputs = target.put(*(integers(*shape, dtype=target.dtype, bound=1) for shape in ((2, 16), (16, 16), (16, 16))))
    found, expected = ([torch.ones(2, 5, 16).to(inputs[0]) for _ in range(2)] for _ in range(2))
    at = torch.tensor([3], device=target.device)
    results, (code,) = run_and_get_code(compiled(step), *inputs, at, *found)
    torch.testing.assert_close((results, found), (step(*inputs, at, *expected), expected), rtol=0, atol=0)
    assert log("fused")[0].count("index_put") == 2
    assert "async_compile.cpp" not in code and "async_compile.triton" not in code  # no kernel copies a cache


def loss_of(hidden, weight, labels):
    """As transformers spells it."""
    logits = F.linear(hidden, weight).float()
    shifted = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(logits.view(-1, len(weight)), shifted.view(-1))


def loss_inputs(target, tokens=256, vocabulary=8192):
    hidden, weight = (target.normal(*shape).div(4).to(target.device) for shape in ((2, tokens, 16), (vocabulary, 16)))
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(vocabulary, (2, tokens)).to(target.device)


def test_a_loss_keeps_no_logits(target, log, uncompiled):
    inputs = loss_inputs(target)
    found, expected = ((y := f(*inputs), *torch.autograd.grad(y, inputs[:2])) for f in (compiled(loss_of), loss_of))
    bound = 1e-5 if target.device == "cpu" else 2e-2
    assert all(relative_error(x.detach(), y.detach()) < bound for x, y in zip(found, expected, strict=True))
    values = [node.meta.get("val") for graph in uncompiled for node in graph.graph.nodes]
    kept = 4 * (inputs[0].numel() + inputs[1].numel())  # the two gradients, unrounded
    assert max(x.nbytes for x in values if torch.is_tensor(x)) <= kept + 512


def test_a_loss_is_taken_as_far_as_its_one_number(target, log, uncompiled):
    def masked_mean(hidden, weight, labels):
        chosen = F.linear(hidden, weight).float().log_softmax(-1).gather(-1, labels[..., None])[..., 0]
        return -(chosen * (labels % 3 > 0)).sum() / (labels % 3 > 0).sum()

    inputs = loss_inputs(target)
    found, expected = (torch.autograd.grad(f(*inputs), inputs[:2]) for f in (compiled(masked_mean), masked_mean))
    bound = 1e-5 if target.device == "cpu" else 2e-2
    assert all(relative_error(x, y) < bound for x, y in zip(found, expected, strict=True))
    assert "sum" in log("fused")[0] and not log("left")


def test_logits_are_kept_where_that_is_faster(log):
    preview(lambda x, w: F.linear(x, w).logsumexp(-1), (512, 64), (8192, 64), training=True)
    assert "the graph's loss is not one number" in log("left")[0]
    preview(lambda x, w: F.linear(x, w).logsumexp(-1).sum(), (512, 512), (16384, 512), training=True)
    assert any("multiplying them again would be slower" in line for line in log("left"))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_head_whose_logits_are_returned_runs_after_the_graph(target, dynamic, log, uncompiled):
    def model(hidden, weight, labels):
        states = hidden.tanh()
        logits = F.linear(states, weight)
        loss = F.cross_entropy(logits.float().view(-1, logits.shape[-1]), labels.view(-1))
        return loss + states.float().square().mean(), logits.view(logits.shape[0], -1), None, states

    ours, bound = compiled(model, dynamic=dynamic), 1e-5 if target.device == "cpu" else 2e-2
    for tokens in (128, 136)[: 1 + dynamic]:
        inputs = loss_inputs(target, tokens, vocabulary=16385)
        for total in (lambda y: y[0], lambda y: y[0] + y[1].float().square().mean()):
            found, expected = (
                (*(y := f(*inputs))[:2], *torch.autograd.grad(total(y), inputs[:2])) for f in (ours, model)
            )
            assert all(relative_error(x.detach(), y.detach()) < bound for x, y in zip(found, expected, strict=True))
    assert len(uncompiled) == 2 and not {"mm", "forward", "backward"} & set().union(*map(operations, uncompiled))


def test_a_cached_graph_needs_nothing_from_the_process_that_compiled_it(target, monkeypatch):
    def model(x, weight, labels, inner):
        return F.cross_entropy(F.linear(x + x @ inner, weight).flatten(0, 1), labels.flatten())

    def step(**options):
        torch.compiler.reset()
        for cache in (sites.fused_of, sites.graph_call_of, sites._site_from_key):
            cache.cache_clear()
        counters.clear()
        with torch.compiler.config.patch(cache_key_tag=tag):
            loss = compiled(model, options=options)(*inputs)
            return loss, *torch.autograd.grad(loss, inputs[:2])

    tag, inputs = uuid.uuid4().hex, (*loss_inputs(target), target.normal(16, 16).to(target.device))
    expected = step()
    assert counters["aot_autograd"]["autograd_cache_saved"] == 1
    monkeypatch.setattr("postlude._torch.inductor.fuse_products", None)
    torch.testing.assert_close(step(), expected, rtol=0, atol=0)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
    with pytest.raises(Exception, match="'NoneType' object is not callable"):  # other options need another graph
        step(**{"postlude.precise": True})
