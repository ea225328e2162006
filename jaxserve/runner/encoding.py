"""Runs a plan's encodes before its step, and keeps their outputs in pages, where the model reads them."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from jaxserve.config import EncoderInfo, EngineOptions
from jaxserve.models.batch import Cross, Embedded
from jaxserve.request import Media
from jaxserve.runner.batch import Buckets, Fields
from jaxserve.runner.forward import Weights
from jaxserve.runner.programs import Call, Program
from jaxserve.runner.store import ProgramStore
from jaxserve.scheduler.plan import Encode, Plan
from jaxserve.scheduler.state import encoder_budget

_RAGGED_LENGTHS = (32, 128, 256, 512, 1024)
_LEAST_ITEMS, _MOST_ITEMS = 4, 16  # of a variant that takes more than one
_PIECE = 256  # rows of a soft prompt in an upload


class Variant(NamedTuple):
    items: int
    length: int  # of each one's output
    implementation: str  # of attention


class Encoding:
    """A `Rider`. Encoding and writing to the pages are two programs, so the first does not depend on their number."""

    pool: Any  # the encoder's pytree, with leaves [pages, page_size, ...]. The runner needs one before it can run

    def __init__(
        self,
        weights: Weights,
        store: ProgramStore | None,
        options: EngineOptions,
        encoder: EncoderInfo | None,
        *,
        max_rows: int,
        max_tokens: int,
    ) -> None:
        """With no `encoder`, it takes soft prompts alone."""
        self._arrays, self._encoder, self._page_size = weights.arrays, encoder, options.block_size
        self._encode = Program(_encode, store, merge=weights.merge)
        self._write = Program(_write, store, donate=("pool",))
        self._variants = _variants(encoder, max_tokens, options) if encoder else []
        model, rows = weights.outline, min(options.max_prompt_embedding_table_size, _PIECE)
        self._piece = jax.ShapeDtypeStruct((1, self._pages(rows) * self._page_size, model.config.hidden_size), "f4")
        if encoder and encoder.cross:
            shapes = functools.partial(_encode, self._variants[0], merge=weights.merge)
            self._output = jax.eval_shape(shapes, self._arrays, *self._padded(self._variants[0], []))
            self._reader: _Across | _InPrompt = _Across(max_rows, self._pages(encoder.length))
        else:
            self._output = self._piece.update(dtype=model.dtype)
            self._reader = _InPrompt(max_rows, self._page_size)

    def make_pool(self, num_pages: int) -> Any:
        return jax.tree.map(lambda x: jnp.zeros((num_pages, self._page_size, *x.shape[2:]), x.dtype), self._output)

    def prepare(self, plan: Plan) -> None:
        for admission in plan.admitted:
            self._reader.admit(admission.row, admission.media)
        if not plan.encodes:
            return
        fresh = [each for each in plan.encodes if not each.medium.encoded]
        for variant, places in self._batches([each.medium for each in fresh]):
            outputs = self._run(variant, [fresh[place].medium for place in places])
            self._keep(outputs, [fresh[place].pages for place in places])
        if ready := [each for each in plan.encodes if each.medium.encoded]:
            self._upload(ready)

    def inputs(self, fields: Fields) -> dict[str, Any]:
        return self._reader.inputs(self.pool, fields)

    def outputs(self, media: Sequence[Media]) -> Float32[np.ndarray, "tokens hidden"]:
        """What stands for these tiles in a prompt. It uses no pages, so any thread may call it."""
        found: dict[int, np.ndarray] = {}
        for variant, places in self._batches(media):
            outputs = np.asarray(self._run(variant, [media[place] for place in places]))
            found |= dict(zip(places, outputs, strict=False))
        return np.concatenate([found[place][: medium.length] for place, medium in enumerate(media)]).astype(np.float32)

    def encoder_calls(self) -> Iterator[Call]:
        """Those that need no pool."""
        for variant in self._variants:
            yield Call(self._encode, variant, (self._arrays, *self._padded(variant, [])))

    def calls(self) -> Iterator[Call]:
        yield from self.encoder_calls()
        outputs = [self._output_of(variant) for variant in self._variants]
        for each in [*outputs, self._piece] if self._piece.size else outputs:
            yield Call(self._write, *self._write_arguments(each, []))

    def rehearse(self) -> None:
        for variant in self._variants:
            self._keep(self._run(variant, []), [])
            jax.block_until_ready(self.pool)
        if self._piece.size:
            self._keep(np.zeros(self._piece.shape, np.float32), [])

    def _batches(self, media: Sequence[Media]) -> Iterator[tuple[Variant, list[int]]]:
        """Parts them among the variants, by their places. A call is at least half full."""
        by_length: dict[int, list[int]] = {}
        for place, medium in enumerate(media):
            length = min(variant.length for variant in self._variants if variant.length >= medium.length)
            by_length.setdefault(length, []).append(place)
        for length, places in by_length.items():
            while places:
                variant = max(each for each in self._variants if each.length == length and each.items < 2 * len(places))
                yield variant, places[: variant.items]
                places = places[variant.items :]

    def _output_of(self, variant: Variant) -> Any:
        return jax.tree.map(lambda x: x.update(shape=(variant.items, variant.length, *x.shape[2:])), self._output)

    def _run(self, variant: Variant, media: Sequence[Media]) -> Any:
        return self._encode(variant, self._arrays, *self._padded(variant, media))

    def _padded(self, variant: Variant, media: Sequence[Media]) -> tuple[np.ndarray, Int32[np.ndarray, " items"]]:
        encoder = self._encoder
        assert encoder is not None
        shape = (variant.length, *encoder.shape[1:]) if encoder.ragged else encoder.shape
        data, lengths = np.zeros((variant.items, *shape), encoder.dtype), np.zeros(variant.items, np.int32)
        for index, medium in enumerate(media):
            data[index, : medium.shape[0]], lengths[index] = medium.array(), medium.length
        return data, lengths

    def _upload(self, encodes: Sequence[Encode]) -> None:
        """Lays them end to end in whole pages, so that many short ones take few pieces."""
        pages, size = np.concatenate([each.pages for each in encodes]), self._pages(self._piece.shape[1])
        pieces = np.zeros((-(-len(pages) // size), *self._piece.shape), np.float32)
        rows = pieces.reshape(-1, pieces.shape[-1])
        for medium, its in encodes:
            rows[: medium.length], rows = medium.array(), rows[len(its) * self._page_size :]
        for index, piece in enumerate(pieces):
            self._keep(piece, [pages[index * size : (index + 1) * size]])

    def _keep(self, outputs: Any, pages: Sequence[np.ndarray]) -> None:
        variant, arguments = self._write_arguments(outputs, pages)
        self.pool = self._write(variant, *arguments)

    def _write_arguments(self, outputs: Any, pages: Sequence[np.ndarray]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        leaf, nowhere = jax.tree.leaves(outputs)[0], len(jax.tree.leaves(self.pool)[0])
        table = np.full((leaf.shape[0], self._pages(leaf.shape[1])), nowhere, np.int32)
        for index, its in enumerate(pages):
            table[index, : len(its)] = its
        return (*leaf.shape[:2], leaf.dtype.name), (self.pool, outputs, table)

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self._page_size)


class _InPrompt:
    """Finds the slot of each token whose embedding is in the pool."""

    def __init__(self, max_rows: int, page_size: int) -> None:
        self._page_size = page_size
        self._slots: dict[int, Int32[np.ndarray, " until"]] = {}  # by row, then by position
        self._until = np.zeros(max_rows, np.int64)  # where each row's last medium ends
        self._none = functools.cache(lambda tokens: jax.device_put(np.full(tokens, -1, np.int32)))

    def admit(self, row: int, media: Sequence[Encode]) -> None:
        self._until[row] = (media[-1].medium.start or 0) + media[-1].medium.length if media else 0
        slots = self._slots[row] = np.full(self._until[row], -1, np.int32)
        for medium, pages in media:
            places, offsets = np.divmod(np.arange(medium.length), self._page_size)
            slots[medium.start :][: medium.length] = pages[places] * self._page_size + offsets

    def inputs(self, pool: Array, fields: Fields) -> dict[str, Any]:
        counts = np.diff(fields.query_starts)
        starts = fields.kv_lengths - counts
        seqs = ((starts < self._until[fields.rows]) & (counts > 0)).nonzero()[0].tolist()
        slots: Any = np.full(len(fields.tokens), -1, np.int32) if seqs else self._none(len(fields.tokens))
        for seq in seqs:
            its = self._slots[fields.rows.item(seq)][starts[seq] : fields.kv_lengths[seq]]
            slots[fields.query_starts[seq] :][: len(its)] = its
        return {"embedded": Embedded(pool, slots)}


class _Across:
    """Keeps each row's pages for cross-attention."""

    def __init__(self, max_rows: int, width: int) -> None:
        self._table, self._lengths = np.zeros((max_rows, width), np.int32), np.zeros(max_rows, np.int32)

    def admit(self, row: int, media: Sequence[Encode]) -> None:
        self._lengths[row] = 0
        for medium, pages in media:
            self._table[row, : len(pages)], self._lengths[row] = pages, medium.length

    def inputs(self, pool: Any, fields: Fields) -> dict[str, Any]:
        lengths: Any = np.where(np.diff(fields.query_starts) > 0, self._lengths[fields.rows], 0)
        table: Any = self._table[fields.rows]  # the program uploads it
        return {"cross": Cross(pool, table, lengths)}


