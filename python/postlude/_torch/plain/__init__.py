"""A fused call as PyTorch's own operations, for other tracers to see."""
