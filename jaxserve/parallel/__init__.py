"""Tensor parallelism: one replica on several devices, which may be on several hosts."""
