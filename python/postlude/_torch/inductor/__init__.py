"""`torch.compile(model, backend="postlude")`: fuses each product's epilogue, and leaves the rest to Inductor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from postlude._options import Options
from postlude._torch import private
from postlude._torch.inductor import direct_calls, vendor
from postlude._torch.inductor.fuse_products import fuse_products
from postlude._torch.inductor.grouped.fuse_layers import fuse_layers
from postlude._torch.inductor.saved_values import SaveResidualSums
from postlude._torch.private import compile_fx, compile_fx_inner, inductor_config

direct_calls.register()


def compile_model(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's. Where they ask for autotuning, the fused products are tuned too."""
    settings = private.InductorWrapper(mode, options, None).config
    if inductor_config.joint_custom_post_pass is None:
        settings.setdefault("joint_custom_post_pass", SaveResidualSums())
    # Inductor pads a ragged product's operands by copying them. Those that the vendor's kernel keeps still need it.
    matrices = [x for x in example_inputs if isinstance(x, torch.Tensor) and x.dim() > 1]
    wide = any(x.dtype == torch.float32 for x in matrices) and not torch.is_autocast_enabled("cuda")
    if not wide and all(vendor.can_match(x.device) for x in matrices):
        settings.setdefault("shape_padding", False)
    own = Options("auto", strict=False, tune=bool(settings.get("max_autotune")), precise=False, tf32=False)
    fuse_layers(module, own, settings.get("emulate_precision_casts", inductor_config.emulate_precision_casts))

    def compile_graph(graph: torch.fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        fuse_products(graph, own, "backward" if kwargs.get("is_backward") else "forward")
        return compile_fx_inner(graph, inputs, **kwargs)

    # AOTAutograd's cache cannot tell this back end from plain Inductor, and a hit would pass over it.
    with private.functorch_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        return compile_fx(module, example_inputs, compile_graph, settings)  # type: ignore[no-any-return]
