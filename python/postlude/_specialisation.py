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
Kernels = tuple[_core.Compiled, tuple[int] | None]  # with the shape of their workspace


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
        self.written = {write.position for write in traced.writes}
        self.shared: dict[Hashable, Any] = {}
        self.gpu = call.framework.gpu(call.first)
        self.may_fail = self.gpu is None and traced.graph.has(_core.NodeKind.CHECK)
        self.constant_addresses = [call.framework.address(constant) for constant in traced.constants]
        # Whether `run` can take a call, and not only `run_layer`.
        self.is_direct = layer is None and not traced.writes and not traced.lacks_seed
        self.framework, self.constant_slots = call.framework, call.constant_slots
        self.allocators = [call.framework.allocator(dtype, call.first) for dtype, _ in traced.graph.results]
        self.allocate_workspace = call.framework.workspace_allocator(call.first)
        self.allocate_bytes = call.framework.allocator("uint8", call.first)
        if self.gpu is not None:
            find_nvrtc()


class Specialisation:
    """Each new size makes one, so making it does little."""

    _layered: Layered | None = None
    _in_place: InPlace | None = None

    def __init__(self, trace: SymbolicTrace, sized: _core.SizedCall, numbers: list[int]) -> None:
        self.trace, self.symbolic, self.shared, self.is_direct = trace, trace.traced, trace.shared, trace.is_direct
        self.sized, self.numbers = sized, numbers
        self._results = tuple(zip(trace.allocators, sized.result_shapes))  # noqa: B905
        # The latest. A green context's streams have only some of the multiprocessors, and need kernels that are planned
        # for those, which the trace's plans keep.
        self._kernels: dict[Aliases, Kernels] = {}

    @functools.cached_property
    def traced(self) -> Traced:
        buffers = self.sized.buffers[: -len(self._results)]
        return dataclasses.replace(self.symbolic, graph=self.sized.graph, buffers=buffers)

    def with_constants(self, kernel_args: Sequence[Any], outputs: int) -> list[Any]:
        """From a call's order to the kernels', which has the trace's own arrays before the results."""
        end = len(kernel_args) - outputs
        return [*kernel_args[:end], *self.trace.constant_addresses, *kernel_args[end:]]

    def inputs(self, call: Call) -> list[Any]:
        """The arrays and run-time numbers, in the order that the graph knows them by."""
        return self._as_traced(call).values.copy()

    def _as_traced(self, call: Call) -> Call:
        """Tracing the call may have found that some of its numbers have to be constants."""
        slots = self.trace.constant_slots
        return call if call.constant_slots == slots else call.with_leaves(slots)

    def run_layer(self, compiler: Compiler, call: Call) -> Any:
        call = self._as_traced(call)
        inputs = call.values
        if self._layered is None and self.trace.layer:
            self._layered = self.trace.layer(compiler, self, inputs)
        if not self.symbolic.writes:
            assert self._layered
            return self.symbolic.pack(self._layered(inputs))
        inputs = inputs[: len(inputs) - len(call.outputs)]
        kernel_args = call.kernel_args[: len(inputs)]
        overwrites_operand = self.overwrites_operand(kernel_args, inputs)
        in_place = self.in_place(compiler, inputs)
        return self.symbolic.pack(
            in_place(inputs, self.with_constants(kernel_args, 0), call.outputs, overwrites_operand)
        )

    def in_place(self, compiler: Compiler, inputs: Sequence[Any]) -> InPlace:
        if self._in_place is None:
            self._in_place = InPlace(self, self._results, self.trace.framework, inputs, compiler, self._layered)
        return self._in_place

    def overwrites_operand(self, kernel_args: Sequence[Any], inputs: Sequence[Any]) -> bool:
        """Whether an argument that the function writes overlaps `a` or `b`. Overlapping another argument is refused."""
        kernel_args, arrays = self.with_constants(kernel_args, 0), [*inputs, *self.symbolic.constants]
        found = False
        for position, other in self.sized.find_overlaps(kernel_args, self.trace.written):
            if not kernel_args[position] and arrays[other] is not arrays[position]:  # a DTensor has no address
                continue
            if other >= self.symbolic.operand_count:
                name = next(write.name for write in self.symbolic.writes if write.position == position)
                raise ArgumentError(
                    f"the function writes to {name}, which shares memory with "
                    f"{self.sized.buffers[other].name}; pass a copy of one"
                )
            found = True
        return found

    def why_writes_are_copied(self, call: Call) -> str | None:
        """None if the kernels of `call` store straight into the arguments that it writes."""
        if not self.symbolic.writes:
            return None
        if self.trace.layer:
            return "the call needs gradients or takes DTensors, so its new value is copied in"
        count = len(call.kernel_args) - len(call.outputs)
        if self.overwrites_operand(call.kernel_args[:count], self.inputs(call)[:count]):
            return "an argument that is written overlaps a or b, so its new value is copied in"
        return None

    def request(self, call: Call, kernel_args: list[Any]) -> _core.Request:
        """What `call` would compile, with the results that it would store straight into arguments."""
        writes, count = self.symbolic.writes, len(kernel_args) - len(call.outputs)
        if not writes:
            arguments = self.with_constants(kernel_args, len(call.outputs))
            return self.sized.request(self.sized.find_aliases(arguments) if call.outputs else [])
        if self.why_writes_are_copied(call):
            return self.sized.request([])
        first_result = count + len(self.symbolic.constants)
        return self.sized.request_in_place(
            [(write.position, first_result + write.result) for write in writes if write.result >= len(call.outputs)]
        )

    def repeated(self, kernel_args: list[Any], outputs: int) -> Callable[[list[Any], Sequence[Any]], Any]:
        """`run`, for calls whose arrays are known to share memory just as these do."""
        aliases = tuple(self.sized.find_aliases(self.with_constants(kernel_args, outputs)))
        return functools.partial(self.run, aliases=aliases)

    def run(self, kernel_args: list[Any], outputs: Sequence[Any], aliases: Aliases | None = None) -> Any:
        framework = self.trace.framework
        if self.trace.constant_addresses:
            kernel_args = self.with_constants(kernel_args, len(outputs))
        if outputs:
            if aliases is None:
                aliases = tuple(self.sized.find_aliases(kernel_args))
            for output in outputs:
                framework.mark_written(output)
            if aliases and self.trace.may_fail:
                return self._run_or_restore(kernel_args, aliases, outputs)
        else:
            aliases, outputs = (), []
            for allocate, shape in self._results:
                outputs.append(result := allocate(size=shape))
                kernel_args.append(framework.address(result))
        self.launch(kernel_args, aliases)
        return self.symbolic.pack(outputs)

    def _run_or_restore(self, kernel_args: list[Any], aliases: Aliases, outputs: Sequence[Any]) -> Any:
        """A kernel finds a bad index only as it goes, and by then it has overwritten some of an argument.

        A cache that is written through indices is not put back, since saving it would cost far more than the call.
        """
        compiled, _ = self._kernels.get(aliases) or self._compile(aliases, kernel_args, 0)
        caches = compiled.partly_written
        overwritten = [outputs[result - len(kernel_args)] for _, result in aliases if result not in caches]
        copies = [self.trace.framework.moved(array, None) for array in overwritten]
        try:
            self.launch(kernel_args, aliases)
        except _core.DataError:
            for array, copy in zip(overwritten, copies, strict=True):
                self.trace.framework.assign(array, copy)
            raise
        return self.symbolic.pack(outputs)

    def launch(self, kernel_args: list[Any], aliases: Aliases = ()) -> None:
        trace = self.trace
        framework, gpu = trace.framework, trace.gpu
        stream = 0 if gpu is None else framework.stream(gpu)
        if trace.constant_addresses and gpu is not None:
            for constant in self.symbolic.constants:
                framework.mark_read(constant)
        compiled, workspace_shape = self._kernels.get(aliases) or self._compile(aliases, kernel_args, stream)
        while True:
            workspace = trace.allocate_workspace(size=workspace_shape) if workspace_shape else None
            if compiled.run(kernel_args, 0 if workspace is None else framework.address(workspace), stream):
                return
            del workspace  # those kernels were for another number of multiprocessors
            compiled, workspace_shape = self._compile(aliases, kernel_args, stream)

    def _compile(self, aliases: Aliases, kernel_args: list[Any], stream: int) -> Kernels:
        assert not self.symbolic.lacks_seed
        trace, scratch = self.trace, []

        def allocate_for_tuning(size: int) -> int:
            scratch.append(trace.allocate_bytes(size=(size,)))
            return trace.framework.address(scratch[-1])

        compiled = self.sized.compile(aliases, kernel_args, stream, allocate_for_tuning)
        for message in _core.take_warnings():
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        # On a GPU, workspace comes from the framework's allocator, which knows about its streams and graphs.
        size = compiled.workspace_bytes if trace.gpu is not None else 0
        kernels = compiled, (size,) if size else None
        if not compiled.provisional:
            self._kernels[aliases] = kernels
        return kernels
