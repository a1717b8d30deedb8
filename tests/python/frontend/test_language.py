"""The epilogue language, against Python and PyTorch running the same text."""

import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import postlude
from helpers import assert_same, integers
from peers import as_tuple

A, B = torch.tensor([[1.0, 2], [3, 4]]), torch.tensor([[1.0, 0, -1], [0, 1, -1]])
ACCUM = [[1, 2, -3], [3, 4, -7]]


def run(text, *arguments, **keywords):
    return postlude.fuse(text, target="reference")(A, B, *arguments, **keywords)


def test_a_lone_expression_takes_its_free_names_in_order(target):
    a, b = target.operands()
    bias, scale = target.normal(136), target.normal(70, 1)
    found = target.run("scale * gelu(accum + bias) + shift * scale", a, b, scale, bias, 0.5)
    plain = target.run(
        lambda accum, scale, bias, shift: scale * F.gelu(accum + bias) + shift * scale, a, b, scale, bias, 0.5
    )
    assert_same(found, plain)


def test_text_and_function_share_a_kernel():
    def swiglu(accum):
        gate, up = accum.chunk(2, dim=-1)
        return F.silu(gate) * up

    text = "def swiglu(accum):\n    gate, up = chunk(accum, 2, dim=-1)\n    return silu(gate) * up"
    a, b = torch.empty(8, 16), torch.empty(16, 64)
    assert postlude.fuse(text).explain(a, b).key == postlude.fuse(swiglu).explain(a, b).key


@pytest.mark.parametrize(
    "expression",
    [
        "1 - accum - 2 * accum / 4 ** 0.5",
        "-accum ** 2 + 2 ** -accum + 2 ** 3 ** 2 + +accum",
        "accum // 2 + accum % -3 + -7 // 2 + -7 % 4 + 7.5 // 2 + 7 / 2",
        "(accum > 0) & (accum != 2) | ~(accum <= 1) ^ (accum == 3)",
        "(index << 2 | 1) + (index >> 1) + ~index + (1 << 4) + (-9 >> 1) + ~3 + (6 & 3 ^ 8) + accum",
        "accum + 0x1f + 0o17 + 0b11 + 1_000 + 0xe+1 + 1e-2 + .5 + 5. + 1E+1 + 00 + True + (2 < 3)",
        "accum * 100000000000000000000.0 / 10 ** 20.0",
        "accum.clamp(max=float('inf'), min=-1) * math.pi + math.e",
        "torch.where(accum > 0, accum, -math.inf)",
        "F.gelu(accum, approximate='tanh') + F.leaky_relu(accum, negative_slope=0.2) + F.hardswish(accum)",
        "accum.to(torch.float16), accum.bfloat16().float(), accum.double(), index.to(accum.dtype)",
        "accum.sum(), accum.sum(1), torch.amax(accum, dim=(0, 2), keepdim=True), accum.mean(dim=[-1])",
        "accum.var(-1), accum.var(dim=0, correction=0, keepdim=True), accum.argmax(1), (accum > 0).any(-1)",
        "accum.softmax(-1), F.log_softmax(accum, dim=1), accum.logsumexp(2), accum.square().prod(0)",
        "accum.mT, accum[0].T, accum.permute(2, 0, 1), accum.transpose(0, -1), accum.unsqueeze(-2)",
        "accum.reshape(-1), accum.view(6, -1), accum.reshape(accum.shape[:-1] + (2, accum.shape[-1] // 2))",
        "accum[1], accum[..., ::2], accum[:, 1:-1, None, -1], accum[-9:9, :, 1::3], accum[:, :0], accum[0, 1, 2]",
        "accum[..., index], accum.index_select(2, index % 4), accum.gather(2, (index % 4).expand(2, 3, 4))",
        "torch.cat([accum, -accum], dim=-1), torch.stack((accum, accum + 1), 1)",
        "accum.split(3, -1)",
        "accum.split([1, 3], dim=2)[::-1]",
        "accum.chunk(2)[-1] * accum.ndim + torch.arange(accum.shape[2])",
        "(accum,)",
    ],
)
def test_an_expression_means_what_it_does_in_python(expression):
    a, b, index = integers(2, 3, 5), integers(5, 4), torch.tensor([3, -1, 0, 2])
    expected = eval(expression, {"accum": a @ b, "index": index, "torch": torch, "F": F, "math": math})
    found = postlude.fuse(f"def f(accum, index): return {expression}", target="reference")(a, b, index)
    assert isinstance(found, tuple) == isinstance(expected, tuple)
    torch.testing.assert_close(as_tuple(found), as_tuple(expected))


