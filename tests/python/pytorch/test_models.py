"""Hugging Face models with their real weights, under torch.compile(backend="postlude"), against eager PyTorch.

Inductor takes minutes over a whole model, so only the first two layers are loaded, unless --whole-models is given.
Mixtures of experts are too large to fetch, so theirs are small, with random weights.
"""

import copy
import ctypes

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import models
import peers
import timing
from peers import relative_error

pytestmark = [pytest.mark.usefixtures("fresh_dynamo"), pytest.mark.timeout(1800)]

PRETRAINED = {
    "gpt2": (AutoModelForCausalLM, "openai-community/gpt2"),
    "bert": (AutoModelForMaskedLM, "google-bert/bert-base-uncased"),
    "llama": (AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"),
}
TEXTS = [
    "A matrix product is nearly always followed by something small: a bias, an activation or a sum of squares.",
    "Each of these reads the whole result from memory and writes it back, although the processor has just held it.",
]


@pytest.fixture(params=PRETRAINED)
def pretrained(request):
    """A model, with dropout off, and a batch for it."""
    kind, name = PRETRAINED[request.param]
    layers = {} if request.config.getoption("--whole-models") else {"num_hidden_layers": 2}
    transformers.logging.set_verbosity_error()  # it lists the layers that are left out
    try:
        model, tokenizer = (
            kind.from_pretrained(name, dtype=torch.float32, **layers),
            AutoTokenizer.from_pretrained(name),
        )
    except OSError as error:
        pytest.skip(f"cannot fetch {name} from Hugging Face: {error}")
    tokens = tokenizer(TEXTS, return_tensors="pt", truncation=True, max_length=16).input_ids
    return model.eval(), tokens


@pytest.fixture
def reused_memory():
    """Half of a training step would go to page faults on the embedding's new gradient."""
    timing.keep_freed_memory_mapped()
    yield
    trim_threshold, mmap_max = -1, -4
    for parameter, usual in (trim_threshold, 64 << 20), (mmap_max, 65536):
        ctypes.CDLL(None).mallopt(parameter, usual)


def test_outputs_match(pretrained, log):
    model, tokens = pretrained
    with torch.no_grad():
        found = torch.compile(model, backend=peers.backend())(tokens).logits
        assert relative_error(found, model(tokens).logits) < 1e-5
    assert sum(line.count("[") for line in log("fused")) >= 3 * model.config.num_hidden_layers


def test_the_loss_matches_over_twenty_steps(pretrained, log, reused_memory):
    def train(model):
        optimiser = torch.optim.SGD(model.parameters(), lr=1e-4)
        for _ in range(20):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            yield loss.item()

    model, tokens = pretrained
    expected = list(train(copy.deepcopy(model)))
    assert list(train(torch.compile(model, backend=peers.backend()))) == pytest.approx(expected, rel=1e-4)
    assert expected[-1] < 0.98 * expected[0]
    assert len(log("fused")) >= 4 * model.config.num_hidden_layers  # the backward graph adds the activation's slope


@pytest.mark.parametrize("name", ["gpt2", "bert", "llama", "qwen3-moe", "qwen3-lora"])
def test_training_in_bfloat16_is_as_accurate_as_eager(hopper, name, log):
    model, inputs = models.from_config(name, layers=2, tokens=1024, phase="training")
    models.check(model, torch.compile(model, backend=peers.backend()), inputs)
    assert len(log("fused")) >= 10


WITH_EXPERTS = {
    "qwen3-moe": (transformers.Qwen3MoeModel, {"moe_intermediate_size": 32, "num_experts": 8, "norm_topk_prob": True}),
    "mixtral": (transformers.MixtralModel, {"intermediate_size": 32, "num_local_experts": 8}),
    "gpt-oss": (transformers.GptOssModel, {"intermediate_size": 32, "num_local_experts": 8}),
}


@pytest.mark.usefixtures("on_any_gpu")
@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_a_layer_of_experts_is_one_call(target, name, training, log, uncompiled, monkeypatch):
    if target.device == "cpu" and torch.__version__ < "2.11":
        pytest.skip("transformers breaks the graph before each grouped product, to look at its operands' addresses")
    if target.device == "cpu":  # other tests have the ordinary products, whose kernels would take most of the time
        monkeypatch.setattr("postlude._torch.inductor.fuse_products", lambda *_: None)
    kind, settings = WITH_EXPERTS[name]
    sizes = {"vocab_size": 128, "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    config = kind.config_class(
        **sizes,
        **settings,
        num_hidden_layers=1,
        num_experts_per_tok=2,
        initializer_range=0.1,
        use_cache=False,
        experts_implementation="grouped_mm",
    )
    model = kind(config).to(target.device, torch.bfloat16).train(training)
    inputs = {"input_ids": torch.randint(128, (2, 40), device=target.device)}
    models.check(model, torch.compile(model, backend=peers.backend()), inputs)
    assert log("postlude: model graph with 2 grouped products")
    assert not any("_grouped_mm" in graph.code for graph in uncompiled)
    shapes = {getattr(node.meta.get("val"), "shape", ()) for graph in uncompiled for node in graph.graph.nodes}
    assert (2 * 40 * 2, 64) not in shapes
