"""Traced graphs as Python objects, from which further graphs are derived: gradients, chunks and shards."""
