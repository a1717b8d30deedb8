"""A trace at one call's sizes, and the kernels that run it."""

import dataclasses
import functools
import importlib.util
import pathlib
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from postlude import _core
from postlude._call import Call
from postlude._errors import ArgumentError
from postlude._in_place import InPlace
from postlude._layers import Compiler, Layer, Layered
from postlude._trace.traced import Traced

Aliases = tuple[tuple[int, int], ...]  # each argument and result that are the very same view
Kernels = tuple[_core.Compiled, Callable[[], Any] | None]  # with the allocator of their workspace


@functools.cache
def find_nvrtc() -> None:
    """Tells the library where pip puts NVRTC."""
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations or () if spec else ()
    _core.set_nvrtc_folders([str(pathlib.Path(root, name, "lib")) for root in roots for name in ("cu13", "cuda_nvrtc")])


class SymbolicTrace:
    """What the calls of one trace share, whatever their sizes."""

    def __init__(self, call: Call, traced: Traced, plans: _core.Plans, layer: Layer | None) -> None:
        self.traced = dataclasses.replace(traced, graph=plans.graph, buffers=[])
        self.plans = plans
        self.layer = layer
        self.shared: dict[Hashable, Any] = {}
        self.gpu = call.framework.gpu(call.first)
        self.may_fail = self.gpu is None and traced.graph.has(_core.NodeKind.CHECK)
        self.constant_addresses = [call.framework.address(constant) for constant in traced.constants]
        self.like = call.framework.allocator((0,), "uint8", call.first)


