"""Gradients of a fused call, against finite differences and against PyTorch's own."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import postlude
import workloads
from helpers import integers
from peers import as_tuple, check_accuracy, relative_error
from postlude import _core
from postlude._torch.autograd import gradients as autograd

M, N, K = 4, 6, 3
LABELS = torch.tensor([1, -100, 5, 1])


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype).requires_grad_() for shape in shapes]


def gradients(function, inputs):
    """Of a fixed random weighting of the results."""
    results = [x for x in as_tuple(function(*inputs)) if x.requires_grad]
    random = torch.Generator().manual_seed(1)
    seeds = [torch.randn(x.shape, generator=random).bfloat16().to(x) for x in results]
    wanted = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    return torch.autograd.grad(results, wanted, seeds, allow_unused=True)


def plainly(function):
    return lambda a, b, *arguments: function(a @ b, *arguments)


def assert_as_in_pytorch(function, *inputs, target="reference"):
    fused = postlude.fuse(function, target=target)
    torch.testing.assert_close(fused(*inputs), plainly(function)(*inputs))
    torch.testing.assert_close(gradients(fused, inputs), gradients(plainly(function), inputs))


COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "isnan", "signbit"}


@pytest.mark.parametrize("name", [x for x in _core.operation_names() if x not in COMPARISONS and "bitwise" not in x])
def test_each_formula_in_the_table(name):
    arity = len(_core.language_functions()[name]) if name != "gelu" else 1
    text = "where(accum > 0.5, accum, y)" if name == "where" else f"{name}({', '.join(['accum', 'y'][:arity])})"
    a = (torch.rand(M, 2, dtype=torch.float64) * 0.8 + 0.1 + (name == "acosh")).requires_grad_()
    y = (torch.rand(M, 2, dtype=torch.float64) + 0.1).requires_grad_()
    fused = postlude.fuse(text, target="reference")
    assert gradcheck(lambda a, y: fused(a, torch.eye(2).double(), *[y][: arity - 1]), (a, y), fast_mode=True)


def rotate(x, cos):
    even, odd = x[:, 0::2], x[:, 1::2]
    return torch.stack([even * cos - odd, odd * cos + even], -1).flatten(-2)


def in_place(x, row):
    x = x + row
    x[:, 1:3] *= row[:2]
    x[0] = 2.0
    return x.relu_()


def scaled_without_gradient(x):
    with torch.no_grad():
        scale = x.abs().amax(-1, keepdim=True)
    return x / scale


# The function, then each argument or its shape.
CASES = {
    "plain": (lambda x: x,),
    "linear": (workloads.bias_residual, (N,), (M, N)),
    "gelu": (workloads.gelu_saving_input, (N,)),
    "swiglu": (workloads.swiglu,),
    "mixed": (workloads.mixed_dag, 0.75, (M, N), (), (M, N), (M, 1), (N,)),
    "layer_norm": (workloads.residual_layer_norm, (N,), (M, N), (N,), (N,)),
    "rms_norm": (lambda x, w: F.rms_norm(x, (N,), w), (N,)),
    "softmax": (lambda x: (x.softmax(-1), x.log_softmax(0)),),
    "cross_entropy": (lambda x, y, bias: F.cross_entropy(x + bias, y), LABELS, (N,)),
    "smoothed": (lambda x, y: F.cross_entropy(3 * torch.tanh(x / 3), y, label_smoothing=0.1), LABELS),
    "soft_labels": (lambda x, y: F.cross_entropy(x, y.softmax(-1)), (M, N)),
    "divergence": (lambda x, y: (x.softmax(-1) * (x.log_softmax(-1) - y)).sum(-1), (M, N)),
    "reductions": (lambda x: (x.prod(0), x.var(1), x.amin(), x.logsumexp(1), x.argmax(1), x.norm(3, dim=0)),),
    "rotate": (rotate, (M, 1)),
    "slices": (lambda x: (x.flip(1)[1:, 1::3].exp(), x[:, :2].T.sin(), x.roll(1, 1) * x),),
    "layouts": (lambda x, y: torch.cat([x.view(2, 2, N).permute(2, 0, 1), y.expand(1, 2, 2)]).square(), (2,)),
    "in_place": (in_place, (N,)),
    "table": (lambda x, table, at: x * table.exp()[at], (3, N), torch.tensor([2, 0, 2, 1])),
    "gathers": (lambda x, at: (x[at].sin()[:, at] * x[:, :4]).sum(0), torch.tensor([2, 0, 2, 1])),
    "constants": (lambda x, k: x * torch.tensor([1.0, 2, 3, 4, 5, 6]) + torch.arange(N) * x**k, 2),
    "no_product": (lambda x, row: row.exp(), (N,)),
}


def inputs_of(arguments):
    return [*leaves((M, K), (K, N)), *(leaves(x)[0] if isinstance(x, tuple) else x for x in arguments)]


@pytest.mark.parametrize("case", CASES)
def test_gradients_are_pytorchs(case):
    function, *arguments = CASES[case]
    assert_as_in_pytorch(function, *inputs_of(arguments))


@pytest.mark.parametrize("case", ["gelu", "swiglu", "mixed", "layer_norm", "cross_entropy", "table"])
def test_gradcheck_on_generated_code(target, case):
    function, *arguments = CASES[case]
    inputs = [
        x.detach().to(target.device).requires_grad_(x.requires_grad) if torch.is_tensor(x) else x
        for x in inputs_of(arguments)
    ]
    checks = {"check_undefined_grad": False, "nondet_tol": 1e-12 * (case == "table")}  # each pattern is a new kernel
    assert gradcheck(target.fuse(function), inputs, **checks)


@pytest.mark.parametrize("case", ["gelu", "layer_norm", "cross_entropy", "table", "softmax", "divergence"])
def test_second_derivatives_and_absent_gradients(case):
    function, *arguments = CASES[case]
    fused = postlude.fuse(function, target="reference")
    assert gradcheck(fused, inputs_of(arguments), fast_mode=True)
    assert gradgradcheck(fused, inputs_of(arguments), fast_mode=True)


@pytest.mark.parametrize(
    ("a", "b"),
    [((3,), (3,)), ((3,), (3, 5)), ((4, 3), (3,)), ((2, 4, 3), (3, 5)), ((4, 3), (2, 3, 5)), ((3,), (2, 3, 5)),
     ((2, 4, 3), (3,)), ((2, 1, 4, 3), (3, 3, 5)), ((0, 3), (3, 5)), ((4, 0), (0, 5)), ((4, 3), (3, 0))],
)  # fmt: skip
def test_matmuls_shapes(a, b):
    assert_as_in_pytorch(lambda x, scale: (x * scale).sin(), *leaves(a, b, ()))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + (x.round() - x).detach(),
        lambda x: x * x.data,
        scaled_without_gradient,
        lambda x: (x.detach() * 2, x * 2),
        lambda x: x.log_softmax(1).detach().sum(1) * x.sum(1),
        lambda x: (x * 2).detach_() * x,
        lambda x: x / x.abs().amax().detach().clamp_(min=0.5),
        lambda x: (x * 2).detach().mul_(x) + x,
        lambda x: F.embedding(torch.tensor([0, 1, 1, 3]), x, padding_idx=1),
    ],
)
def test_detaching_stops_a_gradient(function):
    assert_as_in_pytorch(function, *leaves((M, K), (K, N)))


@pytest.mark.parametrize(
    "function",
    [
        torch.relu,
        torch.abs,
        F.normalize,
        lambda x: x.amax(1),
        lambda x: x.prod(1),
        lambda x: x.std(1),
        lambda x: x.norm(3, dim=1),
        lambda x: F.elu(x * 1000),
        lambda x: torch.maximum(x, x.flip(1)),
        lambda x: torch.logaddexp(x, x.flip(1) * 2),
    ],
)
def test_zeros_and_ties(function):
    a, b = integers(8, K, dtype=torch.float64, bound=1), integers(K, N, dtype=torch.float64, bound=1)
    a[0] = 0
    assert_as_in_pytorch(function, a.requires_grad_(), b.requires_grad_())


@pytest.mark.parametrize("name", ["bias_gelu", "swiglu", "residual_layer_norm", "cross_entropy"])
def test_gradients_are_as_accurate_as_pytorchs(target, name):
    letters = {"bias_gelu": "r", "swiglu": "", "residual_layer_norm": "rtrr", "cross_entropy": "l"}[name]
    function = getattr(workloads, name)
    inputs = workloads.Workload(name, function, 200, 256, 72, letters, torch.bfloat16).inputs(target.device)
    inputs = [x.requires_grad_(x.is_floating_point()) for x in inputs]
    wide = [x.detach().double().requires_grad_() if x.requires_grad else x for x in inputs]
    found = gradients(target.fuse(function), inputs)
    check_accuracy(found, gradients(plainly(function), inputs), gradients(plainly(function), wide))
    assert found[1].stride() == inputs[1].stride()


@pytest.fixture
def small_chunks(monkeypatch):
    """The number of chunks in each backward pass that has them. No gradient comes early."""
    counts, plan, plan_gradients = [], autograd._Backward.__init__, _core.plan_gradients

    def counting(self, backward, *args):
        for graph in (x.graph for x in backward.rounds):
            phases = {graph[node].index for node in graph.order() if graph[node].kind is _core.NodeKind.MATMUL}
            counts.extend([max(phases)] if any(phases) else [])
        plan(self, backward, *args)

    monkeypatch.setattr(autograd.CHUNK_SIZES, "smallest", 1)
    monkeypatch.setattr(autograd._Backward, "__init__", counting)
    monkeypatch.setattr(_core, "plan_gradients", lambda *args: plan_gradients(*args[:-1], True))
    return counts


@pytest.mark.parametrize(
    ("a", "b"),
    [((5, K), (K, 37)), ((37, K), (K, 5)), ((2, 19, K), (K, 5)), ((19, 2, K), (19, K, 5)), ((2, 3, K), (K, 37))],
)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, bias, tile, y: F.cross_entropy((x + bias + tile).flatten(0, -2), y.flatten(), label_smoothing=0.1),
        lambda x, bias, tile, y: ((x * bias).amax(-1), (x + tile).var(-1)),
        lambda x, bias, tile, y: (x.tanh() * bias[y][..., None]).square().mean(),
    ],
)
def test_chunks(small_chunks, function, a, b):
    a, b = leaves(a, b)
    shape = (a @ b).shape
    assert_as_in_pytorch(function, a, b, *leaves(shape[-1:], shape), torch.randint(shape[-1], shape[:-1]))
    assert small_chunks and min(small_chunks) > 1


@pytest.mark.parametrize(("rows", "columns"), [(40, 23), (23, 40)])
@pytest.mark.parametrize(
    "loss",
    [
        lambda x, table, tokens, picks: F.cross_entropy(table[tokens] @ table.T, tokens),
        lambda x, table, tokens, picks: ((x @ table.T).logsumexp(1, True) - (x @ table.T).gather(1, picks)).sum(),
        lambda x, table, tokens, picks: (
            ((x @ table.T) * table[:, 0][picks[:, :1]] * (x[tokens % 5] * 2).sum()).sin().sum()
        ),
    ],
    ids=["embedding", "many picks", "gathered factors"],
)
def test_chunks_with_scatters(small_chunks, loss, rows, columns):
    inputs = *leaves((rows, K), (columns, K)), torch.randint(columns, (rows,)), torch.randint(columns, (rows, 11))
    torch.testing.assert_close(gradients(postlude.jit(loss, target="reference"), inputs), gradients(loss, inputs))
    assert small_chunks and min(small_chunks) > 1


@pytest.mark.parametrize("is_soft", [False, True])
def test_chunks_of_rows_that_are_masked_whole(target, small_chunks, is_soft):
    def function(x, mask, labels):
        return F.cross_entropy(x + mask, labels, reduction="none")

    a, b = (x.requires_grad_() for x in target.put(*target.operands(40, 2100, 16)))
    mask = torch.finfo(torch.float32).min * (torch.arange(40) % 2)[:, None]
    labels = torch.randn(40, 2100).softmax(-1).requires_grad_() if is_soft else torch.randint(2100, (40,))
    inputs = a, b, *(x.to(target.device) for x in (mask, labels))
    exact = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
    check_accuracy(
        gradients(target.fuse(function), inputs),
        gradients(plainly(function), inputs),
        gradients(plainly(function), exact),
    )
    assert small_chunks


def test_a_deep_product_keeps_a_quarter_unrounded(target, small_chunks):
    m, n, k = 48, 1024, 2048
    a, b = (torch.randn(rows, k).to(target.device, torch.bfloat16).requires_grad_() for rows in (m, n))
    labels = torch.arange(m, device=target.device) * 7
    with torch.no_grad():  # a confident model, whose gradient is what is left when two large numbers cancel
        b.mul_(k**-0.5)[labels] += a * 12 / k
    fused, plain = target.fuse(workloads.cross_entropy), plainly(lambda x, y: F.cross_entropy(x, y, reduction="none"))
    inputs = a, b.detach().T.requires_grad_(), labels
    wide = [x.detach().double().requires_grad_() for x in inputs[:2]]
    expected, exact = gradients(plainly(workloads.cross_entropy), inputs), gradients(plain, [*wide, labels])
    found = gradients(fused, inputs)
    assert small_chunks == [8]
    losses = fused(*inputs)
    assert max(x.numel() for x in losses.grad_fn.saved_tensors[2:] if x is not None) == m * n // 4
    check_accuracy(found, expected, exact)


def test_cross_entropy_holds_nothing_like_its_logits(target):
    m, n, k = 512, 33_001, 16
    inputs = workloads.Workload("", workloads.cross_entropy, m, n, k, "l", target.dtype).inputs(target.device)
    inputs = [x.requires_grad_(x.is_floating_point()) for x in inputs]
    with torch.profiler.profile(
        profile_memory=True, acc_events=True, activities=[torch.profiler.ProfilerActivity.CPU]
    ) as profile:
        found = gradients(target.fuse(workloads.cross_entropy, strict=True), inputs)
    largest = max(max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events())
    assert 0 < largest < m * n * target.dtype.itemsize / 4
    wide = [x.detach().double().requires_grad_() if x.requires_grad else x for x in inputs]
    exact = gradients(plainly(lambda x, y: F.cross_entropy(x, y, reduction="none")), wide)
    check_accuracy(found, gradients(plainly(workloads.cross_entropy), inputs), exact)


def saved_bytes(function, *inputs):
    """What autograd holds beyond the inputs and results."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        results = as_tuple(postlude.fuse(function, target="reference")(*inputs))
    known = {x.data_ptr() for x in (*inputs, *results)}
    return sum(x.nbytes for x in saved if x.data_ptr() not in known)


