"""What a whole layer races against, and the float64 truth that it is checked by."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import layers
import peers

Inputs = Sequence[Tensor]
# A function, and what makes its inputs from the layer's. That repacking is not timed.
Repacked = tuple[Callable[..., Any], Callable[..., Inputs]]


def bare_inputs(make: layers.Make, products: Sequence[Sequence[int]]) -> list[Tensor]:
    return [x for *batch, m, n, k in products for x in (make.x(*batch, m, k), make.weight(*batch, n, k))]


def can_compile(layer: layers.Layer, dtype: torch.dtype) -> bool:
    """torch.compile traces a grouped product only in bfloat16."""
    return dtype == torch.bfloat16 or all(len(shape) == 3 for shape in layer.bare)


def bare(*operands: Tensor) -> list[Tensor]:
    return [x @ weight.mT for x, weight in zip(operands[::2], operands[1::2], strict=True)]


def _repack_int4(x: Tensor, packed: Tensor, scales: Tensor) -> Inputs:
    values = layers.nibbles(packed)
    if x.is_cuda:
        weight = torch._convert_weight_to_int4pack((values[:, ::2] << 4 | values[:, 1::2]).to(torch.uint8), 8)
    else:
        weight = torch._convert_weight_to_int4pack_for_cpu(values, 1)
    return x, weight, torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()


def _int4(x: Tensor, weight: Tensor, scales_and_biases: Tensor) -> Tensor:
    multiply = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
    return multiply(x, weight, x.shape[1] // len(scales_and_biases), scales_and_biases)


def _repack_block_fp8(x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor) -> Inputs:
    return x, weight.T, x_scales.T.contiguous().T, weight_scales.T


def _then_swiglu(peer: Repacked) -> Repacked:
    multiply, repack = peer
    activation = torch.compile(layers.swiglu, dynamic=False)
    return lambda *inputs: activation(multiply(*inputs)), repack


INT4: Repacked = _int4, _repack_int4
INT8: Repacked = torch._weight_int8pack_mm, lambda x, weight, scales: (x, weight, scales.flatten())
FOR_FORMATS = {"int4": INT4, "int8": INT8}


def for_layer(layer: layers.Layer, device: str) -> Repacked | None:
    """PyTorch's own quantised kernel, where it has one."""
    if layer.function is layers.block_fp8 and device == "cuda":
        return functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16), _repack_block_fp8
    if layer.function in (layers.int4_swiglu, layers.int8_swiglu):
        return _then_swiglu(INT4 if layer.function is layers.int4_swiglu else INT8)
    return None


def faiss_search(layer: layers.Layer, inputs: Inputs) -> Repacked | None:
    """faiss's exact search, for `nearest` in float32 on the CPU, if faiss-cpu is installed."""
    suits = layer.function is layers.nearest and inputs[0].is_cpu and inputs[0].dtype == torch.float32
    if not suits or importlib.util.find_spec("faiss") is None:
        return None
    faiss = importlib.import_module("faiss")
    faiss.omp_set_num_threads(torch.get_num_threads())
    k = layers.nearest(inputs[0][:1], inputs[1]).values.shape[1]

    def build_index(queries: Tensor, documents: Tensor) -> Any:
        index = faiss.IndexFlatIP(documents.shape[1])
        index.add(documents.numpy())
        return queries.numpy(), index

    return lambda queries, index: torch.from_numpy(index.search(queries, k)[0]), build_index


def _scaled_mm(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, **_: Any) -> Tensor:
    return (a.double() @ b.double()) * a_scales * b_scales


def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    return torch.cat([rows @ matrix for rows, matrix in zip(a.tensor_split(offs.tolist()), b, strict=False)])


class _InFloat64(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.float, Tensor.bfloat16):
            function = Tensor.double
        elif function is torch._scaled_mm:
            function = _scaled_mm
        elif function is torch._grouped_mm:
            function = _grouped_mm
        return function(*args, **kwargs or {})


def in_float64(function: Callable[..., Any], inputs: Inputs) -> Any:
    """fp8 arguments keep their dtype, since a layer may quantise to it. Nothing else is rounded."""
    with _InFloat64():
        return function(*(x.double() if x.is_floating_point() and x.dtype.itemsize > 1 else x for x in inputs))


def _outcome(function: Callable[..., Any], inputs: Inputs, written: Sequence[int]) -> tuple[Tensor, ...]:
    """The results, and the new contents of the arguments that the function writes. The caller's stay as they are."""
    inputs = [x.clone() if position in written else x for position, x in enumerate(inputs)]
    return (*peers.as_tuple(function(*inputs)), *(inputs[position] for position in written))


class Truth:
    """A layer's results in eager PyTorch and in float64, to check others by."""

    def __init__(self, layer: layers.Layer, inputs: Inputs) -> None:
        copies = [x.clone() for x in inputs]
        versions = [x._version for x in copies]
        results = peers.as_tuple(layer.function(*copies))
        self._written = [position for position, x in enumerate(copies) if x._version != versions[position]]
        self._plain = (*results, *(copies[position] for position in self._written))
        self._exact: tuple[Tensor, ...] | None = None
        if not layer.random:
            self._exact = in_float64(lambda *widened: _outcome(layer.function, widened, self._written), inputs)

    def check(self, function: Callable[..., Any], inputs: Inputs) -> None:
        """Holds Postlude to its promise. Random results can only be of the right kind, and finite."""
        found = _outcome(function, inputs, self._written)
        if self._exact is not None:
            peers.check_accuracy(found, self._plain, self._exact)
        elif [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in self._plain]:
            raise AssertionError("the results' shapes or dtypes are not eager PyTorch's")
        elif not all(x.isfinite().all() for x in found):
            raise AssertionError("a result is not finite")

    def check_peer(self, function: Callable[..., Any], inputs: Inputs) -> None:
        """A peer makes no promise of accuracy, so this only finds weights that were repacked wrongly."""
        if (error := peers.relative_error(function(*inputs), self._plain[0])) > 0.05:
            raise AssertionError(f"the result has a relative error of {error:.2e}")