def test_a_negative_step_reverses():
    assert run("accum[::-1, 2:0:-1]").tolist() == [[-7, 4], [-3, 2]]


def test_statements(target):
    text = """
    SHIFT = 2

    def f(scale, accum, /, *, floor: float = -SHIFT):
        x = y = accum; pass
        x += SHIFT
        x *= scale
        (left, right), y = split(x, [1, 2], 1), -y
        left, right = right, left
        joined: "Tensor" = cat([left, right], 1)
        max = max(joined, dim=[1])
        return maximum(joined, floor), y, max, max(y, dim=0),
    """
    found = target.run(text, A, B, 2)
    assert [x.tolist() for x in found] == [
        [[8, -2, 6], [12, -2, 10]],
        [[-6, -8, 2], [-10, -12, 10]],
        [8, 12],
        [-6, -8, 10],
    ]


SAVED = '''#!/usr/bin/env python
"""An épilogue — with "quotes", and a # that starts no comment.
def decoy(accum): return accum
"""
from __future__ import annotations
import os.path, torch.nn.functional as nn
from cutlass.epilogue import *
from postlude.ops import (
	relu as rectify,  # 激活
)

@postlude.fuse(**{"strict": True})
@staticmethod
def épilogue(accum: "torch.Tensor", λ: float | None,
             偏置: dict[str, tuple[int, ...]] = 10) -> tuple[Tensor, ...]:
	r\'\'\'Scales \\d, and isn't indented below.
so\'\'\'
# a comment in the margin
	x = λ * \\
  accum  # \\

	"a note, with an \\" escape"
	return rectify(x) + nn.relu(
		偏置
	)'''


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_a_file_works_as_it_was_saved(line_end, mark):
    text = mark + SAVED.replace("\n", line_end)
    assert run(text, 2.0).tolist() == [[12, 14, 10], [16, 18, 10]]
    assert run(text + line_end, 偏置=0, λ=1).tolist() == [[1, 2, 0], [3, 4, 0]]
    with pytest.raises(postlude.UnsupportedError, match=r"^<epilogue>:23: there is no function rectfy"):
        postlude.fuse(text.replace("rectify(x)", "rectfy(x)"))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("gleu(accum)", "<epilogue>:1: there is no function gleu; did you mean gelu?\ngleu(accum)\n^"),
        (
            "def f(accum, bias):\n\tλ = 偏 = 1; return accum + bais",
            "<epilogue>:2: bais is not defined; did you mean bias?\n\tλ = 偏 = 1; return accum + bais\n\t"
            + " " * 26
            + "^",
        ),
        (
            "1 + relu(acum)",
            "<epilogue>:1: the expression does not use accum, which is the product; did you mean accum?\n"
            "1 + relu(acum)\n         ^",
        ),
    ],
)
def test_an_error_shows_the_place_and_the_nearest_name(text, shown):
    with pytest.raises(postlude.UnsupportedError) as caught:
        postlude.fuse(text)
    assert str(caught.value) == shown


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("if accum: x = 1", "no branches"),
        ("x = accum if accum else 0", "no branches"),
        ("for i in range(2): x = 1", "no loops"),
        ("x = [accum for i in (1, 2)]", "no loops"),
        ("with torch.no_grad(): x = 1", "'with' is not supported"),
        ("assert accum", "'assert' is not supported"),
        ("del accum", "'del' is not supported"),
        ("def g(x): return x", "no other"),
        ("g = lambda x: x", "'lambda' is not supported"),
        ("print(accum)", "no function print"),
        ("accum.relu_()", "did you mean relu"),
        ("accum[0] = 1", "only a name can be assigned"),
        ("accum.data += 1", "only a name can be assigned"),
        ("x, y += 1", "expected '='"),
        ("x += 1", "x is not defined"),
        ("x, *y = accum", r"unpacking with \*"),
        ("x = relu(*accum)", r"unpacking with \*"),
        ("x = (accum := 1)", "':=' is not supported"),
        ("x = {}", "dicts"),
        ("accum @= accum", "write x = x @ y"),
        ("x = 0 < accum < 1", "cannot be chained"),
        ("x = accum and 1", "use &"),
        ("x = accum is None", "'is' is not supported"),
        ("x = 2j", "2j is not an integer or a float"),
        ("x = 017", "017 is not an integer or a float"),
        ("x = accum\u00a0+ 2", "is not defined; did you mean accum"),
        ("x = accum \0", r"the character \\x00 can stand only"),
        ("x = accum + # \x1b\x9b", r"\n.*# \\x1b\\x9b"),
        pytest.param(f"x = '{'偏' * 99}' + {'置' * 999}", "置", id="long lines are cut between characters"),
        ("x = 'open", "never closed"),
        ("x = relu", "needs a call"),
        ("x = relu()", r"relu\(x\) needs x"),
        ("x = relu(accum, 1)", "cannot take 2 arguments"),
        ("x = relu(accum, inplace=True)", "no parameter inplace"),
        ("x = sum(accum, dims=[0])", "did you mean dim"),
        ("x = sum(accum, 0, dim=1)", "dim is given twice"),
        ("x = sum(dim=0, accum)", "expected a keyword"),
        ("x = max(accum, 0)", r"maximum\(x, y\) to compare"),
        ("x = accum.max(dim=1)", "Tensor.max is not the language's max"),
        ("x = torch.max(accum, dim=1)", "torch.max is not the language's max"),
        ("x = np.var(accum)", "numpy.var is not the language's var"),
        ("x = accum.shap", "did you mean shape"),
        ("x = math.tau", "not a constant"),
        ("  x = 1", "indented further"),
    ],
)
def test_other_syntax_is_refused(line, message):
    with pytest.raises(postlude.UnsupportedError, match=f"^<epilogue>:3: .*{message}"):
        postlude.fuse(f"def f(accum):\n    pass\n    {line}\n    return accum")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a def or an expression"),
        ("relu(accum", r"this '\(' is never closed"),
        ("accum 2", "expected an operator"),
        ("accum\naccum + 1", "nothing can follow"),
        ("accum; accum + 1", "after the function has returned"),
        ("x = accum\nx", "accum is not defined outside"),
        ("def f(x): return x", "no parameter named accum"),
        ("def f(accum, c, c): return c", "two parameters are named c"),
        ("def f(accum, *rest): return accum", r"unpacking with \*"),
        ("def f(accum): x = accum", "f returns nothing"),
        ("def f(accum):\n return accum\n return -accum", "after the function has returned"),
        ("def f(accum): return accum\ndef g(accum): return -accum", "nothing can follow"),
        ("async def f(accum): return accum", "'async' is not supported"),
        pytest.param("(" * 5000 + "accum" + ")" * 5000, "limit of nesting 200", id="brackets"),
        pytest.param("-" * 5000 + "accum", "limit of nesting 200", id="signs"),
        pytest.param("accum" + " ** 1" * 5000, "limit of nesting 200", id="powers"),
        pytest.param("accum" + "".join(f" + x{i}" for i in range(4097)), "limit of 4096 arguments", id="arguments"),
        pytest.param("accum #" + "." * 2**20, "limit of 1 MiB", id="size"),
        pytest.param("accum" + " + 1" * 200_000, "limit of 4096 nodes", id="nodes"),
        pytest.param("accum," * 257, "limit of 256", id="results"),
        pytest.param("t = (1,)\n" + "t = t + t\n" * 99 + "accum", "limit of 262144 items", id="doubling"),
        pytest.param("t = ()\n" + "t = (t, t)\n" * 9999 + "accum", "limit of nesting 200", id="deep tuples"),
        pytest.param(
            "def f(accum):\n t = (accum,)\n" + " t += t\n" * 13 + " return cat(t)", "limit of 4096", id="pieces"
        ),
        ("accum + 1 // 0", "divides a constant by zero"),
        ("accum + 'one'", "expected a tensor or a number, not the string 'one'"),
        ("accum.shape", "returns a tensor or a tuple of them, not an integer"),
        ("accum[[0, 1]]", "indexing by a list"),
        ("accum[accum > 0]", "use where"),
        ("accum.sum(0.5)", "expected a constant integer, not a float"),
        ("accum.sum([])", "dim is empty"),
        ("accum.to('f17')", "expected a dtype"),
    ],
)
def test_bad_text_is_refused_briefly(text, message):
    with pytest.raises(postlude.UnsupportedError, match=message) as caught:
        run(text)
    assert len(str(caught.value)) < 700


