"""A fused call on DTensors. It runs one segment at a time, and each takes the DTensors that the earlier ones gave."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from postlude import _core
from postlude._errors import ArgumentError, UnsupportedError
from postlude._layers import Compiler, SizedTrace
from postlude._torch.autograd.gradients import check_differentiable
from postlude._torch.dtensor.segment import Segment
from postlude._torch.program import arguments_of
from postlude._trace.traced import Traced


class Distributed:
    """Runs the calls of one signature. `inputs` are a call's tensors and run-time numbers."""

    def __init__(self, compiler: Compiler, found: SizedTrace, inputs: Sequence[Any]) -> None:
        traced = found.traced
        self._mesh = _mesh_of(traced, inputs)
        if traced.graph.has(_core.NodeKind.GROUPED_MATMUL) or traced.graph.has(_core.NodeKind.ROW_GROUP):
            raise UnsupportedError(
                "a grouped product cannot take DTensors; call it on each rank's own experts and rows"
            )
        wanted = [isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled() for x in inputs]
        if any(wanted):
            check_differentiable(traced, wanted)
        segments = _core.Segments(traced.graph)
        self._compiler, self._constants = compiler, traced.constants
        self._arguments, self._results = arguments_of(segments.graph), segments.graph.result_nodes
        self._parts = [(part.graph, part.inputs, part.outputs) for part in segments.parts]
        self._segments: dict[int, Segment] = {}  # each is planned once its inputs' placements are known

    def __call__(self, inputs: Sequence[Any]) -> list[DTensor]:
        everything = [*inputs, *self._constants]
        values = {node: everything[at] for node, at in self._arguments.items()}
        for index, (graph, reads, writes) in enumerate(self._parts):
            given = [values[node] for node in reads]
            if index not in self._segments:
                self._segments[index] = Segment(graph, self._compiler, self._mesh, given)
            values.update(zip(writes, self._segments[index](given), strict=True))
        return [
            values[node].clone() if node in self._results[:at] else values[node]
            for at, node in enumerate(self._results)
        ]

    def saves(self, position: int) -> bool:
        return torch.is_grad_enabled()


def _mesh_of(traced: Traced, inputs: Sequence[Any]) -> DeviceMesh:
    meshes = [
        (buffer.name, x.device_mesh)
        for buffer, x in zip(traced.buffers, inputs, strict=False)
        if isinstance(x, DTensor)
    ]
    first, mesh = meshes[0]
    for name, other in meshes:
        if other != mesh:
            raise ArgumentError(f"{first} is on {mesh} and {name} is on {other}; put them on one mesh")
    if mesh.get_coordinate() is None:
        raise ArgumentError(f"this rank is not in {mesh}, so it cannot take part in the call")
    return mesh
