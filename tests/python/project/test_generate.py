"""The example that generates text, against transformers on the same decoded weights."""

import functools
import itertools

import gguf
import pytest
import tokenizers
import torch
import transformers

import generate
import postlude
from gguf_files import write_gguf
from llama_checkpoint import load
from peers import relative_error

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = [5, 17, 3, 200, 41]


def tiny_model(**settings):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=259, num_hidden_layers=2, initializer_range=0.1, **sizes | settings)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False).eval()
    for gain in (x for x in model.parameters() if x.ndim == 1):
        gain.uniform_(0.5, 1.5)
    return model


def tiny_tokenizer():
    words = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab", "abc", "<|endoftext|>"]
    return transformers.GPT2Tokenizer(
        vocab={word: index for index, word in enumerate(words)}, merges=[("a", "b"), ("ab", "c")]
    )


def mixed_types(name):
    """As in real files, where a few matrices have a type of their own."""
    return {"token_embd.weight": "Q8_0", "output.weight": "Q5_1"}.get(name, "Q8_0" if "attn_v" in name else "Q4_0")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A GGUF file, and the model that it decodes to."""
    torch.manual_seed(0)
    path, model = tmp_path_factory.mktemp("llama") / "tiny.gguf", tiny_model()
    write_gguf(path, model, tiny_tokenizer(), mixed_types)
    return str(path), model


@torch.inference_mode()
def logits_of(name, tokens, prompt_length, target):
    """After the prompt, and after each further token."""
    model, tokens, places = llama(name, "cpu", 64, target=target), torch.tensor(tokens), torch.arange(len(tokens))
    spans = itertools.pairwise([0, *range(prompt_length, len(tokens) + 1)])
    head = postlude.jit(model.logits, target=target)
    return torch.cat([head(*model.layers(tokens[a:b].clone(), places[a:b].clone(), b)) for a, b in spans])


def llama(name, device, context=16, **options):
    return generate.Llama(load(name), context, device, functools.partial(postlude.jit, **options))


def test_a_gguf_file_agrees_with_transformers(tiny):
    expected = tiny[1](torch.tensor([PROMPT])).logits[0, 2:]
    # The head is decoded to float16.
    assert relative_error(logits_of(tiny[0], PROMPT, 3, "reference"), expected) < 5e-4


def test_a_q6_k_head_and_bfloat16_weights_stay_exact(tmp_path):
    """llama-quantize gives a Q4_0 file's head this type wherever the width is a multiple of 256."""
    path, model = str(tmp_path / "q6_k.gguf"), tiny_model(hidden_size=256, tie_word_embeddings=True)
    write_gguf(path, model, tiny_tokenizer(), lambda name: "Q6_K" if "embd" in name else "BF16")
    assert relative_error(logits_of(path, PROMPT, 3, "reference"), model(torch.tensor([PROMPT])).logits[0, 2:]) < 1e-5
    for target, device in ("cpu", "cpu"), ("sm90", "meta"):
        decoder = llama(path, device, target=target)
        x = torch.empty(1, 256, dtype=decoder.dtype, device=device)
        assert "(259, 256)" not in str(decoder.last.explain(x, x.clone(), decoder.after[1], decoder.head, 0.6))


def test_a_folder_with_scaled_rotations_agrees_with_transformers(tmp_path):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
    model = tiny_model(tie_word_embeddings=True, rope_parameters={"rope_type": "llama3", "rope_theta": 1e3, **scaling})
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    found = logits_of(str(tmp_path), PROMPT, 3, "reference")
    assert relative_error(found, model(torch.tensor([PROMPT])).logits[0, 2:]) < 1e-5


