"""Runs a pass as a series of derived graphs, so that memory can be freed or written over between them."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from postlude import _core
from postlude._layers import Compiler
from postlude._torch.program import Program

_ROW_ALIGNMENT = 128  # in bytes, so that a product can read any stored matrix as it lies
Layouts = dict[int, tuple[torch.dtype, list[int]]]


class Rounds:
    """Each value is dropped after the last round that reads it, unless it is `needed` afterwards."""

    def __init__(
        self,
        parts: Sequence[_core.Subgraph],
        needed: Iterable[int],
        compiler: Compiler,
        overwritten_by: Mapping[int, int],
    ) -> None:
        self._overwritten_by = overwritten_by
        self._overwrites = {later: node for node, later in overwritten_by.items()}
        self._rounds: list[tuple[_core.Subgraph, Program, set[int]]] = []
        later = set(needed)
        for part in reversed(parts):
            # Storing a product or its gradient is what rounds are for, so `strict` does not apply.
            program = Program(part, compiler, strict=False)
            self._rounds.insert(0, (part, program, {*part.inputs, *part.outputs} - later))
            later.update(part.inputs)

    def layouts(self, numbers: Sequence[int], nodes: Container[int] | None = None) -> Layouts:
        """The dtype and shape of each value that a round stores, or of those that store any of `nodes`."""
        return {
            node: (getattr(torch, dtype), shape)
            for part, _, _ in self._rounds
            if nodes is None or any(node in nodes for node in part.outputs)
            for node, (dtype, shape) in zip(part.outputs, part.graph.at(numbers).results, strict=True)
        }

    def run(
        self,
        values: dict[int, Any],
        device: torch.device,
        numbers: Sequence[int],
        layouts: Layouts,
        targets: Mapping[int, Tensor],
    ) -> None:
        """A value in `layouts` is stored in its target, or in that of what overwrites it, or with aligned rows."""

        def memory_for(node: int) -> Tensor:
            if node in self._overwrites:
                return values[self._overwrites[node]]  # type: ignore[no-any-return]
            last = node
            while last in self._overwritten_by:
                last = self._overwritten_by[last]
            return targets[last] if last in targets else _aligned_empty(*layouts[node], device)

        for part, program, last_read in self._rounds:
            outputs = part.outputs
            if outputs and outputs[0] in layouts:
                values.update({node: memory_for(node) for node in outputs})
                program(values, device, numbers, out=[values[node] for node in outputs])
            else:
                program.update(values, device, numbers)
            for node in last_read:
                del values[node]


def _aligned_empty(dtype: torch.dtype, shape: Sequence[int], device: torch.device) -> Tensor:
    step = _ROW_ALIGNMENT // dtype.itemsize
    if len(shape) < 2 or shape[-1] <= step:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.empty(*shape[:-1], shape[-1] + -shape[-1] % step, dtype=dtype, device=device)[..., : shape[-1]]
