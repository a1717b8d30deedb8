"""`cmake --install`, and projects that use what it installs."""

import pathlib
import shutil
import subprocess

import pytest

from exports import nvcc

EXAMPLES = pathlib.Path(__file__).parents[3] / "examples"


def run(*words, succeeds=True, **options):
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert (done.returncode == 0) == succeeds, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def prefix(cmake_build, tmp_path_factory):
    """Moved once it is installed, as a package is."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", cmake_build, "--prefix", folder / "staged")
    return (folder / "staged").rename(folder / "a prefix")


def configure(project, prefix, *flags, **options):
    return run("cmake", "-S", project, "-B", project / "build", f"-DCMAKE_PREFIX_PATH={prefix}", *flags, **options)


def test_a_separate_project_builds_and_runs_the_examples(prefix, tmp_path):
    assert {path.name for path in prefix.iterdir()} - {"lib", "lib64"} == {"bin", "include"}
    project = shutil.copytree(EXAMPLES, tmp_path / "a project")
    configure(project, prefix)
    run("cmake", "--build", project / "build")
    assert "relative error" in run(project / "build" / "bias_gelu")
    assert run(project / "build" / "ahead_of_time", env={}) == "12 24 4\n16 28 0\n"

    rebuild = ["cmake", "--build", project / "build", "--target", "ahead_of_time"]
    (project / "scaled_relu.epilogue").write_text("alpha * accum + bais(1)")
    assert "scaled_relu.epilogue:1: there is no function bais" in run(*rebuild, succeeds=False)
    (project / "scaled_relu.epilogue").write_text("alpha * accum - bias")
    run(*rebuild)
    assert run(project / "build" / "ahead_of_time") == "-8 -16 -16\n-4 -12 -24\n"


def write_project(folder, languages, call):
    (folder / "relu.epilogue").write_text("relu(accum)")
    (folder / "main.cpp").write_text(
        '#include "relu.h"\nint main() { return relu_run(-1, 0, 0, 0, 0, 0, 0) != POSTLUDE_BAD_SIZE; }'
    )
    (folder / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.22)\nproject(app {languages})\nfind_package(postlude REQUIRED)\n"
        f"add_executable(app main.cpp)\npostlude_add_epilogue(app relu.epilogue {call})"
    )


@pytest.mark.skipif(not nvcc(), reason="needs nvcc")
def test_an_epilogue_for_a_gpu_builds_without_one(prefix, tmp_path):
    write_project(tmp_path, "CXX CUDA", "SHAPE 64x64x64 TARGET sm90 ARGUMENTS --dtype bf16")
    configure(tmp_path, prefix, f"-DCMAKE_CUDA_COMPILER={nvcc()}")
    assert "sm_90a" in run("cmake", "--build", tmp_path / "build", "--verbose")
    run(tmp_path / "build" / "app")


def test_the_cmake_function_refuses_a_bad_call(prefix, tmp_path):
    for call, message in [
        ("", "takes a target, a file, SHAPE"),
        ("SHAPE 1x1x1 TARGET sm90", "enable_language(CUDA)"),
        ("SHAPE 1x1x1 NAME a-b", "cannot name C functions"),
    ]:
        write_project(tmp_path, "CXX", call)
        assert message in " ".join(configure(tmp_path, prefix, succeeds=False).split())
