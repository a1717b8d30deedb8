"""The options of `jit` and `fuse`."""

import dataclasses
from typing import Any

from postlude import _core
from postlude._errors import ArgumentError


@dataclasses.dataclass(frozen=True)
class Options:
    target: str
    strict: bool
    tune: bool
    precise: bool
    tf32: bool

    def __post_init__(self) -> None:
        if not isinstance(self.target, str) or self.target not in _core.Target.__members__:
            raise ArgumentError(f"target must be one of {', '.join(_core.Target.__members__)}, not {self.target!r}")
        for name in ("strict", "tune", "precise", "tf32"):
            if not isinstance(getattr(self, name), bool):
                raise ArgumentError(f"{name} must be True or False, not {getattr(self, name)!r}")

    def changed(self, **changes: Any) -> "Options":
        known = [field.name for field in dataclasses.fields(self)]
        if unknown := [name for name in changes if name not in known]:  # Dynamo fails on keys less a list
            raise ArgumentError(f"there is no option {', '.join(sorted(unknown))}; there are {', '.join(known)}")
        return dataclasses.replace(self, **changes)

    def for_core(self) -> _core.Options:
        return _core.Options(_core.Target[self.target], self.strict, self.tune, self.precise, self.tf32)
