"""Fused calls on DTensors, in processes that talk over gloo. One launch runs every case, as starting takes seconds."""

import datetime
import pathlib
import subprocess
import sys
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import postlude
import workloads
from peers import as_tuple

R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)
M, N, K = 7, 12, 5
ROWS, COLUMNS, DEPTH = [((M, K), S0), ((K, N), R)], [((M, K), R), ((K, N), S1)], [((M, K), S1), ((K, N), S0)]
UNEVEN = [((M, K), R), ((K, 11), S1)]
LABELS = torch.tensor([0, 10, 5, 6, -100, 3, 9])
CAUSAL = torch.full((M, N), -torch.inf, dtype=torch.float64).triu(1)
HUGE_ROWS = -1e30 * (torch.arange(M, dtype=torch.float64) % 2)[:, None]


def rotate_heads(x, cos):
    low, high = x.unflatten(-1, (-1, 6)).chunk(2, -1)
    return torch.cat([low * cos - high, high * cos + low], -1).flatten(-2)


def smoothed(x, labels):
    return F.cross_entropy(x, labels, label_smoothing=0.1)


def log_probability_and_entropy(x, labels):
    logarithms = x.log_softmax(1)
    return logarithms.gather(1, labels[:, None]), -(logarithms.exp() * logarithms).sum(1)


def divergence(x, y):
    return (x.softmax(1) * (x.log_softmax(1) - y)).sum(1)


def masked_loss(x, rows, causal, labels):
    return F.cross_entropy(x + rows + causal, labels, reduction="none")


def scatter_rows(x, places):
    return x.new_zeros(3, N).index_add(0, places, x.sin())


def reductions(x):
    return x.sum(1), x.amax(1), x.argmax(1), x.argmin(), x.var(1), x.prod(1), x.logsumexp(1), x.mean(0), x.std()


# The function; each input's shape or value, and placement; the results' placements; the forward pass's collectives.
CASES = {
    "rows": (workloads.bias_gelu, [*ROWS, ((N,), R)], [S0], 0),
    "columns": (workloads.bias_residual, [*UNEVEN, ((11,), S0), ((M, 11), R)], [S1], 0),
    "replicated": (workloads.bias_gelu, [((M, K), R), ((K, N), R), ((N,), R)], [R], 0),
    "depth": (workloads.residual_layer_norm, [*DEPTH, ((N,), R), ((M, N), R), ((N,), R), ((N,), R)], [R], 1),
    "depth_of_b_alone": (lambda x: (x, x.relu()), [((M, K), R), ((K, N), S0)], [R, R], 1),
    "rows_and_columns": (torch.sin, [((M, K), S0), ((K, N), S1)], [S0], 1),
    "partial_operand": (torch.sin, [((M, K), Partial()), ((K, N), S1)], [S1], 1),
    "argument_moves": (lambda x, tile: x * tile, [*COLUMNS, ((M, N), S0)], [S1], 1),
    "sequence": (lambda x: (x.tanh(), x.flatten(0, 1).sum(0)), [((2, M, K), S1), ((K, N), R)], [S1, R], 1),
    "batches": (lambda x: x.softmax(-1).mT, [((3, M, K), S0), ((3, K, N), S0)], [S0], 0),
    "ties": (lambda x: (x.sign() + (x - x.detach())).amax(1), UNEVEN, [R], 1),
    "vocabulary": (F.cross_entropy, [*UNEVEN, (LABELS, R)], [R], 1),
    "vocabulary_smoothed": (smoothed, [*UNEVEN, (LABELS, R)], [R], 1),
    "loss_over_rows": (F.cross_entropy, [*ROWS, (LABELS, S0)], [R], None),
    "reductions": (reductions, UNEVEN, [R, R, R, R, R, R, R, S0, R], 1),
    "softmax": (lambda x: (x.softmax(1), x.log_softmax(1), x.sum()), UNEVEN, [S1, S1, R], None),
    "masked_shard": (lambda x, mask: (x + mask).logsumexp(1), [*COLUMNS, (CAUSAL, S1)], [R], 1),
    "masked_rows": (masked_loss, [*COLUMNS, (HUGE_ROWS, R), (CAUSAL, S1), (LABELS.clamp(max=0), R)], [R], 1),
    "soft_labels": (lambda x, y: F.cross_entropy(x, y), [*UNEVEN, ((M, 11), S1)], [R], None),
    "entropy": (log_probability_and_entropy, [*UNEVEN, (LABELS.clamp(min=0), R)], [R, R], 1),
    "divergence": (divergence, [*UNEVEN, ((M, 11), S1)], [R], 1),
    "soft_predictions": (lambda x, y: F.cross_entropy(y, x), [*UNEVEN, ((M, 11), R)], [R], None),
    "heads": (rotate_heads, [*COLUMNS, ((M, 1, 3), R)], [S1], 0),
    "interleaved": (lambda x: x[:, ::2] * x[:, 1::2].sigmoid(), COLUMNS, [S1], 0),
    "positions": (lambda x, k: x.tril() * k + torch.tensor([1.0, 2, 3] * 4), [*COLUMNS, (0.5, None)], [S1], 0),
    "scattered_rows": (scatter_rows, [*ROWS, (LABELS.abs() % 3, S0)], [R], 1),
    "scattered_columns": (scatter_rows, [*COLUMNS, (LABELS.abs() % 3, R)], [S1], 0),
    "copied_rows": (lambda x, at: x.index_copy(0, at, x * 2), [*COLUMNS, (torch.arange(M).flip(0), R)], [S1], 0),
    "topk": (lambda x: tuple(x.topk(3)), ROWS, [S0, S0], 0),
    "text": ("relu(accum + bias)", [*COLUMNS, ((N,), R)], [S1], 0),
}
GRID_CASES = {
    "rows_and_vocabulary": (
        F.cross_entropy,
        [((M, K), (S0, R)), ((K, 11), (R, S1)), (LABELS, (S0, R))],
        [(R, R)],
        None,
    ),
    "rows_and_depth": (workloads.bias_gelu, [((M, K), (S0, S1)), ((K, N), (R, S0)), ((N,), (R, R))], [(S0, R)], 1),
    "columns_twice": (
        lambda x: (x.softmax(1), x.argmax(1)),
        [((M, K), (R, R)), ((K, 11), (S1, S1))],
        [(S1, S1), (R, R)],
        None,
    ),
}