def test_only_what_the_backward_pass_needs_is_kept():
    a, b, bias, residual = leaves((M, K), (K, N), (N,), (M, N))
    assert saved_bytes(workloads.bias_residual, a, b, bias, residual) == 0
    assert saved_bytes(workloads.gelu_saving_input, a, b, bias) == 0
    assert saved_bytes(lambda x, bias: (x + bias).relu(), a, b, bias) == 0
    assert saved_bytes(workloads.bias_gelu, a, b, bias) == M * N * 8
    assert saved_bytes(lambda x: x.logsumexp(1).sum(), a, b) == M * 8


def test_arguments_of_every_kind():
    def function(x, pair, absent, *, scale, mode):
        return {"gelu": F.gelu}[mode](x * pair[0] + pair[1]["bias"] + absent) * scale

    a, b, weight, bias = inputs = leaves((M, K), (K, N), (N,), (N,))
    fused = postlude.fuse(function, target="reference")
    for scale in (2.0, 3.0):
        found = fused(a, b, (weight, {"bias": bias}), postlude.missing(torch.float64, 1), scale=scale, mode="gelu")
        expected = F.gelu(a @ b * weight + bias + 1) * scale
        torch.testing.assert_close(
            torch.autograd.grad(found.sum(), inputs), torch.autograd.grad(expected.sum(), inputs)
        )


