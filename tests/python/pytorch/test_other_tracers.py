"""Under a tracer, transform or mode, a call is the function's plain operations."""

import functools
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import peers
import postlude
from helpers import assert_same, integers
from postlude import _core, ops
from postlude._derived import Derived

pytestmark = [pytest.mark.usefixtures("fresh_dynamo"), pytest.mark.filterwarnings("ignore:.*(trace|torch.jit)")]

fuse = functools.partial(postlude.fuse, target="reference")
FUNCTION = fuse(lambda z, bias, scale=2: (F.gelu(z + bias).T * scale, z.sum(-1)))
PORTABLE = fuse(lambda z, bias: ops.relu(z + bias))
TEXT = fuse("def f(accum, bias, scale=2): return softmax(accum * scale + bias, -1), mean(accum[:, 1::2], dim=0)")
ACTIVATED = fuse(lambda z, activation: activation(z))
ABSENT, LEAKY = postlude.missing(torch.float32, 3), torch.nn.LeakyReLU(0.5)


def into_out(fused, a, b, bias, ends):
    out = a.new_zeros(b.shape[2], a.shape[0], dtype=torch.float64).T
    fused(a, b[0], bias[0], out=out)
    return out


FORMS = {
    "function": lambda a, b, bias, ends: FUNCTION(a, b[0], bias[0], scale=3)[0].view(-1) * 2,
    "text": lambda a, b, bias, ends: TEXT(a, b[0], bias[0], scale=0.5),
    "tuple": lambda a, b, bias, ends: PORTABLE(a, (b[0], b[1]), bias[:2].flatten()),
    "grouped": lambda a, b, bias, ends: FUNCTION(a, postlude.grouped(b, ends), postlude.per_group(bias)),
    "grouped text": lambda a, b, bias, ends: TEXT(a, postlude.grouped(b, ends), postlude.per_group(bias)),
    "missing": lambda a, b, bias, ends: FUNCTION(a, b[0], ABSENT),
    "int8": lambda a, b, bias, ends: PORTABLE((a * 40).to(torch.int8), b[0].to(torch.int8), bias[0]),
    "fp8": lambda a, b, bias, ends: PORTABLE(a.to(torch.float8_e4m3fn), b[0].to(torch.float8_e4m3fn), bias[0]),
    "out": functools.partial(into_out, PORTABLE),
    "module": lambda a, b, bias, ends: ACTIVATED(a, b[0], LEAKY),
}


def inputs_of(rows=9, ends=(2, 2, 8)):
    return integers(rows, 5), integers(3, 5, 6), integers(3, 6), torch.tensor(ends, dtype=torch.int32)


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.leaky = function, LEAKY

    def forward(self, a, b, bias, ends):
        return self.function(a, b, bias, ends)


def exported(function, inputs, strict=False):
    shapes = {0: torch.export.Dim("rows", min=4, max=1000)}, None, None, None
    return torch.export.export(Model(function), inputs, dynamic_shapes=shapes, strict=strict)


# Each gives something to call, and says whether that takes any number of rows.
TRACERS = {
    "make_fx": (lambda f, x: make_fx(Model(f))(*x), False),
    "make_fx before dispatch": (lambda f, x: make_fx(Model(f), pre_dispatch=True)(*x), False),
    "make_fx with symbols": (lambda f, x: make_fx(Model(f), tracing_mode="symbolic")(*x), True),
    "export": (lambda f, x: exported(f, x).module(), True),
    "strict export": (lambda f, x: exported(f, x, strict=True).module(), True),
    "symbolic_trace": (lambda f, x: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(Model(f)))), True),
}
if hasattr(torch.jit, "trace"):
    TRACERS["jit.trace"] = lambda f, x: torch.jit.trace(Model(f), x), True


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_is_right_for_other_inputs(tracer, form):
    (trace, takes_any_rows), function = TRACERS[tracer], FORMS[form]
    if tracer == "jit.trace" and "text" in form:
        with pytest.raises(postlude.UnsupportedError, match="would fix the sizes"):
            trace(function, inputs_of())
        return
    traced, others = trace(function, inputs_of()), inputs_of(13 if takes_any_rows else 9, (7, 3, 50))
    torch.testing.assert_close(traced(*others), function(*others))


