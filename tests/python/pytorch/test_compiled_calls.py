"""A `Fused` inside torch.compile. Most use AOTAutograd alone, which sees all that Inductor would and is far quicker."""

import dataclasses
import functools
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import postlude
import workloads
from helpers import integers
from peers import as_tuple

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def on_the_cpu(function):
    return postlude.fuse(function, target="reference")


def with_gradients(function, *inputs):
    results = as_tuple(function(*inputs))
    wanted = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    total = sum(x.float().sin().sum() for x in results if x.requires_grad)
    return results, torch.autograd.grad(total, wanted) if wanted else ()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_arguments_of_every_kind(backend):
    @on_the_cpu
    def fused(accum, pair, absent, *, alpha, activation, dtype, halves):
        first, second = activation(accum * pair[0] + pair[1]["bias"] + absent).chunk(halves, -1)
        return (first * alpha).to(dtype), [second.argmax(-1)]

    def model(a, b, weight, bias, alpha):
        absent = postlude.missing(torch.float32, 2)
        options = {"alpha": alpha, "activation": F.relu, "dtype": torch.float64, "halves": 2}
        value, (position,) = fused(a * 2, b, (weight, {"bias": bias}), absent, **options)
        return value + 1, position

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for rows, alpha in ((5, 0.5), (5, 2.0), (7, 3.0)):
        inputs = integers(rows, 4), integers(4, 6), integers(6), integers(6), alpha
        torch.testing.assert_close(compiled(*inputs), model(*inputs))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, bias: F.gelu(x + bias).flatten(0, 1)[1:],
        lambda x, bias: x + bias,
        lambda x, bias: (x * bias).logsumexp(-1).sum() / x.shape[1],
        lambda x, bias: (x + bias).unflatten(-1, (-1, 2)).logsumexp(-1),
        "def f(accum, bias): return relu(accum + bias), sum(accum, dim=[1])",
    ],
)
def test_one_graph_serves_every_size(function, training):
    fused, counter = on_the_cpu(function), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda a, b, bias: fused(a.cos(), b.T, bias), backend=counter, fullgraph=True)
    for batch, rows in ((2, 5), (3, 9), (7, 30)):
        inputs = [torch.randn(shape, requires_grad=training) for shape in ((batch, rows, 4), (48, 4), (48,))]
        torch._dynamo.mark_dynamic(inputs[0], [0, 1])
        expected = with_gradients(lambda a, b, bias: fused(a.cos(), b.T, bias), *inputs)
        torch.testing.assert_close(with_gradients(compiled, *inputs), expected)
    assert counter.frame_count == 1


def test_a_module_trains_under_inductor_and_autocast(target):
    class Layer(torch.nn.Linear):
        def __init__(self):
            super().__init__(72, 136, device=target.device)
            self.fused = target.fuse(workloads.bias_residual)

        def forward(self, x, residual):
            with torch.autocast(target.device, torch.bfloat16):
                return self.fused(x, self.weight.T, self.bias, residual) * 2

    layer, results = Layer(), []
    inputs = [torch.randn(shape, device=target.device, requires_grad=True) for shape in ((70, 72), (70, 136))]
    for model in (torch.compile(layer, fullgraph=True), layer):
        y = model(*inputs)
        results.append((y, torch.autograd.grad(y, [*inputs, *layer.parameters()], y.detach().sin())))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dynamic", [False, True])
def test_tuples_and_groups(dynamic):
    fused = on_the_cpu(lambda x, bias: workloads.swiglu(x + bias))

    def model(a, gate, up, bias, ends):
        dense = fused(a, (gate[0].T, up[0].T), bias[0])
        return dense, fused(a, postlude.grouped((gate.mT, up.mT), ends), postlude.per_group(bias))

    inputs = [torch.randn(shape, requires_grad=True) for shape in ((9, 4), (3, 5, 4), (3, 5, 4), (3, 10))]
    inputs.append(torch.tensor([2, 2, 8], dtype=torch.int32))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close(with_gradients(compiled, *inputs), with_gradients(model, *inputs))