def _variants(encoder: EncoderInfo, max_tokens: int, options: EngineOptions) -> list[Variant]:
    """For each length: one item, and as many as a step's budget has. Their results differ in the last bits."""
    ragged, variants = Buckets.up_to(-(-encoder.length // 16) * 16, _RAGGED_LENGTHS), []
    for length in ragged.sizes if encoder.ragged else [encoder.length]:
        most = min(encoder_budget(encoder, max_tokens) // length, _MOST_ITEMS)
        counts = [1, most] if most >= _LEAST_ITEMS and not options.deterministic else [1]
        variants += [Variant(items, length, options.attention_backend) for items in counts]
    return variants


def _encode(variant: Variant, arrays: list[Array], data: Array, lengths: Array, *, merge: Any) -> Any:
    return merge(arrays).encode(data, lengths, variant.implementation)


def _write(variant: tuple[Any, ...], pool: Any, outputs: Any, table: Int32[Array, "items pages"]) -> Any:
    @jax.jit  # traced once for all layers
    def write(pages: Array, output: Array, table: Array) -> Array:
        tail = table.shape[1] * pages.shape[1] - output.shape[1]
        output = jnp.pad(output.astype(pages.dtype), [(0, 0), (0, tail), *[(0, 0)] * (output.ndim - 2)])
        return pages.at[table.reshape(-1)].set(output.reshape(-1, *pages.shape[1:]), mode="drop")

    return jax.tree.map(lambda pages, output: write(pages, output, table), pool, outputs)
