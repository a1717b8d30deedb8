"""Fused calls as PyTorch operators, which a compiled graph can hold."""

import contextlib
import dataclasses
import hashlib
import itertools
import math
import pathlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from postlude._arguments import substituted
from postlude._arrays.framework import ALIGNMENT_MASK
from postlude._arrays.torch import TORCH
from postlude._dispatcher import Dispatcher
from postlude._specialisation import Specialisation
from postlude._torch import private
from postlude._torch.autograd.gradients import Gradients
from postlude._torch.dynamo import recipes
from postlude._torch.dynamo.graph_call import GraphCall, Modes
from postlude._torch.dynamo.shortcut import Shortcut
from postlude._torch.meta_tensors import hint
from postlude._torch.observers import is_observed, unobserved

# Inductor caches generated code that names this module's functions.
_CODE = hashlib.sha256(pathlib.Path(__file__).read_bytes()).hexdigest()
_ALIGNMENT = 128  # of each kept value, so that its rows start on cache lines
_MOST_SIGNATURES = 256  # for one site, whose shapes may be dynamic


@dataclasses.dataclass(frozen=True)
class Placeholder:
    """The place of one of an operator's tensors or sizes, among a call's arguments."""

    is_tensor: bool
    index: int


@dataclasses.dataclass(frozen=True)
class Site:
    """All that is constant about one call in a graph."""

    fused: Dispatcher
    arguments: Any  # (args, kwargs), with placeholders
    results: tuple[tuple[torch.dtype, int], ...]  # the dtype and rank of each
    origin: GraphCall | None = None  # None for the back end's own regions, which read no state
    modes: Modes | None = None
    requires_grad: tuple[bool, ...] = ()  # for each tensor
    has_writes: bool = False  # to arguments. But for WRITE, an operator only returns their new values
    shortcuts: dict[Hashable, Shortcut | None] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    # The last forward pass's trace, for each set of sizes.
    traces: dict[Hashable, Specialisation] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def register(self, identity: str) -> str:
        """The key that operators take. Inductor's cache sees only this, so it covers their results' dtypes too."""
        assert self.origin
        if self.origin.recipe:
            return recipes.key_of(self.origin.recipe, self.arguments, self.results, self.modes, self.requires_grad)
        key = hashlib.sha256(repr((_CODE, identity, self.results, self.requires_grad)).encode()).hexdigest()[:16]
        if _SITES.setdefault(key, self) is self:
            self.origin.sites.append(self)
        return key

    def filled(self, tensors: Sequence[Any], sizes: Sequence[Any]) -> Any:
        def fill(_: Hashable, x: Any) -> Any:
            return (tensors if x.is_tensor else sizes)[x.index] if type(x) is Placeholder else x

        arguments = substituted(0, self.arguments, fill)
        return self.origin.decoded(arguments) if self.origin else arguments

    def allocate(self, like: Tensor, layouts: Sequence[int]) -> list[Tensor]:
        """`layouts` has each result's shape and then its strides."""
        results, at = [], 0
        for dtype, rank in self.results:
            shape, strides = layouts[at : at + rank], layouts[at + rank : at + 2 * rank]
            results.append(torch.empty_strided(shape, strides, dtype=dtype, device=like.device))
            at += 2 * rank
        return results

    def as_given(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """As the function saw them. Each is a new object, as one tensor may fill two places now and not next time."""
        distinct = [x.detach() for x in tensors]
        for x in itertools.compress(distinct, self.requires_grad):
            x.requires_grad_()
        return distinct

    def as_traced(self) -> contextlib.AbstractContextManager[Any]:
        return self.modes.restored() if self.modes else private.DisableAutocast()


_SITES: weakref.WeakValueDictionary[str, Site] = weakref.WeakValueDictionary()
# The back end sets this. Its keys hold all that makes a site, so they also serve a graph from PyTorch's disk cache.
site_from_key: Callable[[str], Site] = _SITES.__getitem__
# For each memo, the trace that filled it, as the function's state may change before the backward pass. The site and the
# call's objects are kept with it, since the user may drop those before then too.
_FORWARD_PASSES: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Specialisation, Site, Any]] = (
    weakref.WeakKeyDictionary()
)


def site_of(key: str) -> Site:
    return site_from_key(key) if key.startswith(recipes.PREFIX) else _SITES[key]


def memo_bytes(gradients: Gradients, inputs: Sequence[Any]) -> Any:
    """What a forward pass keeps goes in one buffer, whose size has to be known for any shape before it is traced.

    Each extent is taken to grow as the dimensions of the first input that it comes from do.
    """
    graph, total = gradients.graph, 0
    for number in gradients.kept:
        size = getattr(torch, graph[number].dtype).itemsize
        for dim, extent in enumerate(graph[number].shape):
            origins = [x for x in graph.origins(number, dim) if x.input < len(inputs)]
            sizes = [inputs[x.input].shape[x.dim] for x in origins if x.input == origins[0].input]
            size *= extent * math.prod(sizes) // max(math.prod(map(hint, sizes)), 1)
        total += size + _ALIGNMENT
    return total


