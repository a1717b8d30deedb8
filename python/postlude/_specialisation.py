"""An epilogue traced for one signature, and the kernels that run it."""

import functools
import importlib.util
import pathlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from postlude import _core
from postlude._arrays.framework import Layer
from postlude._call import Call
from postlude._tracing.trace import Traced

Aliases = tuple[tuple[int, int], ...]  # each argument and result that are the very same view
Kernels = tuple[_core.Compiled, Callable[[], Any] | None]  # with the allocator of their workspace


@functools.cache
def find_nvrtc() -> None:
    """Tells the library where pip puts NVRTC."""
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations or () if spec else ()
    _core.set_nvrtc_folders([str(pathlib.Path(root, name, "lib")) for root in roots for name in ("cu13", "cuda_nvrtc")])


class Specialisation:
    def __init__(self, call: Call, traced: Traced, request: _core.Request, layer: Layer | None) -> None:
        framework, like, has_out = call.framework, call.a, bool(call.outputs)
        self.traced = traced
        self.request = request
        self.layer = layer
        self._layered: Callable[[Sequence[Any]], Sequence[Any]] | None = None
        self._constant_slots = call.constant_slots
        self._pack = traced.pack
        self._framework = framework
        self._gpu = framework.gpu(like)
        self.constant_words = [framework.address(constant) for constant in traced.constants]
        self._reorders = bool(traced.constants) or traced.operand_count > 2
        self._allocators = [] if has_out else [framework.allocator(s, d, like) for d, s in traced.graph.results]
        self._like = framework.allocator((0,), "uint8", like)
        # A green context's streams have only some of the multiprocessors, and need kernels that are planned for those.
        self._by_multiprocessors: dict[tuple[Aliases, int], Kernels] = {}
        self._latest: dict[Aliases, Kernels] = {}

    def in_kernel_order(self, words: Sequence[Any], constants: Iterable[Any], outputs: int) -> list[Any]:
        """From a call's order to `Signature`'s, which has the trace's own arrays after the arguments."""
        operands, end = self.traced.operand_count, len(words) - outputs
        return [*words[:2], *words[operands:end], *constants, *words[2:operands], *words[end:]]

    def inputs(self, call: Call) -> list[Any]:
        """The arrays and run-time numbers, in the order that the graph knows them by."""
        return [leaf.value for leaf in call.with_leaves(self._constant_slots).leaves or ()]

    def run_layer(self, fused: Any, call: Call) -> Any:
        inputs = self.inputs(call)
        if self._layered is None:
            assert self.layer
            self._layered = self.layer(fused, self.traced, inputs)
        return self._pack(self._layered(inputs))

    def run(self, words: list[Any], outputs: Sequence[Any]) -> Any:
        framework = self._framework
        if self._reorders:
            words = self.in_kernel_order(words, self.constant_words, len(outputs))
        if outputs:
            aliases = tuple(self.request.find_aliases(words))
            for output in outputs:
                framework.mark_written(output)
        else:
            aliases, outputs = (), [allocate() for allocate in self._allocators]
            words += map(framework.address, outputs)
        self.launch(words, aliases)
        return self._pack(outputs)

    def launch(self, words: list[Any], aliases: Aliases = ()) -> None:
        framework, gpu = self._framework, self._gpu
        stream = 0 if gpu is None else framework.stream(gpu)
        if self.constant_words and gpu is not None:
            for constant in self.traced.constants:
                framework.mark_read(constant)
        compiled, allocate_workspace = self._latest.get(aliases) or self._kernels_for(aliases, words, stream)
        while True:
            workspace = allocate_workspace() if allocate_workspace else None
            if compiled.run(words, 0 if workspace is None else framework.address(workspace), stream):
                return
            del workspace  # those kernels were for another number of multiprocessors
            compiled, allocate_workspace = self._kernels_for(aliases, words, stream)

    def _kernels_for(self, aliases: Aliases, words: list[Any], stream: int) -> Kernels:
        key = aliases, 0 if self._gpu is None else _core.multiprocessors(self._gpu, stream)
        kernels = self._by_multiprocessors.get(key) or self._compile(aliases, words, stream)
        if not kernels[0].provisional:
            self._by_multiprocessors[key] = self._latest[aliases] = kernels
        return kernels

    def _compile(self, aliases: Aliases, words: list[Any], stream: int) -> Kernels:
        framework, scratch = self._framework, []

        def allocate_for_tuning(size: int) -> int:
            scratch.append(framework.allocator((size,), "uint8", self._like())())
            return framework.address(scratch[-1])

        if self._gpu is not None:
            find_nvrtc()
        compiled = self.request.with_aliases(aliases).compile(words, stream, allocate_for_tuning)
        for message in _core.take_warnings():
            warnings.warn(message, RuntimeWarning, stacklevel=6)
        # On a GPU, workspace comes from the framework's allocator, which knows about its streams and graphs.
        size = compiled.workspace_bytes if self._gpu is not None else 0
        return compiled, framework.workspace_allocator(size, self._like()) if size else None
