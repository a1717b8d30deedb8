"""A missing, old or failing driver or NVRTC, and the driver's contexts, with stand-ins for both."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

from processes import Processes

STAND_INS = pathlib.Path(__file__).parents[3] / "stand_ins"
HEALTHY = {"DRIVER_VERSION": "13000", "DRIVER_ARCHITECTURE": "80", "DRIVER_FAILS": "", "HIDDEN_LIBRARY": "no such"}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """The environment of a process whose driver is the stand-in."""
    folder = tmp_path_factory.mktemp("stand_ins")
    for source, library in (("driver.cpp", "libcuda.so.1"), ("hide_library.cpp", "hide.so")):
        subprocess.run(["c++", "-shared", "-fPIC", STAND_INS / source, "-o", folder / library, "-ldl"], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "LD_PRELOAD": str(folder / "hide.so"), **HEALTHY}


@pytest.fixture
def command(stand_ins):
    def run(*flags, **settings):
        words = [sys.executable, "-m", "postlude", "run", "relu(accum)", "--shape", "64x64x64", *flags]
        return subprocess.run(words, env=os.environ | stand_ins | settings, capture_output=True, text=True)

    return run


def failing(function, status):
    return {"DRIVER_FAILS": function, "DRIVER_STATUS": str(status)}


NO_GPU = [
    ({"DRIVER_VERSION": "11080"}, "supports CUDA 11.8, and Postlude needs 12.3"),
    ({"DRIVER_VERSION": "12020"}, "supports CUDA 12.2, and Postlude needs 12.3"),
    ({"DRIVER_ARCHITECTURE": "75"}, "sm_75, and Postlude needs Ampere"),
    (failing("cuInit", 100), "cuInit failed: no device"),
    (failing("cuDevicePrimaryCtxRetain", 2), "out of memory"),
]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *NO_GPU,
        ({"HIDDEN_LIBRARY": "libcuda"}, "there is no NVIDIA driver"),
        ({"HIDDEN_LIBRARY": "libnvrtc"}, "pip install 'postlude[cuda]'"),
        (
            {"HIDDEN_LIBRARY": "libnvrtc.so.12", "DRIVER_VERSION": "12040"},
            "pip install --upgrade nvidia-cuda-nvrtc-cu12",
        ),
        ({"DRIVER_ARCHITECTURE": "990"}, "cannot compile for sm_990"),
        (failing("cuMemAllocAsync", 2), "cuMemAllocAsync failed: out of memory"),
        (failing("cuLibraryLoadData", 2), "cuLibraryLoadData failed: out of memory"),
        (failing("cuLaunchKernelEx", 2), "cuLaunchKernelEx failed: out of memory"),
        (failing("cuEventSynchronize", 9999), "cuEventSynchronize failed: unknown error (9999)"),
    ],
)
def test_the_error_names_the_cause(command, settings, message):
    finished = command("--target", "sm80", **settings)
    assert message in finished.stderr
    assert finished.returncode == 4


@pytest.mark.parametrize(("settings", "message"), NO_GPU)
def test_the_command_says_why_it_takes_the_cpu(command, settings, message):
    finished = command(**settings)
    assert "using the CPU" in finished.stderr
    assert message in finished.stderr
    assert finished.returncode == 0


def test_nvrtc_leaves_the_stack_limit_alone(tmp_path):
    code = """
        import resource, threading
        from postlude import _core, _specialisation

        _specialisation.find_nvrtc()
        resource.setrlimit(resource.RLIMIT_STACK, (4 << 20, resource.getrlimit(resource.RLIMIT_STACK)[1]))
        source = postlude.fuse("accum", target="sm80")._request(a, b).launches()[-1].source
        compiling, limits = threading.Thread(target=_core.ptxas_log, args=(source, 80)), set()
        compiling.start()
        while compiling.is_alive():
            limits.add(resource.getrlimit(resource.RLIMIT_STACK)[0])
        report(*limits)
    """
    assert Processes(tmp_path)(code)[:-1] == [4 << 20]


@pytest.fixture(scope="module")
def nvrtc(tmp_path_factory):
    """Puts a stand-in of some version in a folder."""
    built = tmp_path_factory.mktemp("nvrtc")

    def install(folder, version):
        major, minor = version.split(".")
        name, library = f"libnvrtc.so.{major}", built / version
        if not library.exists():
            flags = f"-DMAJOR={major}", f"-DMINOR={minor}", f"-Wl,-soname,{name}"
            subprocess.run(["c++", "-shared", "-fPIC", *flags, STAND_INS / "nvrtc.cpp", "-o", library], check=True)
        folder.mkdir(parents=True)
        shutil.copy(library, folder / name)

    return install


@pytest.mark.parametrize(
    ("driver", "architecture", "pip", "loader", "home", "expected"),
    [
        ("13000", 90, "12.8", "12.9", "12.4", "compiled by 12.9"),
        ("13000", 90, "13.1", "12.9", None, "compiled by 13.1"),
        ("13000", 90, "13.1", "13.0", "12.8", "compiled by 12.8"),
        ("13000", 90, "12.4", None, "13.0", "compiled by 13.0"),
        ("12040", 90, "13.1", "12.9", "13.0", "compiled by 12.9"),
        ("13000", 121, "12.9", None, "12.8", "compiled by 12.9"),
        ("12040", 90, "12.4", None, "13.0", r"13.0 in .*/home/.* is too new for the driver.*12.4 in .*/pip/.* too old"),
        ("13000", 121, "12.8", None, None, "12.8 in .* cannot compile for sm_121"),
    ],
)
def test_which_nvrtc_is_taken(stand_ins, nvrtc, tmp_path, driver, architecture, pip, loader, home, expected):
    for folder, version in (("pip", pip), ("loader", loader), ("home/lib64", home)):
        if version:
            nvrtc(tmp_path / folder, version)
    code = f"""
        postlude._core.set_nvrtc_folders([{str(tmp_path / "pip")!r}])
        try:
            report(postlude._core.ptxas_log("", {architecture}))
        except postlude.TargetError as error:
            report(str(error))
    """
    settings = {"DRIVER_VERSION": driver, "CUDA_HOME": str(tmp_path / "home"), "ONLY_NVRTC_IN": str(tmp_path)}
    settings["LD_LIBRARY_PATH"] = f"{stand_ins['LD_LIBRARY_PATH']}:{tmp_path / 'loader'}"
    assert re.search(expected, Processes(tmp_path / "cache")(code, **stand_ins | settings)[0])


# NumPy arrays that claim to be on the stand-in's GPU.
ON_THE_STAND_IN = """
        import ctypes
        from postlude._arrays import FRAMEWORK_BY_TYPE, numpy

        class Framework(numpy.NumPy):
            current_stream = 0
            gpu = lambda self, array: 0
            stream = lambda self, gpu: self.current_stream

        framework = FRAMEWORK_BY_TYPE[np.ndarray] = Framework()
        driver = ctypes.CDLL("libcuda.so.1")
        a, b = np.empty((8192, 64), np.float16), np.empty((64, 2048), np.float16)
