"""KServe v2, as Triton speaks it with its TensorRT-LLM back end."""