def test_each_call_follows_the_grad_mode_and_its_inputs():
    fused, (a, b, bias) = postlude.fuse(workloads.bias_gelu, target="reference"), leaves((M, K), (K, N), (N,))
    with torch.no_grad():
        assert not fused(a, b, bias).requires_grad
    assert fused.explain(a, b, bias).loads.keys() == {"accum", "bias"}
    for frozen in range(3):
        assert_as_in_pytorch(
            workloads.bias_gelu, *(x.detach() if i == frozen else x for i, x in enumerate((a, b, bias)))
        )
    found = gradients(lambda *inputs: checkpoint(fused, *inputs, use_reentrant=False), (a, b, bias))
    torch.testing.assert_close(found, gradients(fused, (a, b, bias)))


def test_autocast(target):
    inputs = [
        x.to(target.device).requires_grad_() for x in (torch.randn(70, 72), torch.randn(72, 136) / 8, torch.randn(136))
    ]
    with torch.autocast(target.device, torch.bfloat16):
        found, plain = (gradients(f, inputs) for f in (target.fuse(workloads.bias_gelu), plainly(workloads.bias_gelu)))
    check_accuracy(found, plain, gradients(plainly(workloads.bias_gelu), inputs))


def test_eight_bit_operands():
    a, b, scale = integers(M, K), integers(K, N), integers(N).requires_grad_()
    fused = postlude.fuse(lambda x, scale: x * scale, target="reference")
    fused(a.to(torch.int8), b.to(torch.int8), scale).sum().backward()
    assert torch.equal(scale.grad, (a @ b).sum(0))
    narrow = a.to(torch.float8_e4m3fn).requires_grad_()
    fused(narrow, b.to(narrow.dtype), scale).sum().backward()
    assert torch.equal(narrow.grad.float(), (scale @ b.T).to(narrow.dtype).float().expand(M, K))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def doubled_unseen(x):
    with torch.no_grad():
        x *= 2
    return x


