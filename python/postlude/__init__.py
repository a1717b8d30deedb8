"""Postlude compiles the code that follows a matrix product into the product's own kernel."""

from postlude import loops, ops
from postlude._arguments import missing
from postlude._errors import ArgumentError, Error, TargetError, UnsupportedError
from postlude._evt import trace
from postlude._fused import Fused, fuse, stats
from postlude._operands import grouped, per_group
from postlude._report import Report

__all__ = [
    "ArgumentError",
    "Error",
    "Fused",
    "Report",
    "TargetError",
    "UnsupportedError",
    "fuse",
    "grouped",
    "loops",
    "missing",
    "ops",
    "per_group",
    "stats",
    "trace",
]
