"""Mixtures of experts, on weights as they are stored. Small integers make every sum exact."""

import itertools

import pytest
import torch

import postlude
from helpers import assert_same, random_bytes
from layers import scale_groups
from lowering.test_gathered_rows import ROWS, check, indices, small, stored, widened
from lowering.test_k_groups import BF16, E4M3, F16, F32, I8, ends_of

G, N, K = 6, 80, 200
ROUTINGS = {"few rows": (1, 0, 5, 0, 0, 10), "many rows": (150, 0, 1, 64, 300, 39)}


def grouped(a, b, ends):
    """In float64 it is the plain definition, with the ends clamped."""
    if a.dtype != torch.float64:
        return torch._grouped_mm(a, b, offs=ends)
    result = a.new_zeros(len(a), b.shape[-1])
    for group, (i, j) in enumerate(itertools.pairwise([0, *ends.clamp(0, len(a)).cummax(0).values.tolist()])):
        result[i:j] = a[i:j] @ b[group]
    return result


def gated(gate, up):
    return gate.clamp(0, 2) * up.clamp(-9, 9)


def interleaved(y):
    return gated(y[..., ::2], y[..., 1::2])


def routed(x, at, ends, weights):
    return grouped(x[at], weights.mT, ends)


# The shapes of the weights, and the layer of the rows, the ends and those.
LAYOUTS = {
    "GNK halves": ([(G, 2 * N, K)], lambda a, ends, w: gated(*grouped(a, w.mT, ends).chunk(2, -1))),
    "GKN halves": ([(G, K, 2 * N)], lambda a, ends, w: gated(*grouped(a, w, ends).chunk(2, -1))),
    "GNK interleaved": ([(G, 2 * N, K)], lambda a, ends, w: interleaved(grouped(a, w.mT, ends))),
    "GKN interleaved": ([(G, K, 2 * N)], lambda a, ends, w: interleaved(grouped(a, w, ends))),
    "GKN sliced first": (
        [(G, K, 2 * N)],
        lambda a, ends, w: gated(grouped(a, w[..., 1::2], ends), grouped(a, w[..., ::2], ends)),
    ),
    "GNK apart": ([(G, N, K)] * 2, lambda a, ends, w, v: gated(grouped(a, w.mT, ends), grouped(a, v.mT, ends))),
}


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_are_read_as_they_are_stored(target, layout, routing):
    shapes, layer = LAYOUTS[layout]

    def function(x, at, ends, *weights):
        return layer(x[at], ends, *weights)

    ends, weights = ends_of(*ROUTINGS[routing]), [small(*shape, dtype=target.dtype) for shape in shapes]
    inputs = small(ROWS, K, dtype=target.dtype), indices(int(ends[-1])), ends, *weights
    check(target, function, *inputs)
    report = target.jit(function).explain(*target.put(*inputs))
    assert target.name == "sm80" or (report.kernels == 1 and report.workspace_bytes < weights[0].nbytes / G)
    assert not any(copy.intrinsic.endswith(".elements") for copy in report.copies if target.name == "cpu")


@pytest.mark.parametrize("routing", ROUTINGS)
def test_a_bias_for_each_expert(target, routing):
    def by_index(x, at, ends, weights, bias, experts):
        return interleaved(grouped(x[at], weights, ends) + bias[experts])

    sizes = torch.tensor(ROUTINGS[routing])
    weights, bias = small(G, K, 2 * N, dtype=target.dtype), small(G, 2 * N, dtype=target.dtype)
    inputs = small(ROWS, K, dtype=target.dtype), indices(int(sizes.sum())), ends_of(*sizes), weights, bias
    inputs += (torch.arange(G).repeat_interleave(sizes),)
    check(target, by_index, *inputs)
    assert target.name == "sm80" or target.jit(by_index).explain(*target.put(*inputs)).kernels == 1

    x, at, ends, weights, bias, _ = target.put(*inputs)
    by_group = target.fuse(lambda y, bias: interleaved(y + bias))
    found = by_group(x[at], postlude.grouped(weights, ends), postlude.per_group(bias))
    assert_same(found, by_index(*widened(inputs)).to(found.dtype))


@pytest.mark.parametrize("dtype", [F32, F16, BF16, I8, E4M3], ids=str)
def test_each_dtype(target, dtype):
    ends = ends_of(*ROUTINGS["many rows"])
    check(target, routed, small(ROWS, 208, dtype=dtype), indices(int(ends[-1])), ends, small(G, N, 208, dtype=dtype))


