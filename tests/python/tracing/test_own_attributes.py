"""Attributes and methods that a user has added to an array, by setting them or by deriving a class."""

import numpy as np
import pytest
import torch
from torch import nn

import postlude

A = torch.ones(2, 2)


def tagged(array, **attributes):
    vars(array).update(attributes)
    return array


class Carrier(np.ndarray):
    pass


@pytest.mark.parametrize("make", [lambda: torch.ones(2), lambda: np.ones(2, np.float32).view(Carrier)])
def test_a_branch_on_an_attribute_follows_it(make):
    def function(accum, biases):
        return accum + biases["first"] * getattr(biases["first"], "gain", 1) - 9 * hasattr(biases["first"], "shifted")

    fused, a = postlude.fuse(function), A if torch.is_tensor(make()) else A.numpy()
    for attributes in ({}, {"gain": 3}, {"gain": 5, "shifted": None}, {}):
        biases = {"first": tagged(make(), **attributes)}
        assert fused(a, a, biases).tolist() == function(a @ a, biases).tolist()


def test_a_parameter_is_known_as_one():
    fused = postlude.fuse(lambda accum, x: accum + isinstance(x, nn.Parameter))
    for x, expected in ((torch.ones(2), 2), (nn.Parameter(torch.ones(2), False), 3), (torch.ones(2), 2)):
        assert fused(A, A, x)[0, 0] == expected


def test_what_cannot_be_watched_is_refused(fresh_dynamo):
    fused = postlude.fuse(lambda accum, x: accum * x.gain)
    with pytest.raises(postlude.UnsupportedError, match=r"x\.gain is a Tensor"):
        fused(A, A, tagged(torch.ones(2), gain=torch.ones(2)))
    with pytest.raises(Exception, match=r"torch\.compile does not show x\.gain"):
        torch.compile(lambda x: fused(A, A, x), backend="aot_eager")(tagged(torch.ones(2), gain=2))
    with pytest.raises(postlude.UnsupportedError, match=r"sets x\.seen"):
        postlude.fuse(lambda accum, x: setattr(x, "seen", True) or accum)(A, A, torch.ones(2))


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result.mul_(2) if function is torch.Tensor.add else result


class Reversed(torch.Tensor):
    def __radd__(self, other):
        return other - self


class Clipping(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return ufunc(*map(np.asarray, inputs)).clip(0, 1)


class Loaded(nn.Parameter):
    def __repr__(self):
        return "loaded"

    def load(self, x):
        self.data.copy_(x)


def test_a_subclass_is_refused_only_if_it_changes_operations():
    fused = postlude.fuse(lambda accum, x: accum + x)
    for kind, name in ((Doubling, "__torch_function__"), (Reversed, "__radd__")):
        for inputs in ((A, A, A.as_subclass(kind)), (A.as_subclass(kind), A, A)):
            with pytest.raises(postlude.ArgumentError, match=f"has its own {name}"):
                fused(*inputs)
    with pytest.raises(postlude.ArgumentError, match="rules of its own"):
        fused(A.numpy(), A.numpy(), A.numpy().view(Clipping))
    assert fused(A, A, Loaded(A.clone())).tolist() == [[3, 3]] * 2


@pytest.mark.parametrize("a", [A, A.numpy()])
def test_two_arguments_that_are_one_array_are_known_to_be(a):
    def function(accum, query, key):
        return accum + query if query is key else accum + query + key

    fused, x, y = postlude.fuse(function), a + 1, a + 1
    for pair in ((x, y), (x, x), (y, x), (y, y)):
        assert fused(a, a, *pair).tolist() == function(a @ a, *pair).tolist()
    with pytest.raises(postlude.UnsupportedError, match="an array that it captured"):
        postlude.fuse(lambda accum, query: accum * (query is x))(a, a, x)
