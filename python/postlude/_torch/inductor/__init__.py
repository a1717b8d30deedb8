"""`torch.compile(model, backend="postlude")`: gives `jit` the code around each product, and Inductor the rest."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from postlude._torch import private
from postlude._torch.inductor import direct_calls, sites
from postlude._torch.inductor.fuse_products import fuse_products
from postlude._torch.inductor.layers.fuse_layers import fuse_layers
from postlude._torch.inductor.layers.tail import split_off
from postlude._torch.inductor.log import is_log_wanted, log
from postlude._torch.inductor.preview import is_preview, stand_ins
from postlude._torch.inductor.respell import respell
from postlude._torch.inductor.settings import settings_for
from postlude._torch.private import compile_fx, compile_fx_inner, inductor_config

direct_calls.register()
sites.register()


def compile_model(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's, but for options such as "postlude.precise"."""
    own, settings = settings_for(mode, options or {}, example_inputs)
    previews = is_preview(own, example_inputs)
    changed, example_inputs = stand_ins(module, example_inputs) if previews else (module, example_inputs)
    if previews:
        log(f"postlude: a preview for {own.target}; the graph itself runs eagerly")
    if previews and not private.early_backward():
        log("postlude: this PyTorch cannot preview a backward graph")
    last = fuse_layers(changed, own, settings.get("emulate_precision_casts", inductor_config.emulate_precision_casts))
    tail = split_off(last) if last else None
    respell(changed, own)

    def compile_graph(graph: torch.fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        fuse_products(graph, own, "backward" if kwargs.get("is_backward") else "forward")
        return private.make_boxed_func(graph) if previews else compile_fx_inner(graph, inputs, **kwargs)

    patches = private.early_backward() if previews else {}
    # A hit in AOTAutograd's cache would pass over the back end, which would then say nothing.
    if previews or is_log_wanted():
        patches |= {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
    with private.functorch_config.patch(patches):
        compiled = compile_fx(changed, example_inputs, compile_graph, settings)
    if previews:
        return module.forward
    return (lambda *arguments: tail.forward(*compiled(*arguments))) if tail else compiled
