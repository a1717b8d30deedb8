"""Traces PyTorch functions."""
