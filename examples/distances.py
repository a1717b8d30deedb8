"""Two of scikit-learn's distance routines, each as one NumPy epilogue of `x @ y.T`, raced against the originals."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import metrics

import postlude

Array = NDArray[Any]


@postlude.fuse(strict=True)
def gaussian(accum: Array, x_norms: Array, y_norms: Array, gamma: float) -> Any:
    return np.exp(-gamma * np.maximum(x_norms[:, None] - 2 * accum + y_norms, 0))


@postlude.fuse(strict=True)
def nearest(accum: Array, centre_norms: Array) -> Any:
    return (centre_norms - 2 * accum).argmin(axis=1)


def squared_norms(x: Array) -> Any:
    return np.einsum("ij,ij->i", x, x)


def rbf_kernel(x: Array, y: Array) -> Any:
    return gaussian(x, y.T, squared_norms(x), squared_norms(y), 1 / x.shape[1])


def assign_to_centres(x: Array, centres: Array) -> Any:
    """The assignment step of k-means. No matrix of distances is ever stored."""
    return nearest(x, centres.T, squared_norms(centres))


def check_kernel(x: Array, y: Array) -> None:
    tolerance = 100 * np.finfo(x.dtype).eps
    np.testing.assert_allclose(rbf_kernel(x, y), metrics.pairwise.rbf_kernel(x, y), rtol=tolerance, strict=True)


def check_assignment(x: Array, centres: Array) -> None:
    """Rounding may pick another of two centres that are all but equally near, so distances are compared."""
    labels = assign_to_centres(x, centres), metrics.pairwise_distances_argmin(x, centres)
    ours, theirs = (squared_norms(x - centres[chosen]) for chosen in labels)
    np.testing.assert_allclose(ours, theirs, rtol=100 * np.finfo(x.dtype).eps)


def seconds(function: Callable[..., Any], *arguments: Array) -> float:
    time.sleep(0.2)  # until the other library's idle threads stop spinning
    function(*arguments)
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def main() -> None:
    generator = np.random.default_rng(0)
    for ours, theirs, check, (m, n, k) in (
        (rbf_kernel, metrics.pairwise.rbf_kernel, check_kernel, (4000, 4000, 64)),
        (assign_to_centres, metrics.pairwise_distances_argmin, check_assignment, (100_000, 256, 64)),
    ):
        for dtype in (np.float64, np.float32):
            x, y = (generator.standard_normal((count, k)).astype(dtype) for count in (m, n))
            check(x, y)
            rounds = [(seconds(theirs, x, y), seconds(ours, x, y)) for _ in range(5)]
            baseline = statistics.median(slow for slow, _ in rounds)
            speedup = statistics.median(slow / fast for slow, fast in rounds)
            case = f"{theirs.__name__}, {m} x {n} x {k}, {x.dtype}"
            print(f"{case}: {baseline * 1e3:.1f} ms, and {speedup:.1f} times as fast fused")


if __name__ == "__main__":
    main()
