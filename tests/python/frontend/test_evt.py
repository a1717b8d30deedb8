"""`trace`, on functions in the style of CUTLASS's Python EVT."""

# ruff: noqa: RET504, F841 - EVT names every result, and the functions here are written as its users write them

import dataclasses
import enum
import inspect
import pickle

import numpy as np
import pytest
import torch

import postlude
from helpers import assert_same, integers
from postlude.ops import (
    exp,
    gelu,
    hardswish,
    identity,
    leaky_relu,
    max,
    maximum,
    minimum,
    multiply_add,
    permute,
    relu,
    reshape,
    sigmoid,
    silu,
    sum,
    tanh,
)

DataType = enum.Enum("DataType", "f16 bf16 f32 s8 s32 s4")


@dataclasses.dataclass
class Tensor:
    element: object
    shape: tuple


L, M, N, K = 3, 40, 24, 16


def f32(*shape):
    return Tensor(DataType.f32, shape)


def on_reference(function, examples, *inputs, **keywords):
    return postlude.trace(function, examples).with_options(target="reference")(*inputs, **keywords)


def mixed(accum, scale, C, beta, per_row, per_column):
    F = multiply_add(accum, scale, beta * C)
    F_peak = max(F, dim=[0, 1])
    G = relu(F - 2) + per_row + per_column
    G_total = sum(G, dim=[2])
    D = G + F
    return D, F, F_peak, G_total


def test_results_take_their_examples_shapes_and_dtypes(target):
    a, b = target.operands(M, N, K, batch=(L,), exact=True)
    arguments = {
        "scale": 0.5,
        "C": integers(L, M, N).half(),
        "beta": 2.0,
        "per_row": integers(M, 1),
        "per_column": integers(N),
    }
    results = {
        "D": Tensor(DataType.f16, (L, M, N)),
        "F": np.empty((L, M, N)),
        "F_peak": f32(N),
        "G_total": f32(L, M, 1),
    }
    fused = postlude.trace(mixed, {"accum": f32(L, M, N), **arguments, **results}).with_options(target=target.name)
    found = fused(*target.put(a, b), **dict(zip(arguments, target.put(*arguments.values()), strict=True)))
    D, F, F_peak, G_total = mixed(a.float() @ b.float(), **arguments)
    for ours, theirs in zip(found, (D.half(), F.double(), F_peak, G_total[..., None]), strict=True):
        assert_same(ours, theirs)


class Layer:
    @staticmethod
    def activations(accum, C):
        """A docstring, with a line
that is not indented."""  # fmt: skip
        # A comment.
        D = gelu(accum) + silu(accum) + sigmoid(accum) + tanh(accum) + hardswish(accum) + leaky_relu(accum, 0.1)
        E = exp(minimum(maximum(accum, 0.0), 2)) / identity(C)
        return D, E


def layouts(accum, C):
    turned = permute(accum, indices=(0, 2, 1))
    D = turned + reshape(C, new_shape=(3, 24, 40))
    E = reshape(accum, new_shape=[3, 2, 20, 24])
    return D, E


def used_again(accum, C):
    D = accum
    E = relu(D) * C + D
    return D, E


def reassigned(accum, C):
    unused = accum * C
    accum = -accum
    C = C - accum.amax(dim=[2], keepdim=True)
    return accum, C


@pytest.mark.parametrize("function", [Layer.activations, layouts, used_again, reassigned])
@pytest.mark.parametrize("as_text", [False, True])
def test_a_function_runs_as_it_does_plainly(function, as_text):
    a, b, C = integers(L, M, K) / 8, integers(K, N), torch.rand(L, M, N) + 1
    expected = function(a @ b, C)
    examples = {"accum": a @ b, "C": C, "D": expected[0], "E": expected[1]}
    found = on_reference(inspect.getsource(function) if as_text else function, examples, a, b, C=C)
    torch.testing.assert_close(found, expected)


def test_a_nested_function_reads_the_numbers_and_names_around_it():
    import postlude.ops as library

    shape, shift, activation = (2, 20, N), -np.inf, relu

    def nested(bias, accum):
        return library.maximum(activation(reshape(accum + bias, new_shape=shape)), shift) * K

    a, b, bias = integers(M, K), integers(K, N), integers(N)
    fused = postlude.trace(nested, {"accum": f32(M, N), "bias": bias}).with_options(target="reference")
    assert_same(pickle.loads(pickle.dumps(fused))(a, b, bias), nested(bias, a @ b))


