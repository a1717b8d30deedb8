"""`postlude.formats` on random weights: under each way of running it, at ragged sizes, and with bad scales."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import layers
import postlude
from checkpoints import FORMATS
from helpers import assert_same
from peers import check_accuracy
from postlude import formats

each_format = pytest.mark.parametrize("layout", FORMATS.values(), ids=FORMATS)


def ragged(layout):
    """The first sizes from 131 by 201 on that the format can hold, in groups of 48."""
    return next((n, k) for n in range(131, 140) for k in range(201, 300) if layout.fits(n, k, 48))


def widened(tensors):
    return [x.double() if x.is_floating_point() else x for x in tensors]


@each_format
def test_a_linear_layer_at_ragged_sizes(layout, target):
    n, k = ragged(layout)
    inputs = target.normal(2, 3, k), *layout.tensors(n, k, dtype=target.dtype, group=48)
    found = target.jit(layout.linear)(*target.put(*inputs))
    assert found.shape == (2, 3, n) and 0.5 < found.float().std() < 2
    check_accuracy(found.cpu(), layout.linear(*inputs), layout.linear(*widened(inputs)))


@each_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_weight_is_rounded_once(layout, dtype):
    tensors = layout.tensors(16, 256, dtype=torch.float16)
    expected = layout.decode(256, torch.float32, *tensors).to(dtype)
    assert_same(layout.decode(256, dtype, *tensors), expected)
    assert_same(postlude.jit(lambda *x: layout.decode(256, dtype, *x), target="reference")(*tensors), expected)


def test_the_default_dtype_is_the_scales_or_else_bfloat16():
    for name in ("int4", "int8", "gptq", "awq"):
        assert getattr(formats, name)(*FORMATS[name].tensors(8, 128, dtype=torch.float16)).dtype == torch.float16
    for name in ("mxfp4", "q4_0", "q8_0", "block_fp8"):
        assert getattr(formats, name)(*FORMATS[name].tensors(8, 128)).dtype == torch.bfloat16


@each_format
def test_meta_tensors_give_the_shape_and_a_plan(layout):
    inputs = torch.empty(1, 4096, dtype=torch.bfloat16, device="meta"), *layout.tensors(14336, 4096, "meta")
    assert layout.linear(*inputs).shape == (1, 14336)
    assert "product" in str(postlude.jit(layout.linear, target="sm90").explain(*inputs))


@each_format
def test_torch_compile_takes_it_as_one_graph(layout, fresh_dynamo):
    n, k = ragged(layout)
    inputs = torch.randn(3, k), *layout.tensors(n, k, dtype=torch.float32, group=48)
    assert_same(torch.compile(layout.linear, backend="aot_eager", fullgraph=True)(*inputs), layout.linear(*inputs))


@each_format
def test_no_data_passes_between_the_host_and_the_device(layout):
    """A CUDA graph could capture neither a tensor that is made from a list nor one that is read as a number."""
    names = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            names.add(operation.overloadpacket.__name__)
            return operation(*args, **kwargs or {})

    tensors = layout.tensors(16, 256)
    with Watching():
        layout.decode(256, torch.bfloat16, *tensors)
    assert "mul" in names and not names & {"lift_fresh", "_local_scalar_dense"}


@each_format
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_captures_it(layout):
    tensors, graph = layout.tensors(16, 256, "cuda"), torch.cuda.CUDAGraph()
    expected = layout.decode(256, torch.bfloat16, *tensors)
    with torch.cuda.graph(graph):
        found = layout.decode(256, torch.bfloat16, *tensors)
    graph.replay()
    assert_same(found, expected)


@pytest.mark.parametrize("name", [name for name in FORMATS if name.split("_")[0] not in ("nf4", "nvfp4")])
def test_a_stack_of_weights_decodes_as_each_does(name):
    layout = FORMATS[name]
    experts = [layout.tensors(136, 256, seed=seed) for seed in range(3)]
    if name == "gptq_g_idx":  # which the experts share
        experts = [(*tensors[:3], experts[0][3]) for tensors in experts]
    stacked = [each[0] if each[0].ndim == 1 else torch.stack(each) for each in zip(*experts, strict=True)]
    expected = torch.stack([layout.decode(256, torch.float32, *tensors) for tensors in experts])
    assert_same(layout.decode(256, torch.float32, *stacked), expected)


def test_each_expert_of_nvfp4_has_its_own_scale():
    experts = [FORMATS["nvfp4_multiplier"].tensors(8, 48, seed=seed) for seed in range(3)]
    packed, scales, wholes = map(torch.stack, zip(*experts, strict=True))
    expected = torch.stack([formats.nvfp4(p, s, multiplier=whole) for p, s, whole in experts])
    assert_same(formats.nvfp4(packed, scales, multiplier=wholes), expected)


def test_a_line_of_scales_is_for_the_channels_of_a_square_weight():
    weight, scales = FORMATS["int8"].tensors(32, 32)
    assert_same(formats.int8(weight, scales[:, 0]), weight * scales)


def test_zero_points_do_not_wrap():
    weight, zeros = torch.tensor([[127, -128]], dtype=torch.int8), torch.tensor([[-128, 127]], dtype=torch.int8)
    assert formats.int8(weight, torch.ones(1, 2, dtype=torch.bfloat16), zeros).tolist() == [[255, -255]]


def test_every_code_and_exponent_of_mxfp4(target):
    codes = torch.arange(16, dtype=torch.uint8)
    blocks, exponents = (codes * 17).repeat(252, 1, 1), torch.arange(252, dtype=torch.uint8)[:, None]
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    expected = torch.cat([sizes, -sizes]).repeat_interleave(2) * 2 ** (exponents.double() - 127)
    assert_same(formats.mxfp4(blocks, exponents, dtype=torch.float32), expected.float())
    assert_same(target.jit(formats.mxfp4)(*target.put(blocks, exponents), dtype=torch.float32), expected.float())


def test_fp8_activations_have_a_scale_for_each_row_and_block():
    values, scales = torch.randn(2, 3, 200).to(torch.float8_e4m3fn), torch.rand(2, 3, 2)
    expected = values.float() * scales[..., torch.arange(200) // 128]
    assert_same(formats.block_fp8(values, scales, block=(1, 128), dtype=torch.float32), expected)


def misfits(tensors):
    """Each with one line too many, and with one too few, in one dimension of one tensor that holds scales."""
    for position, x in enumerate(tensors):
        is_table = x.is_floating_point() and x.shape in ((16,), (256,))
        if (position == 0 and len(tensors) > 1) or is_table:
            continue
        for dim in (dim for dim, extent in enumerate(x.shape) if extent > 2 and (len(tensors) > 1 or dim)):
            for change in (-1, 1):
                wrong = x.index_select(dim, torch.arange(x.shape[dim] + change) % x.shape[dim])
                yield *tensors[:position], wrong, *tensors[position + 1 :]


@each_format
def test_scales_that_do_not_fit_raise_the_frameworks_error(layout):
    # K has 13 groups, and neither 12 nor 14 divides it.
    x, cases = torch.randn(2, 1664), list(misfits(layout.tensors(392, 1664, dtype=torch.float32)))
    assert len(cases) >= 2
    for tensors in cases:
        for function in (layout.linear, postlude.jit(layout.linear)):
            with pytest.raises(RuntimeError, match=r"size|expand"):
                function(x, *tensors)


def test_a_plain_spelling_raises_the_frameworks_error_with_its_line():
    packed, scales = FORMATS["int4"].tensors(16, 256, dtype=torch.float32)
    with pytest.raises(RuntimeError, match=r"layers.py:\d+: .*\(16, 2, 128\).*\(15, 2, 1\)") as raised:
        postlude.jit(layers.int4_swiglu)(torch.randn(2, 256), packed, scales[1:])
    assert isinstance(raised.value, postlude.ArgumentError)


def test_quantised_peaks_are_not_taken_for_plain_ones():
    packed, codes, table, *_ = FORMATS["nf4_nested"].tensors(16, 64)
    with pytest.raises(TypeError, match="nf4_peaks"):
        formats.nf4(packed, codes, table, (16, 64))


def test_the_usual_mistakes_in_loading_are_named():
    packed, scales, zeros = FORMATS["gptq"].tensors(16, 256)
    (blocks,) = FORMATS["q8_0"].tensors(16, 64)
    with pytest.raises(TypeError, match="the arguments' order"):
        formats.gptq(packed, zeros, scales)
    with pytest.raises(TypeError, match="from_numpy"):
        formats.q8_0(blocks.numpy())
    for decode in (formats.q4_0, postlude.jit(formats.q4_0)):
        with pytest.raises(RuntimeError, match="18 bytes, and a row of 68"):
            decode(blocks)


def saved_while(function, *inputs):
    """The result, and the shapes of what autograd saved beside the inputs."""
    saved, given = [], {x.data_ptr() for x in inputs}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = function(*inputs)
    return result, [tuple(x.shape) for x in saved if x.data_ptr() not in given]


@each_format
def test_the_gradient_for_activations_keeps_no_decoded_weight(layout):
    linear, tensors = layout.linear, layout.tensors(144, 256, dtype=torch.float32)
    x, seed = torch.randn(5, 256, requires_grad=True), torch.randn(5, 72)

    def layer(x, *tensors):
        return layers.swiglu(linear(x, *tensors))

    found, saved = saved_while(postlude.jit(layer, target="reference"), x, *tensors)
    assert saved == [(5, 144)]
    gradients = [torch.autograd.grad(y, x, seed.to(y.dtype)) for y in (found, layer(x, *tensors))]
    check_accuracy(*gradients, torch.autograd.grad(layer(*widened([x, *tensors])), x, seed.double()))


def test_adapters_train_over_frozen_weights(target):
    def model(x, down, up, *weights):
        hidden = layers.swiglu(layers.lora(x, formats.int4(*weights[:2], dtype=x.dtype), down, up))
        return F.linear(hidden, formats.q4_0(weights[2], dtype=x.dtype))

    def gradients(y, inputs):
        return [x.cpu() for x in torch.autograd.grad(y, inputs[:3], seed.to(y))]

    trained = target.normal(7, 256), target.normal(8, 256) / 16, target.normal(192, 8) / 8
    frozen = *FORMATS["int4"].tensors(192, 256, dtype=target.dtype), *FORMATS["q4_0"].tensors(40, 96)
    seed, plain = target.normal(7, 40), [*trained, *frozen]
    exact, inputs = widened(plain), target.put(*plain)
    for x in (*plain[:3], *exact[:3], *inputs[:3]):
        x.requires_grad_()
    found, saved = saved_while(target.jit(model), *inputs)
    assert saved and all(shape[0] == 7 for shape in saved)
    check_accuracy(gradients(found, inputs), gradients(model(*plain), plain), gradients(model(*exact), exact))


def test_the_gradient_through_experts_keeps_no_decoded_weight():
    def experts(x, ends, blocks, exponents):
        return (x @ postlude.grouped(formats.mxfp4(blocks, exponents, dtype=x.dtype).mT, ends)).tanh()

    tensors = [x.unflatten(0, (3, -1)) for x in FORMATS["mxfp4"].tensors(72, 64)]
    inputs = torch.randn(9, 64, requires_grad=True), torch.tensor([2, 2, 9], dtype=torch.int32), *tensors
    found, saved = saved_while(postlude.jit(experts, target="reference"), *inputs)
    assert saved == [(9, 24)]
    gradients = [torch.autograd.grad(y.sum(), inputs[0]) for y in (found, experts(*inputs))]
    check_accuracy(*gradients, torch.autograd.grad(experts(*widened(inputs)).sum(), inputs[0]))
