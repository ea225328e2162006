"""Encoder-decoder models: Whisper and T5."""