@pytest.mark.parametrize(
    ("shape", "dim", "declared", "reduced"),
    [
        ((2, 4, 4), [0, 1], (4,), (0, 1)),
        ((2, 4, 4), [0, 2], (4, 1), (0, 2)),
        ((2, 4, 4), [1], (2, 1, 4), (1,)),
        ((2, 4, 4), [1, 2], (2, 1, 1), (1, 2)),
        ((2, 4, 4), [0, 1, 2], (1,), (0, 1, 2)),
        # With no batch, dim may count one or not.
        ((4, 4), [0, 1], (4,), (0,)),
        ((4, 4), [0], (4,), (0,)),
        ((4, 4), [0, 2], (4, 1), (1,)),
        ((4, 4), [1], (4, 1), (1,)),
        ((4, 4), [1], (4,), (0,)),
        # CUTLASS goes by the declared shape alone.
        ((2, 4, 5), [1], (5,), (0, 1)),
        # It has no such results.
        ((2, 4, 4), [0, 2], (4,), (0, 2)),
        ((2, 4, 5), [2], (2, 4), (2,)),
        ((4, 5), [1], (4,), (1,)),
    ],
)
def test_a_returned_reduction_has_its_declared_shape(shape, dim, declared, reduced):
    a, b = integers(*shape[:-1], K), integers(K, shape[-1])
    text = f"def f(accum):\n  total = sum(accum, dim={dim})\n  return total"
    found = on_reference(text, {"accum": f32(*shape), "total": f32(*declared)}, a, b)
    assert_same(found, (a @ b).sum(reduced).reshape(declared))


def test_a_permutation_may_count_a_batch_that_the_product_lacks():
    a, b = integers(M, K), integers(K, N)
    text = "def f(accum):\n  D = permute(accum, indices=(0, 2, 1))\n  return D"
    assert_same(on_reference(text, {"accum": f32(M, N), "D": f32(N, M)}, a, b), (a @ b).T)


def test_integers_are_computed_as_floats_and_rounded_when_stored():
    def scaled(accum, C):
        D = accum * 0.35 + (C + C) / 100
        return D

    a, b, C = torch.tensor([[1], [5]]).char(), torch.tensor([[1, 100]]).char(), torch.full((2,), 100).char()
    examples = {"accum": Tensor(DataType.s32, (2, 2)), "C": C, "D": Tensor(DataType.s8, (2, 2))}
    assert_same(on_reference(scaled, examples, a, b, C), torch.tensor([[2, 37], [4, 127]], dtype=torch.int8))


def test_a_float_stands_for_any_number_and_for_a_scalar_result():
    def scaled(accum, alpha):
        total = sum(accum * (1 / alpha), dim=[0, 1, 2])
        return total

    a, b = integers(M, K), integers(K, N)
    found = on_reference(scaled, {"accum": f32(M, N), "alpha": 0.0, "total": 0.0}, a, b, 0.5)
    assert_same(found, 2 * (a @ b).sum()[None])


def test_a_missing_tensor_stands_for_any_shape():
    a, b, tile = integers(M, K), integers(K, N), f32(M, N)
    D, E = on_reference(used_again, dict.fromkeys(["accum", "C", "D", "E"], tile), a, b, postlude.missing("float32"))
    assert_same(E, D)


def test_an_error_has_the_functions_own_file_and_line():
    def branching(accum):
        D = accum if accum else 0
        return D

    with pytest.raises(postlude.UnsupportedError) as caught:
        postlude.trace(branching, {"accum": f32(M, N)})
    assert str(caught.value).startswith(f"{__file__}:{branching.__code__.co_firstlineno + 1}: text has no branch")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"C": None}, "no example for C"),
        ({"accum": 1.0}, "needs an example for accum"),
        ({"C": "big"}, "the example for 'C' is a str"),
        ({"C": Tensor(DataType.s4, (M, N))}, "the example for C: dtype s4 is not supported"),
        ({"C": f32(N, M)}, "do not broadcast"),
        ({"D": f32(N, M)}, r"D has shape \(40, 24\), but its example has \(24, 40\)"),
        ({"D": None, "d": f32(M, N)}, "no example for the result D, and nothing is named d"),
    ],
)
def test_bad_examples_are_refused_at_once(changes, message):
    examples = dict.fromkeys(["accum", "C", "D", "E"], f32(M, N)) | changes
    with pytest.raises(postlude.ArgumentError, match=message):
        postlude.trace(used_again, {name: example for name, example in examples.items() if example is not None})


def test_other_shapes_and_sourceless_functions_are_refused():
    examples = dict.fromkeys(["accum", "C", "D", "E"], f32(M, N))
    with pytest.raises(postlude.ArgumentError, match=r"accum has shape \(2, 24\), but was traced with \(40, 24\)"):
        on_reference(used_again, examples, torch.ones(2, K), torch.ones(K, N), torch.ones(2, N))
    with pytest.raises(postlude.ArgumentError, match="trace takes a def"):
        postlude.trace(lambda accum: accum, examples)
    exec("def unsaved(accum): return accum", names := {})
    with pytest.raises(postlude.UnsupportedError, match="pass it as a string"):
        postlude.trace(names["unsaved"], examples)