@pytest.mark.parametrize(
    "expression",
    [
        "cat([arange(2**62), arange(2**62)])",
        "split(arange(0x7FFFFFFFFFFFFFFF), 2**62)[1][:, None] * accum[0]",
        "accum[:0].reshape(0, 2**62, 2**62).sum([1, 2])",
    ],
)
def test_sizes_cannot_wrap(expression):
    with pytest.raises(postlude.ArgumentError, match="more elements than 64-bit offsets"):
        run(f"accum, {expression}")


def test_a_bad_call_points_at_the_operation():
    with pytest.raises(postlude.ArgumentError) as caught:
        run("relu(accum + bias)", torch.ones(4))
    assert str(caught.value).splitlines() == [
        "<epilogue>:1: shapes (2, 3) and (4,) do not broadcast",
        "relu(accum + bias)",
        "           ^",
    ]
    with pytest.raises(postlude.ArgumentError, match="missing a required argument: 'bias'"):
        run("accum + bias")
    with pytest.raises(postlude.ArgumentError, match="cannot unpack 3 values into 2"):
        run("def f(accum):\n x, y = split(accum, 1, 1)\n return x")
    with pytest.raises(postlude.ArgumentError, match="bias is a dict"):
        run("accum + bias", {})


def test_arguments_are_taken_as_a_function_takes_them():
    fused = postlude.fuse("(accum * alpha + c).reshape(rows, -1).to(dtype)")
    found = fused(A, B, 2.0, postlude.missing(torch.float32, 1), rows=3, dtype=torch.int8)
    assert_same(found, torch.tensor([[3, 5], [-5, 7], [9, -13]], dtype=torch.int8))
    compiles = postlude.stats()
    assert fused(A, B, 0.0, postlude.missing(torch.float32, 1), rows=3, dtype=torch.int8).tolist() == [[1, 1]] * 3
    assert postlude.stats() == compiles
    assert run("accum + pair[0] * pair[1]", (torch.ones(3), 2)).tolist() == [[3, 4, -1], [5, 6, -5]]


def test_numpy_arrays_promote_as_pytorchs_do():
    a, b = A.numpy().astype(np.int8), B.numpy().astype(np.int8)
    found = postlude.fuse("accum / 2 + c")(a, b, np.zeros(3, np.int64))
    assert (type(found), found.dtype, (2 * found).tolist()) == (np.ndarray, np.float32, ACCUM)


def test_text_is_differentiable():
    bias = torch.tensor([0.0, -3, 5], requires_grad=True)
    run("relu(accum + bias).sum()", bias).backward()
    assert bias.grad.tolist() == [2, 1, 1]


def test_fused_text_can_be_pickled():
    assert pickle.loads(pickle.dumps(postlude.fuse("accum * x", target="reference")))(A, B, x=1).tolist() == ACCUM


@pytest.mark.parametrize(
    "literal", ["0.01e999", "1e999", "100e-999", "1" + "0" * 400 + ".0e-9", "0." + "0" * 400 + "1"]
)
def test_a_float_out_of_range_reads_as_in_python(literal):
    one = torch.ones(1, 1, dtype=torch.float64)
    assert postlude.fuse(f"accum * {literal}", target="reference")(one, one).item() == float(literal)