def test_out_is_written():
    fused = on_the_cpu(workloads.bias_residual)
    compiled = torch.compile(lambda a, b, c: fused(a, b, 1.0, c, out=c) * 2, backend="aot_eager", fullgraph=True)
    a, b, residual = integers(5, 4), integers(4, 6), integers(5, 6)
    expected = a @ b + 1 + residual
    assert torch.equal(compiled(a, b, residual), expected * 2)
    assert torch.equal(residual, expected)


def test_a_graph_is_not_reused_for_another_function():
    compiled = torch.compile(lambda fused, a: fused(a, a.T), backend="aot_eager", fullgraph=True)
    a = integers(5, 4)
    for function in (torch.relu, torch.neg, lambda x: x.sum(0)):
        assert torch.equal(compiled(on_the_cpu(function), a), function(a @ a.T))


def scaling(factor):
    return lambda x: x * factor


@pytest.mark.parametrize(
    ("make", "fullgraph"),
    [(scaling, True), (torch.nn.LeakyReLU, False), (lambda factor: functools.partial(torch.mul, other=factor), False)],
)
def test_a_graph_is_not_reused_for_another_callable_argument(make, fullgraph):
    fused, a = on_the_cpu(lambda x, activation: activation(-x)), integers(5, 4)
    compiled = torch.compile(lambda a, activation: fused(a, a.T, activation), backend="aot_eager", fullgraph=fullgraph)
    for activation in map(make, (2, 3)):
        assert torch.equal(compiled(a, activation), activation(-a @ a.T))


@pytest.mark.parametrize("activation", [torch.tanh, torch.neg])
def test_a_backward_pass_sees_what_its_forward_pass_captured(activation):
    factor = 1.0
    fused = on_the_cpu(lambda x: activation(x * factor))
    compiled = torch.compile(lambda a: fused(a, a.T), backend="aot_eager", fullgraph=True)
    a, found, expected = torch.randn(5, 4, requires_grad=True), 0, 0
    for factor in (0.25, 0.5):
        found, expected = found + compiled(a).sum(), expected + activation(a @ a.T * factor).sum()
    torch.testing.assert_close(torch.autograd.grad(found, a), torch.autograd.grad(expected, a))


def test_a_warm_call_follows_the_default_dtype():
    fused, a = on_the_cpu(lambda x: x + torch.tensor(0.1)), torch.zeros(5, 4, dtype=torch.float64)
    compiled = torch.compile(lambda a: fused(a, a.T), backend="aot_eager", fullgraph=True)
    try:
        for dtype in (torch.float32, torch.float64):
            torch.set_default_dtype(dtype)
            assert torch.equal(compiled(a), a @ a.T + torch.tensor(0.1))
    finally:
        torch.set_default_dtype(torch.float32)


def test_constants_may_come_from_numbers_that_change():
    fused, a = on_the_cpu(lambda x, activation, absent: activation(x) + absent), integers(5, 4)

    def model(a, k):
        return fused(a, a.T, lambda x: x * k, 0.5) + fused(a, a.T, torch.neg, postlude.missing(a.dtype, k))

    compiled = torch.compile(model, backend="aot_eager")
    for k in (2, 3):
        assert torch.equal(compiled(a, k), a @ a.T * (k - 1) + k + 0.5)


@pytest.mark.parametrize(("text", "rows"), [("accum[:4]", (5, 3)), ("accum[:20]", (5, 30)), ("accum[::2]", (6, 7))])
def test_text_whose_shape_is_only_sometimes_in_proportion(text, rows):
    fused = on_the_cpu(text)
    compiled = torch.compile(lambda a, b: fused(a, b), backend="aot_eager", fullgraph=True, dynamic=True)
    for m in rows:
        a, b = integers(m, 11), integers(11, 13)
        assert torch.equal(compiled(a, b), fused(a, b))


def test_what_a_graph_cannot_hold_runs_outside_it():
    a = integers(5, 4)
    made_inside = torch.compile(lambda a: on_the_cpu(lambda x: x.relu())(a + 1, a.T) * 2, backend="eager")
    assert torch.equal(made_inside(a), ((a + 1) @ a.T).relu() * 2)
    fused, points = on_the_cpu(np.negative), a.numpy()
    assert np.array_equal(torch.compile(lambda x: fused(x, x.T), backend="eager")(points), -(points @ points.T))