def listed(placements):
    return placements if isinstance(placements, tuple) else (placements,)


def share(mesh, whole, placements):
    if not torch.is_tensor(whole):
        return whole
    if placements == Partial():
        shared = DTensor.from_local(whole.detach() / mesh.size(), mesh, [placements])
    else:
        shared = distribute_tensor(whole.detach(), mesh, listed(placements))
    return shared.requires_grad_(whole.requires_grad)


def compare(mesh, function, specs, placements, collectives, target="reference"):
    wholes = [torch.randn(x, dtype=torch.float64, requires_grad=True) if isinstance(x, tuple) else x for x, _ in specs]
    shared = [share(mesh, whole, own) for whole, (_, own) in zip(wholes, specs, strict=True)]
    fused = postlude.fuse(function, target=target)
    expected = as_tuple(fused(*wholes) if isinstance(function, str) else function(wholes[0] @ wholes[1], *wholes[2:]))
    found = as_tuple(fused(*shared))
    assert [x.placements for x in found] == [listed(own) for own in placements]
    torch.testing.assert_close([x.full_tensor() for x in found], list(expected))

    def gradients(results, inputs):
        total = sum((x.full_tensor() if isinstance(x, DTensor) else x).sin().sum() for x in results if x.requires_grad)
        return torch.autograd.grad(total, [x for x in inputs if torch.is_tensor(x) and x.requires_grad])

    torch.testing.assert_close([x.full_tensor() for x in gradients(found, shared)], list(gradients(expected, wholes)))
    with torch.no_grad(), CommDebugMode() as communication:
        fused(*shared)
    assert collectives in (None, communication.get_total_counts())


def generated_code(mesh):
    operands = [share(mesh, torch.randn(shape), placement) for shape, placement in COLUMNS]
    assert postlude.fuse(torch.relu).explain(*operands).kernels == 1  # as one device would run it
    compare(mesh, *CASES["vocabulary"], target="cpu")


