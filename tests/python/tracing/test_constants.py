"""Arrays that a function makes from Python numbers, as decoders do for their orders, shifts and tables."""

import numpy as np
import pytest
import torch

import postlude
from helpers import assert_same, integers

ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
TABLE = [0.0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def by_tensor(w):
    return w[:, torch.tensor(ORDER, device=w.device)]


def by_list(w):
    return w[..., [0, 4, -1, 5]]


def by_shifts(w):
    return (w[:, :1] >> 4 * w.new_tensor(ORDER)) & 15


def by_matrix(w):
    return (w.unflatten(1, (2, 4)) * torch.tensor([[1, -2, 3, 0], [0, 127, -128, 5]], dtype=torch.int8).to(w)).flatten(
        1
    )


def by_table(w):
    return torch.tensor(TABLE, device=w.device)[w & 15]


@pytest.mark.parametrize("decode", [by_tensor, by_list, by_shifts, by_matrix, by_table])
def test_a_weight_is_decoded_by_constants(target, decode):
    def layer(x, w):
        return x @ decode(w).float()

    x, w = integers(5, 16), integers(16, 8, dtype=torch.int32, bound=1000)
    fused = target.jit(layer)
    assert_same(fused(*target.put(x, w)), layer(x, w))
    # The compiler sees the values of a few integers. Floats are an argument that the caller does not pass.
    assert set(fused.explain(*target.put(x, w)).loads) - {"x", "w"} == ({"constant 1"} if decode is by_table else set())


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32, np.int64, np.uint64])
def test_the_extremes_of_an_integer_dtype_in_numpy(dtype):
    def function(x):
        return x ^ np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype)

    x = np.arange(6, dtype=dtype).reshape(2, 3)
    np.testing.assert_array_equal(postlude.jit(function)(x), function(x), strict=True)


def test_a_constant_index_out_of_bounds_is_reported():
    with pytest.raises(IndexError, match="8"):
        postlude.jit(lambda x: x[:, [0, 8]])(torch.ones(2, 8))