def _kept_in(memo: Tensor, gradients: Gradients) -> list[Tensor] | None:
    """None if they do not fit, and then the backward pass computes them again."""
    views, start = [], 0
    for node in map(gradients.graph.__getitem__, gradients.kept):
        dtype = getattr(torch, node.dtype)
        end = start + math.prod(node.shape) * dtype.itemsize
        if end > len(memo):
            return None
        views.append(memo[start:end].view(dtype).view(node.shape))
        start = end + -end % _ALIGNMENT
    return views


def _remember(table: dict[Hashable, Any], signature: Hashable, value: Any) -> None:
    if len(table) >= _MOST_SIGNATURES and signature not in table:
        table.clear()
    table[signature] = value


def _differentiated(
    site: Site, tensors: Sequence[Tensor], sizes: Sequence[int], memo: Tensor, is_forward: bool
) -> tuple[Gradients, list[Any]]:
    assert site.origin
    args, kwargs = site.filled(site.as_given(tensors), sizes)
    signature = *(x.shape for x in tensors), *sizes
    with site.as_traced():
        filled = site.fused._specialiser.call(args, kwargs)
        if is_forward:
            found = site.fused._specialiser.find(filled)[0]
            if site.has_writes:
                found.overwrites_operand(filled.kernel_args, found.inputs(filled))
            _FORWARD_PASSES[memo.untyped_storage()] = found, site, site.origin.objects()
            _remember(site.traces, signature, found)
            # In both cases the backward pass gets another memo, so the site must stay with one state.
            site.origin.is_frozen |= _is_capturing(memo) or _has_saved_tensor_hooks()
        elif passed := _FORWARD_PASSES.get(memo.untyped_storage()):
            found = passed[0]
        else:
            found = site.traces.get(signature) or site.fused._specialiser.find(filled)[0]
        inputs = [x.requires_grad_(False) if isinstance(x, Tensor) else x for x in found.inputs(filled)]
    return site.origin.gradients(found, inputs, site.requires_grad), inputs


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _has_saved_tensor_hooks() -> bool:
    return private.saved_tensor_hooks(True) is not None


def call(key: str, tensors: list[Tensor], sizes: list[int], layouts: list[int]) -> list[Tensor]:
    descriptions, addresses = zip(*map(TORCH.describe, tensors), strict=True)
    return _run(site_of(key), descriptions, addresses, tensors, sizes, layouts)


def call_on_known_layouts(
    name: str, key: str, tensors: list[Tensor], sizes: list[int], layouts: list[int]
) -> list[Tensor]:
    """For a caller that has one `name` for each set of devices, dtypes, shapes and strides that the tensors have."""
    addresses = [*map(Tensor.data_ptr, tensors)]
    return _run(site_of(key), (name, *[x & ALIGNMENT_MASK for x in addresses]), addresses, tensors, sizes, layouts)


def _run(
    site: Site,
    described: Hashable,
    addresses: Sequence[int],
    tensors: list[Tensor],
    sizes: list[int],
    layouts: list[int],
) -> list[Tensor]:
    specialiser = site.fused._specialiser
    if site.origin and _is_capturing(tensors[0]):
        site.origin.is_frozen = True  # a CUDA graph replays this trace's kernels, and never calls the operator again
    given = described, torch.get_default_dtype(), *sizes, *layouts
    if shortcut := site.shortcuts.get((given, specialiser.captured())):
        return shortcut(addresses)
    distinct = site.as_given(tensors)
    args, kwargs = site.filled(distinct, sizes)
    results = site.allocate(tensors[0], layouts)
    # Inductor's code calls this directly, so a mode may be active. It sees no compiled kernel, and need not see this.
    with unobserved() if is_observed() else contextlib.nullcontext(), site.as_traced():
        if site.has_writes:
            found, inputs = _checked_for_writes(site, args, kwargs)
            found.in_place(site.fused, inputs).compute(inputs, results)
            return results
        site.fused(*args, out=results, **kwargs)
        signature = given, specialiser.captured()  # only now, as a new trace finds anew what the function captures
        if signature not in site.shortcuts and not (site.origin and site.origin.takes_objects):
            resolved, found, _ = site.fused._resolve(specialiser.call(args, kwargs, results))
            _remember(site.shortcuts, signature, Shortcut.of(found, resolved, distinct))
    return results