def halves_on_different_ranks(mesh):
    with pytest.warns(RuntimeWarning, match="sharded along dimension 1.*every rank computes all of it"):
        compare(mesh, workloads.swiglu, COLUMNS, [R], 1)
    with pytest.warns(RuntimeWarning, match="a topk runs along it; every rank computes all of it"):
        compare(mesh, lambda x: tuple(x.topk(3)), UNEVEN, [R, R], 1)
    with pytest.raises(postlude.UnsupportedError, match=r"strict.*sharded along dimension 1"):
        postlude.fuse(workloads.swiglu, strict=True)(*(share(mesh, torch.ones(x), own) for x, own in COLUMNS))


def matrices_side_by_side(mesh):
    """Each is sharded on its own, so that a gate's column and its partner lie on one rank."""
    specs = ((M, K), R), ((K, 8), S1), ((K, 8), S1), ((16,), R)
    wholes = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape, _ in specs]
    a, gate, up, bias = shared = [share(mesh, x, own) for x, (_, own) in zip(wholes, specs, strict=True)]
    with CommDebugMode() as communication:
        found = postlude.fuse(lambda x, bias: workloads.swiglu(x + bias), target="reference")(a, (gate, up), bias)
    assert (found.placements, communication.get_total_counts()) == ((S1,), 0)
    expected = workloads.swiglu(wholes[0] @ torch.cat(wholes[1:3], 1) + wholes[3])
    torch.testing.assert_close(found.full_tensor(), expected)
    gradients = [x.full_tensor() for x in torch.autograd.grad(found.full_tensor().sum(), shared)]
    torch.testing.assert_close(gradients, list(torch.autograd.grad(expected.sum(), wholes)))


def whole_layers(mesh):
    def gated(x, gain, gate, up, down):
        normed = F.rms_norm(x, gain.shape, gain)
        return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)

    def check(function, specs, placement, collectives):
        wholes = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape, _ in specs]
        shared = [share(mesh, x, own) for x, (_, own) in zip(wholes, specs, strict=True)]
        with CommDebugMode() as communication:
            found = postlude.jit(function, target="reference")(*shared)
        assert (found.placements, communication.get_total_counts()) == ((placement,), collectives)
        torch.testing.assert_close(found.full_tensor(), expected := function(*wholes))
        gradients = [x.full_tensor() for x in torch.autograd.grad(found.full_tensor().sin().sum(), shared)]
        torch.testing.assert_close(gradients, list(torch.autograd.grad(expected.sin().sum(), wholes)))

    def distil(x, head, y, teacher):
        return F.kl_div(F.linear(x, head).log_softmax(-1), F.linear(y, teacher).softmax(-1), reduction="none").sum(-1)

    heads = (M, K), (11, K), (M, 3), (11, 3)
    check(distil, list(zip(heads, (R, S0, R, S0), strict=True)), R, 2)
    check(distil, list(zip(heads, (S0, R, S0, R), strict=True)), S0, 0)
    shapes = (2, M, K), (K,), (N, K), (N, K), (K, N)
    check(gated, list(zip(shapes, (R, R, S0, S0, S1), strict=True)), R, 1)
    check(gated, list(zip(shapes, (S1, R, R, R, R), strict=True)), S1, 0)
    check(lambda x, w, s: x.flatten(0, 1) @ (w * s), [((4, 3, K), S0), ((K, N), R), ((N,), R)], S0, 0)
    check(lambda x, y: x * y.sum(), [((M, K), S0), ((K,), R)], S0, 0)


def an_empty_shard(mesh):
    with pytest.warns(RuntimeWarning, match="some ranks have none"):
        compare(mesh, lambda x: x.amax(0), [((1, K), S0), ((K, N), R)], [R], None)
    with pytest.warns(RuntimeWarning, match="K is sharded, and some ranks have none"):
        compare(mesh, lambda x: (x, x.sign()), [((M, 1), S1), ((1, N), S0)], [R, R], None)