def test_generating_on_a_gpu_takes_likely_tokens(gpu, tiny):
    """In bfloat16 a near tie may go either way. From the third token on, the steps replay a CUDA graph."""
    tokens = list(llama(tiny[0], "cuda", target=gpu.name).generate(PROMPT, 0.0))
    logits = tiny[1](torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    assert (logits.amax(-1) - logits[range(len(tokens)), tokens]).max() < 0.25


def test_a_hot_draw_stays_among_the_top_k(tiny):
    model = generate.Llama(load(tiny[0]), 13, "cpu", postlude.jit(target="reference"), top_k=3)
    tokens = list(model.generate(PROMPT, 100.0))
    logits = tiny[1](torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    assert 0 < (logits > logits[range(len(tokens)), tokens][:, None]).sum(-1).max() < 3


def test_the_command_prints_the_likeliest_text(tiny, capsys):
    generate.main([tiny[0], "c", "--tokens", "6", "--temperature", "0", "--device", "cpu"])
    tokenizer = tiny_tokenizer()
    expected = tiny[1].generate(torch.tensor([tokenizer.encode("c")]), max_new_tokens=6, do_sample=False)[0, 1:]
    printed = capsys.readouterr()
    assert printed.out == tokenizer.decode(expected) + "\n" and "tokens a second" in printed.err


def test_a_layer_on_hopper_stores_no_weight_and_no_logits(tiny):
    model = llama(tiny[0], "meta", target="sm90", strict=True)
    x, angles = torch.empty(1, 128, dtype=model.dtype, device="meta"), torch.empty(1, 1, 16, device="meta")
    place = torch.empty(1, dtype=torch.int64, device="meta"), angles, angles.clone()
    layer = model.between.explain(x, x.clone(), model.after[0], model.before[1], model.caches[1], place)
    head = model.last.explain(x, x.clone(), model.after[1], model.head, 0.6)
    stored = [line for line in f"{layer}\n{head}".splitlines() if line.startswith("stored: %")]
    assert stored and all("(1, " in line and "259)" not in line for line in stored)
    assert layer.kernels <= 5


def test_bad_checkpoints_get_clear_errors(tmp_path):
    (tmp_path / "text.gguf").write_text("This is not a model.")
    write_gguf(tmp_path / "qwen.gguf", tiny_model(), tiny_tokenizer(), mixed_types, "qwen2")
    write_gguf(tmp_path / "biased.gguf", tiny_model(attention_bias=True), tiny_tokenizer(), mixed_types)
    (tmp_path / "cut.gguf").write_bytes((tmp_path / "biased.gguf").read_bytes()[:-5000])
    writer = gguf.GGUFWriter(tmp_path / "integers.gguf", "llama")
    writer.add_head_count(1), writer.add_embedding_length(2)
    writer.add_tensor("output.weight", torch.ones(2, 2, dtype=torch.int8).numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    transformers.GPT2Config().save_pretrained(tmp_path / "gpt2")
    for name, message in {
        "absent.gguf": "there is no file or folder",
        "absent": "there is no file or folder",
        "text.gguf": "cannot read .* as a GGUF file",
        "cut.gguf": "cannot read .* as a GGUF file",
        ".": "cannot read .* as a model",
        "integers.gguf": "output.weight is I8, which gguf cannot decode",
        "qwen.gguf": "architecture is qwen2",
        "gpt2": "architecture is gpt2",
        "biased.gguf": "has blk.0.attn_k.bias",
    }.items():
        with pytest.raises(SystemExit, match=message):
            generate.main([str(tmp_path / name), "a"])


@pytest.mark.parametrize("kind", ["safetensors", "Q4_0", "Q8_0"])
def test_smollm2_agrees_with_transformers(kind, tmp_path, pytestconfig):
    if kind != "safetensors" and not pytestconfig.getoption("--whole-models"):
        pytest.skip("needs --whole-models")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).requires_grad_(False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    except OSError as error:
        pytest.skip(f"cannot fetch {SMOL} from Hugging Face: {error}")
    name = SMOL
    if kind != "safetensors":
        write_gguf(name := str(tmp_path / "smol.gguf"), model, tokenizer, lambda x: "Q8_0" if "embd" in x else kind)
    tokens = generate.tokens_of("Why is the sky blue?", tokenizer)
    found = logits_of(name, tokens, len(tokens) - 3, "cpu")
    assert relative_error(found, model(torch.tensor([tokens])).logits[0, -4:]) < 1e-5
