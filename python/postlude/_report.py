"""What `Fused.explain` returns."""

import dataclasses
import os
import pathlib
from typing import Any

from postlude import _core, _drawing
from postlude._errors import ArgumentError
from postlude._exporter import Exporter


@dataclasses.dataclass(frozen=True)
class Copy:
    """A box of a tensor that a kernel moves, and the instruction that moves it."""

    tensor: str
    intrinsic: str
    box: tuple[int, ...]


class Report:
    """What a call would do. The attributes stay; their contents are diagnostic and may change."""

    def __init__(self, report: _core.Report, last_lines: str, exporter: Exporter) -> None:
        self.kernels: int = report.kernels
        self.workspace_bytes: int = report.workspace_bytes
        self.loads: dict[str, tuple[str, ...]] = {name: tuple(kinds) for name, kinds in report.loads.items()}
        self.copies: tuple[Copy, ...] = tuple(Copy(c.tensor, c.intrinsic, tuple(c.box)) for c in report.copies)
        self.key: str = report.key
        self.source: str = report.source
        self.dot: str = report.dot
        self._text: str = report.text + last_lines
        self._exporter: Exporter | None = exporter

    def export(
        self, path: str | os.PathLike[str], format: str = "native", *, architecture: int | None = None
    ) -> pathlib.Path:
        """Writes stand-alone source for the call, at any M, and beside it a C header. Returns the source's path.

        Args:
            path: Ends in ".cu" for a GPU and ".cpp" for the CPU, or is given that. Its stem names the C functions.
                Only files from an earlier export are replaced.
            format: "native" for Postlude's own kernels, or "cutlass" for a CUTLASS epilogue visitor tree.
            architecture: For CUTLASS: 80, 90 or 100. By default it is the target's.
        """
        if self._exporter is None:
            raise ArgumentError("a copied or unpickled report cannot be exported; call explain again")
        return self._exporter.export(path, format, architecture)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_exporter": None}

    def __repr__(self) -> str:
        return self._text.rstrip()

    def _repr_html_(self) -> str:
        return _drawing.as_html(self._text, self.dot)

    def _repr_svg_(self) -> str | None:
        return _drawing.as_svg(self.dot)
