"""Split prefill and decode: a context server computes prompts, and a generation server pulls their pages."""