def _write(
    key: str, tensors: list[Tensor], sizes: list[int], places: list[int], written: list[Tensor], fresh: list[Tensor]
) -> None:
    """Stores straight into `written`, which belong at the rising `places` among `tensors`. `fresh` get the rest."""
    site, tensors = site_of(key), list(tensors)
    for place, x in zip(places, written, strict=True):
        tensors.insert(place, x)
    if site.origin and _is_capturing(tensors[0]):
        site.origin.is_frozen = True
    with unobserved() if is_observed() else contextlib.nullcontext(), site.as_traced():
        args, kwargs = site.filled(site.as_given(tensors), sizes)
        if not site.has_writes:  # a region of the back end's, whose last results are its caches' new values
            site.fused(*args, out=[*fresh, *(args[place] for place in places)], **kwargs)
            return
        found, inputs = _checked_for_writes(site, args, kwargs)
        results = list(fresh)
        for write in sorted(found.symbolic.writes, key=lambda write: write.result):
            results.insert(write.result, inputs[write.position])
        found.in_place(site.fused, inputs).compute(inputs, results)


def _checked_for_writes(site: Site, args: Any, kwargs: Any) -> tuple[Specialisation, list[Any]]:
    """The trace and its inputs. Refuses a call in which an argument that is written overlaps another."""
    given = site.fused._specialiser.call(args, kwargs)
    found = site.fused._specialiser.find(given)[0]
    inputs = found.inputs(given)
    found.overwrites_operand(given.kernel_args, inputs)
    return found, inputs


def _forward(key: str, tensors: list[Tensor], sizes: list[int], layouts: list[int], room: int) -> list[Tensor]:
    *results, memo = outputs = _forward_outputs(key, tensors, sizes, layouts, room)
    gradients, inputs = _differentiated(site_of(key), tensors, sizes, memo, is_forward=True)
    if (kept := _kept_in(memo, gradients)) is None:
        for result, value in zip(results, gradients.forward(inputs, memo.device)[0], strict=False):
            result.copy_(value)
    else:
        gradients.forward_into(inputs, results, kept)
    return outputs


def _forward_outputs(key: str, tensors: list[Tensor], _: list[int], layouts: list[int], room: int) -> list[Tensor]:
    return [*site_of(key).allocate(tensors[0], layouts), tensors[0].new_empty(room, dtype=torch.uint8)]


def _backward(key: str, tensors: list[Tensor], sizes: list[int], memo: Tensor, seeds: list[Any]) -> list[Tensor]:
    site = site_of(key)
    gradients, inputs = _differentiated(site, tensors, sizes, memo, is_forward=False)
    kept = _kept_in(memo, gradients)
    kept = list(gradients.forward(inputs, memo.device)[1]) if kept is None else kept
    found = gradients.backward(inputs, kept, seeds, is_differentiated=False)
    of_tensors = [gradient for gradient, x in zip(found, inputs, strict=True) if isinstance(x, Tensor)]
    # An operator's results must be laid out as it has promised, and share memory with nothing.
    taken = {x.untyped_storage().data_ptr() for x in (*tensors, memo, *seeds) if x is not None}
    results = []
    for x, gradient in itertools.compress(zip(tensors, of_tensors, strict=True), site.requires_grad):
        strides = torch.empty_like(x, device="meta").stride()  # a real one would add a weight's size to the peak
        if gradient is None:
            gradient = torch.zeros_like(x)
        elif gradient.stride() != strides or gradient.untyped_storage().data_ptr() in taken:
            gradient = torch.empty_like(x).copy_(gradient)
        results.append(gradient)
        taken.add(gradient.untyped_storage().data_ptr())
    return results


def _backward_outputs(key: str, tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [torch.empty_like(x) for x in itertools.compress(tensors, site_of(key).requires_grad)]


def _define(name: str, parameters: str, run: Any, outputs: Any, layout: torch.Tag) -> Any:
    _LIBRARY.define(f"{name}(str key, Tensor[] tensors, SymInt[] sizes, {parameters}) -> Tensor[]", tags=[layout])
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"postlude::{name}", outputs, lib=_LIBRARY)
    return getattr(torch.ops.postlude, name).default


_LIBRARY = torch.library.Library("postlude", "DEF")
CALL = _define(
    "call",
    "SymInt[] layouts",
    call,
    lambda key, tensors, _, layouts: site_of(key).allocate(tensors[0], layouts),
    torch.Tag.flexible_layout,
)
FORWARD = _define("forward", "SymInt[] layouts, SymInt room", _forward, _forward_outputs, torch.Tag.flexible_layout)
BACKWARD = _define(
    "backward", "Tensor memo, Tensor?[] seeds", _backward, _backward_outputs, torch.Tag.needs_exact_strides
)
_LIBRARY.define(
    "write(str key, Tensor[] tensors, SymInt[] sizes, int[] places, Tensor(a!)[] written, Tensor(b!)[] fresh) -> ()",
    tags=[torch.Tag.needs_exact_strides],
)
_LIBRARY.impl("write", _write, "CompositeExplicitAutograd")
torch.library.register_fake("postlude::write", lambda *_: None, lib=_LIBRARY)
WRITE = torch.ops.postlude.write.default
