"""Races examples/generate.py: against llama.cpp on a GGUF file, or against PyTorch's int4 kernel on random weights."""

import argparse
import dataclasses
import functools
import json
import pathlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import layer_peers
import layers
import peers
import timing
from generate import Llama
from llama_checkpoint import Checkpoint, load
from postlude import formats

TEMPERATURE = 0.6
GROUP = 128
HEAD_SIZE = 128
# The width, the MLP's width, key heads, the vocabulary and layers.
SIZES = {"8B": (4096, 14336, 8, 128256, 32), "tiny": (256, 512, 1, 512, 2)}


def step_seconds(model: Llama) -> float:
    """From a prompt of one token until the context is full, less the steps that compile kernels or capture a graph."""
    times = [time.perf_counter() for _ in model.generate([0], TEMPERATURE)][2:]
    return (times[-1] - times[0]) / (len(times) - 1)


def prompt_seconds(model: Llama) -> float:
    """For each token of a prompt that fills the context."""
    start = time.perf_counter()
    next(model.generate(range(model.context), TEMPERATURE))
    return (time.perf_counter() - start) / model.context


def race_llama_cpp(options: argparse.Namespace) -> None:
    def llama_bench(prompt: int, generated: int) -> Any:
        settings = {"-m": options.file, "-t": torch.get_num_threads(), "-p": prompt, "-n": generated, "-r": 1}
        words = [options.llama_bench, "-ngl", "0", "-o", "json", *(str(x) for pair in settings.items() for x in pair)]
        try:
            return json.loads(subprocess.run(words, check=True, capture_output=True, text=True).stdout)[0]
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"cannot run {options.llama_bench}: {getattr(error, 'stderr', error)}")

    def their_seconds(prompt: int, generated: int) -> float:
        return 1 / float(llama_bench(prompt, generated)["avg_ts"])

    peer = llama_bench(0, 1)
    checkpoint = load(options.file)
    print(f"{peer['cpu_info']}, {timing.machine(False)}, llama.cpp build {peer['build_number']}", end="\n\n")
    print("| Tokens a second | Postlude | llama.cpp | Ratio |\n" + "|---" * 4 + "|")
    for name, seconds, context, counts in (
        (f"Generating {options.tokens}", step_seconds, options.tokens, (0, options.tokens)),
        (f"A prompt of {options.prompt}", prompt_seconds, options.prompt, (options.prompt, 0)),
    ):
        ours = functools.partial(seconds, Llama(checkpoint, context, "cpu"))
        ours()
        median, ratios = timing.race(
            {"ours": ours, "theirs": functools.partial(their_seconds, *counts)}, options.rounds
        )
        print(f"| {name} | {1 / median:.1f} | {1 / median / ratios['theirs']:.1f} | {ratios['theirs']:.2f} |")


class Int4Llama(Llama):
    """Each matrix is compressed-tensors' packed words and scales."""

    def placed(self, weight: Any) -> Any:
        return weight if isinstance(weight, tuple) else super().placed(weight)

    def linear(self, x: Tensor, weight: Any) -> Tensor:
        return F.linear(x, formats.int4(*weight))


class PyTorchLlama(Int4Llama):
    def attend_through_mask(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, keys, values, mask)

    def linear(self, x: Tensor, weight: Any) -> Tensor:
        return layer_peers.INT4[0](x, *weight)  # type: ignore[no-any-return]


def random_checkpoint(make: layers.Make, sizes: tuple[int, ...], matrix: Callable[[int, int], Any]) -> Checkpoint:
    width, inner, key_heads, vocabulary, count = sizes
    shapes = {"attn_q": (width, width), "attn_output": (width, width), "ffn_down": (width, inner)}
    shapes |= dict.fromkeys(["attn_k", "attn_v"], (key_heads * HEAD_SIZE, width))
    shapes |= dict.fromkeys(["ffn_gate", "ffn_up"], (inner, width))
    weights = {f"blk.{index}.{name}": matrix(*shape) for index in range(count) for name, shape in shapes.items()}
    norms = "output_norm", *(f"blk.{index}.{name}" for index in range(count) for name in ("attn_norm", "ffn_norm"))
    weights |= {name: make.scales(width, size=1.0) for name in norms}
    weights |= {"token_embd": make.x(vocabulary, width), "output": matrix(vocabulary, width)}
    return Checkpoint(weights, count, 5e5 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE), key_heads, 1e-5)


