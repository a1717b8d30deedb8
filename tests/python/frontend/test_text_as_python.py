"""Text that Python would read in another way than it first seems: assignments in place, imports and decorators."""

import itertools
import math
import textwrap

import pytest
import torch
import torch.nn.functional as F

import postlude
from helpers import assert_same, integers
from peers import as_tuple


def text_of(body):
    return "def f(accum, bias, k):\n" + textwrap.indent(body.replace("; ", "\n"), "    ")


def fused_and_plain(text, dtype=torch.float32):
    a, b, bias = integers(4, 5, dtype=dtype), integers(5, 6, dtype=dtype), integers(6, dtype=dtype)
    found = postlude.fuse(text, target="reference")(a, b, bias, 1)
    exec(text, scope := {"torch": torch, "F": F, "math": math})
    return as_tuple(found), as_tuple(scope["f"](a @ b, bias, 1))


def assert_as_python(text, dtype=torch.float32):
    for found, plain in zip(*fused_and_plain(text, dtype), strict=True):
        assert_same(found, plain)


@pytest.mark.parametrize(
    "body",
    [
        "y = accum; y += 1; return accum",
        "x = y = accum * 2; z = x + 0; x -= bias; y *= 3; return x, y, z",
        "x, y = accum * 2, accum * 2; x += 1; return x, y",
        "pair = accum, -accum; x, y = pair; x += 1; y *= x; return pair",
        "pieces = [accum, accum + 1]; accum += 5; return torch.cat(pieces)",
        "total = accum.sum(0); accum += 1; return total, accum",
        "accum += accum; return accum",
        "g, u = accum.chunk(2, -1); g += 1; u *= 2; return g * u",
        "g = accum[:, ::2]; g += 1; return g * accum[:, 1::2] * accum.shape[1]",
        "pairs = accum.reshape(4, 3, 2); g = pairs[..., 0]; g += 1; return g, pairs[..., 1], accum.T[1]",
        "x = accum.T; x += 1; return x[1:], x.reshape(-1)",
        "x = accum[torch.arange(2)]; x += 1; return x, accum",
        "x = accum.double(); x += 1; return x, accum",
        "x = bias * 1; x += 1; return accum + x + bias",
        "x = accum.half(); x += bias; return x",
        "x = accum.to(torch.int8); x *= (accum * 40).to(torch.int64); return x",
        "x = y = accum > 0; x |= bias > 0; return y",
        "j = k; j += 1; n = m = 2; n *= accum; return n + j * k * m",
        "t = u = (accum,); t += (accum + 1,); return torch.cat(u), torch.cat(t)",
        "t = [accum]; t += [accum + 1]; return torch.cat(t)",
        "return accum * 2 ** -k + pow(2, -1) + (k + 1) ** -2 + k ** 2",
    ],
)
def test_a_def_gives_what_python_does(body):
    assert_as_python(text_of(body))


def test_float_keeps_a_numbers_precision():
    one = torch.ones(1, 1, dtype=torch.float64)
    assert postlude.fuse("accum * float(x)", target="reference")(one, one, 0.1).item() == 0.1


@pytest.mark.parametrize("expression", ["s * s * s", "square(s * s)", "(1 << s // 2**56) * 2", "s + s", "-s - s - s"])
def test_integer_arguments_do_not_wrap(expression):
    one, fused = torch.ones(1, 1, dtype=torch.float64), postlude.fuse(f"accum * ({expression})", target="reference")
    for s in (3, 2**30, 2**62):
        assert fused(one, one, s).item() == float(eval(expression, {"s": s, "square": lambda x: x * x}))


def test_a_small_integer_stays_a_run_time_value():
    one, fused = torch.ones(1, 1), postlude.fuse("accum / (n * n - 1)")
    assert fused.explain(one, one, 3).key == fused.explain(one, one, 50_000).key


VIEWS = ["accum", "accum[1]", "accum[:, 3:]", "accum[:, :3]", "accum.T[::2]", "accum.view(-1)[5:7]", "accum[2:2]"]
VIEWS += ["accum.view(2, 2, 6)[:, 0]", "accum[:, 1::2].reshape(2, 6)", "accum[None, 3, 1:2]"]


