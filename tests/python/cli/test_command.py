"""The `postlude` command, as CMake builds it and as pip installs it."""

import json
import os
import pathlib
import shlex
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import postlude

SHAPE = ["--shape", "20x24x16"]
LAYER = (
    "\ufeffdef layer(accum, c, alpha=2):\r\n\tD = alpha * accum + c\r\n\tpeak = max(D, dim=[0])\r\n\treturn D, peak\r\n"
)


class Command:
    def __init__(self, words):
        self.words = words

    def __call__(self, *words, status=0, stdin=None, **variables):
        done = subprocess.run(
            [*self.words, *words], input=stdin, capture_output=True, text=True, env=os.environ | variables
        )
        assert done.returncode == status, done.stderr + done.stdout
        return done.stderr if status > 1 and "--json" not in words else done.stdout

    def json(self, *words, **options):
        return json.loads(self(*words, "--json", **options))


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Pip's, which finds pip's NVRTC. Past the flags, the two run the same code."""
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(postlude.__path__[0]))
    monkeypatch.setenv("POSTLUDE_CACHE_DIR", os.path.abspath(os.environ["POSTLUDE_CACHE_DIR"]))
    monkeypatch.chdir(tmp_path)
    return Command([sys.executable, "-m", "postlude"])


@pytest.fixture(params=["pip", "cmake"])
def either(request, command):
    return command if request.param == "pip" else Command([request.getfixturevalue("cmake_build") / "postlude"])


def small_integers(*shape, dtype=np.float32):
    return np.random.default_rng(len(shape)).integers(-3, 4, shape).astype(dtype)


def test_the_plainest_run(either):
    lines = either("run", "silu(accum) + 1", "--shape", "100x200x30", "--target", "cpu").splitlines()
    assert lines[0] == "a: f32[100, 30], b: f32[30, 200]"
    assert lines[1].startswith("result: f32[100, 200] on cpu, agrees with the reference")


def test_a_function_with_products_of_its_own(command):
    chain = "relu(x @ w) @ v"
    lines = command("run", chain, *SHAPE, "--target", "cpu").splitlines()
    assert lines[0] == "x: f32[20, 16], w: f32[16, 24], v: f32[24, 24]"
    assert "agrees with the reference" in lines[1]
    assert command.json("explain", chain, "v=Nx8", *SHAPE, "--target", "cpu")["kernels"] == 2
    timed = command.json("bench", chain, "v=Nx8", *SHAPE, "--target", "cpu", "--seconds", "0.05")["product"]
    assert timed["seconds"] * timed["tflops"] * 1e12 == pytest.approx(2 * 20 * 24 * (16 + 8))
    command("emit", chain, *SHAPE, "-o", "chain")
    assert '"x": float32, shape (m, 16)' in pathlib.Path("chain.h").read_text()
    assert "(20, 24) by b (5, 8)" in command("run", chain, "v=5x8", *SHAPE, status=2)
    assert "declare each" in command("run", chain, "-a", "MxK", status=2)


def test_help_and_bad_flags(either):
    assert all(word in either("--help") for word in ("explain", "bench", "Exit status", "--shape 100x200x30"))
    assert all(word in either("run", "-h") for word in ("--shape", "MxNxK", "--no-check", "bias=N"))
    assert either("--version").startswith("postlude 0.")
    assert "bench" in either(status=2)
    assert "rum" in either("rum", "accum", status=2)
    assert "--shap" in either("run", "accum", "--shap", "1x1x1", status=2)
    assert "--seed" in either("explain", "accum", "--seed", "1", status=2)
    assert "function is required" in either("run", status=2).lower()


def test_declarations_and_flags_mix(either):
    found = either.json("explain", "[x * accum + y, z]", "x=-1", "--shape=20x24x16", "y=Mx1:i8", "--strict", "z=2.5")
    assert found["inputs"][2:] == [
        {"name": "x", "value": -1},
        {"name": "y", "dtype": "int8", "shape": [20, 1], "strides": [1, 1]},
        {"name": "z", "value": 2.5},
    ]
    assert "neg" in either("draw", "--", "-accum")


def test_files_in_either_order(command, target):
    a, b, c = small_integers(2, 20, 16), small_integers(16, 24), small_integers(20, 24, dtype=">i2")
    np.save("a.npy", np.asfortranarray(a)), np.save("b: 'weight'.npy", b), np.save("c.npy", np.asfortranarray(c))
    with open("layer.py", "w", newline="") as file:
        file.write(LAYER)
    words = ["run", "layer.py", "c=c.npy", "-a", "a.npy", "-b", "b: 'weight'.npy", "--target", target.name]
    results = command.json(*words, "-o", "new/results")["results"]
    assert [(x["path"], x["error"]) for x in results] == [("new/results/D.npy", 0), ("new/results/peak.npy", 0)]
    np.testing.assert_array_equal(np.load("new/results/D.npy"), 2 * (a @ b) + c, strict=True)
    np.testing.assert_array_equal(np.load("new/results/peak.npy"), (2 * (a @ b) + c).max(0), strict=True)


@pytest.mark.parametrize(
    ("dtype", "suffix"),
    [
        *((dtype, "") for dtype in ("?", "u1", "<u8", ">i4", "f2", ">f8", ml_dtypes.float8_e5m2)),
        (ml_dtypes.bfloat16, ":bf16"),
        (ml_dtypes.float8_e4m3fn, ":e4m3"),
    ],
)
def test_each_dtype_is_read_and_saved(command, dtype, suffix):
    x = abs(small_integers(3, 5)).astype(dtype)
    with open("x.npy", "wb") as file:
        np.lib.format.write_array(file, x, version=(2, 0))
    command("run", "def f(accum, x): return x", f"x=x.npy{suffix}", *SHAPE, "--target", "reference", "-o", "y.npy")
    saved = np.float32 if x.dtype.type.__module__ == "ml_dtypes" else x.dtype.newbyteorder("=")
    np.testing.assert_array_equal(np.load("y.npy"), x.astype(saved), strict=True)


@pytest.mark.parametrize(
    "words",
    [
        ["gelu(accum + bias) * scale + c", "scale=:f32", "c=MxN:F", "--dtype", "bf16", "-b", "KxN:F"],
        ["(accum * alpha + bias).to(int8)", "alpha=0.03", "bias=none", "--dtype", "i8"],
        ["silu(accum[..., :N]) * accum[..., N:] * w", "N=68", "w=N/2", "--dtype", "e4m3", "-a", "2xMxK"],
        ["gather(log_softmax(accum, 1), 1, labels), argmax(accum, 1)", "labels=Mx1:i64", "--dtype", "f16"],
        ["1 / accum, sqrt(accum), round(accum * 1000), accum.bfloat16().float()", "--seed", "3"],
    ],
    ids=["bias", "int8", "halves", "labels", "ill-conditioned"],
)
def test_random_data_agrees(command, target, words):
    results = command.json("run", *words, "--shape", "70x136x64", "--target", target.name)["results"]
    assert all(result["agrees"] and result["error"] < 1e-2 for result in results)


def test_integers_do_not_wrap(command):
    np.save("one.npy", np.ones((1, 1)))
    command(
        "run", "accum * (s + s)", f"s={2**62}", "-a", "one.npy", "-b", "one.npy", "--target", "reference", "-o", "."
    )
    assert np.load("result.npy").item() == 2.0**63


def test_a_seed_gives_its_own_data(command):
    def data(seed):
        command("run", "accum", *SHAPE, "--target", "reference", "--no-check", "--seed", seed, "-o", "x.npy", "--force")
        return np.load("x.npy")

    assert (data("1") == data("1")).all()
    assert (data("1") != data("2")).all()
    assert 0.8 < data("1").std() < 1.2


def test_a_wrong_result_has_status_1(command, tmp_path):
    faulty = tmp_path / "faulty-compiler"
    faulty.write_text(
        '#!/bin/sh\nfor x; do case $x in *.cpp) sed -i "s/ = cosh(/ = exp(/" "$x";; esac; done\nexec c++ "$@"'
    )
    faulty.chmod(0o700)
    words = ["run", "cosh(accum / 1000), sinh(accum)", *SHAPE, "--target", "cpu"]
    results = command.json(*words, status=1, CXX=str(faulty))["results"]
    assert [result["agrees"] for result in results] == [False, True]
    assert "DISAGREES" not in command(*words)
    assert "DISAGREES" in command(*words, "--tolerance", "0", status=1)


def test_nothing_is_overwritten_unasked(command, tmp_path):
    (tmp_path / "peak.npy").write_text("precious")
    words = ["run", "-", *SHAPE, "--target", "reference", "-o", "."]
    assert "peak.npy exists; --force" in command(*words, stdin=LAYER, status=2)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("peak.npy", "precious")]
    command(*words, "--force", stdin=LAYER)
    assert np.load("peak.npy").shape == (24,)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["gleu(accum)"], 3, "<epilogue>:1: there is no function gleu; did you mean gelu?"),
        (["bad.py"], 3, "bad.py:2: acum is not defined; did you mean accum?\n  return acum\n         ^"),
        (["accum + accum.T", "--shape", "8x8x8", "--strict"], 3, "strict"),
        (["absent.py"], 2, "cannot read absent.py: No such file"),
        (["layers/absent"], 2, "cannot read layers/absent"),
        (["accum", "+", "1"], 2, "put text with spaces in quotes"),
        (["accum + bias", "bais=N"], 2, "no argument bais; did you mean bias?"),
        (["accum + c", "c=N", "c=M"], 2, "c is declared twice"),
        (["accum + c", "c=NxM"], 2, "shapes (512, 768) and (768, 512) do not broadcast"),
        (["accum + c", "c=Q"], 2, "c=Q: expected a number, a shape"),
        (["accum + c", "c=N/7"], 2, "768 is not a multiple of 7"),
        (["accum + c", "c=N:f17"], 2, "there is no dtype 'f17'"),
        (["accum + c", "c=bad.py.npy"], 2, "c=bad.py.npy: it is not a .npy file"),
        (["accum + c", "c=x.npz"], 2, "c=x.npz: it is a zip archive, such as an .npz, and not a .npy file; save one"),
        (["accum + c", "c=bad.py"], 2, "c=bad.py: it is not a .npy file; write the array with numpy.save"),
        (["accum + c", "c=ABSENT.NPY"], 2, "cannot read ABSENT.NPY"),
        (["accum + bias", "-a", "x.npy", "-b", "t.npy", "-o", "y.npy"], 2, "the epilogue needs bias: give bias=FILE"),
        (["accum * c + bias", "c=x.npy", "--shape", "2x3x4"], 2, "the epilogue needs bias"),
        (["accum + c", "c=short.npy"], 2, "it has 20 bytes of data, and f32[2, 3] has 24"),
        (["accum + c", "c=complex.npy"], 2, "'<c16', is not supported"),
        (["accum + c", "c=objects.npy"], 2, "'|O', is not supported"),
        (["accum + c", "c=raw.npy"], 2, "add :bf16"),
        (["accum", "-a", "x.npy"], 2, "give --shape too"),
        (["accum", "-a", "x.npy", "-b", "x.npy"], 2, "(2, 3)"),
        (["accum", "-a", "x.npy", "--shape", "4x4x3"], 2, "--shape is 4x4x3, but a is f32[2, 3]"),
        (["accum", "--shape", "4x4"], 2, "--shape is MxNxK"),
        (["accum", "--shape", "9999999999x9999999999x1"], 2, "more elements than"),
        (["accum", "--shape", "4000000x4000000x1"], 4, "this machine has fewer"),
        (["accum", "--target", "sm70"], 2, "--target is one of auto, cpu"),
        (["accum", "--seed", "x"], 2, "--seed is a number"),
        (["accum, -accum", "-o", "y.npy"], 2, "--output must be a folder"),
        (["accum", "-o", "bad.py/y.npy"], 2, "Not a directory"),
    ],
)
def test_an_error_names_its_cause(command, tmp_path, words, status, message):
    np.save("x.npy", small_integers(2, 3)), np.save("complex.npy", [1j]), np.save("objects.npy", [None])
    np.save("raw.npy", np.zeros(2, ml_dtypes.bfloat16))
    np.save("t.npy", small_integers(3, 2)), np.savez("x.npz", x=[1.0])
    (tmp_path / "short.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-4])
    for name in ("bad.py", "bad.py.npy"):
        (tmp_path / name).write_text("def f(accum):\n  return acum")
    assert message in command.json("run", *words, status=status)["error"]["message"]
    assert not (tmp_path / "y.npy").exists()


@pytest.mark.parametrize("name", ["C.NPY", "c.Npy", "weights", "c.npy.1", "12:30 c.dat"])
def test_a_file_is_read_whatever_it_is_called(command, tmp_path, name):
    c = small_integers(20, 24)
    with open(name, "wb") as file:
        np.save(file, c)
    (tmp_path / "N").write_text("a shape is not a path")
    words = ["def f(accum, c, d, e=2): return c * e", f"c={name}:f64", "d=N", *SHAPE]
    command("run", *words, "--target", "reference", "-o", "Y.NPY")
    np.testing.assert_array_equal(np.load("Y.NPY"), 2 * c.astype(np.float64), strict=True)


def test_a_failing_compiler_has_status_4(command):
    assert "failed to compile" in command("run", "accum", "--target", "cpu", status=4, CXX=shutil.which("false"))


def test_explain_needs_no_gpu(command):
    words = ["explain", "gelu(accum + bias)", "--shape", "4096x1024x512", "--dtype", "bf16", "--target", "sm90"]
    found = command.json(*words, "--source")
    assert (found["kernels"], found["loads"]["bias"], found["splits"]) == (1, ["row"], [])
    assert found["stages"][0]["copies"][0]["intrinsic"] == "tma.load"
    assert found["bytes_saved"] == 2 * 2 * (4096 * 1024 * 2)  # the product and the sum, each written and read
    assert "wgmma" in found["source"]
    assert all(
        part in command(*words) for part in ("load bias: row", found["stages"][0]["description"], "saves 32.0 MiB")
    )


def test_explain_shows_the_ir_after_any_pass(command):
    words = ["explain", "exp(accum) + exp(accum)", "--ir"]
    dumps = {entry["pass"]: entry["text"] for entry in command.json(*words, "all")["ir"]}
    assert [dumps[name].count("exp") for name in ("trace", "canonicalise", "stage")] == [2, 1, 1]
    assert command(*words, "simplify").endswith(f"\n# simplify\n{dumps['simplify']}")
    assert ", ".join(dumps) in command(*words, "simplfy", status=2)


def test_draw_shows_before_and_after(command, tmp_path):
    words = ["draw", "exp(accum) + exp(accum)"]
    counts = [command(*words, *only).count('"exp') for only in ([], ["--only", "before"], ["--only", "after"])]
    assert counts == [3, 2, 1]
    command(*words, "-o", "graph.dot")
    assert (tmp_path / "graph.dot").read_text() == command(*words)
    assert "--force" in command(*words, "-o", "graph.dot", status=2)
    assert "needs Graphviz" in command(*words, "-o", "graph.svg", status=4, PATH="")


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_a_path_stays_a_path(command, tmp_path):
    name = "-Tps $(touch made); `touch made` 偏.svg"
    command("draw", "accum + 偏置", f"--output={name}")
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert all(label in (tmp_path / name).read_text() for label in (">偏置<", ">before the passes<"))


def test_a_cache_path_stays_a_path(command, tmp_path):
    folder = tmp_path / "$(touch made); `touch made` -o 'x\""
    command("run", "accum", "--shape", "2x2x2", "--target", "cpu", POSTLUDE_CACHE_DIR=str(folder))
    assert list(tmp_path.iterdir()) == [folder]
    assert any(folder.iterdir())


def test_bench_times_three_ways(command, target):
    found = command.json("bench", "relu(accum)", "--shape", "64x128x32", "--target", target.name, "--seconds", "0.1")
    assert found["target"] == target.name
    for name in ("fused", "unfused", "product"):
        assert found[name]["seconds"] * found[name]["tflops"] * 1e12 == pytest.approx(2 * 64 * 128 * 32)


def test_auto_takes_the_gpu(either, gpu):
    assert either.json("run", "accum", *SHAPE)["target"].startswith("sm")


def test_emit_writes_what_a_report_exports(command, tmp_path):
    text = "(alpha * accum + bias + absent).reshape(-1, heads, 8)"
    found = command.json("emit", text, "alpha=0.5", "absent=none", "heads=3", *SHAPE, "-o", "layer")
    assert (found["source"], found["header"]) == ("layer.cpp", "layer.h")
    header = (tmp_path / "layer.h").read_text()
    assert all(
        part in header for part in ('"alpha": a number', '"bias": float32', '"result": float32, shape (m, 3, 8)')
    )
    assert not any(name in header for name in ("absent", "heads"))

    a, b = small_integers(20, 16), small_integers(16, 24)
    (tmp_path / "python").mkdir()
    source = postlude.fuse("relu(accum)", target="sm90").explain(a, b).export("python/relu")
    command("emit", "relu(accum)", *SHAPE, "--target", "sm90", "-o", "relu.cu")
    assert (tmp_path / "relu.cu").read_text() == source.read_text().replace("result 0", "result")


def test_emit_reaches_cutlass_and_its_refusals(command, tmp_path):
    words = ["--shape", "128x128x64", "--dtype", "f16", "--format", "cutlass", "--architecture", "100", "-o", "tree.cu"]
    command("emit", "relu(accum + bias)", *words)
    assert "Sm100" in (tmp_path / "tree.cu").read_text()
    assert "CUTLASS" in command("emit", "softmax(accum, 0)", *words, status=3)
    assert "needs its --target" in command("emit", "accum", *SHAPE, "-o", "tree.cu", status=2)
    assert "needs --shape" in command("emit", "accum", "-o", "x.cpp", status=2)
    (tmp_path / "mine.h").write_text("precious")
    assert "not an earlier export" in command("emit", "accum", *SHAPE, "-o", "mine.cpp", status=2)


def test_the_manuals_commands_run(command):
    manual = (pathlib.Path(__file__).parents[3] / "docs" / "command.md").read_text()
    examples = [shlex.split(line)[1:] for line in manual.splitlines() if line.startswith("postlude ")]
    assert {words[0] for words in examples} == {"run", "explain", "emit", "draw", "bench"}
    for words in examples:
        command(*words)
