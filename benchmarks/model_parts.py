"""What models.py puts around a Hugging Face model: adapters, a static cache, or a return of the loss alone."""

from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput


class Adapted(nn.Module):
    """A linear layer with LoRA, as peft spells it, in the layer's own dtype."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False).to(base.weight)
        self.up = nn.Linear(rank, base.out_features, bias=False).to(base.weight)
        nn.init.normal_(self.up.weight, std=0.02)

    def forward(self, x: Tensor) -> Any:
        return self.base(x) + self.up(self.down(x)) * 2.0


def add_adapters(model: Any, rank: int) -> None:
    """To every linear layer but the head. Only they are trained."""
    model.requires_grad_(False)
    for parent in list(model.base_model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, Adapted(child, rank).train(model.training))


class Wrapper(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.config = model, model.config
        self.train(model.training)

    @property
    def dtype(self) -> Any:
        return self.model.dtype

    def get_input_embeddings(self) -> Any:
        return self.model.get_input_embeddings()


class LossAlone(Wrapper):
    """A model also returns its logits, which compiled code then has to store."""

    def forward(self, **inputs: Tensor) -> Any:
        return CausalLMOutput(loss=self.model(**inputs).loss)


class HeadAlone(nn.Module):
    """A model's head and loss, on hidden states that are a parameter. `input_ids` says which sequences to take."""

    def __init__(self, head: nn.Linear, labels: Tensor) -> None:
        super().__init__()
        self.head = head
        self.hidden = nn.Parameter(torch.randn(*labels.shape, head.in_features).to(head.weight))

    @property
    def dtype(self) -> torch.dtype:
        return self.hidden.dtype

    def forward(self, input_ids: Tensor, labels: Tensor) -> Any:
        logits = self.head(self.hidden[input_ids]).float()
        return CausalLMOutput(loss=F.cross_entropy(logits.flatten(0, 1), labels.flatten()))  # type: ignore[arg-type]


class DecodingStep(Wrapper):
    """One token for each sequence, always at the middle of a static cache, so that the step can be repeated."""

    def __init__(self, model: Any, sequences: int, length: int) -> None:
        super().__init__(model)
        self.cache: Any = transformers.StaticCache(model.config, max_cache_len=length)
        heads, width = model.config.num_key_value_heads, model.config.head_dim
        self.cache.early_initialization(sequences, heads, width, model.dtype, model.device)
        self.position = torch.tensor(length // 2, device=model.device)
        generator = torch.Generator(model.device).manual_seed(0)
        layers: Any = self.cache.layers
        for layer in layers:
            for x in (layer.keys, layer.values):
                x.copy_(torch.randn(x.shape, generator=generator, device=x.device).bfloat16())

    def forward(self, input_ids: Tensor) -> Any:
        for layer in self.cache.layers:
            layer.cumulative_length.copy_(self.position)
        states = self.model(input_ids, past_key_values=self.cache, use_cache=True).last_hidden_state
        return transformers.modeling_outputs.BaseModelOutput(states)
