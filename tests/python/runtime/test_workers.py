"""One `Fused` in many threads and processes."""

import concurrent.futures
import multiprocessing
import os
import pickle

import numpy as np
import pytest

import postlude
from processes import PLUS_1, Processes, script

A, B = np.float32([[1, 2], [3, 4]]), np.float32([[1, 0, -1], [0, 1, -1]])


@pytest.fixture
def process():
    return Processes(os.environ["POSTLUDE_CACHE_DIR"])


@postlude.fuse
def decorated(accum, shift):
    return accum + shift


def plain(accum, shift):
    return accum + shift


def test_a_worker_process_takes_a_fused_that_has_been_used():
    variants = decorated, decorated.with_options(precise=True), postlude.fuse(plain), postlude.fuse("accum + shift")
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for fused in variants:
            assert fused(A, B, 1.0).tolist() == pool.submit(fused, A, B, 1.0).result().tolist() == PLUS_1
        assert pool.submit(postlude.stats).result()["compiles"] == 0
        with pytest.raises(postlude.ArgumentError, match="inner dimensions"):
            pool.submit(decorated, A, B.T, 1.0).result()


def test_a_lambda_is_refused_as_pickle_refuses_any():
    with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
        pickle.dumps(postlude.fuse(lambda accum: accum))


def test_threads_that_race_on_a_first_call_make_one_kernel(process):
    """Between them they then have more shapes than are remembered, so each evicts the others'."""
    code = """
        import concurrent.futures, threading

        sys.setswitchinterval(1e-5)
        fused, start = postlude.fuse(lambda accum, shift: accum + shift), threading.Barrier(8)

        def work(thread):
            start.wait()
            tall = np.resize(a, (1300, 2))
            shapes = (tall[: 100 + 150 * thread + turn] for turn in range(150))
            return all((fused(x, b, float(thread)) == x @ b + thread).all() for x in shapes)

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            report(all(pool.map(work, range(8))))
    """
    right, counts = process(code)
    assert right
    assert counts["compiles"] + counts["disk_hits"] == 1


def test_a_forked_child_does_not_hang(process):
    code = """
        ones = np.ones((512, 512), np.float32)
        fused = postlude.fuse(lambda accum: accum + 1)
        fused(ones, ones)  # starts the threads that the child will lack
        if (child := os.fork()) == 0:
            signal.alarm(120)
            os._exit(0 if (fused(ones, ones) == 513).all() and plus(2)[0][0] == 3 else 1)
        report(os.waitpid(child, 0)[1])
    """
    assert process(code, OMP_NUM_THREADS="2")[0] == 0


@pytest.mark.parametrize("step", ["-dM", "-lm"], ids=["asking for macros", "building the kernel"])
def test_a_child_forked_during_another_threads_compile_compiles_for_itself(tmp_path, step):
    """The child has a `Fused` of its own, which needs the very kernel that the parent is building."""
    waits = f'case "$WAIT $*" in yes*{step}*) touch "$0.began"; until [ -e "$0.go" ]; do sleep 0.02; done;; esac'
    compiler = script(tmp_path / "c++", waits + '; exec c++ "$@"')
    code = """
        import threading, time

        (compiling := threading.Thread(target=plus, args=(1,))).start()
        while not os.path.exists(os.environ["CXX"] + ".began"):
            time.sleep(0.02)
        warnings.simplefilter("ignore", DeprecationWarning)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            del os.environ["WAIT"]
            os._exit(0 if plus(1) == (a @ b + 1).tolist() else 1)
        status = os.waitpid(child, 0)[1]
        open(os.environ["CXX"] + ".go", "w").close()
        compiling.join()
        report(status, plus(1))
    """
    assert Processes(tmp_path / "cache")(code, CXX=compiler, WAIT="yes")[:2] == [0, PLUS_1]


def test_a_child_forked_as_another_threads_first_call_imports_does_not_hang(process):
    code = """
        import threading, time

        class SlowFinder:
            def find_spec(self, name, *_):
                if name == "postlude._arrays.numpy":
                    importing.set()
                    time.sleep(0.2)

        importing = threading.Event()
        sys.meta_path.insert(0, SlowFinder())
        (calling := threading.Thread(target=plus, args=(1,))).start()
        importing.wait()
        warnings.simplefilter("ignore", DeprecationWarning)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(0 if plus(1) == (a @ b + 1).tolist() else 1)
        report(os.waitpid(child, 0)[1])
    """
    assert process(code)[0] == 0
