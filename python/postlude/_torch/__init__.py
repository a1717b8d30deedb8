"""Postlude among the rest of PyTorch: autograd, torch.compile and DTensor."""
