"""Whole Hugging Face models under torch.compile, with Postlude's back end and with plain Inductor.

On a GPU: GPT-2, BERT, a Llama, Qwen3 with and without experts or LoRA, and ViT, in bfloat16, with random weights.
On a CPU: all-MiniLM-L6-v2 embedding a batch.
Every figure but the memory is a speed-up within one interleaved run, so higher is better. Results are checked first.
"""

import argparse
import contextlib
import copy
import functools
import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers
from torch import Tensor

import model_parts
import peers
import timing

Inputs = dict[str, Tensor]

_QWEN3 = {  # Qwen3-1.7B's shapes, with four of its layers
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
# The model, its configuration, and the length of a sequence. The Llama has Llama 3.2 1B's shapes.
ON_A_GPU: dict[str, tuple[Any, dict[str, Any], int]] = {
    "gpt2": (transformers.GPT2LMHeadModel, {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}, 1024),
    "bert": (transformers.BertForMaskedLM, {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}, 512),
    "llama": (
        transformers.LlamaForCausalLM,
        {
            "vocab_size": 128256,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_hidden_layers": 16,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "tie_word_embeddings": True,
        },
        2048,
    ),
    "qwen3-moe": (  # Qwen3-30B-A3B's shapes, with two of its layers and half of its experts
        transformers.Qwen3MoeForCausalLM,
        {
            "vocab_size": 151936,
            "hidden_size": 2048,
            "moe_intermediate_size": 768,
            "num_experts": 64,
            "num_experts_per_tok": 8,
            "norm_topk_prob": True,
            "num_hidden_layers": 2,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "experts_implementation": "grouped_mm",
        },
        2048,
    ),
    "qwen3": (transformers.Qwen3ForCausalLM, _QWEN3, 2048),
    "qwen3-lora": (transformers.Qwen3ForCausalLM, _QWEN3, 2048),
    "bert-dropout": (transformers.BertForMaskedLM, {"num_hidden_layers": 4}, 512),
    "vit": (transformers.ViTForImageClassification, {"num_hidden_layers": 4, "num_labels": 1000}, 197),
}
# In a step. ViT's are 128 images.
TOKENS = dict.fromkeys(ON_A_GPU, 16384) | dict.fromkeys(("qwen3-moe", "qwen3", "qwen3-lora"), 8192) | {"vit": 128 * 197}
PHASES = "inference", "training", "headless", "loss", "head", "decoding"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_TINY = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "num_experts": 8}
_TINY |= {"intermediate_size": 128, "moe_intermediate_size": 32, "vocab_size": 512, "image_size": 32}
_LORA_RANK, _DECODED_LAYERS, _CACHE_LENGTH = 16, 8, 1024


