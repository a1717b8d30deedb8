"""Writes a Llama model of transformers as a GGUF file, laid out as llama.cpp's converter does."""

import json

import gguf

from helpers import random_q6_k


def write_gguf(path, model, tokenizer, type_of, architecture="llama"):
    """`type_of` gives a matrix's type from its name. The model is left with the weights that the file decodes to."""
    config, writer = model.config, gguf.GGUFWriter(path, architecture)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_vocab_size(config.vocab_size)
    _add_tokenizer(writer, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        name = names.get_name(key, (".weight", ".bias"))
        kind = gguf.GGMLQuantizationType[type_of(name) if weight.ndim == 2 else "F32"]
        if kind == gguf.GGMLQuantizationType.Q6_K:  # which gguf cannot quantise to
            data = random_q6_k(*weight.shape).numpy()
        else:
            data = gguf.quantize(weight.detach().float().numpy().copy(), kind)
        weight.detach().numpy()[:] = gguf.dequantize(data, kind)
        if "attn_q" in name or "attn_k" in name:
            data = data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, tokenizer):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    special = tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(tokens))]
    )
    writer.add_token_merges([" ".join(x) for x in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
