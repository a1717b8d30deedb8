"""The back ends' copy intrinsics."""

import pytest
import torch

import postlude
from helpers import assert_same, integers

# Each intrinsic, and those that must be off for it to be chosen.
INTRINSICS = {
    "cpu": {"pack.in_place": [], "pack.transpose": [], "pack.rows": ["pack.in_place"]},
    "sm90": {
        "tma.load": [],
        "tma.store": [],
        "pairs": [],
        "staged.vectors": ["tma.store"],
        "staged.elements": ["tma.store", "staged.vectors"],
    },
    "sm80": {"cp.async": [], "pairs": [], "staged.vectors": [], "staged.elements": ["staged.vectors"]},
}


def function(accum, bias, residual):
    return accum + bias + residual


def test_switching_an_intrinsic_off_changes_the_source_and_no_value(target):
    a, b = target.operands(150, 200, 104, exact=True)
    inputs = target.put(a, b, integers(200, dtype=target.dtype), integers(150, 200, dtype=target.dtype))
    for intrinsic, others in INTRINSICS[target.name].items():
        on, off = (
            target.fuse(function)._with_switches(disabled_intrinsics=names) for names in (others, [*others, intrinsic])
        )
        assert intrinsic in [copy.intrinsic for copy in on.explain(*inputs).copies]
        assert intrinsic not in [copy.intrinsic for copy in off.explain(*inputs).copies]
        assert on.explain(*inputs).source != off.explain(*inputs).source
        for fused in (on, off):
            assert_same(fused(*inputs), function(inputs[0] @ inputs[1], *inputs[2:]))


@pytest.mark.parametrize("name", ["sm90", "sm80"])
def test_a_bulk_copy_declines_a_stride_or_a_tail(name):
    def intrinsic(out):
        operands = torch.ones(64, 64).bfloat16(), torch.ones(64, 8).bfloat16()[:, : out.shape[1]]
        return postlude.fuse(lambda accum: accum, target=name).explain(*operands, out=out).copies[-1].intrinsic

    wide = torch.empty(64, 16)
    assert intrinsic(wide[:, :8]) == {"sm90": "tma.store", "sm80": "staged.vectors"}[name]
    assert intrinsic(wide[:, ::2]) == intrinsic(wide[:, :5]) == "staged.elements"