"""


def test_a_launch_goes_to_its_streams_context_and_fits_it(stand_ins):
    primary, green, other_gpus = 10, 11, 12
    code = f"""
        fused, launches = postlude.fuse("accum - amax(accum, 1, True)"), []
        for context, framework.current_stream in [
            (0, 0), ({green}, 0), ({green}, 2), ({green}, {primary}), ({other_gpus}, 0), ({primary}, {green})
        ]:
            if context:
                driver.cuCtxPushCurrent_v2(ctypes.c_long(context))
            fused(a, b)
            launches.append([ctypes.c_long.in_dll(driver, "last_launch_" + x).value for x in ("context", "blocks")])
        report(*launches)
    """
    process = Processes(os.environ["POSTLUDE_CACHE_DIR"])
    *launches, _ = process(ON_THE_STAND_IN + code, **stand_ins | {"DRIVER_ARCHITECTURE": "90"})
    assert [context for context, _ in launches] == [primary, green, green, primary, primary, green]
    assert all(blocks <= 16 if context == green else 64 < blocks <= 108 for context, blocks in launches)


def test_tuning_asks_the_framework_for_its_memory(stand_ins, nvrtc, tmp_path):
    nvrtc(tmp_path / "lib64", "13.0")
    code = """
        import tracemalloc

        c = np.empty((8192, 2048), np.float16)
        tracemalloc.start()
        postlude.fuse("accum + c", tune=True)(a, b, c, out=c)
        now, peak = tracemalloc.get_traced_memory()
        report(now < c.nbytes <= peak)
    """
    settings = stand_ins | failing("cuMemAllocAsync", 2) | {"CUDA_HOME": str(tmp_path)}
    assert Processes(tmp_path / "cache")(ON_THE_STAND_IN + code, **settings)[0]
