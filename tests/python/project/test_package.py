"""The Python package, in a new environment outside the checkout. The sdist and the git URL compile for minutes."""

import importlib.metadata
import os
import pathlib
import re
import subprocess
import sys
import tarfile
import venv

import pytest
from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

pytestmark = pytest.mark.timeout(1800)

ROOT = pathlib.Path(__file__).parents[3]
README_EXAMPLE = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)[1]
PYTORCH_CHECK = """
plain = mlp.__wrapped__(x, gate, up, down)
assert (y - plain).norm() < 1e-5 * plain.norm()
assert "postlude" in torch.compiler.list_backends()
"""
# For those who have no PyTorch.
NUMPY_EXAMPLE = """
import numpy as np
import postlude

@postlude.fuse
def swiglu(accum):
    gate, up = np.split(accum, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up

x, weight = np.split(np.random.default_rng(0).normal(size=(2560, 256)), [512])
np.testing.assert_allclose(swiglu(x, weight.T), swiglu.__wrapped__(x @ weight.T), atol=1e-9)
"""


def run(*words, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(words, cwd=cwd, env={**inherited, **variables}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def lend(name, folder):
    """Links one of our own packages and what it requires into `folder`, which saves fetching gigabytes again."""
    package = importlib.metadata.distribution(name)
    for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
        if not (folder / entry).exists():
            (folder / entry).symlink_to(package.locate_file(entry))
    for needed in map(Requirement, package.requires or ()):
        if needed.marker is None or needed.marker.evaluate({"extra": ""}):
            lend(needed.name, folder)


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-c", f"import scikit_build_core.build as b; b.build_sdist({str(folder)!r})", cwd=ROOT)
    return next(folder.iterdir())


def manylinux_wheel():
    """The newest in dist that this Python can install."""
    wheels = [path for path in ROOT.glob("dist/*.whl") if parse_wheel_filename(path.name)[3] & set(sys_tags())]
    if not wheels:
        pytest.skip("needs `make wheel`, and before Python 3.12 its WHEEL_PYTHON")
    return max(wheels, key=os.path.getmtime)


@pytest.fixture(scope="module", params=["wheel", "manylinux", "sdist", "git"])
def environment(request, tmp_path_factory):
    if request.param == "wheel":
        source = next(ROOT.glob("build/wheel/*.whl"), None) or pytest.skip("needs `make build`")
    elif not request.config.getoption("--all-installs"):
        pytest.skip("needs --all-installs")
    elif request.param == "manylinux":
        source = manylinux_wheel()
    else:
        source = request.getfixturevalue("sdist") if request.param == "sdist" else f"git+{ROOT.as_uri()}"
    venv.create(folder := tmp_path_factory.mktemp(request.param))
    run(sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install", source, cwd=folder)
    return folder


@pytest.mark.parametrize(
    ("framework", "absent", "example"),
    [("numpy", "torch", NUMPY_EXAMPLE), ("torch", "numpy", README_EXAMPLE + PYTORCH_CHECK)],
    ids=["numpy", "torch"],
)
def test_the_example_runs_with_one_framework_alone(environment, framework, absent, example, tmp_path):
    (lent := tmp_path / "lent").mkdir()
    lend(framework, lent)
    (tmp_path / "example.py").write_text(
        f"{example}\nimport importlib.util\nassert not importlib.util.find_spec({absent!r})\n"
        "print(postlude.__file__, postlude.stats()['compiles'])"
    )
    variables = {"PYTHONPATH": str(lent), "POSTLUDE_CACHE_DIR": str(tmp_path / "cache")}
    file, compiles = run(environment / "bin" / "python", "example.py", cwd=tmp_path, **variables).rsplit(maxsplit=1)
    assert pathlib.Path(file).is_relative_to(environment) and int(compiles) > 0


def test_the_command_needs_no_framework(environment):
    command = environment / "bin" / "postlude"
    (installed,) = importlib.metadata.distributions(path=list(map(str, environment.glob("lib/*/site-packages"))))
    assert installed.version in run(command, "--version", cwd=environment).split()
    assert "error" in run(command, "run", "silu(accum) + 1", "--shape", "100x200x30", cwd=environment)


def test_the_types_are_shipped(environment, tmp_path):
    expressions = "postlude.fuse('accum').explain(1, 2).kernels", "postlude._core.stats()"
    (tmp_path / "user.py").write_text("import postlude._core\n" + "".join(f"reveal_type({x})\n" for x in expressions))
    words = "-m", "mypy", "--strict", "--python-executable", environment / "bin" / "python", "user.py"
    revealed = re.findall(r'type is "(.*)"', run(sys.executable, *words, cwd=tmp_path).replace("builtins.", ""))
    assert revealed == ["int", "dict[str, int]"]


def test_the_sdist_holds_what_a_build_reads_and_nothing_built(sdist):
    with tarfile.open(sdist) as archive:
        held = {pathlib.Path(name.partition("/")[2]) for name in archive.getnames()}
    needed = [path for folder in ("cmake", "include", "python", "src") for path in (ROOT / folder).rglob("*.*")]
    needed += [ROOT / name for name in ("CMakeLists.txt", "LICENSE", "README.md", "pyproject.toml")]
    assert {path.relative_to(ROOT) for path in needed if path.suffix not in (".pyc", ".so")} <= held
    assert not [path for path in held if path.parts[0] in ("build", ".venv") or path.suffix in (".pyc", ".so")]
