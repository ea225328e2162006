"""`jaxserve simulate`: the real scheduler on a clock that a fitted profile advances. Nothing here imports JAX."""
