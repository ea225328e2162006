"""A shard for the router of Text Generation Inference, which forms the batches and assigns the pages."""
