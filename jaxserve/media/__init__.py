"""From images, speech and soft prompts to the `Media` of a request. Nothing here imports JAX."""