def test_a_write_under_no_grad_leaves_the_gradient_as_it_was():
    assert_as_in_pytorch(lambda x: doubled_unseen(x * 3).sin(), *leaves((M, K), (K, N)))


def clamped_unseen(x):
    x.data.clamp_(-1, 1)
    return x


def rounded_unseen(x):
    x.data = x.round()
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (Reversed.apply, "autograd.Function"),
        (clamped_unseen, "in place through .data"),
        (rounded_unseen, "assigns to .data"),
        (lambda x: F.embedding(torch.arange(M), x, scale_grad_by_freq=True), "scale_grad_by_freq"),
    ],
)
def test_what_would_give_a_wrong_gradient_is_refused(function, message):
    fused, (a, b) = postlude.fuse(lambda x: function(x), target="reference"), leaves((M, K), (K, N))
    torch.testing.assert_close(fused(a.detach(), b.detach()), function((a @ b).detach()))
    with pytest.raises(postlude.UnsupportedError, match=message):
        fused(a, b)


def test_out_is_refused_with_gradients():
    a, b, out = leaves((M, K), (K, N), (M, N))
    for call in ((a, b, out.detach()), (a.detach(), b.detach(), out)):
        with pytest.raises(postlude.ArgumentError, match="needs a gradient"):
            postlude.fuse(torch.relu)(*call[:2], out=call[2])


