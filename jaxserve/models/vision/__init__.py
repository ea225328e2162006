"""SmolVLM and LLaVA: the one Llama, with a vision tower whose outputs stand in for some tokens."""
