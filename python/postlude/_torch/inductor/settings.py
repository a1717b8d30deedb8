"""Divides `torch.compile`'s options between Postlude and Inductor."""

import functools
import hashlib
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from postlude import _core
from postlude._options import Options
from postlude._torch import private
from postlude._torch.inductor import vendor
from postlude._torch.inductor.saved_values import SaveLess
from postlude._torch.inductor.sites import call_layer
from postlude._torch.private import inductor_config

_OURS = "postlude."


def settings_for(
    mode: str | None, given: Mapping[str, Any], example_inputs: Sequence[Any]
) -> tuple[Options, dict[str, Any]]:
    """Where Inductor is asked to autotune, the fused products are tuned too."""
    theirs = {name: value for name, value in given.items() if not name.startswith(_OURS)}
    settings = private.InductorWrapper(mode, theirs, None).config
    options = Options("auto", strict=False, tune=bool(settings.get("max_autotune")), precise=False, tf32=False)
    options = options.changed(**{name.removeprefix(_OURS): given[name] for name in given if name not in theirs})
    if inductor_config.joint_custom_post_pass is None:
        settings.setdefault("joint_custom_post_pass", SaveLess(options))
    # Inductor pads a ragged product's operands by copying them. Those that the vendor's kernel keeps still need it.
    matrices = [x for x in example_inputs if isinstance(x, torch.Tensor) and x.dim() > 1]
    wide = any(x.dtype == torch.float32 for x in matrices) and not torch.is_autocast_enabled("cuda")
    if not wide and all(vendor.can_match(x.device) for x in matrices):
        settings.setdefault("shape_padding", False)
    # This lets AOTAutograd cache a graph that calls a layer. Every key of its cache and of Inductor's covers this
    # setting, so it also keeps our graphs apart from plain Inductor's, and from those of other versions and options.
    cacheable = settings.get("unsafe_marked_cacheable_functions", inductor_config.unsafe_marked_cacheable_functions)
    ours = {f"{call_layer.__module__}.{call_layer.__name__}": f"{_package_digest()} {options}"}
    settings["unsafe_marked_cacheable_functions"] = {**cacheable, **ours}
    return options, settings


@functools.cache
def _package_digest() -> str:
    digest = hashlib.sha256()
    for path in [pathlib.Path(_core.__file__), *sorted(pathlib.Path(__file__).parents[2].rglob("*.py"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()
