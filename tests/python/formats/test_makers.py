"""`postlude.formats` against each layout's own library, on a weight of SmolLM2 that the library has quantised.

Each maker gives the tensors of its checkpoint and the weight that its own decoder makes of them.
"""

import dataclasses
import functools
import importlib.util
import pathlib
import sys
import types
import unittest.mock
from collections.abc import Callable

import pytest
import torch
import torch.nn.functional as F

from helpers import assert_same, random_q6_k
from peers import check_accuracy, relative_error
from postlude import formats

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAKERS = pathlib.Path(sys.prefix, "makers")  # see the Makefile


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    decode: Callable  # takes the tensors and `dtype`
    tensors: tuple
    weight: torch.Tensor  # by the maker's decoder


@functools.cache
def real_weight(n=160, k=384):
    hub, safetensors = pytest.importorskip("huggingface_hub"), pytest.importorskip("safetensors")
    try:
        path = hub.hf_hub_download(MODEL, "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot fetch {MODEL} from Hugging Face: {error}")
    with safetensors.safe_open(path, "pt") as file:
        return file.get_tensor("model.layers.1.mlp.down_proj.weight")[:n, :k].contiguous()


def layer_of(weight):
    layer = torch.nn.Linear(*reversed(weight.shape), bias=False, dtype=weight.dtype)
    layer.weight.data.copy_(weight)
    return layer.requires_grad_(False)


def load(path, *absent):
    """One file of a package that cannot be imported whole. Mocks stand for the `absent` modules that it imports."""
    if not (MAKERS / path).is_file():
        pytest.skip(f"needs {MAKERS / path}, which `make build` installs")
    spec = importlib.util.spec_from_file_location(pathlib.Path(path).stem, MAKERS / path)
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        for name in absent:
            mock = unittest.mock.MagicMock(try_import=lambda name: (None, ""), get_best_device=lambda: "cpu")
            patch.setitem(sys.modules, name, mock)
        spec.loader.exec_module(module)
    return module


def compressed_tensors(weight, decode, names, **arguments):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, initialize_module_for_quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    settings, layer = QuantizationArgs(**arguments), layer_of(weight)
    initialize_module_for_quantization(layer, QuantizationScheme(targets=["Linear"], weights=settings))
    if "weight" in names:  # which it would otherwise pack
        layer.quantization_scheme.format = "int-quantized"
    if arguments["strategy"] == "tensor":
        low, high = weight.aminmax()
    else:
        low, high = weight.unflatten(1, (-1, arguments.get("group_size", weight.shape[1]))).aminmax(dim=-1)
    whole = None
    if hasattr(layer, "weight_global_scale"):
        whole = layer.weight_global_scale.data = generate_gparam(*weight.aminmax())
    layer.weight_scale.data, zeros = calculate_qparams(low, high, settings, global_scale=whole)
    layer.weight_zero_point.data = zeros
    compress_module(layer)
    tensors = tuple(layer.state_dict()[name].clone() for name in names)
    decompress_module(layer)
    return Checkpoint(decode, tensors, layer.weight.data)


def integers_by(bits, symmetric=True, shape=(), is_packed=True, **arguments):
    names = ["weight_packed" if is_packed else "weight", "weight_scale", *["weight_zero_point"] * (not symmetric)]
    decode = formats.int4 if bits == 4 else formats.int8
    return compressed_tensors(real_weight(*shape), decode, names, num_bits=bits, symmetric=symmetric, **arguments)


def floats_by_compressed_tensors(is_mx):
    names = ["weight_packed", "weight_scale"]
    if is_mx:
        settings = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
        return compressed_tensors(real_weight(), formats.mxfp4, names, num_bits=4, type="float", **settings)

    def decode(packed, scales, whole, dtype):
        return formats.nvfp4(packed, scales, divisor=whole, dtype=dtype)

    fp8 = torch.float8_e4m3fn
    settings = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": fp8, "zp_dtype": fp8}
    return compressed_tensors(
        real_weight(), decode, [*names, "weight_global_scale"], num_bits=4, type="float", **settings
    )


