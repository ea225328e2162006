"""OpenAI's HTTP API, as vLLM and Aphrodite speak it. `docs/from-vllm.md` is the manual."""
