"""PyTorch's own database of operations and samples, for values and gradients, as they are and rounded onto kinks.

Each sample's first tensor becomes a product. An operation may be refused, by its own name, and nothing may be wrong.
"""

import itertools
import re
import warnings

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

import postlude
from helpers import stable_top_k

pytest.importorskip("expecttest", reason="PyTorch's database imports it")
with torch.random.fork_rng([]), warnings.catch_warnings():
    from torch.testing._internal.common_methods_invocations import op_db

# Their results are whatever the memory held.
UNINITIALISED = re.compile(r"(new_)?empty")
OPERATIONS = [op for op in op_db if not UNINITIALISED.match(op.name)]
MOST_ELEMENTS = 4096
# So that a tracer that refused everything would not pass.
SUPPORTED = {
    *("add", "clamp", "sinc", "xlogy", "logit", "atan2", "softmax", "amax", "max.reduction_with_dim", "std", "cat"),
    *("topk", "cdist"),
    *(f"nn.functional.{name}" for name in ("relu6", "hardswish", "binary_cross_entropy", "cosine_similarity")),
    *(f"nn.functional.{name}" for name in ("cross_entropy", "layer_norm", "normalize", "huber_loss", "softshrink")),
}

# Halves and whole numbers are where most kinks lie, and among so few values there are ties and zeros.
ROUNDINGS = {
    "as sampled": lambda x: x,
    "to whole numbers": torch.round,
    "to halves": lambda x: (x / 2).round() / 2,
    "to threes": lambda x: (x / 3).round() * 3,
    "to zero": torch.zeros_like,
}


def is_dense_tensor(x):
    return torch.is_tensor(x) and x.layout == torch.strided


def is_floating(x):
    return torch.is_tensor(x) and x.is_floating_point()


class Place(int):
    """Stands for one of a sample's tensors."""


def filled(x, tensors):
    if type(x) in (tuple, list):
        return type(x)([filled(item, tensors) for item in x])
    return tensors[x] if type(x) is Place else x


class Sample:
    """A call of `function`, as an epilogue of `a @ b` and the sample's other tensors."""

    def __init__(self, function, sample, rounding):
        call = (sample.input, *sample.args), sample.kwargs
        places = map(Place, itertools.count())
        args, kwargs = tree_map_only(torch.Tensor, lambda _: next(places), call)
        self.tensors = [rounding(x) if is_floating(x) else x for x in tree_leaves(call) if torch.is_tensor(x)]
        self.text = str(tree_map_only(torch.Tensor, lambda x: tuple(x.shape), call))
        self.has_product = bool(self.tensors) and self.tensors[0].dtype == torch.float64
        shape = self.tensors[0].shape if self.has_product else None

        def plain(*tensors):
            results = function(*filled(args, tensors), **{name: filled(x, tensors) for name, x in kwargs.items()})
            return tuple(results) if isinstance(results, tuple | list) else (results,)

        def epilogue(accum, *tensors):
            return plain(*tensors) if shape is None else plain(accum.reshape(shape), *tensors)

        self.call, self.epilogue = plain, epilogue

    def inputs(self, differentiable):
        """A floating first tensor is a column times one."""
        tensors = [x.detach().clone().requires_grad_(differentiable and is_floating(x)) for x in self.tensors]
        if not self.has_product:
            return torch.ones(1, 1), torch.ones(1, 1), *tensors
        return tensors[0].reshape(-1, 1), torch.ones(1, 1, dtype=torch.float64), *tensors[1:]


class CalledNames(TorchFunctionMode):
    """Notes what plain PyTorch calls, and settles the ties that it leaves open."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.add(function.__name__)
        return (stable_top_k if function is torch.topk else function)(*args, **kwargs or {})


def gradients_of(results, inputs):
    """With seeds that differ from element to element, and are the same in each run."""
    results = [x for x in results if x.requires_grad]
    inputs = [x for x in inputs if x.requires_grad]
    seeds = [(torch.arange(x.numel()).cos() + 1.5).to(x.dtype).view(x.shape) for x in results]
    if not results or not inputs:
        return [torch.zeros_like(x) for x in inputs]
    return torch.autograd.grad(results, inputs, seeds, materialize_grads=True)


def has_drawn(state, found, expected):
    """Whether the generator has left `state`. Random bits are not PyTorch's, so only shapes and dtypes must agree."""
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
    return not torch.equal(state, torch.get_rng_state())


