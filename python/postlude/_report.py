"""What `Fused.explain` returns."""

import dataclasses

from postlude import _core, _drawing


@dataclasses.dataclass(frozen=True)
class Copy:
    """A box of a tensor that a kernel moves, and the instruction that moves it."""

    tensor: str
    intrinsic: str
    box: tuple[int, ...]


class Report:
    """What a call would do. The attributes stay; their contents are diagnostic and may change."""

    def __init__(self, report: _core.Report) -> None:
        self.kernels: int = report.kernels
        self.workspace_bytes: int = report.workspace_bytes
        self.loads: dict[str, tuple[str, ...]] = {name: tuple(kinds) for name, kinds in report.loads.items()}
        self.copies: tuple[Copy, ...] = tuple(Copy(c.tensor, c.intrinsic, tuple(c.box)) for c in report.copies)
        self.key: str = report.key
        self.source: str = report.source
        self.dot: str = report.dot
        self._text: str = report.text

    def __repr__(self) -> str:
        return self._text.rstrip()

    def _repr_html_(self) -> str:
        return _drawing.as_html(self._text, self.dot)

    def _repr_svg_(self) -> str | None:
        return _drawing.as_svg(self.dot)
