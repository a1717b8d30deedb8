"""`postlude.ops` means what the language does: on each framework's real arrays, and inside `fuse`."""

import inspect
import math
import pathlib
import re

import numpy as np
import pytest
import torch

import postlude
from helpers import integers
from peers import as_tuple
from postlude import _core, ops

LANGUAGE = _core.language_functions()
FRAMEWORKS = {"torch": lambda x: x, "numpy": torch.Tensor.numpy}


def pointwise_calls(name):
    if name.startswith("bitwise"):
        return [f"{name}(index, index + 1), {name}(index, 1), {name}(3, index)"]
    if name == "where":
        return ["where(accum > 0, accum, 0.5), where(index > 1, 2, index)"]
    if len(LANGUAGE[name]) == 2 and name != "gelu":
        return [f"{name}(accum, accum[0] + 0.125), {name}(accum, 1.5), {name}(2, accum + 0.125)"]
    return [f"{name}(accum), {name}(accum / 4)"]


CALLS = [
    *(call for name in _core.operation_names() for call in pointwise_calls(name)),
    *(
        f"{name}(accum), {name}(accum, dim=1), {name}(accum, dim=[-1, 0], keepdim=True)"
        for name in ("sum", "prod", "mean", "var", "amax", "amin", "max", "min", "argmax", "argmin", "logsumexp")
    ),
    "any(accum > 1, dim=[0, 1]), all(accum > -2, 2, True), var(accum, 0, correction=0)",
    "trunc_divide(index - 3, 2), round(index), sign(index - 1), relu(index - 1), bitwise_not(index)",
    "identity(accum), square(accum), multiply_add(accum, 2, accum), hardswish(accum), gelu(accum, approximate='tanh')",
    "leaky_relu(accum), leaky_relu(accum, 0.5), clamp(accum, -1, 1.5), clamp(accum, max=0), to(accum, 'float16')",
    "softmax(accum, -1), log_softmax(accum, dim=1), accum * sqrt(2.0) + erf(0.5)",
    "reshape(accum, new_shape=(6, -1)), permute(accum, indices=(2, 0, 1)), transpose(accum, 0, -1)",
    "expand(unsqueeze(accum, 1), (3, -1, 2, -1, 4)), cat([accum, -accum], 1), stack((accum, -accum), dim=-1)",
    "split(accum, 3, -1) + split(accum, [1, 2], dim=1) + chunk(accum, 2, 1)",
    "matmul(accum, accum[0].T), linear(accum, accum[1], accum[0, :, 0]), repeat_interleave(accum, 2, -2)",
    "pad(accum, (1, -2)), pad(accum, (0, 1, 2, 0), value=3)",
    "grouped_matmul(accum[0], transpose(accum, 1, 2), to(index[2:], 'int32'))",
    "gather(accum, 2, reshape(index, (2, 1, 2))), index_select(accum, -1, reshape(index, (2, 2)))",
    "topk(accum + to(index, 'float32') / 64, 3) + topk(accum + to(index, 'float32') / 64, 2, dim=2, largest=False)",
    "index_copy(accum, -1, index[:2], -accum[..., 1:3]),",
]


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("call", CALLS)
def test_real_and_traced_arrays_agree_with_the_language(call, framework):
    inputs = integers(2, 3, 2) / 2, integers(2, 4, bound=2) / 2, torch.tensor([3, 0, 1, 2])
    expected = postlude.fuse(f"def f(accum, index): return {call}", target="reference")(*inputs)
    function = eval(f"lambda accum, index: ({call})", {name: getattr(ops, name) for name in ops.__all__})
    a, b, index = map(FRAMEWORKS[framework], inputs)
    with np.errstate(all="ignore"):
        real = function(a @ b, index)
    for found in (real, postlude.fuse(function, target="reference")(a, b, index)):
        tensors = [torch.tensor(x) if framework == "numpy" else x for x in as_tuple(found)]
        torch.testing.assert_close(tensors, as_tuple(expected), equal_nan=True)


def test_it_has_the_languages_names_and_parameters():
    only_in_text = {"arange", "bfloat16", "double", "float", "half", "view"}
    only_in_text |= {name for name, parameters in LANGUAGE.items() if "seed" in parameters}
    assert set(ops.__all__) == LANGUAGE.keys() - only_in_text
    for name in ops.__all__:
        assert list(inspect.signature(getattr(ops, name)).parameters) == LANGUAGE[name]


def test_numpys_topk_ranks_nan_first_and_ties_by_index():
    x = np.array([1.0, 2.0, np.nan, 2.0, 1.0])
    assert ops.topk(x, 4)[1].tolist() == [2, 1, 3, 0]
    assert ops.topk(x, 4, largest=False)[1].tolist() == [0, 4, 1, 3]
    with pytest.raises(postlude.ArgumentError, match="6 of 5"):
        ops.topk(x, 6)


def test_numbers_give_numbers():
    assert [(type(x), x) for x in (ops.erf(0.5), ops.maximum(1, 2))] == [(float, math.erf(0.5)), (int, 2)]


def test_a_run_time_number_stays_one(target):
    fused = target.fuse(lambda accum, floor: ops.maximum(accum, floor))
    a, b = target.put(*target.operands(exact=True))
    assert fused.explain(a, b, 1.0).key == fused.explain(a, b, 2.0).key
    assert fused(a, b, 2.0).min() == 2


def test_the_manual_lists_every_function():
    manual = (pathlib.Path(__file__).parents[3] / "docs" / "language.md").read_text()
    assert LANGUAGE.keys() - set(_core.operation_names()) <= set(re.findall(r"`(\w+)[`(]", manual))


def test_cupy_arrays_stay_on_their_gpu(gpu):
    cupy = pytest.importorskip("cupy")

    def layer(accum):
        return ops.max(ops.gelu(accum) + ops.relu(accum), dim=[1])

    a, b = (x.numpy() for x in gpu.operands(8, 16, 8, dtype=torch.float32))
    for found in (layer(cupy.asarray(a @ b)), gpu.fuse(layer)(cupy.asarray(a), cupy.asarray(b))):
        np.testing.assert_allclose(found.get(), layer(a @ b), rtol=1e-5)
