import collections
import logging
import os

import pytest
import torch

from helpers import Target
from postlude import _specialiser

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
PRESENT = {"cpu": True, "reference": True, "sm80": torch.cuda.is_available(), "sm90": HOPPER}


def pytest_addoption(parser):
    parser.addoption("--graphs", default="0:40", metavar="FIRST:END", help="the seeds of the random graphs")
    parser.addoption("--sizes", type=int, default=3, help="how many numbers of rows each random layer is called with")
    parser.addoption("--samples", type=int, default=4, help="how many of PyTorch's samples to try for each operation")
    parser.addoption("--calls", type=int, default=2000, help="how many calls the test of a server's memory makes")
    parser.addoption("--opinfo-target", default="reference", help="the host target that runs those samples")
    parser.addoption("--cutlass", action="store_true", help="build every CUTLASS export, which takes minutes each")
    parser.addoption("--whole-models", action="store_true", help="compile every layer of the pretrained models")
    parser.addoption("--all-installs", action="store_true", help="also install the manylinux wheel, sdist and git URL")
    parser.addoption("--cmake-build", default="build/cmake", metavar="FOLDER", help="where CMake built the command")


def pytest_configure(config):
    # Workers share the cores, and one cache, which is the project's own.
    os.environ.setdefault("POSTLUDE_CACHE_DIR", str(config.rootpath / "build" / "test-cache"))
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    # Inductor would otherwise build and load a trial library for each of the processor's vector extensions.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
    torch.set_num_threads(2)


def pytest_terminal_summary(terminalreporter):
    """Says what the random layers that passed have covered."""
    passed = [dict(report.user_properties) for report in terminalreporter.stats.get("passed", [])]
    if counts := collections.Counter(name for properties in passed for name in properties.get("features", [])):
        terminalreporter.line("random layers: " + ", ".join(f"{name} {count}" for name, count in counts.most_common()))


def target_fixture(*names):
    marks = {name: pytest.mark.skipif(not PRESENT[name], reason="needs that GPU") for name in names}

    @pytest.fixture(params=[pytest.param(name, marks=marks[name]) for name in names])
    def fixture(request):
        return Target(request.param)

    return fixture


target = target_fixture("cpu", "sm90", "sm80")
any_target = target_fixture("reference", "cpu", "sm90", "sm80")
gpu = target_fixture("sm90", "sm80")
hopper = target_fixture("sm90")


@pytest.fixture(scope="session")
def cmake_build(pytestconfig):
    folder = pytestconfig.rootpath / pytestconfig.getoption("--cmake-build")
    if not (folder / "postlude").is_file():
        pytest.skip("needs `make build`")
    return folder


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def traces(monkeypatch):
    """Gets an item for each trace. A function cannot count its own, as that is a change of state."""
    found, trace = [], _specialiser.guarded_trace
    monkeypatch.setattr(_specialiser, "guarded_trace", lambda *args: found.append(None) or trace(*args))
    return found


@pytest.fixture
def fresh_dynamo():
    """Dynamo remembers which sizes have varied, and how often it has compiled each function."""
    torch.compiler.reset()


@pytest.fixture
def log(caplog):
    """Gives the lines of the torch.compile back end's log that start with a word."""
    caplog.set_level(logging.INFO, "postlude")
    return lambda word: [line for line in caplog.messages if line.lstrip().startswith(word)]
