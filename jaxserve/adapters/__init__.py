"""LoRA adapters on the host: read, checked against their model, and known by their content. Imports no JAX."""

from jaxserve.adapters.adapter import Adapter, Base
from jaxserve.adapters.reading import read_adapter

__all__ = ["Adapter", "Base", "read_adapter"]
