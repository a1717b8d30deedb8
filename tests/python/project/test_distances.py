"""The NumPy example, against scikit-learn."""

import pathlib
import runpy

import numpy as np
import pytest

EXAMPLE = pathlib.Path(__file__).parents[3] / "examples" / "distances.py"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_distances_agree_with_scikit_learn_and_none_is_stored(dtype):
    example = runpy.run_path(str(EXAMPLE))
    generator = np.random.default_rng(0)
    x, y = (generator.standard_normal((count, 33)).astype(dtype) for count in (1001, 250))
    example["check_kernel"](x, y)
    example["check_assignment"](x, y)
    assert example["nearest"].explain(x, y.T, y[:, 0].copy()).workspace_bytes == 0