def a_sharded_depth_is_summed_unrounded(mesh):
    a, b = (
        share(mesh, torch.tensor([[256.0, 1.0, 2.0, 0.0]]).bfloat16(), S1),
        share(mesh, torch.ones(4, 1).bfloat16(), S0),
    )
    product, rest = postlude.fuse(lambda x: (x, x - 256), target="reference")(a, b)
    assert (product.dtype, product.item(), rest.item()) == (torch.bfloat16, 260, 3)


def random_numbers(mesh):
    """Each rank has another seed, and the first one's counts."""
    fused = postlude.fuse(lambda x: F.dropout(x, 0.5) + torch.randn(N), target="reference")
    for specs, placement in ((ROWS, S0), (COLUMNS, S1), (DEPTH, R), ([((3, M, K), S1), ((K, N), R)], S1)):
        torch.manual_seed(0)
        wholes = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape, _ in specs]
        shared = [share(mesh, x, own) for x, (_, own) in zip(wholes, specs, strict=True)]
        torch.manual_seed(0)
        expected = fused(*wholes)
        torch.manual_seed(mesh.get_rank())
        found = fused(*shared)
        assert found.placements == (placement,)
        torch.testing.assert_close(found.full_tensor(), expected)
        gradients = [x.full_tensor() for x in torch.autograd.grad(found.full_tensor().sin().sum(), shared)]
        torch.testing.assert_close(gradients, list(torch.autograd.grad(expected.sin().sum(), wholes)))


def bad_calls(mesh):
    fused, (a, b) = postlude.fuse(workloads.bias_gelu), (share(mesh, torch.ones(x), own) for x, own in COLUMNS)
    with pytest.raises(postlude.ArgumentError, match="a is a DTensor array, so bias must be one too"):
        fused(a, b, torch.ones(N))
    with pytest.raises(postlude.ArgumentError, match="out= cannot be used with a DTensor"):
        fused(a, b, 1.0, out=share(mesh, torch.ones(M, N), S1))


OTHERS = {
    check.__name__: check
    for check in (
        generated_code,
        halves_on_different_ranks,
        matrices_side_by_side,
        whole_layers,
        an_empty_shard,
        a_sharded_depth_is_summed_unrounded,
        random_numbers,
        bad_calls,
    )
}


def run_rank(rank, shape, folder):
    timeout, size = datetime.timedelta(seconds=60), torch.Size(shape).numel()
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
    mesh, outcomes = init_device_mesh("cpu", shape), {}
    warnings.simplefilter("error", RuntimeWarning)
    warnings.filterwarnings("error", category=FutureWarning, module="postlude")
    cases = CASES if len(shape) == 1 else GRID_CASES
    for name in [*cases, *(OTHERS if len(shape) == 1 else ())]:
        torch.manual_seed(0)
        try:
            outcomes[name] = compare(mesh, *cases[name]) if name in cases else OTHERS[name](mesh)
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    torch.save(outcomes, f"{folder}/{rank}")
    dist.destroy_process_group()


@pytest.mark.parametrize(("shape", "names"), [((2,), [*CASES, *OTHERS]), ((2, 2), [*GRID_CASES])], ids=["2", "2x2"])
def test_ranks_agree_with_one_device(shape, names, tmp_path):
    size = torch.Size(shape).numel()
    torch.multiprocessing.set_forkserver_preload(["torch.distributed.tensor.debug", "torch._dynamo"])  # import once
    torch.multiprocessing.start_processes(run_rank, (shape, tmp_path), size, start_method="forkserver")
    for rank in range(size):
        outcomes = torch.load(tmp_path / str(rank))
        assert list(outcomes) == names
        assert not any(outcomes.values()), "\n".join(f"{name}: {error}" for name, error in outcomes.items() if error)


@pytest.mark.parametrize("name", ["tensor_parallel.py", "expert_parallel.py"])
def test_the_example_trains(name):
    """The experts' example first checks its results and gradients against one device's."""
    example = pathlib.Path(__file__).parents[3] / "examples" / name
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    run = subprocess.run([*command, example], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    losses = [float(line.split()[-1]) for line in run.stdout.splitlines() if line.startswith("step")]
    assert len(losses) == 10 and losses[-1] < losses[0] / 2
