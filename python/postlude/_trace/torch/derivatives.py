"""PyTorch's own derivative of an elementwise operation, as a rule for a composite node.

Differentiating an operation's decomposition is wrong at its kinks, and gives `0 * inf` where it selects between
formulas. So a composite node holds the decomposition only as its value, and names the rule that gives its gradient.
The rule asks autograd, and only when a gradient is first needed, so it follows the installed version's conventions.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch

from postlude import _core
from postlude._core import Value
from postlude._errors import UnsupportedError
from postlude._trace.torch.tensor import TracedTensor, mapped
from postlude._trace.views import contiguous_strides

# The graphs that the tracer builds for these already have PyTorch's derivatives, and are quicker to differentiate.
_EXACT = (set(_core.operation_names()) - {"clamp_min", "clamp_max"}) | {
    *("add", "sub", "rsub", "div", "addcmul", "addcdiv", "lerp", "masked_fill", "clone", "sgn", "round", "frac"),
    *("leaky_relu", "threshold", "softplus", "hardshrink", "softshrink"),
}
# They are elementwise once their reduction is taken out.
LOSSES = frozenset(
    {"binary_cross_entropy", "binary_cross_entropy_with_logits", "smooth_l1_loss", "huber_loss", "soft_margin_loss"}
)
_UNTAGGED = frozenset({"hardtanh", "hardsigmoid", "hardswish", "elu", "celu"}) | LOSSES

# A node holds a number in the place of its rule.
_RULES: dict[int, "_Autograd"] = {}
_NUMBERS: dict["_Autograd", int] = {}


class Differentiator(Protocol):
    """What a rule needs of the PyTorch tracer."""

    def wrap(self, value: Value) -> TracedTensor: ...

    def needs_gradient(self, value: Value) -> None: ...

    def operations(self) -> contextlib.AbstractContextManager[Any]: ...


def needs_rule(namespace: str, name: str, is_pointwise: bool) -> bool:
    return namespace == "aten" and name not in _EXACT and (is_pointwise or name.removesuffix("_backward") in _UNTAGGED)


@dataclasses.dataclass(frozen=True)
class _Operand:
    """The place of one of a composite node's operands among an operation's arguments."""

    position: int
    is_number: bool


def with_derivative(
    value: Value, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], tracer: Callable[[], Differentiator]
) -> Value:
    """`value` is what the ATen operation `name` gave for these arguments, which have values in the place of tensors."""
    if name.startswith("clamp") and any(isinstance(x, Value) and x.weak for x in (*args, *kwargs.values())):
        return value  # autograd would take a run-time number for a tensor, whose rule differs; the table's row does not
    operands: list[Value] = []

    def extract(x: Value | float) -> _Operand:
        if isinstance(x, Value):
            # Broadcasting would change how a number or a 0-d tensor is promoted, so that is settled here.
            is_promoted = "float" in x.dtype or (not x.shape and x.dtype != "bool")
            is_bound = name.startswith("clamp") and not x.shape  # which is rounded, as it is in `value`
            operands.append(x.to(value.dtype) if is_bound else x.relabel(value.dtype) if is_promoted else x)
        else:
            operands.append(Value(x))
        return _Operand(len(operands) - 1, not isinstance(x, Value))

    places = [extract(x) if isinstance(x, Value | int | float) else x for x in (*args, *kwargs.values())]
    rule = _Autograd(name, tuple(places[: len(args)]), tuple(zip(kwargs, places[len(args) :], strict=True)), tracer)
    if rule not in _NUMBERS:
        _RULES[id(rule)] = rule
    return _core.composite(value, operands, _NUMBERS.setdefault(rule, id(rule)))


def derivative_of(rule: int, arguments: Sequence[_core.Node], wanted: Sequence[int]) -> _core.Graph | None:
    """See `Conventions` in src/transforms/autodiff/differentiate.hpp."""
    return _RULES[rule](arguments, wanted)


@dataclasses.dataclass(frozen=True)
class _Autograd:
    name: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    make_tracer: Callable[[], Differentiator]

    def __call__(self, nodes: Sequence[_core.Node], wanted: Sequence[int]) -> _core.Graph | None:
        with contextlib.closing(_core.Trace("float32")) as recording, plain_autograd():
            tracer = self.make_tracer()
            buffers = [_core.Buffer("", 0, x.dtype, x.shape, contiguous_strides(x.shape)) for x in nodes]
            values = [recording.argument(position, buffer) for position, buffer in enumerate(buffers)]
            *tensors, seed = map(tracer.wrap, values)
            for position in wanted:
                tracer.needs_gradient(values[position])
                tensors[position].requires_grad_()
            args, kwargs = mapped(
                (self.args, dict(self.kwargs)),
                _Operand,
                lambda x: _number_in(nodes[x.position]) if x.is_number else tensors[x.position],
            )
            try:
                with tracer.operations():
                    result = getattr(torch.ops.aten, self.name)(*args, **kwargs)
                    inputs = [tensors[position] for position in wanted]
                    gradients = torch.autograd.grad(result, inputs, seed, create_graph=True, materialize_grads=True)
            except UnsupportedError as error:
                raise UnsupportedError(f"the gradient of {self.name} is not supported: {error}") from None
            except RuntimeError as error:
                if "not implemented" in str(error) or "not differentiable" in str(error) or "grad_fn" in str(error):
                    return None
                raise
            return _core.as_derivative(recording.finish([x.traced.read() for x in gradients]))  # type: ignore[attr-defined]


@contextlib.contextmanager
def plain_autograd() -> Iterator[None]:
    """The caller may be inside a backward pass, autocast, or a checkpoint that counts the tensors that are saved."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autograd.set_detect_anomaly(False),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x),
    ):
        yield


def _number_in(constant: _core.Node) -> float:
    assert constant.kind is _core.NodeKind.CONSTANT
    return bool(constant.value) if constant.dtype == "bool" else constant.value
