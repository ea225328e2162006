"""The HTTP API of Text Generation Inference, and the rules of its generations, which `jaxserve.shard` shares."""