def compare(sample, differentiable, target):
    """Returns whether the sample was run, and not refused."""
    a, b, *expected_arguments = inputs = sample.inputs(differentiable)
    try:
        with CalledNames() as called:
            expected = sample.epilogue(a @ b, *expected_arguments)
        expected_gradients = gradients_of(expected, inputs)
    except Exception:  # rounding has made the sample invalid, or PyTorch has no such gradient
        return True
    if not expected or not all(map(torch.is_tensor, expected)):
        return False
    inputs, state = sample.inputs(differentiable), torch.get_rng_state()
    try:
        found = postlude.fuse(sample.epilogue, target=target)(*inputs)
        gradients = gradients_of(found, inputs)
    except postlude.Error as error:
        message = str(error).splitlines()[0]
        assert "as_strided" not in message or any("as_strided" in name for name in called.names), message
        assert any(name in message or name.endswith("item__") for name in called.names - {"reshape"}), message
        return False
    if has_drawn(state, found, expected):
        return True
    close = {"rtol": 1e-6, "atol": 1e-9, "equal_nan": True}
    if any(x.dtype in (torch.float32, torch.float16, torch.bfloat16) for x in expected):
        close.update(rtol=2e-4, atol=2e-5)
    torch.testing.assert_close(found, expected, **close)
    torch.testing.assert_close(inputs[2:], expected_arguments, **close)
    for ours, theirs in zip(found, expected, strict=True):
        assert theirs.requires_grad or not (ours.requires_grad and all(x.numel() for x in (ours, *inputs)))
    for ours, theirs in zip(gradients, expected_gradients, strict=True):
        # Where PyTorch's formula meets 0 * inf, a finite limit is no mistake.
        torch.testing.assert_close(ours.where(~theirs.isnan(), torch.nan), theirs, **close, msg="gradient: {}".format)
    return True


def samples_of(op, dtype, count):
    """Spread over all that there are."""
    samples = list(itertools.islice(op.sample_inputs_func(op, "cpu", dtype, False), 200))
    samples = [
        sample
        for sample in samples
        if all(
            is_dense_tensor(x) and x.numel() <= MOST_ELEMENTS and not x.is_complex()
            for x in tree_leaves((sample.input, sample.args, sample.kwargs))
            if torch.is_tensor(x)
        )
    ]
    return samples[:: -(-len(samples) // count) or 1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", OPERATIONS, ids=lambda op: op.full_name)
def test_an_operation_is_right_or_is_refused_by_name(op, pytestconfig):
    count, target = pytestconfig.getoption("--samples"), pytestconfig.getoption("--opinfo-target")
    for dtype in filter(lambda dtype: op.supports_dtype(dtype, "cpu"), (torch.float64, torch.int64, torch.bool)):
        is_real = dtype.is_floating_point
        for index, drawn in enumerate(samples_of(op, dtype, count if is_real else -(-count // 4))):
            # Every other sample takes the operation's in-place form, if it has one.
            function = op.inplace_variant if index % 2 and op.inplace_variant else op.op
            for name in ROUNDINGS if is_real else ["as sampled"]:
                sample = Sample(function, drawn, ROUNDINGS[name])
                try:
                    was_run = compare(sample, is_real and op.supports_autograd, target)
                except AssertionError as error:
                    raise AssertionError(f"{function}{sample.text}, {name}: {error}") from None
                if not was_run:
                    assert op.full_name not in SUPPORTED, f"{function}{sample.text} was refused"
                    break


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "op", [op for op in OPERATIONS if op.supports_dtype(torch.float64, "cpu")], ids=lambda op: op.full_name
)
def test_a_trace_is_right_at_each_size_that_finds_it(op, pytestconfig):
    """Each extent that equals the first tensor's first one is changed with it."""
    for drawn in samples_of(op, torch.float64, -(-pytestconfig.getoption("--samples") // 4)):
        sample = Sample(op.op, drawn, ROUNDINGS["as sampled"])
        if not sample.has_product or min(sample.tensors[0].shape[:1], default=0) < 2:
            continue
        extent, fused = (
            len(sample.tensors[0]),
            postlude.jit(sample.call, target=pytestconfig.getoption("--opinfo-target")),
        )
        for other in (extent, extent + 3, max(extent - 1, 2)):
            tensors = [resized(x, extent, other) for x in sample.tensors]
            try:
                with CalledNames():
                    expected = sample.call(*(x.clone() for x in tensors))
            except Exception:  # the sample's other arguments do not suit this size
                continue
            state = torch.get_rng_state()
            try:
                found = fused(*tensors)
            except postlude.Error:
                assert other == extent, f"{sample.text} is refused only at {other}"
                break
            if not has_drawn(state, found, expected):
                torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-5, equal_nan=True)


def resized(x, extent, other):
    for dim, own in enumerate(x.shape):
        x = x.index_select(dim, torch.arange(other) % extent) if own == extent else x
    return x