class Specialisation:
    """Each new size makes one, so making it does little."""

    def __init__(self, call: Call, trace: SymbolicTrace, sized: _core.SizedCall, numbers: list[int]) -> None:
        framework, like = call.framework, call.first
        self.trace, self.symbolic, self.shared = trace, trace.traced, trace.shared
        self.sized, self.numbers = sized, numbers
        # Whether `run` can take a call, and not only `run_layer`.
        self.is_direct = trace.layer is None and not trace.traced.writes
        self._layered: Layered | None = None
        self._in_place: InPlace | None = None
        self._constant_slots = call.constant_slots
        self._pack = trace.traced.pack
        self._framework = framework
        self._gpu = trace.gpu
        self.constant_addresses = trace.constant_addresses
        allocates = self.is_direct and not call.outputs
        self._allocators = [framework.allocator(s, d, like) for d, s in sized.results] if allocates else []
        # A green context's streams have only some of the multiprocessors, and need kernels that are planned for those.
        self._by_multiprocessors: dict[tuple[Aliases, int], Kernels] = {}
        self._latest: dict[Aliases, Kernels] = {}

    @functools.cached_property
    def traced(self) -> Traced:
        buffers = self.sized.buffers[: -len(self.sized.results)]
        return dataclasses.replace(self.symbolic, graph=self.sized.graph, buffers=buffers)

    def with_constants(self, kernel_args: Sequence[Any], outputs: int) -> list[Any]:
        """From a call's order to the kernels', which has the trace's own arrays before the results."""
        end = len(kernel_args) - outputs
        return [*kernel_args[:end], *self.constant_addresses, *kernel_args[end:]]

    def inputs(self, call: Call) -> list[Any]:
        """The arrays and run-time numbers, in the order that the graph knows them by."""
        return [leaf.value for leaf in call.with_leaves(self._constant_slots).leaves or ()]

    def run_layer(self, compiler: Compiler, call: Call) -> Any:
        inputs = self.inputs(call)
        if self._layered is None and self.trace.layer:
            self._layered = self.trace.layer(compiler, self, inputs)
        if not self.symbolic.writes:
            assert self._layered
            return self._pack(self._layered(inputs))
        inputs = inputs[: len(inputs) - len(call.outputs)]
        overwrites_operand = self.overwrites_operand(call.kernel_args[: len(inputs)], inputs)
        return self._pack(self.in_place(compiler, inputs)(inputs, call.outputs, overwrites_operand))

    def in_place(self, compiler: Compiler, inputs: Sequence[Any]) -> InPlace:
        if self._in_place is None:
            self._in_place = InPlace(self, self.sized.results, self._framework, inputs, compiler, self._layered)
        return self._in_place

    def overwrites_operand(self, kernel_args: Sequence[Any], inputs: Sequence[Any]) -> bool:
        """Whether an argument that the function writes overlaps `a` or `b`. Overlapping another argument is refused."""
        kernel_args, arrays = self.with_constants(kernel_args, 0), [*inputs, *self.symbolic.constants]
        found = False
        for write in self.symbolic.writes:
            for other in self.sized.find_overlaps(kernel_args, write.position):
                if (
                    not kernel_args[write.position] and arrays[other] is not arrays[write.position]
                ):  # a DTensor has no address
                    continue
                if other >= self.symbolic.operand_count:
                    raise ArgumentError(
                        f"the function writes to {write.name}, which shares memory with "
                        f"{self.sized.buffers[other].name}; pass a copy of one"
                    )
                found = True
        return found

    def run(self, kernel_args: list[Any], outputs: Sequence[Any]) -> Any:
        framework = self._framework
        if self.constant_addresses:
            kernel_args = self.with_constants(kernel_args, len(outputs))
        if outputs:
            aliases = tuple(self.sized.find_aliases(kernel_args))
            for output in outputs:
                framework.mark_written(output)
            if aliases and self.trace.may_fail:
                return self._run_or_restore(kernel_args, aliases, outputs)
        else:
            aliases, outputs = (), []
            for allocate in self._allocators:
                outputs.append(result := allocate())
                kernel_args.append(framework.address(result))
        self.launch(kernel_args, aliases)
        return self._pack(outputs)

    def _run_or_restore(self, kernel_args: list[Any], aliases: Aliases, outputs: Sequence[Any]) -> Any:
        """A kernel finds a bad index only as it goes, and by then it has overwritten some of an argument."""
        overwritten = [outputs[result - len(kernel_args)] for _, result in aliases]
        copies = [self._framework.moved(array, None) for array in overwritten]
        try:
            self.launch(kernel_args, aliases)
        except _core.DataError:
            for array, copy in zip(overwritten, copies, strict=True):
                self._framework.assign(array, copy)
            raise
        return self._pack(outputs)

    def launch(self, kernel_args: list[Any], aliases: Aliases = ()) -> None:
        framework, gpu = self._framework, self._gpu
        stream = 0 if gpu is None else framework.stream(gpu)
        if self.constant_addresses and gpu is not None:
            for constant in self.symbolic.constants:
                framework.mark_read(constant)
        compiled, allocate_workspace = self._latest.get(aliases) or self._kernels_for(aliases, kernel_args, stream)
        while True:
            workspace = allocate_workspace() if allocate_workspace else None
            if compiled.run(kernel_args, 0 if workspace is None else framework.address(workspace), stream):
                return
            del workspace  # those kernels were for another number of multiprocessors
            compiled, allocate_workspace = self._kernels_for(aliases, kernel_args, stream)

    def _kernels_for(self, aliases: Aliases, kernel_args: list[Any], stream: int) -> Kernels:
        key = aliases, 0 if self._gpu is None else _core.multiprocessors(self._gpu, stream)
        kernels = self._by_multiprocessors.get(key) or self._compile(aliases, kernel_args, stream)
        if not kernels[0].provisional:
            self._by_multiprocessors[key] = self._latest[aliases] = kernels
        return kernels

    def _compile(self, aliases: Aliases, kernel_args: list[Any], stream: int) -> Kernels:
        framework, scratch = self._framework, []

        def allocate_for_tuning(size: int) -> int:
            scratch.append(framework.allocator((size,), "uint8", self.trace.like())())
            return framework.address(scratch[-1])

        if self._gpu is not None:
            find_nvrtc()
        compiled = self.sized.compile(aliases, kernel_args, stream, allocate_for_tuning)
        for message in _core.take_warnings():
            warnings.warn(message, RuntimeWarning, stacklevel=6)
        # On a GPU, workspace comes from the framework's allocator, which knows about its streams and graphs.
        size = compiled.workspace_bytes if self._gpu is not None else 0
        return compiled, framework.workspace_allocator(size, self.trace.like()) if size else None