def nibbles(codes):
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


# The shapes of the codes and the scales, and the (G, K, N) weights that they stand for.
QUANTISED = {
    "int4 along K": ((G, 128, 128), (G, 128, 8), lambda c, s: scale_groups(nibbles(c).to(s.dtype) - 8, s).mT),
    "int4 along N": ((G, 256, 64), (G, 128, 2), lambda c, s: scale_groups((nibbles(c).to(s.dtype) - 8).mT, s).mT),
}


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("name", QUANTISED)
def test_quantised_experts(target, name, routing):
    codes, scales, weights = QUANTISED[name]

    def function(x, at, ends, codes, scales):
        return interleaved(grouped(x[at], weights(codes, scales), ends))

    ends = ends_of(*ROUTINGS[routing])
    inputs = small(ROWS, 256, dtype=target.dtype), indices(int(ends[-1])), ends
    inputs += random_bytes(*codes), small(*scales, dtype=target.dtype)
    check(target, function, *inputs)
    assert target.jit(function).explain(*target.put(*inputs)).workspace_bytes < G * 128 * 256
    assert target.name != "cpu" or not stored(target, function, *inputs)


@pytest.mark.parametrize("layout", ["GNK", "GKN"])
def test_any_routing(any_target, layout):
    fused, x = any_target.jit(routed), small(ROWS, 72, dtype=any_target.dtype)
    lonely = torch.zeros(300).index_fill(0, torch.tensor([5, 299]), 200).cumsum(0).tolist()
    for rows, ends in (
        (400, [400] * 4),
        (400, [0, 0, 0, 400]),
        (400, [0] * 4),
        (400, [90, 20, -7, 130]),
        (400, [30, 2**31 - 1, 50, 401]),
        (400, lonely),
        (9, [4, 2, 11, 9]),
        (1, [0, 0, 1, 1]),
        (0, [0] * 4),
    ):
        weights = small(len(ends), 40, 72, dtype=any_target.dtype)
        weights = weights if layout == "GNK" else weights.mT.contiguous().mT
        check(any_target, routed, x, indices(rows), torch.tensor(ends).int(), weights, fused=fused)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_an_expert_with_no_rows_is_not_multiplied(any_target, routing):
    ends, weights = ends_of(*ROUTINGS[routing]), small(G, N, K, dtype=any_target.dtype)
    weights[1] = torch.nan
    check(any_target, routed, small(ROWS, K, dtype=any_target.dtype), indices(int(ends[-1]) + 3), ends, weights)


def test_a_whole_layer_is_three_kernels(target):
    def layer(x, order, inverse, ends, shares, gate_up, down):
        hidden = gated(*grouped(x[order // shares.shape[1]], gate_up.mT, ends).chunk(2, -1)).clamp(-1, 1)
        return (grouped(hidden, down.mT, ends)[inverse].unflatten(0, shares.shape) * shares[..., None]).sum(1)

    fused, weights = target.jit(layer), (small(G, 2 * N, K, dtype=target.dtype), small(G, K, N, dtype=target.dtype))
    for tokens in (200, 5, 0):
        experts, order = torch.randint(G, (2 * tokens,)).sort(stable=True)
        routing = order, order.argsort(), experts.bincount(minlength=G).cumsum(0).int()
        inputs = small(tokens, K, dtype=target.dtype), *routing, small(tokens, 2, dtype=target.dtype), *weights
        check(target, layer, *inputs, fused=fused)
        assert target.name == "sm80" or fused.explain(*target.put(*inputs)).kernels <= 3


@pytest.mark.parametrize("shape", [(8, 4), (0, 8, 4)], ids=["one matrix", "no groups"])
@pytest.mark.parametrize("framework", [torch.asarray, torch.Tensor.numpy], ids=["torch", "numpy"])
@pytest.mark.parametrize("is_fused", [False, True], ids=["plain", "jit"])
def test_grouped_needs_a_stack_of_matrices(shape, framework, is_fused):
    def function(a, b, ends):
        return a @ postlude.grouped(b, ends)

    inputs = torch.ones(4, 8), torch.ones(shape), torch.ones(shape[0], dtype=torch.int32)
    with pytest.raises(postlude.ArgumentError, match=r"b as \(G, K, N\), with at least one group"):
        (postlude.jit(function) if is_fused else function)(*map(framework, inputs))
