"""A loss of one number, whose gradients are computed in the forward pass."""

import pytest
import torch
import torch.nn.functional as F

import postlude
from peers import check_accuracy
from postlude._torch.autograd import gradients as autograd

LOSSES = {
    "flattened": lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten(), label_smoothing=0.1),
    "shifted": lambda x, y: F.cross_entropy(x[:, :-1].flatten(0, 1), y[:, 1:].flatten(), reduction="sum"),
    "capped": lambda x, y: F.cross_entropy((x / 3).tanh().flatten(0, 1) * 3, y.flatten()),
    "z-loss": lambda x, y: F.cross_entropy(x.mT, y) + x.logsumexp(-1).square().mean() / 8,
    "by sequence": lambda x, y: F.logsigmoid(x.log_softmax(-1).gather(-1, y.relu()[..., None]).mean((1, 2))).mean(),
    "with accuracy": lambda x, y: (-F.cross_entropy(x.mT, y), x.argmax(-1) == y),
}


@pytest.fixture
def early(monkeypatch):
    """Whether each plan's gradients come early. Chunks are small."""
    flags, plan = [], autograd._Plan.__init__
    monkeypatch.setattr(autograd.CHUNK_SIZES, "smallest", 1)
    monkeypatch.setattr(
        autograd._Plan, "__init__", lambda self, *args: plan(self, *args) or flags.append(self.is_early)
    )
    return flags


def head(loss):
    return lambda hidden, weight, bias, labels: loss(F.linear(hidden, weight, bias), labels)


def example(batch, length, dtype=torch.float64, device="cpu", width=4, vocabulary=23):
    shapes = (batch, length, width), (vocabulary, width), (vocabulary,)
    labels = torch.randint(vocabulary, (batch, length)).masked_fill(torch.rand(batch, length) < 0.2, -100)
    return *(torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes), labels.to(device)


def gradients(function, inputs, **options):
    results = function(*inputs)
    loss = results[0] if isinstance(results, tuple) else results
    return results, torch.autograd.grad(loss * 0.375, [x for x in inputs if x.requires_grad], **options)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("sizes", [(5, 3), (2, 19)])
def test_losses(early, loss, sizes):
    function, inputs = head(LOSSES[loss]), example(*sizes)
    torch.testing.assert_close(
        gradients(postlude.jit(function, target="reference"), inputs), gradients(function, inputs)
    )
    assert early == [True]


def test_a_weight_that_is_used_again_and_an_addend_of_the_logits_size(early):
    def function(hidden, weight, tile, labels):
        logits = F.linear(hidden * weight[0], weight) + tile
        return F.cross_entropy(logits.mT, labels) * 2 + weight.square().sum(), logits.detach()

    hidden, weight, _, labels = example(5, 3)
    inputs = hidden, weight, torch.randn(5, 3, len(weight), dtype=torch.float64, requires_grad=True), labels
    for each in (function, lambda *inputs: function(*inputs)[0]):
        torch.testing.assert_close(gradients(postlude.jit(each), inputs), gradients(each, inputs))
    assert early == [False, True]


def test_kernels_keep_the_accuracy_over_many_chunks(target, early):
    function = head(lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten()))
    inputs = example(1, 1300, torch.bfloat16, target.device, width=32, vocabulary=301)
    exact = [x.detach().double().requires_grad_() if x.requires_grad else x for x in inputs]
    check_accuracy(
        *(gradients(*each)[1] for each in ((target.jit(function), inputs), (function, inputs), (function, exact)))
    )
    assert early == [True]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_mean_over_no_labels_has_gradients_of_zero(early, dtype):
    *inputs, labels = example(5, 3, dtype)
    function = postlude.jit(head(lambda x, y: F.cross_entropy(x.mT, y)), target="reference")
    loss, found = gradients(function, (*inputs, torch.full_like(labels, -100)))
    assert loss.isnan() and not any(x.any() for x in found) and early == [True]


def test_a_retained_graph_and_a_second_derivative(early):
    function, inputs = head(LOSSES["flattened"]), example(5, 3)

    def derivatives(function):
        loss = function(*inputs)
        twice = [torch.autograd.grad(loss * factor, inputs[1], retain_graph=True) for factor in (2, 3)]
        (first,) = torch.autograd.grad(loss, inputs[1], create_graph=True)
        return twice, torch.autograd.grad(first.square().sum(), inputs[:3])

    torch.testing.assert_close(derivatives(postlude.jit(function, target="reference")), derivatives(function))
    assert early[0]


def test_changing_sizes_and_a_frozen_weight(early):
    function = head(LOSSES["flattened"])
    fused = postlude.jit(function, target="reference")
    for length in (40, 41, 77, 3, 40):
        inputs = example(1, length)
        inputs[1].requires_grad_(length != 77)
        torch.testing.assert_close(gradients(fused, inputs), gradients(function, inputs))
    assert True in early and False in early


@pytest.mark.parametrize(
    ("loss", "dtype", "options"),
    [
        (LOSSES["flattened"], torch.float16, {}),
        (LOSSES["flattened"], torch.float32, {"strict": True}),
        (lambda x, y: x.logsumexp(-1).sum(-1), torch.float32, {}),
        (lambda x, y: x.logsumexp((0, 1)).square().sum(), torch.float32, {}),
    ],
    ids=["float16", "strict", "several numbers", "two passes"],
)
def test_gradients_that_wait_for_the_backward_pass(early, loss, dtype, options):
    postlude.jit(head(loss), target="reference", **options)(*example(5, 3, dtype))
    assert early == [False]
