"""Fused calls on DTensors."""
