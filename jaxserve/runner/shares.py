"""Decides how many pages the encoder's outputs have beside the cache's."""

import math
from dataclasses import dataclass

from jaxserve.config import EncoderInfo, EngineOptions
from jaxserve.errors import InvalidInputError

_DEFAULT_CROSS_FRACTION = 0.5


@dataclass(frozen=True, kw_only=True)
class Shares:
    """Cross-attention takes a fraction of the cache's pages. Images and soft prompts have a few pages of their own."""

    options: EngineOptions
    encoder: EncoderInfo | None
    max_num_images: int
    max_model_len: int
    max_num_seqs: int
    max_tokens: int  # in a step

    @property
    def cross_fraction(self) -> float:
        if not (self.encoder and self.encoder.cross):
            return 0
        return self.options.cross_kv_cache_fraction or _DEFAULT_CROSS_FRACTION

    @property
    def embedded_pages(self) -> int:
        """For the largest request twice over, and a step's tokens: only prompts that are being computed hold any."""
        largest = self._pages(self.options.max_prompt_embedding_table_size)
        if self.encoder and self.max_num_images:
            tiles = self.max_num_images * self.encoder.settings["max_items_per_image"]
            largest += min(tiles, -(-self.max_model_len // self.encoder.length)) * self._pages(self.encoder.length)
        return largest and 2 * largest + self._pages(self.max_tokens)

    @property
    def most_useful_pages(self) -> int:
        """With every row at its longest."""
        own = self.max_num_seqs * self._pages(self.max_model_len)
        if not (fraction := self.cross_fraction):
            return own
        return math.ceil(max(own / (1 - fraction), self.max_num_seqs * self._input_pages / fraction))

    def split(self, total: int) -> tuple[int, int]:
        """The decoder's pages and the encoder's, from the cache's total."""
        if not (self.encoder and (fraction := self.cross_fraction)):
            return total, self.embedded_pages
        cross, least = min(round(fraction * total), total - 1), 1 if self.encoder.ragged else self._input_pages
        if cross < least:
            size = self.options.block_size
            raise InvalidInputError(
                f"a cross_kv_cache_fraction of {fraction:g} gives the encoder {cross * size} of the cache's "
                f"{total * size} tokens, but one input needs {least * size}: raise it, or the cache's size"
            )
        # These pages cache no prefix, so no more can be in use.
        return total - cross, min(cross, self.max_num_seqs * self._input_pages)

    @property
    def _input_pages(self) -> int:
        return self._pages(self.encoder.length) if self.encoder else 0

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.options.block_size)
