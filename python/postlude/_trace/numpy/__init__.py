"""Traces NumPy and CuPy functions."""