@pytest.mark.parametrize("ends", [(0, 0, 0), (9, 9, 9), (0, 0, 9), (-4, 1, 2), (3, 6, 9), (8, 1, 1000)])
def test_groups_of_any_size(ends):
    inputs = inputs_of(ends=ends)
    with FlopCounterMode(display=False):
        found = FORMS["grouped"](*inputs)
    torch.testing.assert_close(found, FORMS["grouped"](*inputs))


def test_a_saved_program_needs_no_postlude(tmp_path):
    def function(*inputs):
        return [FORMS[form](*inputs) for form in ("function", "grouped text")]

    for strict in (False, True):
        torch.export.save(exported(function, inputs_of(), strict), tmp_path / f"{strict}.pt2")
    torch.save((others := inputs_of(13), function(*others)), tmp_path / "case.pt")
    script = """if True:
        import sys, torch
        sys.modules["postlude"] = None
        inputs, expected = torch.load("case.pt")
        for strict in (False, True):
            torch.testing.assert_close(torch.export.load(f"{strict}.pt2").module()(*inputs), expected)
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_back_end_fuses_an_exported_program_again(log):
    a, b = torch.randn(32, 32), torch.randn(1, 32, 32)
    inputs = a, b, torch.randn(1, 32), torch.zeros(1)
    program = torch.export.export(Model(lambda a, b, bias, _: PORTABLE(a, b[0], bias[0])), inputs)
    found = torch.compile(program.module(), backend=peers.backend())(*inputs)
    torch.testing.assert_close(found, PORTABLE(a, b[0], inputs[2][0]))
    assert "relu" in log("fused")[0]


def test_text_follows_sizes_that_must_match():
    text = fuse("mean(accum + residual)")
    inputs = integers(9, 5), integers(5, 6), integers(9, 6), None
    rows = {0: torch.export.Dim("rows", min=4)}
    model = Model(lambda a, b, residual, _: text(a, b, residual))
    program = torch.export.export(model, inputs, dynamic_shapes=(rows, None, rows, None))
    others = integers(20, 5), integers(5, 6), integers(20, 6), None
    torch.testing.assert_close(program.module()(*others), model(*others))


def test_texts_formulas_and_guards_become_the_exports():
    last_row, branching = fuse("accum[-1] * accum.shape[0]"), fuse("accum * (accum.shape[0] > 3)")
    a, b = integers(20, 5), integers(5, 6)
    rows = {0: torch.export.Dim("rows")}, None, None, None
    program = torch.export.export(Model(lambda a, b, *_: last_row(a, b)), (a[:7], b, None, None), dynamic_shapes=rows)
    assert_same(program.module()(a, b, None, None), (a @ b)[-1] * 20)
    with pytest.raises(Exception, match=r"Constraints violated \(rows\)"):
        torch.export.export(Model(lambda a, b, *_: branching(a, b)), (a[:7], b, None, None), dynamic_shapes=rows)


POINTWISE = [
    f"{name}({', '.join(['accum > 0', 'accum', 'y'] if name == 'where' else ['accum', 'y'][: len(parameters)])})"
    for name, parameters in _core.language_functions().items()
    if name in _core.operation_names() and name != "gelu"
]
OTHERS = [
    *(f"{name}(accum, dim=[0, 1])" for name in ("sum", "prod", "mean", "amax", "amin", "argmax", "argmin", "var")),
    *("any(accum > 2, 1)", "all(accum > -9, 0)", "logsumexp(accum, 1)", "log_softmax(accum + y, 0)", "gelu(accum)"),
    *("accum[::-2, 1:]", "cat([accum.T, y.T], 1)", "accum * arange(6)", "to(accum / 3, float16) * 0.1", "y"),
    *("gather(accum, 1, argmax(y, 1, True))", "accum[argmin(y, 0)]", "sum(accum[0, 0])", "reshape(accum, (3, -1))"),
    "sum(log_softmax(accum, 1) * y, 1)",
]


@pytest.mark.parametrize("text", POINTWISE + OTHERS)
def test_text_means_the_same_as_plain_operations(text):
    dtype = torch.int8 if text.startswith("bitwise") else torch.float32
    fused = fuse(f"def f(accum, y): return {text}")
    inputs = integers(4, 2, dtype=dtype), integers(2, 6, dtype=dtype, bound=1), integers(4, 6, dtype=dtype).abs() + 1
    torch.testing.assert_close(make_fx(lambda *x: fused(*x))(*inputs)(*inputs), fused(*inputs), equal_nan=True)


@pytest.mark.parametrize("form", ["function", "text", "tuple", "grouped", "grouped text", "missing"])
def test_transforms(form):
    a, *others = inputs_of()
    a = a / 7 + 0.01

    def loss(a):
        return sum(x.sin().sum() for x in tree_leaves(FORMS[form](a, *others)))

    (gradient,) = torch.autograd.grad(loss(leaf := a.clone().requires_grad_()), leaf)
    close, slope = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4), (gradient * a.cos()).sum()
    close(torch.func.grad(loss)(a), gradient)
    close(torch.func.jvp(loss, (a,), (a.cos(),))[1], slope)
    with forward_ad.dual_level():
        close(forward_ad.unpack_dual(loss(forward_ad.make_dual(a, a.cos()))).tangent, slope)
    close(torch.vmap(loss)(torch.stack([a, -a])), torch.stack([loss(a), loss(-a)]))
    close(torch.func.functionalize(loss)(a), loss(a))


def test_a_transform_in_compiled_code_follows_the_function():
    factor = 1
    fused, a = fuse(lambda z: (z * factor).sum()), integers(4, 4)
    compiled = torch.compile(torch.func.grad(lambda a: fused(a, a)), backend="aot_eager", fullgraph=True)
    for factor in (2, 3):
        assert torch.equal(compiled(a), torch.func.grad(lambda a: (a @ a).sum())(a) * factor)


@pytest.mark.parametrize("function", [lambda z: z.tanh(), lambda z: z.logsumexp(-1)])
def test_a_fused_forward_pass_has_a_plain_backward_pass(function):
    a, b = torch.randn(4, 5, requires_grad=True), torch.randn(5, 6)
    found, expected = fuse(function)(a, b), function(a @ b)
    seeds = torch.randn(3, *found.shape)

    def gradient(y, seed, **options):
        return torch.autograd.grad(y, a, seed, retain_graph=True, **options)[0]

    close = torch.testing.assert_close
    close(gradient(found, seeds, is_grads_batched=True), gradient(expected, seeds, is_grads_batched=True))
    close(make_fx(lambda seed: gradient(found, seed))(seeds[0])(seeds[1]), gradient(expected, seeds[1]))


def test_selective_checkpointing_and_counting(target):
    a, b = (x.to(target.device).requires_grad_() for x in target.operands(8, 16, 24, exact=True))
    fused = target.fuse(torch.relu)
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    with FlopCounterMode(display=False) as counter:
        found = torch.autograd.grad(checkpoint(fused, a, b, use_reentrant=False, context_fn=contexts).sum(), (a, b))
    torch.testing.assert_close(found, torch.autograd.grad((a @ b).relu().sum(), (a, b)))
    assert counter.get_total_flops() == 3 * 2 * 8 * 16 * 24


@pytest.mark.parametrize("form", FORMS)
def test_fake_tensors(form):
    inputs = inputs_of()
    with FakeTensorMode() as mode:
        found = FORMS[form](*map(mode.from_tensor, inputs))
    for fake, real in zip(tree_leaves(found), tree_leaves(FORMS[form](*inputs)), strict=True):
        assert (fake.shape, fake.stride(), fake.dtype) == (real.shape, real.stride(), real.dtype)


class ReluIsTanh(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (torch.tanh if function is torch.relu else function)(*args, **kwargs or {})


class AtenReluIsTanh(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return (torch.tanh if function is torch.ops.aten.relu.default else function)(*args, **kwargs or {})


@pytest.mark.parametrize("mode", [ReluIsTanh, AtenReluIsTanh])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_mode_applies_while_it_is_active(mode, is_compiled):
    fused, a = fuse(lambda z: torch.relu(z)), integers(4, 4)
    function = torch.compile(lambda a: fused(a, a), backend="aot_eager") if is_compiled else lambda a: fused(a, a)
    for _ in range(2):
        assert torch.equal(function(a), (a @ a).relu())
        with mode():
            found, kernels = function(a), fused.explain(a, a).kernels
        assert torch.equal(found, (a @ a).tanh()) and kernels == fused.explain(a, a).kernels


def test_a_default_device_keeps_the_kernel():
    a, b = torch.tensor([[256.0, 1.0]]).bfloat16(), torch.ones(2, 1).bfloat16()
    with torch.device("meta"):
        assert fuse(lambda z: z - 256)(a, b).item() == 1  # plainly, 257 would round to 256


def test_plain_results_are_new_arrays_and_out_is_checked():
    a, bias = integers(4, 4), integers(4)
    with FlopCounterMode(display=False):
        first, second, third = fuse(lambda z, bias: (z, z, bias))(a, a, bias)
        with pytest.raises(postlude.ArgumentError, match="out has shapes"):
            PORTABLE(a, a, bias, out=torch.empty(2, 4, 4))
    assert len({x.data_ptr() for x in (first, second, third, bias)}) == 4


def test_plain_operations_write_to_their_arguments():
    fused, a = fuse(lambda z, residual: residual.add_(z)), integers(4, 4)
    traced = make_fx(lambda a, residual: fused(a, a, residual))(a, torch.zeros(4, 4))
    assert traced(a, residual := torch.ones(4, 4)) is residual
    assert torch.equal(residual, a @ a + 1)


def test_text_still_checks_its_indices():
    fused, a = fuse("accum[rows]"), integers(4, 4)
    traced = make_fx(lambda a, rows: fused(a, a, rows))(a, torch.tensor([3]))
    for run in (traced, lambda a, rows: torch.vmap(lambda rows: fused(a, a, rows))(rows[None])[0]):
        assert torch.equal(run(a, torch.tensor([1])), (a @ a)[[1]])
        with pytest.raises((IndexError, RuntimeError), match="index"):
            run(a, torch.tensor([4]))


def test_a_derived_graph_keeps_pytorchs_slopes_at_kinks():
    """DTensors run such graphs on each rank."""
    a, b = torch.tensor([[-3.0, 0, 3, 6]], requires_grad=True), torch.eye(4)
    for function in (F.hardswish, F.relu6, torch.sinc):
        fused = fuse(function)
        derived = postlude.jit(Derived(fused._specialiser.find(fused._specialiser.call((a, b), {}))[0].traced.graph))
        with FlopCounterMode(display=False):
            found = torch.autograd.grad(derived(a, b)[0].sum(), a)
        torch.testing.assert_close(found, torch.autograd.grad(function(a @ b).sum(), a))


@pytest.mark.filterwarnings("ignore:.*side effects")
def test_a_strict_export_reads_what_the_model_has_just_written():
    settings = {"factor": 1}
    fused = fuse(lambda z: z * settings["factor"])

    def function(a, b, *_):
        settings["factor"] = 3
        return fused(a, b[0])

    inputs = inputs_of()
    assert torch.equal(exported(function, inputs, strict=True).module()(*inputs), inputs[0] @ inputs[1][0] * 3)
