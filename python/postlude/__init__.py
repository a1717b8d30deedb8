"""Postlude compiles the code around a matrix product into the product's own kernel."""

from postlude import formats, loops, ops
from postlude._arguments import missing
from postlude._errors import ArgumentError, Error, TargetError, UnsupportedError
from postlude._evt import trace
from postlude._fused import Fused, fuse, jit, stats
from postlude._operands import grouped, per_group
from postlude._report import Report

__all__ = [
    "ArgumentError",
    "Error",
    "Fused",
    "Report",
    "TargetError",
    "UnsupportedError",
    "formats",
    "fuse",
    "grouped",
    "jit",
    "loops",
    "missing",
    "ops",
    "per_group",
    "stats",
    "trace",
]