def test_an_input_changed_before_the_backward_pass_is_noticed():
    a, b = leaves((M, K), (K, N))
    hidden = a * 1
    result = postlude.fuse(torch.sin, target="reference")(hidden, b)
    hidden += 1
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


@pytest.mark.parametrize("function", [workloads.swiglu, lambda x: x.logsumexp(-1)])
def test_b_as_a_tuple(small_chunks, function):
    a, *weights = inputs = leaves((2, M, K), (7, K), (9, K))
    fused = postlude.fuse(function, target="reference")
    found = gradients(lambda *_: fused(a, tuple(x.T for x in weights)), inputs)
    torch.testing.assert_close(found, gradients(lambda *_: function(a @ torch.cat(weights).T), inputs))


@pytest.mark.parametrize("ends", [[3, 3, 40, 50], [0, 0, 0, 0], [50, 50, 50, 50], [20, -4, 9, 45], [1, 2, 3, 99]])
@pytest.mark.parametrize("reduces", [False, True])
def test_groups(target, ends, reduces):
    def function(x, bias):
        return (x + bias).logsumexp(-1) if reduces else workloads.swiglu(x + bias)

    def plain(a, gate, up, bias):
        groups = (torch.arange(len(a))[:, None] >= torch.tensor(ends).cummax(0).values).sum(1).to(a.device)
        weights = F.pad(torch.cat([gate, up], 1), (0, 0, 0, 0, 0, 1))[groups]
        return function((weights @ a[:, :, None])[..., 0], bias[groups.clamp(max=3)])

    def fused(a, gate, up, bias):
        b = postlude.grouped((gate.mT, up.mT), torch.tensor(ends, dtype=torch.int32, device=a.device))
        return target.fuse(function)(a, b, postlude.per_group(bias))

    shapes = (50, 16), (4, 24, 16), (4, 24, 16), (4, 48)
    inputs = [(target.normal(*shape) / 2).to(target.device).requires_grad_() for shape in shapes]
    exact = gradients(plain, [x.detach().double().requires_grad_() for x in inputs])
    for found, truth in zip(gradients(fused, inputs), exact, strict=True):
        assert relative_error(found, truth) < (1e-5 if target.device == "cpu" else 1e-2)


@pytest.mark.parametrize(
    "function", [clamped_unseen, rounded_unseen, lambda y: F.embedding(torch.arange(M), y, scale_grad_by_freq=True)]
)
def test_only_a_tensor_that_needs_a_gradient_can_lose_it(function):
    a, b, y = leaves((M, K), (K, N), (M, N))
    assert_as_in_pytorch(lambda x, y: x * function(y * 2), a, b, y.detach())
    with pytest.raises(postlude.UnsupportedError, match="cannot be differentiated"):
        postlude.fuse(lambda x, y: x * function(y * 2), target="reference")(a.detach(), b.detach(), y)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x + y).floor(),
        lambda x, y: x.sign() * y,
        lambda x, y: (x.exp(), y.round().sum()),
        lambda x, y: (x * y.ceil()).logsumexp(1),
        lambda x, y: (x.trunc() * y).logsumexp(1),
        lambda x, y: x.div(y, rounding_mode="floor").amax(0),
        lambda x, y: x.floor() + y.floor().detach() + (y > 0) + y.long(),
    ],
)
def test_a_flat_operation_has_a_gradient_of_zeros(function):
    assert_as_in_pytorch(function, *leaves((M, K), (K, N), (N,)))
