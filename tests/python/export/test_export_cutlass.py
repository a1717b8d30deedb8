"""The CUTLASS export. Each build takes a minute or more, so all but one wait for `--cutlass`."""

import dataclasses
import re
from collections.abc import Callable

import pytest
import torch
import torch.nn.functional as F

import postlude
import workloads
from exports import Export, MissingToolsError
from helpers import Target, assert_same, integers, plain_product
from peers import as_tuple, check_accuracy

N, K = 272, 96
ROWS = (0, 1, 7, 128, 129, N, 3001)


def every_node(accum, alpha, beta, source, other, column, row, gain):
    scaled = alpha * accum + (1 - beta) * source + other
    hidden = torch.where(scaled > 0, scaled * gain, F.gelu(scaled)) + column + row
    return hidden, scaled.float(), hidden.mean(0), scaled.amin(1), hidden.float().square().sum().sqrt()


def quantise(accum, rows, columns):
    real = accum * rows * columns
    return real.to(torch.bfloat16), real.to(torch.int8), real > 0


@dataclasses.dataclass(frozen=True)
class Case:
    function: Callable
    arguments: Callable = lambda m: ()
    dtype: torch.dtype = torch.bfloat16
    batch: tuple = ()
    depth: int = K
    architectures: tuple = (80, 90, 100)

    def inputs(self, m):
        a, b = Target("cpu").operands(
            m, N, self.depth, self.batch, exact=self.dtype != torch.bfloat16, dtype=self.dtype
        )
        return a, b.contiguous() if self.batch else b, *self.arguments(m)

    def report(self):
        return postlude.fuse(self.function, tf32=True).explain(*self.inputs(N))


def halves(*shapes):
    return [torch.randn(shape).bfloat16() for shape in shapes]


CASES = {
    "every node": Case(every_node, lambda m: (0.75, 0.25, *halves((m, N), (m, N), (m, 1), N, ()))),
    "batched totals": Case(
        lambda x, row: ((x * row).sum(1), x.amax(2), x.float().sum((1, 2))),
        lambda m: (integers(3, 1, N),),
        torch.float16,
        batch=(3,),
    ),
    "int8": Case(quantise, lambda m: (integers(m, 1) / 4, integers(N)), torch.int8),
    "float8": Case(lambda x: (x / 4).to(torch.float8_e4m3fn), dtype=torch.float8_e4m3fn, architectures=(90,)),
    "tf32": Case(lambda x, y: x.relu() + y, lambda m: (integers(m, N),), torch.float32, architectures=(80, 90)),
    "long": Case(workloads.bias_residual, lambda m: halves(N, (m, N)), depth=2048, architectures=(90,)),
}
BUILDS = [(name, architecture) for name, case in CASES.items() for architecture in case.architectures]


def build(request, name, architecture):
    if not request.config.getoption("--cutlass") and (name, architecture) != ("every node", 80):
        pytest.skip("needs --cutlass")
    try:
        return Export(CASES[name].report(), "cutlass", architecture)
    except MissingToolsError as error:
        pytest.skip(str(error))


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("name", "architecture"), BUILDS)
def test_it_builds_against_cutlass_and_checks_its_arguments(request, name, architecture):
    export, case = build(request, name, architecture), CASES[name]
    a, b, *arguments = case.inputs(5)
    results = as_tuple(case.function(plain_product(a, b), *arguments))
    assert export.status(-1, (a, b, *arguments, *results), None) == 1
    assert export.status(5, (a, None, *arguments, *results), None) == 2


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", CASES)
def test_any_m_gives_right_values(request, gpu, name):
    case, architecture = CASES[name], int(gpu.name[2:])
    if architecture not in case.architectures:
        pytest.skip("is not for this architecture")
    export = build(request, name, architecture)
    for m in ROWS:
        a, b, *arguments = inputs = case.inputs(m)
        plain = as_tuple(case.function(plain_product(a, b), *arguments))
        found = [torch.full(x.shape, 99, dtype=x.dtype).cuda() for x in plain]
        export(*gpu.put(*inputs), *found)
        exact = tuple(
            torch.empty(x.shape, dtype=torch.float64 if case.dtype == torch.bfloat16 else x.dtype) for x in plain
        )
        postlude.fuse(case.function, target="reference")(*inputs, out=exact)
        if case.dtype == torch.bfloat16:
            check_accuracy([x.cpu() for x in found], plain, exact)
        else:
            for ours, truth in zip(found, exact, strict=True):
                assert_same(ours, truth)