def bytes_read(checkpoint: Checkpoint) -> int:
    """In a step, which reads only one row of the embedding."""
    weights = (x for name, x in checkpoint.weights.items() if name != "token_embd")
    return sum(x.nbytes for weight in weights for x in (weight if isinstance(weight, tuple) else [weight]))


def bandwidth(device: str) -> float:
    memory = torch.ones(2**29 if device == "cuda" else 2**26, device=device)
    inputs = [(memory,)]
    timer = timing.gpu_timer(torch.sum, inputs, 0.05) if device == "cuda" else timing.cpu_timer(torch.sum, inputs)
    return memory.nbytes / statistics.median(timer() for _ in range(3))


@torch.inference_mode()
def first_logits(model: Llama) -> Tensor:
    zero = torch.zeros(1, dtype=torch.int64, device=model.device)
    return model.logits(*model.layers(zero, zero.clone(), 1))


def race_int4(options: argparse.Namespace) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    make, sizes = layers.Make(device, torch.bfloat16 if device == "cuda" else torch.float32), SIZES[options.sizes]

    def int4(n: int, k: int) -> tuple[Tensor, Tensor]:
        return make.bits(n, k // 8), make.scales(n, k // GROUP, size=0.1 / k**0.5)

    def q4_0(n: int, k: int) -> Tensor:
        scales = make.scales(n, k // 32, 1, size=0.1 / k**0.5).half().view(torch.uint8)
        return torch.cat([scales, make.bits(n, k // 32, 16, dtype=torch.uint8)], -1)

    torch.manual_seed(0)
    ours, blocks = random_checkpoint(make, sizes, int4), random_checkpoint(make, sizes, q4_0)
    repacked = {
        name: tuple(layer_peers.INT4[1](x[1], *x)[1:]) if isinstance(x, tuple) else x
        for name, x in ours.weights.items()
    }
    theirs = dataclasses.replace(ours, weights=repacked)
    compile_statically = functools.partial(torch.compile, dynamic=False, fullgraph=True)
    contestants = {
        "Postlude, int4": (Int4Llama(ours, options.tokens, device), ours),
        "Postlude, Q4_0": (Llama(blocks, options.tokens, device), blocks),
        "torch.compile, int4": (PyTorchLlama(theirs, options.tokens, device, compile_statically), theirs),
    }
    int4_model, q4_0_model, peer = (model for model, _ in contestants.values())
    for model, plain in ((int4_model, peer), (q4_0_model, Llama(blocks, options.tokens, device, jit=lambda f: f))):
        if not (difference := peers.relative_error(first_logits(model), first_logits(plain))) < 0.05:
            sys.exit(f"the logits differ from PyTorch's by {difference:.3f}")
    timers = {name: functools.partial(step_seconds, model) for name, (model, _) in contestants.items()}
    for timer in timers.values():
        timer()
    first, ratios = timing.race(timers, options.rounds)
    peak = bandwidth(device)
    print(f"{timing.machine(device == 'cuda')}, which reads {peak / 1e9:.0f} GB/s", end="\n\n")
    print("| Model | Tokens a second | Weights, GB | Share of the bandwidth |\n" + "|---" * 4 + "|")
    for name, (_, checkpoint) in contestants.items():
        seconds, size = first * ratios[name], bytes_read(checkpoint)
        print(f"| {name} | {1 / seconds:.1f} | {size / 1e9:.2f} | {size / seconds / peak:.0%} |", flush=True)
    if options.profile:
        with torch.profiler.profile() as profile:
            step_seconds(int4_model)
        print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=14, max_name_column_width=48))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    races = parser.add_subparsers(required=True)
    cpu, int4 = races.add_parser("llama.cpp", help="on the CPU"), races.add_parser("int4", help="on a GPU, if any")
    for each, race, tokens in ((cpu, race_llama_cpp, 128), (int4, race_int4, 256)):
        each.set_defaults(race=race)
        each.add_argument("--tokens", type=int, default=tokens, help="how many to generate")
        each.add_argument("--rounds", type=int, default=3)
    cpu.add_argument("file")
    cpu.add_argument("--prompt", type=int, default=512, help="how many tokens the prompt has")
    cpu.add_argument("--llama-bench", default="llama-bench", help="for a fair race, one built for this processor")
    int4.add_argument("--sizes", choices=SIZES, default="8B")
    int4.add_argument("--profile", action="store_true", help="list the kernels that take the time")
    options = parser.parse_args()
    options.race(options)


if __name__ == "__main__":
    main()
