"""The ways to write a product, and to call `jit`."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import postlude
from helpers import assert_same, integers


def jit(function, **options):
    return postlude.jit(function, **{"target": "reference", **options})


TORCH = {
    "operator": (lambda a, b: a @ b, (2, 3, 4), (4, 5)),
    "matmul": (torch.matmul, (2, 1, 3, 4), (3, 4, 5)),
    "linalg": (torch.linalg.matmul, (2, 3, 4), (4, 5)),
    "keywords": (lambda a, b: torch.matmul(input=a, other=b), (4,), (2, 4, 5)),
    "out": (lambda a, b: torch.mm(a, b, out=a.new_empty(3, 5)), (3, 4), (4, 5)),
    "linear": (F.linear, (2, 3, 4), (5, 4), (5,)),
    "linear of a vector": (lambda x, w, c: F.linear(x, w, bias=c), (4,), (5, 4), (5,)),
    "mm": (torch.mm, (3, 4), (4, 5)),
    "bmm": (torch.bmm, (2, 3, 4), (2, 4, 5)),
    "mv": (torch.mv, (3, 4), (4,)),
    "dot": (torch.dot, (4,), (4,)),
    "inner": (torch.inner, (3, 4), (2, 5, 4)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=-3), (5,), (3, 4), (4, 5)),
    "addmm without its bias": (lambda c, a, b: torch.addmm(c / 0, a, b, beta=0), (5,), (3, 4), (4, 5)),
    "addmm in place": (lambda c, a, b: c.clone().addmm_(a, b), (3, 5), (3, 4), (4, 5)),
    "baddbmm": (torch.baddbmm, (3, 1), (2, 3, 4), (2, 4, 5)),
    "einsum": (lambda a, b: torch.einsum("bik,jk->bji", a, b), (2, 3, 4), (5, 4)),
    "einsum of three": (lambda a, b, c: torch.einsum("ij,jk,kl", a, b, c), (3, 4), (4, 5), (5, 2)),
    "tensordot": (lambda a, b: torch.tensordot(a, b, ([0, 2], [1, 0])), (2, 3, 4), (4, 2, 5)),
    "a matrix with itself": (lambda a: a @ a.T @ a, (3, 4)),
    "concatenated weights": (lambda a, u, v: F.linear(a, torch.cat([u, v])), (3, 4), (5, 4), (2, 4)),
    "repeats": (lambda a, b: a.repeat_interleave(2, 1) @ b, (3, 2), (4, 5)),
}


@pytest.mark.parametrize("name", TORCH)
def test_pytorchs_spellings_and_their_gradients(name):
    function, *shapes = TORCH[name]
    inputs = [integers(*shape, dtype=torch.float64).requires_grad_(name != "out") for shape in shapes]
    found, expected = jit(function)(*inputs), function(*inputs)
    assert_same(found, expected)
    if name not in ("out", "addmm without its bias"):
        seed = integers(*found.shape, dtype=torch.float64)
        torch.testing.assert_close(
            torch.autograd.grad(found, inputs, seed), torch.autograd.grad(expected, inputs, seed)
        )


def test_products_of_integers():
    a, b = integers(17, 8, dtype=torch.int8, bound=100), integers(8, 8, dtype=torch.int8, bound=100)
    assert_same(jit(torch._int_mm)(a, b), a.int() @ b.int())
    for dtype in (torch.int8, torch.int64):
        assert_same(jit(torch.matmul)(a.to(dtype), b.to(dtype)), a.to(dtype) @ b.to(dtype))


NUMPY = {
    "operator": (lambda a, b: a @ b, (2, 3, 4), (4, 5)),
    "dot": (np.dot, (2, 3, 4), (6, 4, 5)),
    "method": (lambda a, b: a.dot(b), (3, 4), (4,)),
    "inner": (np.inner, (3, 4), (5, 4)),
    "vdot": (np.vdot, (2, 2), (4,)),
    "tensordot": (lambda a, b: np.tensordot(a, b, ([0, 2], [1, 0])), (2, 3, 4), (4, 2, 5)),
    "tensordot by a count": (np.tensordot, (2, 3, 4), (3, 4, 5)),
    "einsum": (lambda a, b: np.einsum("bik,jk->bji", a, b), (2, 3, 4), (5, 4)),
    "implicit": (lambda a, b, c: np.einsum("lj, jk, ki", a, b, c), (3, 4), (4, 5), (5, 2)),
    "ellipsis": (lambda a, b: np.einsum("...ik,...kj", a, b), (2, 1, 3, 4), (6, 4, 5)),
    "rows": (lambda a, b: np.einsum("ij,ij->i", a, b), (3, 4), (3, 4)),
    "outer and summed": (lambda a, b: np.einsum("ij,k->ki", a, b), (3, 4), (5,)),
    "a number": (lambda a: np.dot(a.astype(np.float32), 2.0) + np.einsum("ij,->ij", a.astype(np.float32), 2.0), (3, 4)),
    "a list": (lambda a: np.tensordot(a, [1.0, 2, 3], 1) + np.einsum("ij,j", a, [1.0, 2, 3]), (4, 3)),
    "bits": (lambda a, b: a.view(np.int64).view(np.float64) @ b, (3, 4), (4, 5)),
}


@pytest.mark.parametrize("name", NUMPY)
def test_numpys_spellings(name):
    function, *shapes = NUMPY[name]
    inputs = [integers(*shape, dtype=torch.float64).numpy() for shape in shapes]
    np.testing.assert_array_equal(jit(function)(*inputs), function(*inputs), strict=True)


@pytest.mark.parametrize(
    ("subscripts", "message"), [("ii,ij", "no product"), ("ijk,jk", "do not fit"), ("ij,jk->x", "x")]
)
def test_a_bad_einsum(subscripts, message):
    with pytest.raises(postlude.Error, match=rf"(?s)test_jit.py:\d+.*{message}"):
        jit(lambda a: np.einsum(subscripts, a, a))(np.ones((3, 3)))


@pytest.mark.parametrize("convert", [lambda x: x, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_grouped_is_an_operand_plainly_and_traced(convert):
    def function(x, up, gate, ends):
        return x @ postlude.grouped((up, gate), ends) + 1

    x, up, gate, ends = integers(9, 4), integers(3, 4, 5), integers(3, 4, 2), torch.tensor([2, 2, 7], dtype=torch.int32)
    b = torch.cat([up, gate], -1)
    expected = torch.cat([x[:2] @ b[0], x[2:7] @ b[2], torch.zeros(2, 7)]) + 1
    for run in (function, jit(function)):
        assert_same(torch.as_tensor(run(*map(convert, (x, up, gate, ends)))), expected)


def test_text():
    x, w, v, bias = integers(3, 4), integers(4, 5), integers(2, 5), integers(2)
    assert_same(jit("linear(relu(x @ w), v, bias)")(x, w, v, bias), F.linear((x @ w).relu(), v, bias))
    assert_same(
        jit("def f(accum, w, k=2): return pad(accum, (0, 1))[:, 1:] @ w * k")(w=w, accum=x), F.pad(x, (-1, 1)) @ w * 2
    )
    assert_same(jit("x.repeat_interleave(2, 0).view(int32)")(x), x.repeat_interleave(2, 0).view(torch.int32))


def test_arguments_come_in_any_order():
    def function(scale, *, weights, x, mode="relu"):
        return getattr(torch, mode)(x @ weights["w"]) * scale

    x, w = integers(3, 4), integers(4, 5)
    assert_same(jit(function)(2.0, weights={"w": w}, x=x, mode="abs"), (x @ w).abs() * 2)
    with pytest.raises(postlude.ArgumentError, match="at least one"):
        jit(lambda k: k)(2.0)
    with pytest.raises(postlude.ArgumentError, match="parameters are"):
        jit(function)(x)
    with pytest.raises(postlude.ArgumentError, match="w must be one too"):
        jit(lambda x, w: x @ w)(x, w.numpy())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4, bias=False)
        self.register_buffer("gain", torch.full((4,), 2.0))

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x))) * self.gain


class Decorated(Block):
    @postlude.jit(target="reference")
    def forward(self, x):
        return super().forward(x)


def gradients_of(module, y):
    return torch.autograd.grad(y.square().sum(), list(module.parameters()))


@pytest.mark.parametrize("wrap", [jit, lambda module: jit(module.forward), lambda module: module])
def test_a_modules_parameters_are_looked_up_on_each_call(wrap):
    module, x = Decorated() if wrap(Block()).__class__ is Block else Block(), torch.randn(2, 3, 4)
    fused = wrap(module)

    def check():
        found, expected = fused(x), Block.forward(module, x)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(gradients_of(module, found), gradients_of(module, expected))

    check()
    module.up.weight.data.mul_(2)
    check()
    module.down.weight, module.gain = nn.Parameter(torch.randn(4, 8)), torch.randn(4)
    check()
    module.up, x = nn.Linear(4, 8, bias=False), x.double()
    module.double()
    check()


def test_modules_may_be_any_of_the_arguments():
    def function(x, first, *, others):
        return others[0](first(x)) + first(x)

    fused, x, modules = jit(function), torch.randn(3, 4), nn.ModuleList([Block(), Block()])
    for first, second in (modules, modules[::-1], [modules[0]] * 2):
        found, expected = fused(x, first, others=[second]), function(x, first, others=[second])
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(gradients_of(second, found), gradients_of(second, expected))
    assert "others[0].up.bias" in fused.with_options(target="cpu").explain(x, Block(), others=[Block()]).loads


@pytest.mark.parametrize(
    ("name", "keep"),
    [
        ("gain", lambda self, y: setattr(self, "gain", y.mean(0))),
        ("cache", lambda self, y: setattr(self, "cache", (torch.arange(4.0).cos(), 1))),
        ("up.last", lambda self, y: setattr(self.up, "last", y)),
        ("losses", lambda self, y: self.losses.append(y.sum())),
    ],
)
def test_a_module_is_never_left_with_a_stand_in(name, keep):
    class Keeping(Block):
        def forward(self, x):
            keep(self, y := super().forward(x))
            return y

    module = Keeping()
    module.cache, module.losses, gain = None, [1], module.gain
    with pytest.raises(postlude.UnsupportedError, match=f"computes in {name},"):
        jit(module)(torch.randn(3, 4))
    assert module.gain is gain and (module.cache, module.losses) == (None, [1]) and not hasattr(module.up, "last")


def test_other_refusals_name_their_cause():
    module, x = Block(), torch.randn(3, 4)
    fused = jit(module)
    fused(x)
    module.up.register_full_backward_hook(lambda *_: None)
    with pytest.raises(postlude.UnsupportedError, match="up has a backward hook"):
        fused(x)
    with pytest.raises(postlude.UnsupportedError, match="4096 arguments, counting each of its module's parameters"):
        jit(nn.Sequential(*(nn.Linear(4, 4) for _ in range(2049))))(x)
    with pytest.raises(postlude.ArgumentError, match="per_group is for fuse alone"):
        jit(lambda x, b: x + b)(x, postlude.per_group(x))


def test_an_empty_value_gives_gradients_of_zeros():
    x, w, unused = (torch.ones(3, 3, requires_grad=True) for _ in range(3))
    jit(lambda x, w, unused: (x[:0] @ w).sum())(x, w, unused).backward()
    assert not x.grad.any() and not w.grad.any() and unused.grad is None


def test_a_module_may_hold_its_own_compiled_method():
    module, x = Block(), torch.randn(3, 4)
    module.forward = jit(module.forward)
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        other.gain += 1
        torch.testing.assert_close(other(x), Block.forward(other, x))
    torch.testing.assert_close(module(x), Block.forward(module, x))


def test_a_module_updates_its_own_buffers():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total += x.sum(0)
            return x * self.total

    module, x = Counting(), torch.ones(3, 4)
    total, fused = module.total, jit(module)
    assert [fused(x)[0, 0].item() for _ in range(3)] == [3, 6, 9]
    assert module.total is total


def test_autocast_applies_to_each_product():
    module, x = Block(), torch.randn(3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = jit(module)(x), module(x)
        assert jit(module.up)(x).dtype == torch.bfloat16
    torch.testing.assert_close(found, expected, rtol=3e-2, atol=3e-2)
    torch.testing.assert_close(gradients_of(module, found), gradients_of(module, expected), rtol=5e-2, atol=5e-2)


def test_explain_takes_meta_tensors():
    with torch.device("meta"):
        module = nn.Sequential(nn.Linear(8192, 2**17), nn.GELU(), nn.Linear(2**17, 8192)).bfloat16()
        x = torch.empty(2**16, 8192, dtype=torch.bfloat16)
    report = jit(module, target="sm90").explain(x)
    assert (report.kernels, report.workspace_bytes) == (2, 2**34)
    assert report.loads["0.bias"] == ("row",)
    with pytest.raises(postlude.ArgumentError, match="memory"):
        jit(module)(x)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_under_torch_compile(fresh_dynamo, backend):
    module = Block()
    fused = jit(module, target="cpu")
    compiled = torch.compile(lambda x: fused(x + 1).sin(), backend=backend, fullgraph=True, dynamic=True)
    for rows in (5, 7):
        x = torch.randn(2, rows, 4)
        found, expected = compiled(x), module(x + 1).sin()
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(gradients_of(module, found), gradients_of(module, expected))


@pytest.mark.parametrize("strict", [False, True])
def test_other_tracers_see_the_plain_operations(strict):
    module, x = Decorated(), torch.randn(3, 4)
    program = torch.export.export(module, (x,), strict=strict)
    assert "postlude" not in program.graph_module.code
    torch.testing.assert_close(program.module()(x), module(x))
    torch.testing.assert_close(
        torch.vmap(jit("relu(x @ w) @ w"), (0, None))(x, x.T @ x), (x @ (w := x.T @ x)).relu() @ w
    )


def test_second_derivatives_through_a_chain():
    def loss(x, w, head):
        return ((x @ w).tanh() @ head).logsumexp(-1)

    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 4), (4, 5), (5, 6))]
    assert torch.autograd.gradcheck(jit(loss), inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(jit(loss), inputs, fast_mode=True)
