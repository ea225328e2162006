"""Refuses the options that would do nothing, or could not work, with the model at hand."""

from jaxserve.config import EncoderInfo, EngineOptions
from jaxserve.errors import InvalidInputError

_DEFAULT_IMAGES = 8
_NOT_ACROSS = ("speculative_config", "lora_modules", "enable_lora", "max_prompt_embedding_table_size")


def check_sinks(options: EngineOptions) -> None:
    if options.sink_token_length and options.max_attention_window_size is None:
        raise InvalidInputError("sink_token_length needs max_attention_window_size")


def check_encoder(options: EngineOptions, encoder: EncoderInfo | None) -> None:
    if encoder and encoder.cross:
        for name in (*_NOT_ACROSS, "max_attention_window_size"):
            if getattr(options, name):
                raise InvalidInputError(f"{name} cannot be used with an encoder-decoder model, as {options.model} is")
        if options.cross_kv_cache_fraction == 1:
            raise InvalidInputError("cross_kv_cache_fraction must be below 1, or the decoder would have no cache")
    elif options.cross_kv_cache_fraction is not None:
        raise InvalidInputError(f"cross_kv_cache_fraction needs an encoder-decoder model, which {options.model} is not")
    if options.max_num_images and not max_num_images(options, encoder):
        raise InvalidInputError(f"max_num_images needs a model that takes images, which {options.model} does not")


def max_num_images(options: EngineOptions, encoder: EncoderInfo | None) -> int:
    if encoder is None or encoder.cross:
        return 0
    return _DEFAULT_IMAGES if options.max_num_images is None else options.max_num_images
