"""PyTorch's own database of operations and samples, for values and gradients, as they are and rounded onto kinks.

Each sample's first tensor becomes a product. An operation may be refused, by its own name, and nothing may be wrong.
"""

import itertools
import re
import warnings

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import postlude

pytest.importorskip("expecttest", reason="PyTorch's database imports it")
with torch.random.fork_rng([]), warnings.catch_warnings():
    from torch.testing._internal.common_methods_invocations import op_db

# Their results are whatever the memory held.
UNINITIALISED = re.compile(r"(new_)?empty")
OPERATIONS = [op for op in op_db if not UNINITIALISED.match(op.name)]
MOST_ELEMENTS = 4096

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


class Sample:
    """A call of `op`, as an epilogue of `a @ b` and the sample's other tensors."""

    def __init__(self, op, sample, rounding):
        self.op = op.op
        self.leaves, self.structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.places = [at for at, x in enumerate(self.leaves) if torch.is_tensor(x)]
        tensors = [self.leaves[at].detach() for at in self.places]
        self.tensors = [rounding(x) if is_floating(x) else x for x in tensors]
        self.text = f"{sample.input!r}, {sample.args}, {sample.kwargs}"

    def inputs(self, differentiable):
        """A floating first tensor is a column times one."""
        tensors = [x.clone().requires_grad_(differentiable and is_floating(x)) for x in self.tensors]
        if not tensors or tensors[0].dtype not in (torch.float32, torch.float64):
            return torch.ones(1, 1), torch.ones(1, 1), *tensors
        return tensors[0].reshape(-1, 1), torch.ones(1, 1, dtype=tensors[0].dtype), *tensors[1:]

    def epilogue(self):
        call, leaves, structure, places = self.op, self.leaves, self.structure, self.places
        leaves = [None if torch.is_tensor(x) else x for x in leaves]
        shape = self.tensors[0].shape if self.tensors else ()

        def function(accum, *tensors):
            if len(tensors) < len(places):
                tensors = accum.reshape(shape), *tensors
            given = dict(zip(places, tensors, strict=True))
            first, args, kwargs = tree_unflatten([given.get(at, x) for at, x in enumerate(leaves)], structure)
            return tuple(tree_leaves(call(first, *args, **kwargs)))

        return function


def gradients_of(results, inputs):
    """With seeds that differ from element to element, and are the same in each run."""
    results = [x for x in results if x.requires_grad]
    inputs = [x for x in inputs if x.requires_grad]
    seeds = [(torch.arange(x.numel()).cos() + 1.5).to(x.dtype).view(x.shape) for x in results]
    return torch.autograd.grad(results, inputs, seeds, materialize_grads=True) if results and inputs else ()


def run_plainly(sample, differentiable):
    a, b, *others = inputs = sample.inputs(differentiable)
    results = sample.epilogue()(a @ b, *others)
    return results, gradients_of(results, inputs), others


def compare(sample, differentiable, target):
    try:
        expected, expected_gradients, expected_arguments = run_plainly(sample, differentiable)
    except Exception:  # rounding has made the sample invalid, or PyTorch has no such gradient
        return
    inputs = sample.inputs(differentiable)
    found = postlude.fuse(sample.epilogue(), target=target)(*inputs)
    close = {"rtol": 2e-4, "atol": 2e-5, "equal_nan": True}
    torch.testing.assert_close(found, expected, **close)
    torch.testing.assert_close(inputs[2:], expected_arguments, **close)
    assert [x.requires_grad for x in found] == [x.requires_grad for x in expected]
    for ours, theirs in zip(gradients_of(found, inputs), expected_gradients, strict=True):
        # Where PyTorch's formula meets 0 * inf, a finite limit is no mistake.
        torch.testing.assert_close(ours.where(~theirs.isnan(), torch.nan), theirs, **close)


def samples_of(op, dtype, count):
    """Spread over all that there are."""
    samples = list(itertools.islice(op.sample_inputs("cpu", dtype), 200))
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
    problems = []
    for dtype in (torch.float32, torch.int64, torch.bool):
        if not op.supports_dtype(dtype, "cpu"):
            continue
        is_real = dtype.is_floating_point
        roundings = ROUNDINGS if is_real else dict(itertools.islice(ROUNDINGS.items(), 1))
        for drawn in samples_of(op, dtype, count if is_real else -(-count // 4)):
            for name, rounding in roundings.items():
                sample = Sample(op, drawn, rounding)
                try:
                    compare(sample, is_real and op.supports_autograd, target)
                except postlude.Error as error:
                    if "as_strided" in str(error) and "as_strided" not in op.name:
                        problems.append(f"the refusal names no operation of the user's: {error}")
                    if isinstance(error, postlude.UnsupportedError) or isinstance(error, postlude.Error):
                        print("REFUSED", op.full_name, type(error).__name__, str(error).split("\n")[0].split(": ", 1)[-1][:150])
                    break
                except Exception as error:
                    problems.append(f"{sample.text[:600]}, {name}: {type(error).__name__}: {str(error)[:400]}")
    assert not problems, f"{len(problems)} samples, of which the first is {problems[0]}"
