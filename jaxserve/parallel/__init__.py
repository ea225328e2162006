"""Tensor parallelism: splits a model over a mesh of devices."""
