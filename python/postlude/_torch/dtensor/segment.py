"""One product and its epilogue on a mesh. Each rank fuses its own part, and DTensor moves what must move.

On a rank, the gradient of anything replicated is a partial sum: the ranks' gradients add up to the true one.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.placement_types import Placement

from postlude import _core
from postlude._errors import UnsupportedError
from postlude._layers import Compiler
from postlude._torch.dtensor import collectives
from postlude._torch.dtensor.placements import Cuts, MeshLayout, read_placements
from postlude._torch.program import Program
from postlude._trace.views import contiguous_strides


class Segment:
    def __init__(self, graph: _core.Graph, compiler: Compiler, mesh: DeviceMesh, inputs: Sequence[Any]) -> None:
        self._layout, program = _plan(graph, mesh, inputs, compiler._options.strict)
        self._device = torch.empty(0, device=mesh.device_type).device
        self._pieces = [(x.placeholder, x.input, x.cuts) for x in program.pieces]
        self._rounds = [(x.exchanges, Program(x.kernels, compiler)) for x in program.rounds]
        self._results = list(zip(program.results, program.cuts, graph.results, strict=True))

    def __call__(self, inputs: Sequence[Any]) -> list[DTensor]:
        values = {node: self._piece(inputs[at], cuts) for node, at, cuts in self._pieces}
        taken = set(values)  # results share memory with nothing
        for exchanges, kernels in self._rounds:
            self._exchange(exchanges, values)
            kernels.update(values, self._device)
        results = []
        for node, cuts, (dtype, shape) in self._results:
            local = torch.as_tensor(values[node], device=self._device).to(getattr(torch, dtype), copy=node in taken)
            results.append(self._distributed(local, shape, cuts))
            taken.add(node)
        return results

    def _exchange(self, exchanges: Sequence[_core.Exchange], values: dict[int, Any]) -> None:
        """Rows travel in one collective for each set of axes."""
        mesh, mesh_dims = self._layout.mesh, self._layout.mesh_dims
        rows: dict[tuple[int, ...], dict[int, Tensor]] = {}
        for exchange in exchanges:
            if exchange.is_sum:
                values[exchange.result] = collectives.summed(values[exchange.partial], mesh, mesh_dims(exchange.axes))
            else:
                rows.setdefault(tuple(exchange.axes), {})[exchange.result] = values[exchange.partial]
        for axes, partials in rows.items():
            values.update(
                zip(partials, collectives.stacked(list(partials.values()), mesh, mesh_dims(axes)), strict=True)
            )

    def _local(self, x: DTensor, placements: Sequence[Placement]) -> Tensor:
        working = self._layout.working_dims
        of_gradient = [
            Partial() if dim in working and own.is_replicate() else own for dim, own in enumerate(placements)
        ]
        moved = x if x.placements == tuple(placements) else x.redistribute(placements=placements)
        if any(own.is_partial() for own in x.placements):
            # PyTorch 2.9 does not sum a partial gradient on its way back to a partial tensor. This step sums it first.
            moved = moved.redistribute(placements=placements)
        return collectives.arrived(moved.to_local(grad_placements=of_gradient))

    def _piece(self, x: Any, cuts: Cuts) -> Any:
        """The part of an argument that this rank needs. Where no placement describes it, it is cut from the whole."""
        if isinstance(x, DTensor):
            placed = tuple(
                cut if cut and self._layout.is_placement(axis, cut, x.shape) else None for axis, cut in enumerate(cuts)
            )
            x = self._local(x, self._layout.placements(placed))
            cuts = tuple(None if done else cut for cut, done in zip(cuts, placed, strict=True))
        for axis, cut in enumerate(cuts):
            if cut:
                windows = [self._layout.axes[axis].window(self._layout.coordinates[axis], run) for run in cut.runs]
                runs = zip(x.split(cut.runs, cut.dim), windows, strict=True)
                x = torch.cat([run.narrow(cut.dim, window.start, window.count) for run, window in runs], cut.dim)
        return x

    def _distributed(self, local: Tensor, shape: Sequence[int], cuts: Cuts) -> DTensor:
        mesh, placements = self._layout.mesh, self._layout.placements(cuts)
        # Every rank is given the whole gradient of a replicated result, and only one may count it.
        replicated = [dim for dim in self._layout.working_dims if placements[dim].is_replicate()]
        local = collectives.leaving(local, counts=not any(map(mesh.get_local_rank, replicated)))
        return DTensor.from_local(
            local, mesh, placements, shape=torch.Size(shape), stride=tuple(contiguous_strides(shape))
        )


def _plan(
    graph: _core.Graph, mesh: DeviceMesh, inputs: Sequence[Any], strict: bool
) -> tuple[MeshLayout, _core.RankProgram]:
    """Gives up, one at a time, the axes along which a rank cannot work alone."""
    sharings = read_placements(mesh, graph, inputs)
    if strict and any(sharing.cut.is_along_k for sharing in sharings):
        raise UnsupportedError("strict: K is sharded, so the product is stored in order to be summed")
    wanted = [isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled() for x in inputs]
    while True:
        layout = MeshLayout(mesh, sharings)
        found = layout.obstacle() or _core.distribute(graph, layout.axes, layout.coordinates, wanted)
        if isinstance(found, _core.RankProgram):
            misplaced = _misplaced_result(graph, layout, found)
            if misplaced is None:
                return layout, found
            found = misplaced
        cut = sharings.pop(found.axis).cut
        what = "K is sharded" if cut.is_along_k else f"the product is sharded along dimension {cut.dim}"
        if strict:
            raise UnsupportedError(f"strict: {what}, and {found.reason}")
        warnings.warn(f"{what}, and {found.reason}; every rank computes all of it", RuntimeWarning, stacklevel=6)


def _misplaced_result(graph: _core.Graph, layout: MeshLayout, program: _core.RankProgram) -> _core.NotLocal | None:
    for (_, shape), cuts in zip(graph.results, program.cuts, strict=True):
        for axis, cut in enumerate(cuts):
            if cut and not layout.is_placement(axis, cut, shape):
                return _core.NotLocal(axis, "no placement describes how a result would be sharded")
    return None