def test_one_view_is_refused_after_a_write_to_another_only_if_they_overlap():
    positions = {"accum": torch.arange(24).view(4, 6)}  # where each element lies
    for written, read in itertools.permutations(VIEWS, 2):
        text = text_of(f"x, y = {written}, {read}; x += 1; return x, y")
        if set(eval(written, positions).flatten().tolist()) & set(eval(read, positions).flatten().tolist()):
            with pytest.raises(postlude.UnsupportedError, match="shares memory with x"):
                fused_and_plain(text)
        else:
            assert_as_python(text)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("g, u = accum.chunk(2, -1); g += 1; return accum", r"write g = g \+ y instead of g \+= y"),
        ("g = accum[0]; accum *= 2; return 1 + g", "shares memory with accum"),
        ("g = accum[0]; accum *= 2; return torch.stack([g, g])", "shares memory with accum"),
        ("g = accum[0]; accum *= 2; g += 1; return accum", "shares memory with accum"),
        ("x = accum[k]; x += 1; return accum.sum()", "shares memory with x"),
        ("x = accum.float(); x += 1; return accum", "shares memory with x"),
        ("x = accum.T.reshape(-1); x += 1; return accum", "shares memory with x"),
        ("bias += accum[0]; return bias", r"writes to the argument bias.*write bias = bias \+ y"),
        ("x = bias[:2]; x //= 2; return accum", r"writes to the argument bias.*write x = x // y"),
        ("x = accum[0]; x += accum; return x", r"it has shape \(6,\) and the result has \(4, 6\)"),
        ("x = accum.to(torch.int32); x /= 2; return x", "it is int32 and the result is float32"),
        ("x = accum[0].expand(4, 6); x += accum; return x", "it has been expanded"),
        ("t = u = [accum]; t += [accum]; return torch.cat(u)", "list was extended in place"),
        ("return accum[(bias > 0).to(torch.uint8)[:4]]", "uint8 index for a mask"),
        ("return accum * (-8) ** 0.5", "complex number"),
        ("return accum * 0 ** -1", "zero to a negative power"),
        ("return accum * math.remainder(5, 3)", "math.remainder is not the language's"),
    ],
)
def test_what_cannot_follow_python_is_refused(body, message):
    with pytest.raises(postlude.Error, match=message):
        fused_and_plain(text_of(body))


@pytest.mark.parametrize(
    ("head", "body", "message"),
    [
        ("from mylib import gelu", "return gelu(accum)", "cannot know what mylib.gelu is"),
        ("from . import gelu", "return gelu(accum)", r"cannot know what \.gelu is"),
        ("from .torch import relu", "return relu(accum)", r"cannot know what \.torch\.relu is"),
        ("from jax.nn import gelu as act", "return act(accum)", "cannot know what jax.nn.gelu is"),
        ("import mylib as F", "return F.gelu(accum)", "cannot know what mylib.gelu is"),
        ("from mylib import ops", "return ops.gelu(accum)", "cannot know what mylib.ops.gelu is"),
        ("from config import e", "return accum * e", "cannot know what config.e is"),
        ("import config", "return accum.to(config.float16)", "cannot know what config.float16 is"),
        ("", "return np.emath.sqrt(accum)", "cannot know what numpy.emath.sqrt is"),
        ("", "from mylib import relu; return relu(accum)", "cannot know what mylib.relu is"),
        ("from mylib import *", "return gelu(accum)", "which names mylib replaces"),
        ("from numpy import *", "return var(accum)", r"numpy\.var, from import \*"),
        ("e = 2\nfrom math import *", "return accum * e", "may replace e"),
        ("T = torch.arange(6)", "t = T; t += 1; return accum + t", "a tensor from outside the def"),
        ("@doubled", "return accum", "doubled may change"),
        ("@torch.no_grad()", "return accum", "torch.no_grad may change"),
        ("from mylib import fuse\n@fuse", "return accum", "mylib.fuse may change"),
        ("@postlude.fuse(precise=True)", "return accum", "give precise along with the text"),
    ],
)
def test_a_name_that_may_be_someone_elses_is_refused(head, body, message):
    with pytest.raises(postlude.UnsupportedError, match=message):
        fused_and_plain(f"{head}\n{text_of(body)}")


@pytest.mark.parametrize(
    ("head", "body"),
    [
        ("from os.path import join\nfrom torch import relu as act", "return act(accum)"),
        ("from json import loads as relu\nfrom torch.nn.functional import relu", "return relu(accum)"),
        ("from torch import nn", "return nn.functional.relu(accum)"),
        ("from postlude.ops import *", "return max(accum, dim=1)"),
        ("from os import sep as bias", "return accum + bias"),
        ("T = torch.arange(6)\nT += 1", "return accum + T"),
    ],
)
def test_other_imports_and_constants_are_as_in_python(head, body):
    assert_as_python(f"{head}\n{text_of(body)}")


def test_a_gradient_follows_a_write_through_another_name():
    a, b, scale = integers(4, 5), integers(5, 6), torch.ones(6, requires_grad=True)
    fused = postlude.fuse("def f(accum, scale):\n y = accum\n y *= scale\n return accum.sum()", target="reference")
    fused(a, b, scale).backward()
    assert_same(scale.grad, (a @ b).sum(0))


def test_cutlass_reductions_see_their_operands_as_they_were():
    text = "def f(accum):\n R = sum(accum, dim=[0])\n S = T = max(accum, dim=[1])\n T += 1\n accum += 1\n return R, S"
    a, b = integers(4, 5), integers(5, 6)
    examples = {"accum": a @ b, "R": torch.empty(6), "S": torch.empty(4)}
    sums, peaks = postlude.trace(text, examples).with_options(target="reference")(a, b)
    assert_same(sums, (a @ b).sum(0))
    assert_same(peaks, (a @ b).amax(1) + 1)
