"""Says what the back end would do on a GPU, for a model that is on the host or on the meta device."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

from postlude._options import Options
from postlude._torch import private
from postlude._torch.inductor.nodes import aten, value_of


def is_preview(options: Options, example_inputs: Sequence[Any]) -> bool:
    tensors = [x for x in example_inputs if isinstance(x, Tensor)]
    return options.target.startswith("sm") and not any(x.is_cuda for x in tensors)


def stand_ins(module: GraphModule, example_inputs: Sequence[Any]) -> tuple[GraphModule, list[Any]]:
    """Copies that are only for tracing. They are on the host, as Inductor's passes drop work on the meta device."""
    module = copy.deepcopy(module)
    for part in module.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.nodes:
                node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _on_host)
                if node.target is torch.nn.functional.scaled_dot_product_attention:
                    node.target = _attention
            part.recompile()
    values = map(value_of, module.graph.find_nodes(op="placeholder"))
    with private.detect_fake_mode():
        return module, [
            _on_host(value) if getattr(x, "is_meta", False) else x
            for x, value in zip(example_inputs, values, strict=True)
        ]


def _on_host(x: Any) -> Any:
    if isinstance(x, Tensor):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu", requires_grad=x.requires_grad)
    return torch.device("cpu") if isinstance(x, torch.device) and x.type == "meta" else x


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """One kernel, as on a GPU, where the host might take attention apart into products."""
    if query.dim() != 4 or query.shape[-1] != value.shape[-1]:
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, *args, **kwargs)
    return aten._scaled_dot_product_flash_attention_for_cpu(query.to(value.dtype), key.to(value.dtype), value)[0]
