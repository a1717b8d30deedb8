"""Gradients of a fused call."""
