"""From hidden states to tokens, in small programs of which a step runs only those that its rows need."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int, Int32, UInt32

from jaxserve.models import sampling
from jaxserve.params import MAX_LOGPROBS
from jaxserve.request import Scored
from jaxserve.runner import settings
from jaxserve.runner.batch import sample_buckets
from jaxserve.runner.forward import Samples, Weights
from jaxserve.runner.marks import ENDS_REQUEST, IN_PROMPT, NEVER_FIRST, ONE_OUTPUT, Tables
from jaxserve.runner.programs import Call, Program
from jaxserve.runner.settings import DRAWN, METHODS, SHORTLISTED, Settings
from jaxserve.runner.store import ProgramStore
from jaxserve.scheduler.plan import Admission

type Logits = Float32[Array, "rows vocab"]


class Needs(NamedTuple):
    """Which programs a step runs."""

    adjust: bool
    method: int
    score: bool


class Scores(NamedTuple):
    """Of the chosen token, then of the likeliest ones."""

    tokens: Int32[Array, "rows 1+top"]
    logprobs: Float32[Array, "rows 1+top"]
    rank: Int32[Array, " rows"]  # of the chosen token


class Guesses(NamedTuple):
    """For each sample: the draft that follows it, or -1, and the logits that this was drawn from."""

    tokens: Int32[Array, " samples"]
    logits: Float32[Array, "samples vocab"]  # before the temperature


class Sampler:
    """Keeps each row's last token, settings and token counts on the device."""

    def __init__(
        self,
        weights: Weights,
        store: ProgramStore | None,
        *,
        max_rows: int,
        vocab_size: int,
        known_ids: Int[np.ndarray, " known"] | None,
        eos_token_ids: tuple[int, ...],
    ) -> None:
        self.last = jax.device_put(np.zeros(max_rows, np.int32))
        self._arrays, self._vocab_size = weights.arrays, vocab_size
        self._host_settings = np.zeros((max_rows, len(Settings._fields)), np.int32)
        self._host_columns = Settings(*self._host_settings.T)  # for the integers alone
        self.settings = jax.device_put(self._host_settings.copy())
        self.tables = Tables(store, max_rows, vocab_size, eos_token_ids)
        known = True if known_ids is None else np.isin(np.arange(vocab_size), known_ids)
        self._bans = jax.device_put(np.where(known, 0, np.full(vocab_size, -np.inf)).astype(np.float32))
        self._head = Program(_head, store, merge=weights.merge)
        self._mask = Program(_mask, store)
        self._adjust = Program(_adjust, store, donate=("marks",))
        self._pick = Program(_pick, store, donate=("last",))
        self._head_and_pick = Program(_head_and_pick, store, donate=("last",), merge=weights.merge)
        self._score = Program(_score, store)
        self.few_rows = sample_buckets(max_rows, gpu=jax.default_backend() == "gpu").sizes[0]

    def admit(self, admissions: Iterable[Admission], pipelined: Mapping[int, int]) -> None:
        """`pipelined` has the seeds of rows that are sampled elsewhere. They need marks, and their drafts the seed."""
        for admission in admissions:
            seed = pipelined[admission.row] if admission.row in pipelined else settings.seed_of(admission)
            self._host_settings[admission.row] = settings.row_settings(admission, seed)
            if admission.row in pipelined or self._host_columns.adjust_until[admission.row] > len(admission.tokens):
                self.tables.admit(admission)
        # A copy, because a step in flight may still be reading the last upload.
        self.settings = jax.device_put(self._host_settings.copy())

    @property
    def by_token(self) -> tuple[Array, Array, Array]:
        """Each row's marks and biases, and the bans of all."""
        return self.tables.marks, self.tables.biases, self._bans

    def needs(self, rows: Int[np.ndarray, " rows"], positions: Int[np.ndarray, " rows"]) -> Needs:
        host = self._host_columns
        adjust = bool(self.has_state(rows, positions).any())
        return Needs(adjust, int(host.method[rows].max()), bool(self.logprobs_wanted(rows).max() >= 0))

    def has_state(
        self, rows: Int[np.ndarray, " rows"], positions: Int[np.ndarray, " rows"]
    ) -> Bool[np.ndarray, " rows"]:
        """Whether a row's logits may depend on the tokens that it has drawn."""
        return positions < self._host_columns.adjust_until[rows]

    def logprobs_wanted(self, rows: Int[np.ndarray, " rows"]) -> Int32[np.ndarray, " rows"]:
        return self._host_columns.logprobs[rows]

    def head(self, size: int, hidden: Float[Array, "states hidden"]) -> Logits:
        """Of the first `size` hidden states."""
        return self._head(size, self._arrays, hidden)

    def mask(self, logits: Logits, masks: UInt32[np.ndarray, "rows words"]) -> Logits:
        return self._mask(len(logits), logits, masks)

    def pick(
        self, needs: Needs, logits: Logits, samples: Samples, guesses: Guesses | None
    ) -> Int32[Array, " max_rows"]:
        """A row with no token to choose gets -1."""
        size, guesses = len(logits), guesses if needs.method >= DRAWN else None
        if needs.adjust:
            logits, self.tables.marks = self._adjust(size, logits, samples, *self._adjust_state())
        variant = size, needs.method, guesses is not None
        tokens, self.last = self._pick(variant, logits, samples, *self._pick_state(), guesses)
        return tokens

    def head_and_pick(self, size: int, method: int, hidden: Array, samples: Samples) -> Int32[Array, " max_rows"]:
        """Both in one launch, for a `size` up to `few_rows`: a small model's step waits on the host."""
        tokens, self.last = self._head_and_pick((size, method), self._arrays, hidden, samples, *self._pick_state())
        return tokens

    def score(self, logits: Logits, tokens: Int32[Array, " max_rows"]) -> Scores:
        return self._score(len(logits), logits, tokens)

    def rehearse(self, sizes: Iterable[int], hidden: Array, samples: Samples, guesses: Guesses | None) -> None:
        for size in sizes:
            logits = self.mask(self.head(size, hidden), self._no_masks(size))
            for method, its_guesses in self._pick_kinds(guesses):
                tokens = self.pick(Needs(True, method, True), logits, samples, its_guesses)
                jax.block_until_ready(self.score(logits, tokens))
            for method in METHODS if size <= self.few_rows else ():
                self.head_and_pick(size, method, hidden, samples)

    def calls(
        self, sizes: Iterable[int], hidden: Float[Array, "states hidden"], guesses: Guesses | None
    ) -> Iterator[Call]:
        samples = Samples(self.last, self.last)
        for size in sizes:
            yield Call(self._head, size, (self._arrays, hidden))
            yield from self._pick_calls(size, samples, guesses)
            for method in METHODS if size <= self.few_rows else ():
                yield Call(self._head_and_pick, (size, method), (self._arrays, hidden, samples, *self._pick_state()))
            yield Call(self._score, size, (jax.ShapeDtypeStruct((size, self._vocab_size), jnp.float32), self.last))

    def _pick_calls(self, size: int, samples: Samples, guesses: Guesses | None) -> Iterator[Call]:
        logits = jax.ShapeDtypeStruct((size, self._vocab_size), jnp.float32)
        yield Call(self._adjust, size, (logits, samples, *self._adjust_state()))
        yield Call(self._mask, size, (logits, self._no_masks(size)))
        for method, its in self._pick_kinds(guesses):
            yield Call(self._pick, (size, method, its is not None), (logits, samples, *self._pick_state(), its))

    def _no_masks(self, size: int) -> UInt32[np.ndarray, "rows words"]:
        return np.zeros((size, -(-self._vocab_size // 32)), np.uint32)

    def _pick_kinds(self, guesses: Guesses | None) -> list[tuple[int, Guesses | None]]:
        return [(method, None) for method in METHODS] + [(method, guesses) for method in METHODS[DRAWN:] if guesses]

    def _adjust_state(self) -> tuple[Array, ...]:
        return self.settings, self.last, self.tables.marks, self.tables.biases

    def _pick_state(self) -> tuple[Array, ...]:
        return self.settings, self.last, self._bans


def _head(size: int, arrays: list[Array], hidden: Array, *, merge: Any) -> Logits:
    return merge(arrays).logits(hidden[:size])


def masked(logits: Logits, masks: UInt32[Array, "rows words"]) -> Logits:
    """Bit t % 32 of word t // 32 allows token t."""
    allowed = (masks[:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(len(masks), -1)
    return jnp.where(allowed[:, : logits.shape[1]] > 0, logits, -jnp.inf)


def _mask(size: int, logits: Logits, masks: UInt32[Array, "rows words"]) -> Logits:
    return masked(logits, masks)


def _adjust(
    size: int, logits: Logits, samples: Samples, table: Array, last: Array, marks: Array, biases: Array
) -> tuple[Logits, Array]:
    """Counts each row's last token, then applies `min_tokens`, the bias and the penalties, in that order."""
    rows, positions = samples.rows[:size], samples.positions[:size]
    row = settings.columns(table, rows)
    marks = marks.at[rows, last[rows]].add(ONE_OUTPUT * (positions > row.marked_until), mode="drop")
    seen = marks[rows]
    outputs = seen // ONE_OUTPUT
    too_early = (positions < row.may_end_from)[:, None] & (seen & ENDS_REQUEST != 0)
    too_early |= (positions == row.first)[:, None] & (seen & NEVER_FIRST != 0)
    adjusted = jnp.where(too_early, -jnp.inf, logits + biases[rows])
    penalty = jnp.where((seen & IN_PROMPT != 0) | (outputs > 0), row.repetition_penalty[:, None], 1)
    adjusted = jnp.where(adjusted > 0, adjusted / penalty, adjusted * penalty)
    adjusted -= row.frequency_penalty[:, None] * outputs + row.presence_penalty[:, None] * (outputs > 0)
    # The marks of the other rows are those of an earlier request.
    return jnp.where((positions < row.adjust_until)[:, None], adjusted, logits), marks


def _pick(
    variant: tuple[int, int, bool],
    logits: Logits,
    samples: Samples,
    table: Array,
    last: Array,
    bans: Array,
    guesses: Guesses | None,
) -> tuple[Array, Array]:
    size, method, _ = variant
    rows, positions = samples.rows[:size], samples.positions[:size]
    row = settings.columns(table, rows)
    logits += bans
    usable = (logits > -jnp.inf).any(axis=1) & (logits < jnp.inf).all(axis=1)  # false with a NaN too
    if method >= SHORTLISTED:
        truncate = sampling.truncate_short if method == SHORTLISTED else sampling.truncate
        logits = truncate(logits, row.temperature, row.top_k, row.top_p, row.min_p)
    if method >= DRAWN:
        keys = settings.noise_keys(row.seed_high, row.seed_low, positions)
        tokens = sampling.draw(logits, keys, row.temperature)
        if guesses is not None:
            drafts, divisor = guesses.tokens[:size], row.temperature[:, None]
            verified = sampling.draw_after(logits / divisor, guesses.logits[:size] / divisor, drafts, keys)
            tokens = jnp.where((drafts >= 0) & (row.temperature >= sampling.GREEDY_BELOW), verified, tokens)
    else:
        tokens = jnp.argmax(logits, axis=1).astype(jnp.int32)
    tokens = jnp.where(usable, tokens, -1)
    return jnp.pad(tokens, (0, len(samples.rows) - size)), last.at[rows].set(tokens, mode="drop")


def _head_and_pick(
    variant: tuple[int, int],
    arrays: list[Array],
    hidden: Array,
    samples: Samples,
    table: Array,
    last: Array,
    bans: Array,
    *,
    merge: Any,
) -> tuple[Array, Array]:
    return _pick((*variant, False), _head(variant[0], arrays, hidden, merge=merge), samples, table, last, bans, None)


def _score(size: int, logits: Logits, tokens: Array) -> Scores:
    """The model's own logprobs: no penalty, temperature or filter is in them."""
    return score(logits, tokens[:size])


def listed_scores(scores: Scores, wanted: Sequence[int]) -> dict[int, Scored]:
    """By place, where `wanted`, the number of likeliest tokens, is not negative. Those ruled out are left out."""
    ids, values, ranks = (np.asarray(array).tolist() for array in scores)
    listed = {}
    for place, top in enumerate(wanted):
        if top >= 0:
            scored = listed[place] = list(
                zip(ids[place], values[place], [ranks[place], *range(1, top + 1)], strict=False)
            )
            while len(scored) > 1 and scored[-1][1] == -math.inf:
                scored.pop()
    return listed


def score(logits: Logits, tokens: Array) -> Scores:
    chosen = jnp.take_along_axis(logits, tokens[:, None], axis=1)
    values, likeliest = sampling.likeliest(logits, min(MAX_LOGPROBS, logits.shape[1]))
    logprobs = jnp.concatenate([chosen, values], axis=1) - jax.nn.logsumexp(logits, axis=1, keepdims=True)
    return Scores(jnp.concatenate([tokens[:, None], likeliest], axis=1), logprobs, 1 + (logits > chosen).sum(axis=1))
