"""Quantised weights in unusual views and dtypes, and beside dense ones."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import postlude
from helpers import assert_same, integers, random_bytes
from layers import nibbles, scale_groups


@pytest.mark.parametrize("axis", [0, 1])
def test_a_flip_of_a_view_with_a_negative_stride(axis):
    backwards = (slice(None),) * axis + (slice(None, None, -1),)

    def function(x, packed):
        return x @ (packed[backwards] >> 4).astype(x.dtype).T

    inputs = integers(5, 128).numpy(), random_bytes(64, 128).numpy()[backwards]
    np.testing.assert_array_equal(postlude.jit(function)(*inputs), function(*inputs))


# Each takes fields, and small integers in float64, to small integers by way of values that float32 cannot hold.
IN_FLOAT64 = {
    "scales": (lambda q, wide: q * wide[:, None] * 2.0**-200, lambda small: small * 2.0**200),
    "offsets": (lambda q, wide: q + wide[:, None] - 2.0**40, lambda small: small + 2.0**40),
    "table": (lambda q, wide: wide[q.long()] - 2.0**40, lambda small: small + 2.0**40),
}


@pytest.mark.parametrize("name", IN_FLOAT64)
def test_float64_is_not_narrowed_before_it_is_used(name, target):
    decode, widen = IN_FLOAT64[name]

    def function(x, packed, wide):
        return F.linear(x, decode(nibbles(packed), wide).to(x.dtype))

    x, packed, wide = integers(5, 128, dtype=target.dtype), random_bytes(16, 64), widen(integers(16).double())
    found = target.jit(function)(*target.put(x, packed, wide))
    assert_same(found, function(x.double(), packed, wide).to(x.dtype))


def divided_by_headers(x, blocks):
    divisors = blocks[..., :2].view(torch.float16).to(x.dtype)
    return F.linear(x, ((nibbles(blocks[..., 2:]).to(x.dtype) - 8) / divisors).flatten(1))


def blocks_with_headers(count):
    headers = (2.0 ** torch.randint(-1, 2, (64, count, 1))).half()
    return torch.cat([headers.view(torch.uint8), random_bytes(64, count, 16)], -1)


def test_a_divisor_inside_each_block_where_k_ends_within_a_stage(target):
    x, blocks = integers(5, 160, dtype=target.dtype), blocks_with_headers(5)
    found = target.jit(divided_by_headers)(*target.put(x, blocks))
    assert_same(found, divided_by_headers(x.double(), blocks).to(x.dtype))


@pytest.mark.parametrize("name", ["sm80", "sm90"])
@pytest.mark.parametrize(("count", "is_staged"), [(5, False), (16, True)])
def test_a_gpu_does_not_divide_by_the_zeros_that_fill_a_stage(count, is_staged, name):
    inputs = integers(5, 32 * count, dtype=torch.float16), blocks_with_headers(count)
    source = postlude.jit(divided_by_headers, target=name).explain(*inputs).source
    assert "struct Decoder" in source
    assert ("shared_at<Stored<u8>>(stage" in source) == is_staged


def test_an_adapter_does_not_force_the_weight_to_be_stored(target):
    def function(x, packed, scales, down, up):
        weight = scale_groups(nibbles(packed).to(x.dtype) - 8, scales)
        return F.linear(x, weight) + F.linear(F.linear(x, down), up)

    # With one value in each row of `x`, every intermediate is exact in bfloat16.
    x, scales = torch.eye(512, dtype=target.dtype)[3::128], integers(256, 4, dtype=target.dtype)
    adapter = integers(8, 512, dtype=target.dtype), integers(256, 8, dtype=target.dtype)
    inputs = x, random_bytes(256, 256), scales, *adapter
    fused, placed = target.jit(function), target.put(*inputs)
    assert fused.explain(*placed).workspace_bytes < inputs[1].nbytes
    assert_same(fused(*placed), function(*inputs))


def test_masked_activations_are_not_taken_for_a_weight_on_the_left():
    def function(x, weight, lengths):
        return (torch.where(torch.arange(512) < lengths, x, 0) @ weight).softmax(-1)

    x, weight = torch.empty(4096, 512, dtype=torch.bfloat16), torch.empty(512, 1024, dtype=torch.bfloat16)
    report = postlude.jit(function, target="sm90").explain(x, weight, torch.zeros(4096, 1, dtype=torch.int32))
    assert report.kernels == 2, report


@pytest.mark.parametrize(("rows", "k"), [(3, 352), (1000, 352), (3, 72)])
def test_a_nan_that_no_field_looks_up(rows, k, target):
    def function(x, packed, table):
        return F.linear(x, table[nibbles(packed).long()])

    table = integers(16, dtype=target.dtype)
    table[0] = torch.nan
    inputs = integers(rows, k, dtype=target.dtype), torch.randint(256, (1024, k // 2), dtype=torch.uint8) | 0x11, table
    assert_same(target.jit(function)(*target.put(*inputs)), function(*inputs))


def test_scaled_activations_keep_their_rows_together():
    def function(x, scales, weight):
        return ((x.to(weight.dtype) * scales) @ weight).softmax(-1)

    inputs = torch.ones(300, 128, dtype=torch.int8), torch.ones(300, 1).bfloat16(), torch.ones(128, 192).bfloat16()
    assert postlude.jit(function, target="sm90", strict=True).explain(*inputs).kernels == 2