def fp8_by_compressed_tensors():
    """The last block is partial along both dimensions."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationArgs, dequantize, quantize

    weight = real_weight(160, 336).float()
    settings = QuantizationArgs(num_bits=8, type="float", strategy="block", block_structure=[128, 128])
    scales = F.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
    values = quantize(weight, scales, None, settings, dtype=torch.float8_e4m3fn)
    return Checkpoint(formats.block_fp8, (values, scales), dequantize(values, scales, None, settings))


def fp8_by_transformers():
    library = pytest.importorskip("transformers.integrations.finegrained_fp8")
    settings = types.SimpleNamespace(weight_block_size=(128, 128), scale_fmt="float")
    quantiser = types.SimpleNamespace(quantization_config=settings)
    stored = library.Fp8Quantize(quantiser).convert({"layer.weight": [real_weight(256, 384)]})
    tensors = stored["layer.weight"], stored["layer.weight_scale_inv"]
    return Checkpoint(formats.block_fp8, tensors, library.Fp8Dequantize(quantiser)._dequantize_one(*tensors))


def auto_gptq(is_shuffled):
    weight = real_weight().half()
    n, k = weight.shape
    g_idx = torch.arange(k) // 128
    if is_shuffled:  # as `desc_act` leaves it, with the largest columns in the first group
        g_idx = g_idx[weight.float().norm(dim=0).argsort(descending=True).argsort()]
    quantiser = load("auto_gptq/quantization/quantizer.py").Quantizer()
    quantiser.configure(4, perchannel=True, sym=False)
    rounded, scales, zeros = weight.clone(), [], []
    for group in range(k // 128):
        quantiser.find_params(columns := weight[:, g_idx == group].float(), weight=True)
        rounded[:, g_idx == group] = quantiser.quantize(columns).half()
        scales.append(quantiser.scale)
        zeros.append(quantiser.zero)
    layer = gptq_layer(n, k, is_shuffled)
    layer.pack(layer_of(rounded), torch.cat(scales, 1), torch.cat(zeros, 1), g_idx.int())
    tensors = layer.qweight, layer.scales, layer.qzeros, *[layer.g_idx] * is_shuffled
    return Checkpoint(formats.gptq, tensors, layer(torch.eye(k, dtype=torch.float16)).T)


def gptq_layer(n, k, is_shuffled):
    file = "qlinear_cuda.py" if is_shuffled else "qlinear_cuda_old.py"
    return load(f"auto_gptq/nn_modules/qlinear/{file}").QuantLinear(4, 128, k, n, False)


def auto_awq():
    absent = [f"awq.{name}" for name in ("utils.calib_data", "utils.module", "utils.utils", "utils.packing_utils")]
    absent += ["awq.quantize.scale", "awq.modules.linear", "awq.modules.triton.gemm"]
    quantise = load("awq/quantize/quantizer.py", *absent).AwqQuantizer.pseudo_quantize_tensor
    settings = types.SimpleNamespace(group_size=128, zero_point=True, w_bit=4)
    rounded, scales, zeros = quantise(settings, real_weight().half())
    layer = load("awq/modules/linear/gemm.py", *absent).WQLinear_GEMM.from_linear(
        layer_of(rounded), 4, 128, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    weight = load("awq/utils/packing_utils.py").dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 128)
    return Checkpoint(formats.awq, (layer.qweight, layer.scales, layer.qzeros), weight.T)


def mxfp4_by_torchao():
    library = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    stored = library.MXTensor.to_mx(real_weight(), torch.float4_e2m1fn_x2, 32)
    tensors = stored.qdata.view(torch.uint8), stored.scale.view(torch.uint8)
    return Checkpoint(formats.mxfp4, tensors, stored.dequantize(torch.bfloat16))


def mxfp4_by_transformers():
    """Its quantiser needs a GPU, so it decodes what torchao made, in the shape that gpt-oss has."""
    library = pytest.importorskip("transformers.integrations.mxfp4")
    packed, exponents = mxfp4_by_torchao().tensors
    blocks = packed.unflatten(1, (-1, 16))
    weight = library.convert_moe_packed_tensors(blocks[None], exponents[None])[0].T
    return Checkpoint(formats.mxfp4, (blocks, exponents), weight)


def nvfp4_by_torchao():
    library, weight = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor"), real_weight()
    whole = library.per_tensor_amax_to_scale(weight.abs().max())
    stored = library.NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=whole)

    def decode(packed, scales, whole, dtype):
        return formats.nvfp4(packed, scales, multiplier=whole, dtype=dtype)

    return Checkpoint(decode, (stored.qdata, stored.scale, whole), stored.dequantize(torch.float32))


def bitsandbytes(shape=(), **options):
    library, weight = pytest.importorskip("bitsandbytes.functional"), real_weight(*shape).float()
    # Some of its CPU functions call torch.compile, which would take most of these tests' time.
    with torch.compiler.set_stance("force_eager"):
        packed, state = library.quantize_4bit(weight, **{"quant_type": "nf4"} | options)
        decoded = library.dequantize_4bit(packed, state)
    stored = state.as_dict()
    size, block, offset = stored["shape"], stored["blocksize"], stored.get("nested_offset")

    def decode(packed, peaks, table, *nested, dtype):
        peaks = formats.nf4_peaks(peaks, *nested, offset) if nested else peaks
        return formats.nf4(packed, peaks, table, size, block=block, dtype=dtype)

    names = "absmax", "quant_map", "nested_absmax", "nested_quant_map"
    return Checkpoint(decode, (packed, *(stored[name] for name in names if name in stored)), decoded)


def gguf(name):
    library = pytest.importorskip("gguf")
    kind = library.GGMLQuantizationType[name.upper()]
    blocks = library.quantize(real_weight().float().numpy(), kind)
    weight = torch.from_numpy(library.dequantize(blocks, kind))
    return Checkpoint(getattr(formats, name), (torch.from_numpy(blocks),), weight)


CHECKPOINTS = {
    "int4": lambda: integers_by(4, strategy="group", group_size=128),
    "int4_channels": lambda: integers_by(4, strategy="channel"),
    "int4_zeros": lambda: integers_by(4, False, (157, 384), strategy="group", group_size=32),
    "int8_tensor": lambda: integers_by(8, is_packed=False, strategy="tensor"),
    "int8_channels": lambda: integers_by(8, is_packed=False, strategy="channel"),
    "int8_zeros": lambda: integers_by(8, False, is_packed=False, strategy="group", group_size=128),
    "int8_packed": lambda: integers_by(8, strategy="channel"),
    "int8_packed_zeros": lambda: integers_by(8, False, (157, 384), strategy="group", group_size=128),
    "gptq": lambda: auto_gptq(False),
    "gptq_g_idx": lambda: auto_gptq(True),
    "awq": auto_awq,
    "mxfp4_compressed_tensors": lambda: floats_by_compressed_tensors(True),
    "mxfp4_torchao": mxfp4_by_torchao,
    "mxfp4_transformers": mxfp4_by_transformers,
    "nvfp4_compressed_tensors": lambda: floats_by_compressed_tensors(False),
    "nvfp4_torchao": nvfp4_by_torchao,
    "nf4": bitsandbytes,
    "nf4_nested": lambda: bitsandbytes(compress_statistics=True),
    "nf4_ragged": lambda: bitsandbytes((157, 331), blocksize=128, quant_storage=torch.bfloat16),
    "fp4": lambda: bitsandbytes(quant_type="fp4"),
    "q4_0": lambda: gguf("q4_0"),
    "q8_0": lambda: gguf("q8_0"),
    "fp8_compressed_tensors": fp8_by_compressed_tensors,
    "fp8_transformers": fp8_by_transformers,
}


@pytest.fixture(scope="module", params=CHECKPOINTS)
def checkpoint(request):
    return CHECKPOINTS[request.param]()


def test_a_format_decodes_to_the_same_bits_as_its_maker(checkpoint):
    expected = checkpoint.weight
    assert_same(checkpoint.decode(*checkpoint.tensors, dtype=expected.dtype), expected)
    # This shows that the maker was given what it expects. Four bits lose about a tenth.
    assert 0 < relative_error(expected, real_weight(*expected.shape)) < 0.3


def test_a_linear_layer_over_a_format_agrees_with_its_maker(checkpoint, target):
    decode, weight = checkpoint.decode, checkpoint.weight
    x = target.normal(5, weight.shape[1], dtype=weight.dtype)
    layer = target.jit(lambda x, *tensors: F.linear(x, decode(*tensors, dtype=x.dtype)))
    exact = F.linear(x.double(), decode(*checkpoint.tensors, dtype=torch.float64))
    check_accuracy(layer(*target.put(x, *checkpoint.tensors)).cpu(), F.linear(x, weight), exact)


def test_q6_k_widens_to_the_same_bits_as_its_maker_decodes():
    """gguf cannot quantise to Q6_K, so the blocks are random."""
    library, blocks = pytest.importorskip("gguf"), random_q6_k(2, 5, 768)
    expected = torch.from_numpy(library.dequantize(blocks.numpy(), library.GGMLQuantizationType.Q6_K))
    assert_same(formats.int8(*formats.q6_k_as_int8(blocks)), expected)


def test_a_zero_point_of_gptq_wraps_as_it_does_for_its_maker():
    layer = gptq_layer(32, 128, False)
    layer.qweight.random_(), layer.scales.fill_(1), layer.qzeros.fill_(-1)
    expected = layer(torch.eye(128, dtype=torch.float16)).T
    assert_same(formats.gptq(layer.qweight, layer.scales, layer.qzeros), expected)
    assert expected.min() == 0
