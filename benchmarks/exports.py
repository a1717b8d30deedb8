"""Builds an export with the command on its first line, and calls it on PyTorch tensors as a C program would."""

import ctypes
import hashlib
import importlib.util
import os
import pathlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from typing import Any

import torch

import postlude

# Builds are kept by the digest of their source, so a machine with a GPU can use what another has built.
FOLDER = pathlib.Path(__file__).parents[1] / "build" / "exports"


class MissingToolsError(Exception):
    pass


def cutlass_headers() -> pathlib.Path | None:
    """Where `pip install nvidia-cutlass` puts them."""
    spec = importlib.util.find_spec("cutlass_library")
    return pathlib.Path(spec.origin).parent / "source" / "include" if spec and spec.origin else None


def nvcc() -> str | None:
    return shutil.which("nvcc") or shutil.which(f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin/nvcc")


def build_command(source: pathlib.Path) -> list[str]:
    compiler, *flags = source.read_text().partition("\n")[0].partition(" with: ")[2].split()
    program, headers = nvcc() if compiler == "nvcc" else compiler, cutlass_headers()
    if program is None:
        raise MissingToolsError("needs nvcc")
    if headers is None and "-I$CUTLASS/include" in flags:
        raise MissingToolsError("needs the package nvidia-cutlass")
    return [program, *(flag.replace("$CUTLASS/include", str(headers)) for flag in flags)]


class Export:
    def __init__(self, report: postlude.Report, format: str = "native", architecture: int | None = None) -> None:
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            source = report.export(pathlib.Path(folder, "exported"), format, architecture=architecture)
            self.header = source.with_suffix(".h").read_text()
            # Code for the CPU is built for this very processor.
            machine = os.uname().nodename if source.suffix == ".cpp" else ""
            library = FOLDER / f"{hashlib.sha256(machine.encode() + source.read_bytes()).hexdigest()[:24]}.so"
            if not library.exists():
                _build(source, library)
        self.build_seconds = float(library.with_suffix(".seconds").read_text())
        self._library = ctypes.CDLL(str(library))
        self._library.exported_workspace_bytes.restype = ctypes.c_size_t

    def workspace_bytes(self, m: int) -> int:
        return int(self._library.exported_workspace_bytes(ctypes.c_int64(m)))

    def status(self, m: int, values: Sequence[Any], workspace: torch.Tensor | None) -> int:
        """`values` are the operands, the arguments and the results."""
        on_gpu = any(torch.is_tensor(x) and x.is_cuda for x in values)
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream if on_gpu else 0)
        size = ctypes.c_size_t(0 if workspace is None else workspace.numel())
        return int(self._library.exported_run(*map(_as_c, (m, *values, workspace)), size, stream))

    def __call__(self, a: torch.Tensor, *values: Any) -> None:
        m = a.shape[-2] if a.ndim > 1 else 1
        if status := self.status(m, (a, *values), aligned_bytes(self.workspace_bytes(m), a.device)):
            raise RuntimeError(re.findall(rf"(POSTLUDE_\w+) = {status}", self.header)[0])


def aligned_bytes(count: int, device: torch.device) -> torch.Tensor:
    memory = torch.empty(count + 256, dtype=torch.uint8, device=device)
    return memory[-memory.data_ptr() % 256 :][:count]


def children_seconds() -> float:
    """Processor time, which a busy machine stretches less than it does the clock's."""
    return os.times().children_user + os.times().children_system


def _build(source: pathlib.Path, library: pathlib.Path) -> None:
    command = [word for word in build_command(source) if word != "-c"]
    command += [
        "-shared",
        "-fPIC" if source.suffix == ".cpp" else "-Xcompiler=-fPIC",
        "-s" if source.suffix == ".cpp" else "-Xlinker=-s",
    ]
    start = children_seconds()
    subprocess.run([*command, source, "-o", source.with_suffix(".so")], check=True)
    library.with_suffix(".seconds").write_text(f"{children_seconds() - start:.1f}")
    source.with_suffix(".so").rename(library)


def _as_c(value: Any) -> Any:
    if isinstance(value, float):
        return ctypes.c_double(value)
    if isinstance(value, int):
        return ctypes.c_int64(value)
    return ctypes.c_void_p(None if value is None else value.data_ptr())
