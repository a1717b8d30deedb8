"""A compiler that is missing, fails or is interrupted."""

import os
import shutil
import signal
import time

import pytest

from processes import PLUS_1, PLUS_2, Processes, reported, script


@pytest.fixture
def process(tmp_path):
    return Processes(tmp_path / "cache")


def test_no_compiler_warns_once_and_interprets(process, tmp_path):
    found = process("report(plus(1), plus(2))", warning="no C++ compiler", PATH=str(tmp_path), CXX="")
    assert found == [PLUS_1, PLUS_2, {"compiles": 0, "disk_hits": 0}]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("echo out of cheese >&2; exit 1", "out of cheese"),
        ("kill -KILL $$", "stopped by a signal: Killed"),
        ('for word; do case $word in *.so) echo rubbish > "$word";; esac; done; exit', "cannot load"),
    ],
)
def test_a_failing_compiler_is_reported_and_leaves_nothing_in_the_cache(process, tmp_path, fault, message):
    compiler = script(tmp_path / "broken c++", f'case "$BROKEN $*" in yes*-lm*) {fault};; esac; exec c++ "$@"')
    code = """
        fused = postlude.fuse(lambda accum: accum + 1)
        try:
            fused(a, b)
        except postlude.TargetError as error:
            del os.environ["BROKEN"]
            report(str(error), fused(a, b).tolist())
    """
    found, result, _ = process(code, CXX=compiler, BROKEN="yes")
    assert message in found
    assert result == PLUS_1


def test_ctrl_c_stops_a_compile_and_the_call_can_be_made_again(process, tmp_path):
    compiler = script(
        tmp_path / "c++", 'case "$SLOW $*" in yes*-lm*) touch "$0.began"; exec sleep 600;; esac; c++ "$@"'
    )
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        fused = postlude.fuse(lambda accum: accum + 1)
        try:
            fused(a, b)
        except KeyboardInterrupt:
            del os.environ["SLOW"]
            report(fused(a, b).tolist())
    """
    interrupted = process.start(code, CXX=compiler, SLOW="yes")
    while not os.path.exists(compiler + ".began") and interrupted.poll() is None:
        time.sleep(0.02)
    os.killpg(interrupted.pid, signal.SIGINT)
    assert reported(interrupted)[0] == PLUS_1
    assert {entry.suffix for entry in process.cache.iterdir()} == {".postlude"}


def test_a_process_with_no_standard_streams_compiles(process):
    code = """
        sys.stdout = open(os.dup(1), "w", closefd=False)
        os.closerange(0, 3)
        report(plus(1))
    """
    assert process(code)[0] == PLUS_1


@pytest.mark.skipif(shutil.which("clang++") is None, reason="needs clang++")
def test_clang_compiles_the_kernels(process):
    code = """
        def function(accum, bias):
            x = accum + bias
            low, high = np.split(x, 2, -1)
            return np.tanh(x / 8), np.where(low > 0, low * high, 0), x.sum(0), x.argmax(1), x - x.max(1, keepdims=True)

        generator = np.random.default_rng(0)
        fused = postlude.fuse(function)
        for dtype, rows in ((np.float32, 37), (np.float16, 1), (np.float64, 37)):
            x, weight, bias = (generator.integers(-2, 3, shape).astype(dtype) for shape in ((rows, 40), (70, 40), 70))
            found, expected = fused(x, weight.T, bias), function(x @ weight.T, bias)
            np.testing.assert_array_max_ulp(found[0], np.tanh((x @ weight.T + bias) / np.float64(8)).astype(dtype), 4)
            for ours, theirs in zip(found[1:], expected[1:], strict=True):
                np.testing.assert_array_equal(ours, theirs, strict=True)
        report()
    """
    assert process(code, CXX="clang++")[0]["compiles"] >= 3
