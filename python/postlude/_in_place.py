"""Calls whose function changes its arguments in place. The graph only has their new values, as further results."""

from collections.abc import Callable, Sequence
from typing import Any

from postlude._arrays.framework import ALIGNMENT_MASK, Allocator, Framework
from postlude._derived import Derived
from postlude._errors import ArgumentError
from postlude._layers import Compiler, Layered, SizedTrace


class InPlace:
    """Runs the calls of one signature. `inputs` are a call's arrays and run-time numbers.

    Kernels store straight into the arguments, unless the call has to go through autograd or DTensor, as `layered` does.
    """

    def __init__(
        self,
        found: SizedTrace,
        results: Sequence[tuple[Allocator, Sequence[int]]],
        framework: Framework,
        inputs: Sequence[Any],
        compiler: Compiler,
        layered: Layered | None,
    ) -> None:
        traced = found.symbolic
        for write in traced.writes:
            framework.check(inputs[write.position], write.name, True)
        self._traced, self._framework, self._layered = traced, framework, layered
        if InPlace not in found.shared:
            found.shared[InPlace] = compiler._with_function(Derived(traced.graph))
        self._functional, self._results = found.shared[InPlace], results
        self._runs: dict[tuple[int, ...], Callable[[list[Any], Sequence[Any]], Any]] = {}  # by the results' alignments

    def __call__(
        self, inputs: Sequence[Any], kernel_args: Sequence[Any], outputs: Sequence[Any], overwrites_operand: bool
    ) -> Sequence[Any]:
        """`overwrites_operand` says that `a` or `b` shares memory with an argument that is written."""
        writes = self._traced.writes
        if outputs:
            self._check(outputs)
        if self._layered is not None:
            # The backward pass may need an argument's old value.
            saved = {write.position for write in writes if self._layered.saves(write.position)}
            results = list(self._layered([x.clone() if at in saved else x for at, x in enumerate(inputs)]))
        else:
            places = {write.result: inputs[write.position] for write in writes} | dict(enumerate(outputs))
            places = {} if overwrites_operand else places
            results = [
                places[at] if at in places else allocate(size=shape)
                for at, (allocate, shape) in enumerate(self._results)
            ]
            if outputs or overwrites_operand:
                self.compute(inputs, results)
            else:
                self._compute_again(inputs, kernel_args, results)
        for write in writes:
            if results[write.result] is not inputs[write.position]:
                self._framework.assign(inputs[write.position], results[write.result], write.is_recorded)
        for output, result in zip(outputs, results, strict=False):
            if output is not result:
                self._framework.assign(output, result)
        for write in writes:
            results[write.result] = inputs[write.position]
        return outputs or results

    def compute(self, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        """Stores the graph's results, which include the arguments' new values, and changes nothing else."""
        self._functional(*inputs, *self._traced.constants, out=results)

    def _compute_again(self, inputs: Sequence[Any], kernel_args: Sequence[Any], results: Sequence[Any]) -> None:
        """As `compute`, without a second walk over the arguments, which would double the cost of a decoder's calls.

        Each result is a new array, or an argument that the caller has found to overlap no other.
        """
        addresses = list(map(self._framework.address, results))
        alignments = tuple([address & ALIGNMENT_MASK for address in addresses])
        if alignments not in self._runs:
            self._runs[alignments] = self._functional._repeated((*inputs, *self._traced.constants), results)
        self._runs[alignments]([*kernel_args, *addresses], results)

    def _check(self, outputs: Sequence[Any]) -> None:
        shapes = [tuple(shape) for _, shape in self._results[: self._traced.returned_count]]
        if [tuple(x.shape) for x in outputs] != shapes:
            raise ArgumentError(f"out has shapes {[tuple(x.shape) for x in outputs]}, and the results have {shapes}")