def from_config(name: str, layers: int | None, tokens: int, phase: str, tiny: bool = False) -> tuple[Any, Inputs]:
    """Training has the model's head and loss. Inference stops at the hidden states, as embedding and prefill do.

    The headless phase trains as far as the hidden states, since a head outweighs a model of few layers. The loss phase
    trains a model that returns no logits, and the head phase only its head. Decoding has a sequence for each token.
    """
    kind, settings, length = ON_A_GPU[name]
    config = kind.config_class(**settings, use_cache=False)
    config.num_hidden_layers = layers or (_DECODED_LAYERS if phase == "decoding" else config.num_hidden_layers)
    config.update({key: value for key, value in _TINY.items() if tiny and hasattr(config, key)})
    length = 1 if phase == "decoding" else min(length, tokens)
    count, trains = max(tokens // length, 1), phase not in ("inference", "decoding")
    with torch.device("cpu" if tiny else "cuda"):
        model = kind(config).to(torch.bfloat16).train(trains)
        if name.endswith("-lora"):
            model_parts.add_adapters(model, _LORA_RANK)
        if name == "vit":
            inputs = {"pixel_values": torch.randn(count, 3, config.image_size, config.image_size).bfloat16()}
            labels = torch.randint(config.num_labels, (count,))
        else:
            inputs = {"input_ids": (labels := torch.randint(config.vocab_size, (count, length)))}
        if name.startswith("bert"):  # as its tokeniser gives. Else transformers makes one that no fused attention takes
            inputs["attention_mask"] = torch.ones_like(labels)
        if phase == "head":
            head = model_parts.HeadAlone(model.get_output_embeddings().requires_grad_(), labels)
            return head, {"input_ids": torch.arange(count), "labels": labels}
    if phase in ("training", "loss"):
        return model_parts.LossAlone(model) if phase == "loss" else model, inputs | {"labels": labels}
    model = model.base_model if trains else model.base_model.requires_grad_(False)
    return model_parts.DecodingStep(model, count, _CACHE_LENGTH) if phase == "decoding" else model, inputs


def trained(model: Any) -> dict[str, Tensor]:
    return {name: x for name, x in model.named_parameters() if x.requires_grad}


def step(model: Any, inputs: Inputs) -> tuple[Tensor, ...]:
    """The hidden states, or for a model that is training, each parameter's gradient."""
    if not model.training:
        with torch.no_grad():
            return (model(**inputs).last_hidden_state,)
    results = model(**inputs)
    loss = results.loss if "labels" in inputs else results.last_hidden_state[..., ::2].mean()
    return torch.autograd.grad(loss, list(trained(model).values()), materialize_grads=True)


@contextlib.contextmanager
def decisive_routing(model: Any) -> Iterator[None]:
    """Changes the weights meanwhile, so that no rounding can change which experts a token goes to.

    Each word's embedding gets a large number in one channel for each of its experts, and the routers read those
    channels. The compiled graph is the same, so it is the one that is timed that is checked.
    """
    routers = [x for name, x in model.named_parameters() if name.endswith(("mlp.gate.weight", "mlp.router.weight"))]
    changed = [model.get_input_embeddings().weight, *routers] if routers else []
    originals = [x.detach().clone() for x in changed]
    if routers:
        words, experts = changed[0].detach(), len(routers[0])
        chosen = torch.rand(len(words), experts, device=words.device).topk(model.config.num_experts_per_tok).indices
        words.scatter_(1, chosen, torch.empty_like(chosen, dtype=words.dtype).uniform_(16, 24))
        for router in routers:
            router.detach().div_(8).diagonal().fill_(0.25)
    try:
        yield
    finally:
        for x, original in zip(changed, originals, strict=True):
            x.detach().copy_(original)


@contextlib.contextmanager
def without_dropout(model: Any) -> Iterator[None]:
    """No two back ends draw the same masks. So a model with dropout is compiled once more, to be checked."""
    rates = {x: x.p for x in model.modules() if isinstance(x, torch.nn.Dropout)}
    for module in rates:
        module.p = 0.0
    try:
        yield
    finally:
        for module, rate in rates.items():
            module.p = rate


def check(model: Any, compiled: Any, inputs: Inputs) -> None:
    """Holds the hidden states, or the gradients together, to Postlude's promise. The truth is one size wider.

    Experts' gradients are held to it apart, as the others are large enough to hide them.
    """
    kinds = [".experts." in name for name in trained(model)] if model.training else [False]

    def flat(function: Any, inputs: Inputs) -> list[Tensor]:
        results = list(zip(step(function, inputs), kinds, strict=True))
        return [torch.cat([x.flatten() for x, own in results if own == kind]) for kind in sorted(set(kinds))]

    def joined(parts: Iterator[list[Tensor]]) -> list[Tensor]:
        if not model.training:
            return [torch.cat([states for (states,) in parts])]
        sums = functools.reduce(lambda sums, part: [*map(Tensor.add_, sums, part)], parts)
        return [x.div_(count) for x in sums]

    with decisive_routing(model), without_dropout(model):
        plain, found = flat(model, inputs), flat(compiled, inputs)
        wide_model = copy.deepcopy(model).to(torch.float64 if model.dtype == torch.float32 else torch.float32)
    count = len(next(iter(inputs.values())))
    if isinstance(model, model_parts.DecodingStep):
        truth = flat(model_parts.DecodingStep(wide_model.model, count, _CACHE_LENGTH), inputs)
    else:  # a sequence at a time, since a wide model's activations may not fit
        truth = joined(flat(wide_model, {name: x[row : row + 1] for name, x in inputs.items()}) for row in range(count))
    del wide_model
    peers.check_accuracy(found, plain, truth)


def build(name: str, phase: str, options: argparse.Namespace) -> tuple[Any, Inputs]:
    usual = 1 if phase == "decoding" else 64 if options.tiny else TOKENS[name]
    model, inputs = from_config(name, options.layers, options.tokens or usual, phase, options.tiny)
    if options.one_graph and name == "gpt2":
        model.loss_type = "ForCausalLM"  # what transformers falls back on, with a warning that breaks the graph
    return model, inputs


def fill_caches(cases: list[tuple[str, str]], jobs: int) -> None:
    """Compiles each case with each back end in a process of its own, which leaves the kernels on disk."""
    commands = [
        [sys.executable, *sys.argv, "--only", name, "--phases", phase, "--compile-only", backend]
        for name, phase in cases
        for backend in (peers.backend(), "inductor")
    ]
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(functools.partial(subprocess.run, check=True), commands))


