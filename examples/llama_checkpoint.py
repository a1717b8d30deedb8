"""Reads a Llama checkpoint for generate.py, from Hugging Face, a folder or a GGUF file."""

import dataclasses
import pathlib
from collections.abc import Collection
from typing import Any

import gguf
import torch
import transformers
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from postlude import formats

# These stay as they are stored, in blocks of this many bytes.
BLOCK_BYTES = {gguf.GGMLQuantizationType.Q4_0: 18, gguf.GGMLQuantizationType.Q8_0: 34}


class CheckpointError(Exception):
    pass


@dataclasses.dataclass
class Checkpoint:
    """Weights have GGUF's names. A quantised one is uint8 (N, blocks, bytes of a block).

    A block is Q4_0's 18 bytes, Q8_0's 34, or 20 that hold a float32 scale and 16 weights as int8.
    """

    weights: dict[str, Any]
    layer_count: int
    frequencies: Tensor  # of the rotary embedding, one for each pair in a head
    key_heads: int
    epsilon: float
    tokenizer: Any = None
    end_tokens: Collection[int] = ()


def load(name: str) -> Checkpoint:
    path = pathlib.Path(name).expanduser()
    is_gguf = path.suffix == ".gguf" or path.is_file()
    if not path.exists() and (is_gguf or name.startswith(("/", ".", "~"))):
        raise CheckpointError(f"there is no file or folder {name}")
    try:
        checkpoint = _from_gguf(path) if is_gguf else _from_transformers(str(path) if path.exists() else name)
    except (OSError, ValueError, IndexError) as error:
        raise CheckpointError(f"cannot read {name} as {'a GGUF file' if is_gguf else 'a model'}: {error}") from error
    _require_only_llamas_weights(checkpoint)
    checkpoint.weights.setdefault("output", checkpoint.weights["token_embd"])
    return checkpoint


def _from_transformers(name: str) -> Checkpoint:
    config = transformers.AutoConfig.from_pretrained(name)
    _require_llama(config.model_type)
    rotary = LlamaRotaryEmbedding(config)
    if config.hidden_act != "silu" or rotary.rope_type not in ("default", "linear", "llama3"):
        raise CheckpointError(f"this example has no {config.hidden_act} with {rotary.rope_type} rotary embeddings")
    if hasattr(config, "quantization_config"):
        raise CheckpointError("this example reads quantised weights only from GGUF files")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    weights = {
        (names.get_name(key, (".weight", ".bias")) or key).removesuffix(".weight"): weight.detach()
        for key, weight in model.named_parameters()
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ends = model.generation_config.eos_token_id
    return Checkpoint(
        weights,
        config.num_hidden_layers,
        rotary.inv_freq,
        config.num_key_value_heads,
        config.rms_norm_eps,
        tokenizer,
        {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])},
    )


def _from_gguf(path: pathlib.Path) -> Checkpoint:
    file = gguf.GGUFReader(path)

    def setting(key: str, default: Any = None) -> Any:
        if key not in file.fields and default is None:
            raise ValueError(f"it has no {key}")
        return file.fields[key].contents() if key in file.fields else default

    _require_llama(setting("general.architecture"))
    if (scaling := setting("llama.rope.scaling.type", "none")) != "none":
        raise CheckpointError(f"this example has no {scaling} rotary embeddings")
    heads = setting("llama.attention.head_count")
    size = setting("llama.attention.key_length", setting("llama.embedding_length") // heads)
    weights = {tensor.name.removesuffix(".weight"): _weight_of(tensor) for tensor in file.tensors}
    for name, weight in weights.items():
        if name.endswith(("attn_q", "attn_k")):
            # GGUF puts the rows of a rotary pair side by side, and the model has them half a head apart.
            weights[name] = weight.unflatten(0, (-1, size // 2, 2)).transpose(1, 2).flatten(0, 2)
    frequencies = setting("llama.rope.freq_base", 1e4) ** -(torch.arange(0, size, 2) / size)
    return Checkpoint(
        weights,
        setting("llama.block_count"),
        frequencies / weights.pop("rope_freqs", 1),
        setting("llama.attention.head_count_kv", heads),
        setting("llama.attention.layer_norm_rms_epsilon"),
        transformers.AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name),
        {setting(f"tokenizer.ggml.{name}_token_id", -1) for name in ("eos", "eot")},
    )


def _weight_of(tensor: gguf.ReaderTensor) -> Tensor:
    """Files mix in other types. Q6_K, as in most heads, is widened exactly, and the rest are decoded to float16."""
    if tensor.tensor_type in BLOCK_BYTES:
        return torch.tensor(tensor.data).view(len(tensor.data), -1, BLOCK_BYTES[tensor.tensor_type])
    if tensor.data.dtype.kind == "f":
        return torch.tensor(tensor.data)
    if tensor.tensor_type == gguf.GGMLQuantizationType.BF16:
        return torch.tensor(tensor.data).view(torch.bfloat16)
    if tensor.tensor_type == gguf.GGMLQuantizationType.Q6_K:
        values, scales = formats.q6_k_as_int8(torch.tensor(tensor.data))
        return torch.cat([scales[..., None].view(torch.uint8), values.unflatten(-1, (-1, 16)).view(torch.uint8)], -1)
    try:
        return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).half()
    except NotImplementedError as error:
        raise CheckpointError(f"{tensor.name} is {tensor.tensor_type.name}, which gguf cannot decode") from error


def _require_llama(architecture: str) -> None:
    if architecture != "llama":
        raise CheckpointError(f"the model's architecture is {architecture}, and this example runs only llama")


def _require_only_llamas_weights(checkpoint: Checkpoint) -> None:
    """A model with biases or experts may call itself a Llama too."""
    parts = "attn_norm", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_norm", "ffn_gate", "ffn_up", "ffn_down"
    needed = {"token_embd", "output_norm", *(f"blk.{i}.{x}" for i in range(checkpoint.layer_count) for x in parts)}
    if extra := checkpoint.weights.keys() - needed - {"output"}:
        raise CheckpointError(f"the model has {min(extra)}, which a plain Llama has not")
    if missing := needed - checkpoint.weights.keys():
        raise CheckpointError(f"the model has no {min(missing)}")
