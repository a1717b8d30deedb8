"""Each kind of kernel that decodes B, or scales fp8's sums, is exact at ragged edges."""

import collections
import re

import pytest
import torch
import torch.nn.functional as F

from helpers import assert_same, integers, random_bytes
from layers import awq_residual, nibbles, scale_groups
from lowering.test_decoding import block_scaled, powers_of_two, widened

SHARES = 4


def each_kind(fused, inputs, share, pattern):
    """Schedules whose names differ only where `pattern` matches are of one kind, and one stands for them."""
    kinds = collections.defaultdict(list)
    for name in max((launch.schedules for launch in fused._request(*inputs).launches()), key=len):
        kinds[re.sub(pattern, "", name)].append(name)
    assert len(kinds) >= SHARES
    for index, names in list(enumerate(kinds.values()))[share::SHARES]:
        variant = fused._with_switches(schedule=(name := names[7 * index % len(names)]))
        assert name in str(variant.explain(*inputs))
        yield variant


def gated(x, packed, scales, other):
    gate, up = F.linear(x, scale_groups(nibbles(packed).to(x.dtype) - 8, scales)).chunk(2, -1)
    return gate - up + other


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("rows", [7, 150])
@pytest.mark.parametrize("function", [gated, awq_residual])
def test_each_decoding_schedule(function, rows, share, gpu):
    n, k, dtype = 288, 1152, torch.bfloat16
    if function is gated:
        weight = random_bytes(2 * n, k // 2), powers_of_two(2 * n, k // 32, dtype=dtype)
    else:
        packed, zeros = (random_bytes(lines, n // 2).view(torch.int32) for lines in (k, k // 128))
        weight = packed, zeros, powers_of_two(k // 128, n, dtype=dtype)
    inputs = integers(rows, k, dtype=dtype), *weight, integers(rows, n, dtype=dtype)
    expected = function(*widened(inputs)).to(dtype)
    inputs = gpu.put(*inputs)
    for variant in each_kind(gpu.jit(function), inputs, share, r"^\d+|k\d+|b\d|(?<=split)\d|(?<=spread)\d+"):
        assert_same(variant(*inputs), expected)


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("block_rows", [128, 1])
def test_each_schedule_that_scales_blocks(block_rows, share, hopper):
    m, n, k = 300, 520, 1424
    x, weight = integers(m, k, dtype=torch.float8_e4m3fn), integers(n, k, dtype=torch.float8_e5m2)
    scales = [powers_of_two(lines, 12, dtype=torch.float32) for lines in (m, -(-n // block_rows))]
    inputs = x, scales[0], weight, scales[1]

    def function(*inputs):
        return block_scaled(*inputs, block=(block_rows, 128))

    expected = function(*widened(inputs)).bfloat16()
    inputs = hopper.put(*inputs)
    pattern = r"x(?!256|128)\d+(?=[a-z])|-\dx\d|(?<=split)\d|(?<=spread)\d+|/\d+"
    for variant in each_kind(hopper.jit(function), inputs, share, pattern):
        assert_same(variant(*inputs), expected)