def test_options_may_change_in_compiled_code():
    fused, a = on_the_cpu(torch.relu), integers(5, 4)
    compiled = torch.compile(lambda a: fused.with_options(strict=True)(a + 1, a.T) * 2, backend="eager")
    assert torch.equal(compiled(a), ((a + 1) @ a.T).relu() * 2)


def test_a_call_may_be_explained_in_compiled_code():
    fused, a, counter = postlude.fuse(torch.relu), integers(5, 4), CompileCounterWithBackend("eager")
    assert torch.equal(torch.compile(lambda a: a + fused.explain(a, a.T).kernels, backend=counter)(a), a + 1)
    assert counter.op_count == 2  # the transpose and the sum, and none of the tracer's


@dataclasses.dataclass(frozen=True)
class Settings:
    factors: tuple
    activation: object = torch.relu

    def __post_init__(self):
        object.__setattr__(self, "first", self.factors[0])


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    ("make", "function", "fullgraph"),
    [
        (lambda k: Settings((k, k / 2)), lambda x, s: s.activation(x) * sum(s.factors) + s.first, True),
        (lambda k: torch.Size([k]), lambda x, size: x * size.numel(), True),
        (lambda k: frozenset([k]), lambda x, members: x * max(members), False),
    ],
)
def test_a_constant_argument_may_hold_numbers_that_change(make, function, fullgraph, inside):
    fused, a = on_the_cpu(function), integers(5, 4)
    compiled = torch.compile(
        lambda a, given: fused(a, a.T, make(given) if inside else given), backend="aot_eager", fullgraph=fullgraph
    )
    for k in (2, 3, 4):
        assert torch.equal(compiled(a, k if inside else make(k)), function(a @ a.T, make(k)))


def test_errors_name_their_cause():
    fused = on_the_cpu(lambda x: x.sort().values)
    with pytest.raises(Exception, match="sort is not supported"):
        torch.compile(lambda a: fused(a, a.T), backend="aot_eager")(integers(5, 4))


def compiled_with_count(function, **options):
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, backend=counter, **options), counter


def test_a_new_value_of_the_state_needs_no_new_graph():
    factor, a = 0, integers(5, 4)
    fused = on_the_cpu(lambda x: x * factor)
    compiled, counter = compiled_with_count(lambda a: fused(a, a.T), fullgraph=True)
    for factor in range(12):
        assert torch.equal(compiled(a), a @ a.T * factor)
    assert counter.frame_count == 1


@pytest.mark.parametrize("is_passed", [False, True])
@pytest.mark.parametrize(
    "other",
    [torch.neg, torch.Tensor.double, torch.Tensor.detach, lambda x: x.sum(0), lambda x: (x,), lambda x: (x, x + 1)],
)
def test_state_may_change_the_kind_of_result(other, is_passed):
    def function(x):
        return other(x) if is_changed else x.relu()

    fused = on_the_cpu((lambda x, given: given(x)) if is_passed else function)
    compiled, _ = compiled_with_count(lambda a: fused(a, a.T, *[function] * is_passed), fullgraph=True)
    for is_changed in (False, True, False):  # noqa: B007
        for a in (integers(5, 4), integers(5, 4).requires_grad_()):
            found, expected = compiled(a), function(a @ a.T)
            torch.testing.assert_close(found, expected)
            assert type(found) is type(expected)
            assert [x.requires_grad for x in as_tuple(found)] == [x.requires_grad for x in as_tuple(expected)]


FACTOR = 1


def test_state_that_the_compiled_code_writes_is_read_afresh():
    factor, table, a = 1, {"factor": 1}, integers(5, 4)
    fused = on_the_cpu(lambda x: x * factor * table["factor"] * FACTOR)

    def by_cell(a):
        nonlocal factor
        factor += 1
        return fused(a, a.T)

    def by_item(a):
        table["factor"] += 1
        return fused(a, a.T)

    def by_global(a):
        global FACTOR
        FACTOR += 1
        return fused(a, a.T)

    for function in (by_cell, by_item, by_global):
        compiled, _ = compiled_with_count(function)
        for _ in range(2):
            assert torch.equal(compiled(a), a @ a.T * factor * table["factor"] * FACTOR)


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale, self.calls, self.seen = torch.nn.Parameter(integers(4, 6)), 2, 0, []
        self.fused = on_the_cpu(lambda x: x * self.scale)

    def forward(self, a, scale=None):
        self.calls += 1
        self.seen.append(1)
        if scale is not None:
            self.scale = scale
        return self.fused(a, self.weight)


