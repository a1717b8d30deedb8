"""A PyTorch that is too old is refused by name, wherever Postlude first meets it."""

import subprocess
import sys

SCRIPT = """
import numpy, pytest, torch, postlude

torch.__version__ = "2.8.0+cu128"
fused, x = postlude.fuse("accum", target="reference"), torch.ones(2, 2)
for use in (
    lambda: fused(x, x),
    lambda: fused.explain(x, x),
    lambda: postlude.ops.relu(x),
    lambda: __import__("postlude._torch.inductor"),  # as torch.compile does to find the back end
):
    with pytest.raises(postlude.TargetError, match="needs PyTorch 2.9 or later, and this is 2.8.0"):
        use()
assert fused(x.numpy(), x.numpy()).sum() == 8
"""


def test_every_way_in_refuses_it():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