def tree_of(report, folder, architecture):
    """The text from the first node to the root."""
    source = report.export(folder / "tree", "cutlass", architecture=architecture).read_text()
    return source.partition("// The visitor tree.")[2].partition("using Gemm =")[0]


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_each_load_and_store_has_its_own_kind_of_node(architecture, tmp_path):
    tree = tree_of(CASES["every node"].report(), tmp_path, architecture)
    named = {name: kind for kind, name in re.findall(r'= (?:Tree<)?(\w+).*// "(.*)"', tree)}
    outside = architecture >= 90
    assert named == {
        "source": "TileLoad",
        "other": "TileLoad",
        "column": "ColumnLoad",
        "row": "RowLoad",
        "gain": "ScalarLoad",
        "result 0": "TileStore",
        "result 1": "Destination" if outside else "TileStore",
    }
    assert sorted(re.findall(r"(\w+)Reduction<operations::(\w+)", tree)) == [
        ("Column", "minimum"),
        ("Row", "add"),
        ("Scalar", "add"),
    ]
    assert "Root = Topological<" in tree


def test_what_shares_nothing_is_a_plain_tree_and_a_residual_is_the_source(tmp_path):
    tree = tree_of(CASES["long"].report(), tmp_path, 90)
    assert "Topological" not in tree and re.search(r'SourceLoad<cutlass::bfloat16_t>;  // "residual"', tree)


def test_a_traced_evt_function_takes_any_m_though_its_examples_have_one(tmp_path):
    text = "def f(accum, alpha, C):\n F = alpha * accum + C\n peak = max(F, dim=[0, 2])\n D = relu(F)\n return D, peak"
    a, b, tile = halves((2, 64, K), (2, K, N), (2, 64, N))
    fused = postlude.trace(text, {"accum": tile, "alpha": 0.5, "C": tile, "D": tile, "peak": torch.empty(64, 1)})
    source = fused.explain(a, b, 0.5, tile).export(tmp_path / "evt", "cutlass", architecture=90)
    header = source.with_suffix(".h").read_text()
    assert f"result_0: bfloat16, shape (2, m, {N}), strides ({N} * m, {N}, 1)" in header
    assert "result_1: float32, shape (m, 1)" in header


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (workloads.swiglu, "needs 2 columns of the product"),
        (lambda x: x.softmax(-1), "a reduction is used again"),
        (lambda x: x - x.amax(0), "a reduction across rows or batches is used again"),
        (lambda x: x + x.T, "two different layouts"),
        (lambda x: (x[:, :16].relu(), x[:, 16:]), "different epilogues"),
        (lambda x: x.unflatten(1, (-1, 16)).sum(-1), "as groups"),
        (lambda x: x.argmax(-1), "argmax carries more than one number"),
        (lambda x: x.topk(3), "it takes a topk"),
        (lambda x: x.amax(1).sum(), "reduces something other than"),
        (lambda x: x + torch.arange(N), "an element's position"),
        (lambda x: x.int() // 3, "on int32, and a tree computes in float32"),
        (lambda x: x.T.contiguous(), "result 0 is not dense along N"),
        (lambda x: x[:, :100], "N is 100, which is not a multiple of 8"),
        (lambda x: x.to(torch.float8_e5m2), "saturates"),
        (lambda x: [x * i for i in range(2, 32)], "shared memory"),
    ],
)
def test_what_a_tree_cannot_express_is_refused_with_the_reason(function, reason, tmp_path):
    report = postlude.fuse(function, target="sm90").explain(*Target("sm90").operands(N, N, K))
    with pytest.raises(postlude.UnsupportedError, match=reason):
        report.export(tmp_path / "refused", "cutlass")
    assert not list(tmp_path.iterdir())


def test_operands_and_options_that_cutlass_cannot_take_are_refused(tmp_path):
    a, b = Target("sm90").operands(8, N, K)
    for operands, options, error, reason in [
        ((a.float(), b.float()), {"architecture": 90}, postlude.UnsupportedError, "need the option tf32"),
        ((a[:, 1:-7], b[:-8]), {"architecture": 80}, postlude.UnsupportedError, "lines of a do not all start on"),
        ((a[:, :-1], b[:-1]), {"architecture": 100}, postlude.UnsupportedError, "a has 95 elements along K"),
        ((a, b), {}, postlude.ArgumentError, "give the export an architecture"),
        ((a, b), {"architecture": 75}, postlude.ArgumentError, "80, 90 or 100"),
    ]:
        with pytest.raises(error, match=reason):
            postlude.fuse(torch.relu).explain(*operands).export(tmp_path / "relu", "cutlass", **options)