def test_only_a_write_that_the_function_reads_breaks_the_graph():
    model, a = Counting(), integers(5, 4)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(a), a @ model.weight * 2)
    with pytest.raises(Exception, match="changes scale, and then calls"):
        compiled(a, 3)


def test_a_backward_pass_follows_saved_tensors_that_were_moved():
    factor = 1.0
    fused = on_the_cpu(lambda x: (x * factor).tanh())
    compiled, _ = compiled_with_count(lambda a: fused(a, a.T), fullgraph=True)
    a, found, expected = torch.randn(5, 4, requires_grad=True), 0, 0
    for factor in (0.25, 0.5):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            found = found + compiled(a).sum()
        expected = expected + (a @ a.T * factor).tanh().sum()
    factor = 3.0
    torch.testing.assert_close(torch.autograd.grad(found, a), torch.autograd.grad(expected, a))


def test_a_cuda_graph_follows_the_state(gpu):
    factor, (a, b) = 1, gpu.put(*gpu.operands(exact=True))
    fused = gpu.fuse(lambda x: x * factor)
    compiled = torch.compile(lambda a, b: fused(a, b) + 0, mode="reduce-overhead", fullgraph=True)
    for factor in (1, 1, 1, 1, 2, 2, 2, 2, 1):
        torch.compiler.cudagraph_mark_step_begin()
        assert torch.equal(compiled(a, b), a @ b * factor)


def test_a_graph_keeps_no_model_alive():
    model, a = Counting(), integers(5, 4)
    torch.compile(model, backend="aot_eager", fullgraph=True)(a).sum().backward()
    references = [weakref.ref(x) for x in (model, model.fused)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_backward_pass_outlives_the_fused_and_its_arguments():
    compiled, _ = compiled_with_count(lambda fused, a, activation: fused(a, a.T, activation), fullgraph=True)
    a = integers(5, 4).requires_grad_()
    y = compiled(on_the_cpu(lambda x, activation: activation(x)), a, scaling(3))
    gc.collect()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), a), torch.autograd.grad((a @ a.T * 3).sum(), a))


def test_a_function_sees_the_grad_mode_and_which_tensors_need_gradients():
    def function(x, bias):
        return F.hardswish(x) * (1 + x.requires_grad) + bias * (1 + bias.requires_grad) + torch.is_grad_enabled()

    def model(call, a, b, bias):
        with torch.no_grad():
            first = call(a, b, bias)
        return first + call(a, b, bias)

    compiled, _ = compiled_with_count(functools.partial(model, on_the_cpu(function)), fullgraph=True)
    plain = functools.partial(model, lambda a, b, bias: function(a @ b, bias))
    for of_a, of_bias in ((False, False), (True, False), (False, True)):
        inputs = integers(5, 4).requires_grad_(of_a), integers(4, 6), integers(6).requires_grad_(of_bias)
        torch.testing.assert_close(with_gradients(compiled, *inputs), with_gradients(plain, *inputs))


def test_an_array_that_the_compiled_code_writes_is_read_afresh():
    table, a = np.ones(2, np.float32), integers(5, 4)
    fused = on_the_cpu(lambda x: x * float(table[0]))

    def model(a):
        table[0] += 1
        return fused(a, a.T)

    with pytest.raises(Exception, match="changes an array, and then calls"):
        compiled_with_count(model, fullgraph=True)[0](a)


def test_writing_other_tensors_breaks_no_graph():
    weight, cache, a = integers(4, 6).add_(1), torch.zeros(5, 4), integers(5, 4)
    fused = on_the_cpu(lambda x: x * weight.dim())
    compiled, _ = compiled_with_count(lambda a: fused(cache.add_(a), weight), fullgraph=True)
    assert torch.equal(compiled(a), a @ weight * 2)
