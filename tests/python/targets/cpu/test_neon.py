"""The NEON kernels, exported, built by a cross compiler and run under qemu."""

import pathlib
import shutil
import subprocess

import numpy as np
import pytest
import torch

import postlude
import workloads
from helpers import assert_same, integers, plain_product
from peers import check_accuracy, in_float64
from targets.cpu import test_cpu_math

GCC, CLANG = "aarch64-linux-gnu-g++", "clang++ --target=aarch64-linux-gnu"
DRIVER = pathlib.Path(__file__).parents[3] / "stand_ins" / "run_export.cpp"

pytestmark = pytest.mark.skipif(
    not (shutil.which(GCC) and shutil.which("qemu-aarch64")), reason="needs g++-aarch64-linux-gnu and qemu-user"
)


def exported(monkeypatch, tmp_path, wrap):
    """Runs `wrap(function)`'s export. It builds for the first inputs, and later ones may have another M."""
    program = tmp_path / "program"

    def run(function, inputs, like, compiler=GCC):
        results = [torch.zeros(x.shape, dtype=x.dtype) for x in like]
        tensors = [*inputs, *results]
        is_arm = compiler in (GCC, CLANG)
        if not program.exists():
            monkeypatch.setenv("CXX", f"{compiler} -march=armv8-a" if is_arm else compiler)
            source = wrap(function).explain(*inputs).export(tmp_path / "exported")
            flags = ["-O2", "-static", "-w", f"-I{tmp_path}", f"-DTENSORS={len(tensors)}", "-o", program]
            flags += [] if is_arm else ["-march=native"]
            subprocess.run([*compiler.split(), "-std=c++17", *flags, source, DRIVER], check=True)
        files = [tmp_path / f"tensor{index}" for index in range(len(tensors))]
        for file, tensor in zip(files, tensors, strict=True):
            torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy().tofile(file)
        subprocess.run([*["qemu-aarch64"] * is_arm, program, str(len(inputs[0])), *files], check=True)
        stored = (torch.from_numpy(np.fromfile(file, np.uint8)) for file in files[len(inputs) :])
        return [bytes_.view(x.dtype).view(x.shape) for bytes_, x in zip(stored, results, strict=True)]

    return run


@pytest.fixture
def on_arm(monkeypatch, tmp_path):
    return exported(monkeypatch, tmp_path, postlude.fuse)


def exact_epilogue(accum, other):
    low, high = (accum + other).chunk(2, -1)
    return (low * high).to(other.dtype), torch.where(low > high, low, 3), accum.sum(0), accum.argmax(1)


@pytest.mark.parametrize(
    ("dtype", "other", "layouts", "compiler"),
    [
        (torch.float32, torch.bfloat16, "rc", GCC),
        (torch.float64, torch.float64, "cr", GCC),
        (torch.int8, torch.int8, "rr", GCC),
        pytest.param(
            torch.float32,
            torch.float16,
            "cc",
            CLANG,
            marks=pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++"),
        ),
    ],
)
def test_each_mainloop_is_exact(on_arm, dtype, other, layouts, compiler):
    for m in (70, 1, 3, 131):
        a, b = integers(m, 77, dtype=dtype), integers(77, 154, dtype=dtype)
        a, b = (x.T.contiguous().T if layout == "c" else x for x, layout in zip((a, b), layouts, strict=True))
        inputs = a, b, integers(m, 154, dtype=other)
        expected = exact_epilogue(plain_product(a, b), inputs[2])
        for found, truth in zip(on_arm(exact_epilogue, inputs, expected, compiler), expected, strict=True):
            assert_same(found, truth)


def test_a_layer_is_as_accurate_as_promised(on_arm):
    def function(accum, *arguments):
        normed = workloads.residual_layer_norm(accum, *arguments)
        return *workloads.gelu_saving_input(normed, arguments[0]), workloads.swiglu(normed), normed.logsumexp(1)

    a, b, *arguments = inputs = workloads.Workload("", function, 50, 202, 2100, "rtrr", torch.float32).inputs("cpu")
    plain = function(a @ b, *arguments)
    check_accuracy(on_arm(function, inputs, plain), plain, in_float64(function, *inputs))


@pytest.mark.filterwarnings("ignore:exported_run takes only m = 1")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_math_errors_are_as_stated(on_arm, dtype):
    x = torch.from_numpy(test_cpu_math.arguments(dtype, 300))[None]
    inputs = x.new_zeros(1, 1), torch.zeros_like(x), x[0]
    found = on_arm(test_cpu_math.apply_each, inputs, [x] * len(test_cpu_math.EXACT))
    test_cpu_math.assert_within_stated_bounds(x[0].numpy(), [result[0].numpy() for result in found])