def contestants(model: Any, inputs: Inputs, mode: str | None) -> dict[str, Callable[[], Any]]:
    torch.compiler.reset()
    ours = torch.compile(model, backend=peers.backend(), mode=mode, dynamic=False)
    check(model, ours, inputs)
    variants = {"postlude": ours, "compile": torch.compile(model, mode=mode, dynamic=False), "eager": model}
    steps = {name: functools.partial(step, variant, inputs) for name, variant in variants.items()}
    steps["postlude"]()
    steps["compile"]()
    return dict(steps)


def peak_bytes(run: Callable[[], Any]) -> int:
    """Beyond what the GPU held before the step."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def report(title: str, steps: dict[str, Callable[[], Any]], on_gpu: bool, rounds: int, in_graph: bool = False) -> None:
    memory = f"{peak_bytes(steps['postlude']) / peak_bytes(steps['compile']):.2f}" if on_gpu else ""
    timers = {
        name: timing.gpu_timer(own, [()], 0.02) if on_gpu and in_graph else timing.step_timer(own, on_gpu)
        for name, own in steps.items()
    }
    seconds, ratios = timing.race(timers, rounds)
    print(f"| {title} | {seconds * 1e3:.2f} | {ratios['eager']:.2f} | {ratios['compile']:.2f} | {memory} |", flush=True)


def print_profile(title: str, run: Callable[[], Any], repeats: int = 3) -> None:
    """The GPU's time in each kernel, in the order of launching, but for the shortest."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            run()
        torch.cuda.synchronize()
    events = [x for x in profile.events() if x.device_type.name == "CUDA"]
    events.sort(key=lambda x: x.time_range.start)
    last = events[-(len(events) // repeats) :]  # Postlude's kernels share names, so each launch has its own line
    total = sum(x.time_range.elapsed_us() for x in last)
    print(f"\n{title}: {len(last)} kernels, {total:.0f} us")
    for event in last:
        if (microseconds := event.time_range.elapsed_us()) >= total / 200:
            print(f"{microseconds:7.0f} {event.name[:60]}")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", nargs="+", choices=ON_A_GPU, default=list(ON_A_GPU)[:4])
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=PHASES[:2])
    parser.add_argument("--layers", type=int, help="fewer than the model has, to compile sooner")
    parser.add_argument("--tokens", type=int, help="in a step: 16,384, or 8,192 for Qwen3, 2,048 on a CPU, 1 to decode")
    parser.add_argument("--tiny", action="store_true", help="try the GPU's models on the CPU, at tiny sizes")
    parser.add_argument("--mode", help="torch.compile's, for both back ends")
    parser.add_argument("--one-graph", action="store_true", help="keep GPT-2's loss in the model's graph")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--jobs", type=int, default=1, help="compile this many graphs at once, before any is timed")
    parser.add_argument("--profile", action="store_true", help="list the GPU's kernels for both back ends")
    parser.add_argument("--compile-only", choices=(peers.backend(), "inductor"), help="what each of the jobs does")
    options = parser.parse_args()
    cases = list(itertools.product(options.only, options.phases))
    if options.compile_only:
        for model, inputs in (build(name, phase, options) for name, phase in cases):
            step(torch.compile(model, backend=options.compile_only, mode=options.mode, dynamic=False), inputs)
        return
    on_gpu = options.device == "cuda" and not options.tiny
    timing.keep_freed_memory_mapped()
    torch.manual_seed(0)
    print(f"{timing.machine(on_gpu)}\n")
    print("| Model | Postlude, ms | Over eager | Over torch.compile | Peak memory, of torch.compile's |")
    print("|---|---|---|---|---|")
    if not on_gpu and not options.tiny:
        model = transformers.AutoModel.from_pretrained(EMBEDDER).eval()
        ids = torch.randint(model.config.vocab_size, (max((options.tokens or 2048) // 128, 1), 128))
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        report(EMBEDDER, contestants(model, inputs, options.mode), on_gpu, options.rounds)
        return
    if options.jobs > 1:
        fill_caches(cases, options.jobs)
    for name, phase in cases:
        steps = contestants(*build(name, phase, options), options.mode)
        report(f"{name}, {phase}", steps, on_gpu, options.rounds, in_graph=phase == "decoding")
        for contestant in ("postlude", "compile") if options.profile else ():
            print_profile(f"{name}, {phase}, {contestant}", steps[contestant])


if __name__ == "__main__":
    main()
