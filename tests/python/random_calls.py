"""Calling a random graph, and comparing what it gives."""

import unittest.mock

import torch

from helpers import assert_same
from postlude import _core


def seeds(config, usual=None):
    """Those of `--graphs`. Without that option, a test whose graphs are costly takes only its `usual` number."""
    chosen = range(*map(int, config.getoption("graphs").split(":")))
    return chosen[:usual] if chosen == range(40) else chosen


def steered(fused, rng, inputs, out):
    """Half of the time, takes some other way than the planner's first choice."""
    choice, switches = rng.random(), {}
    if choice < 0.1:
        switches["general"] = True
    elif choice < 0.2:
        intrinsics = sorted({copy.intrinsic for copy in fused.explain(*inputs, out=out).copies})
        switches["disabled_intrinsics"] = rng.sample(intrinsics, min(len(intrinsics), 2))
    elif choice < 0.5:
        names = [name for launch in fused._request(*inputs, out=out).launches() for name in launch.schedules]
        switches["schedule"] = rng.choice(names or [""])
    print(switches)
    return fused._with_switches(**switches)


def assert_symbols_cost_nothing(explain):
    """The kernels and their copies are the same with no symbols, the usual ones, and one for every extent."""
    reports = []
    for varying in (lambda _: set(), _core.likely_to_vary, _core.all_extents):
        with unittest.mock.patch.object(_core, "likely_to_vary", varying):
            report = explain()
        reports.append((report.kernels, report.workspace_bytes, report.loads, [x.intrinsic for x in report.copies]))
    assert reports[0] == reports[1] == reports[2]


def run(graph, fused, device, rng=None):
    """Checks that the call writes to nothing but its outputs."""
    input_memories, inputs = zip(*(place.allocate(device) for place in graph.placements), strict=True)
    memories, outputs = map(list, zip(*(place.allocate(device) for place in graph.outputs), strict=True))
    for index, position in graph.overwritten.items():
        memories[index], outputs[index] = input_memories[position][0], inputs[position]
    overwritten = graph.overwritten.values()
    kept = [(x, x.clone()) for i, own in enumerate(input_memories) for x in own if i not in overwritten]
    out = tuple(outputs) if graph.takes_out else None
    results = [x.cpu().clone() for x in (steered(fused, rng, inputs, out) if rng else fused)(*inputs, out=out)]
    assert all(torch.equal(*pair) for pair in kept), "an input was written"
    for memory, place in zip(memories, graph.outputs, strict=True):
        assert place.is_poison_elsewhere(memory), "something outside an output was written"
    return results


def results_of_pytorch(graph):
    return [stored_as(x, place.dtype) for x, place in zip(graph.expected, graph.outputs, strict=True)]


def compare(graph, found, expected):
    if graph.rounded:
        torch.testing.assert_close(found[-1], expected[-1], rtol=2e-5, atol=2e-5)
    for ours, theirs in list(zip(found, expected, strict=True))[: len(found) - graph.rounded]:
        assert_same(ours, theirs)


def stored_as(x, dtype):
    """Where PyTorch would wrap a float or make it NaN, a store saturates."""
    if dtype == torch.float8_e4m3fn:
        return x.double().clamp(-448, 448).to(dtype)
    if x.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool:
        return x.double().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)
    return x.to(dtype)
