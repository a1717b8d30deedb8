"""Fused calls in code that torch.compile traces."""
