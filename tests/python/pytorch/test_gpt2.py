"""GPT-2's own weights and activations, which have outliers that random numbers lack."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from peers import check_accuracy, relative_error

NAME = "openai-community/gpt2"
TEXT = (
    "A matrix product is nearly always followed by something small: a bias, an activation or a sum. Each of these "
    "reads the whole result from memory and writes it back, although the processor held it a moment before."
)


@pytest.fixture(scope="module")
def gpt2():
    """The model, its tokens, and each module's first input and its output on them."""
    try:
        model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"cannot fetch {NAME} from Hugging Face: {error}")
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    seen = {}
    for module in model.modules():
        module.register_forward_hook(lambda module, inputs, output: seen.update({module: (*inputs[:1], output)}))
    loss = model.requires_grad_(False).eval()(tokens, labels=tokens).loss
    return model, tokens, seen, loss


def bias_gelu(accum, bias):
    return F.gelu(accum + bias, approximate="tanh")


def add_bias(accum, bias):
    return accum + bias


def test_every_mlp_agrees_with_the_model(target, gpt2):
    model, _, seen, _ = gpt2
    for block in model.transformer.h:
        up, down = block.mlp.c_fc, block.mlp.c_proj
        x, expected = seen[block.mlp]
        hidden = target.run(bias_gelu, x, up.weight, up.bias)
        assert relative_error(hidden, seen[down][0]) < 1e-5
        assert relative_error(target.run(add_bias, hidden, down.weight, down.bias), expected) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_weights_are_as_accurate_as_in_pytorch(target, gpt2, dtype):
    model, _, seen, _ = gpt2
    for block in model.transformer.h[::4]:
        up = block.mlp.c_fc
        x, weight, bias = (tensor.to(dtype) for tensor in (seen[up][0], up.weight, up.bias))
        exact = bias_gelu(x.double() @ weight.double(), bias.double())
        check_accuracy((target.run(bias_gelu, x, weight, bias),), (bias_gelu(x @ weight, bias),), (exact,))


def test_the_loss_agrees_without_storing_logits(target, gpt2):
    model, tokens, seen, expected = gpt2
    hidden = seen[model.lm_head][0][0, :-1]
    found = target.run(lambda x, y: F.cross_entropy(x, y), hidden, model.lm_head.weight.T, tokens[0, 1:], strict=True)
    assert relative_error(found, expected) < 1e-5
