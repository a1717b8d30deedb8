"""Generates text with a Llama model, which is written in plain PyTorch and made fast by `postlude.jit` alone.

python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
python examples/generate.py model-Q4_0.gguf "Why is the sky blue?"
"""

import argparse
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import postlude
from llama_checkpoint import Checkpoint, CheckpointError, load
from postlude import formats

Tensors = Sequence[Tensor]


def decoded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Under `jit` this runs inside the product's kernel, which reads only the stored bits."""
    if weight.is_floating_point():
        return weight.to(dtype)
    if weight.shape[-1] == 20:
        return (weight[..., 4:].view(torch.int8) * weight[..., :4].view(torch.float32)).flatten(-2).to(dtype)
    return (formats.q4_0 if weight.shape[-1] == 18 else formats.q8_0)(weight.flatten(-2), dtype=dtype)


class Llama:
    """Runs one sequence of up to `context` tokens. Each compiled function reaches from one attention to the next."""

    def __init__(
        self, checkpoint: Checkpoint, context: int, device: str, jit: Any = postlude.jit, top_k: int = 0
    ) -> None:
        self.dtype = torch.float32 if device == "cpu" else torch.bfloat16
        self.device, self.context, self.epsilon = device, context, checkpoint.epsilon
        self.head_size, self.top_k = 2 * len(checkpoint.frequencies), top_k

        def weights(prefix: str, *names: str) -> Tensors:
            return tuple(self.placed(checkpoint.weights[prefix + name]) for name in names)

        layers = [f"blk.{index}." for index in range(checkpoint.layer_count)]
        self.before = [weights(x, "attn_norm", "attn_q", "attn_k", "attn_v") for x in layers]
        self.after = [weights(x, "attn_output", "ffn_norm", "ffn_gate", "ffn_up", "ffn_down") for x in layers]
        self.embedding, self.head = self.placed(checkpoint.weights["token_embd"]), weights("", "output_norm", "output")
        shape = 1, checkpoint.key_heads, context, self.head_size
        self.caches = [tuple(torch.zeros(shape, dtype=self.dtype, device=device) for _ in "kv") for _ in layers]
        self.frequencies = checkpoint.frequencies.to(device)
        self.first, self.between, self.last = jit(self.embed), jit(self.next_layer), jit(self.sample)
        self.masked = jit(self.attend_through_mask)

    def placed(self, weight: Tensor) -> Any:
        """A CPU's kernels widen a 16-bit matrix as they read it, so there it stays as it is stored."""
        stays = not weight.is_floating_point() or (self.device == "cpu" and weight.ndim == 2)
        return weight.to(self.device, weight.dtype if stays else self.dtype)

    def linear(self, x: Tensor, weight: Any) -> Tensor:
        return F.linear(x, decoded(weight, x.dtype))

    def norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x, gain.shape, gain, self.epsilon)

    def before_attention(self, x: Tensor, weights: Tensors, cache: Tensors, place: Tensors) -> Tensor:
        """Returns the queries, and writes the keys and values into their caches."""
        (gain, *matrices), (keys, values), (positions, cos, sin) = weights, cache, place

        def rotate(heads: Tensor) -> Tensor:
            low, high = heads.chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)

        normed = self.norm(x, gain)
        query, key, value = (self.linear(normed, weight).unflatten(-1, (-1, self.head_size)) for weight in matrices)
        keys[:, :, positions], values[:, :, positions] = rotate(key).transpose(0, 1), value.transpose(0, 1)
        return rotate(query)

    def after_attention(self, x: Tensor, attended: Tensor, weights: Tensors) -> Tensor:
        output, gain, gate, up, down = weights
        x = x + self.linear(attended, output)
        normed = self.norm(x, gain)
        return x + self.linear(F.silu(self.linear(normed, gate)) * self.linear(normed, up), down)

    def embed(self, tokens: Tensor, embedding: Tensor, *rest: Tensors) -> tuple[Tensor, Tensor]:
        x = decoded(embedding[tokens], self.dtype)
        return x, self.before_attention(x, *rest)

    def next_layer(self, x: Tensor, attended: Tensor, weights: Tensors, *rest: Tensors) -> tuple[Tensor, Tensor]:
        x = self.after_attention(x, attended, weights)
        return x, self.before_attention(x, *rest)

    def logits(self, x: Tensor, attended: Tensor, weights: Tensors, head: Tensors) -> Tensor:
        return self.linear(self.norm(self.after_attention(x, attended, weights), head[0]), head[1]).float()

    def sample(self, x: Tensor, attended: Tensor, weights: Tensors, head: Tensors, temperature: float) -> Tensor:
        """The greatest logit, once Gumbel noise is added, is a draw from the softmax. No logit is stored."""
        logits = self.logits(x, attended, weights, head)
        logits, tokens = logits.topk(min(self.top_k, logits.shape[-1])) if self.top_k else (logits, None)
        winner = (logits - temperature * torch.empty_like(logits).exponential_().log()).argmax(-1)
        return winner if tokens is None else tokens.gather(-1, winner[:, None]).flatten()

    def attend_through_mask(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """For one token on a GPU. Unlike PyTorch's attention, these kernels start while the one before them ends."""
        scores = (query @ keys.mT).float() / math.sqrt(self.head_size) + mask
        return scores.softmax(-1).to(values.dtype) @ values

    def attend(self, query: Tensor, cache: Tensors, end: int, mask: Tensor | None) -> Tensor:
        keys, values = cache[0].narrow(2, 0, end), cache[1].narrow(2, 0, end)
        if query.shape[0] == 1:  # the heads that share a key can then be its rows of queries
            query = query.view(1, keys.shape[1], -1, self.head_size)
            attend = F.scaled_dot_product_attention if mask is None else self.masked
            return attend(query, keys, values, mask).reshape(1, -1)
        heads = F.scaled_dot_product_attention(
            query.transpose(0, 1)[None], keys, values, is_causal=True, enable_gqa=True
        )
        return heads[0].transpose(0, 1).flatten(1)

    def layers(self, tokens: Tensor, positions: Tensor, end: int, mask: Tensor | None = None) -> tuple[Any, ...]:
        """Takes a whole prompt or one further token, which attends up to `end`. Returns what `logits` takes."""
        angles = positions[:, None, None] * self.frequencies
        place = positions, angles.cos(), angles.sin()
        x, query = self.first(tokens, self.embedding, self.before[0], self.caches[0], place)
        for index in range(1, len(self.caches)):
            attended = self.attend(query, self.caches[index - 1], end, mask)
            x, query = self.between(x, attended, self.after[index - 1], self.before[index], self.caches[index], place)
        return x[-1:], self.attend(query, self.caches[-1], end, mask)[-1:], self.after[-1], self.head

    @torch.inference_mode()
    def generate(self, prompt: Sequence[int], temperature: float) -> Iterator[int]:
        """Yields tokens until the context is full."""
        end, on_gpu = len(prompt), self.device != "cpu"
        places = torch.arange(self.context, device=self.device)
        token = self.last(*self.layers(torch.tensor(prompt, device=self.device), places[:end], end), temperature)
        position = torch.tensor([end], device=self.device)

        def step() -> None:
            if on_gpu:  # a CUDA graph's shapes are fixed, so it attends to the whole cache, through a mask
                mask = (places <= position).to(self.dtype).log().view(1, 1, 1, -1)  # 0 or minus infinity
                inputs = self.layers(token, position, self.context, mask)
            else:
                inputs = self.layers(token, position, int(position) + 1)
            token.copy_(self.last(*inputs, temperature))
            position.add_(1)

        advance: Callable[[], None] = step
        yield int(token)
        for index in range(self.context - end - 1):
            advance()
            if on_gpu and index == 0:  # that step has compiled the kernels
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    step()
                advance = graph.replay
            yield int(token)


def tokens_of(text: str, tokenizer: Any) -> list[int]:
    """A model that was tuned to chat gets the text as a user's message."""
    if not tokenizer.chat_template:
        return list(tokenizer.encode(text))
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
    )
    return list(tokenizer.encode(chat, add_special_tokens=False))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on Hugging Face, a folder, or a Q4_0 or Q8_0 GGUF file")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=256, help="the most to generate (default: 256)")
    parser.add_argument("--temperature", type=float, default=0.6, help="0 takes the likeliest token (default: 0.6)")
    parser.add_argument("--top-k", type=int, default=0, help="draw from only this many of the likeliest (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if options.tokens < 1 or options.top_k < 0 or not options.temperature >= 0:
        parser.error("--tokens must be at least 1, and --top-k and --temperature at least 0")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    try:
        checkpoint = load(options.model)
    except CheckpointError as error:
        sys.exit(f"error: {error}")
    if not (prompt := tokens_of(options.prompt, checkpoint.tokenizer)):
        parser.error("the prompt is empty")

    torch.manual_seed(options.seed)
    # Kernels are compiled for the cache's size, so a round one lets later runs find them on disk.
    model = Llama(
        checkpoint, math.ceil((len(prompt) + options.tokens) / 512) * 512, options.device, top_k=options.top_k
    )
    streamer = transformers.TextStreamer(checkpoint.tokenizer, skip_special_tokens=True)
    times = [time.perf_counter()]
    for token in itertools.islice(model.generate(prompt, options.temperature), options.tokens):
        times.append(time.perf_counter())
        if token in checkpoint.end_tokens:
            break
        streamer.put(torch.tensor([token]))
    streamer.end()
    # The first token waits for the prompt's kernels to compile, and the second for a step's.
    speed = f", then {(len(times) - 3) / (times[-1] - times[2]):.1f} tokens a second" if len(times) > 3 else ""
    print(f"\n{len(times) - 1} tokens: the first after {times[1] - times[0]:.2f} s{speed}", file=sys.stderr)


if __name__ == "__main__":
    main()
