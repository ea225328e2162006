"""The sampler of the rows that use a rare setting. It works in slices of one size, so it has few programs."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int, Int32, UInt32

from jaxserve.models import sampling
from jaxserve.params import MAX_BAD_WORD_TOKENS, MAX_OFFERS, SamplingParams
from jaxserve.request import Detail
from jaxserve.runner import entries, filters, rules, settings
from jaxserve.runner.entries import PREVIOUS, SAMPLE, WIDTH, Entries, Stage
from jaxserve.runner.forward import Forward, Samples
from jaxserve.runner.head import Head
from jaxserve.runner.marks import BREAKS_REPEATS, ENDS_REQUEST, NEVER_FIRST
from jaxserve.runner.processors import Processor, apply_processors
from jaxserve.runner.programs import Call, Program
from jaxserve.runner.rules import Logits, Text
from jaxserve.runner.sampler import Guesses, Sampler, Scores, listed_scores, masked
from jaxserve.runner.store import ProgramStore
from jaxserve.scheduler.plan import IN_FLIGHT, Admission, Sampled

type Packed = Int32[Any, "entries WIDTH"]
type Mask = UInt32[Any, "entries words"]  # bit t % 32 of word t // 32 allows token t

_WIDTHS = (4096, 32768)  # tokens that are read of short texts, in place of all of max_model_len


class Step(NamedTuple):
    """What the host knows of each of a step's samples."""

    rows: Int[np.ndarray, " samples"]
    positions: Int[np.ndarray, " samples"]  # as planned: the device adds the drafts that come before it
    previous: Int[np.ndarray, " samples"]  # its row's last token
    masks: Mask | None
    guesses: Mapping[int, Guesses]  # by place, for one sample each: the drafts that came with their logits


class Context(NamedTuple):
    """What the first program finds out about each entry, for those that follow."""

    rows: Int32[Array, " entries"]  # max_rows for padding
    positions: Int32[Array, " entries"]
    sound: Bool[Array, " entries"]  # false if a logit was NaN or +inf
    top_p: Float32[Array, "entries 1"]
    mu: Float32[Array, "entries 1"]


class Distribution(NamedTuple):
    raw: Logits  # the model's
    logits: Logits  # to draw from, with no further temperature; a beam's scores
    unsteered: Logits  # those, before mirostat
    context: Context


class Offers(NamedTuple):
    """A beam's best next tokens."""

    tokens: Int32[Array, "entries offers"]
    scores: Float32[Array, "entries offers"]
    logprobs: Float32[Array, "entries offers"]
    ranks: Int32[Array, "entries offers"]


class Chosen(NamedTuple):
    """A slice that the device has been given."""

    places: list[int]  # among the step's samples
    params: list[SamplingParams]
    tokens: Int32[Array, " entries"]
    scores: Scores
    mu: Float32[Array, " entries"]
    offers: Offers | None
    logits: Float32[np.ndarray, "entries vocab"] | None

    def fetch(self, tokens: Int32[np.ndarray, " samples"], extras: dict[int, Sampled]) -> None:
        """Waits, and adds its entries to a step's results."""
        tokens[self.places] = np.asarray(self.tokens)[: len(self.places)]
        scored = listed_scores(self.scores, [settings.logprobs_wanted(params) for params in self.params])
        mu, offers = np.asarray(self.mu), [np.asarray(column) for column in self.offers or ()]
        for at, (place, params) in enumerate(zip(self.places, self.params, strict=True)):
            detail = Detail() if params.output_logits or params.use_beam_search else None
            if detail and self.logits is not None and params.output_logits:
                detail.logits = self.logits[at].tobytes()
            if detail and params.use_beam_search:
                listed = zip(*(column[at].tolist() for column in offers), strict=True)
                detail.offers = [offer for offer in listed if offer[1] > -math.inf]
            extras[place] = Sampled(scored.get(at), detail, entries.carried(mu[at]) if params.mirostat_mode else 0)


class Pipeline:
    """Reads the plain sampler's marks and biases, and writes its last tokens. `Forward.history` has the texts."""

    def __init__(
        self,
        head: Head,
        store: ProgramStore | None,
        sampler: Sampler,
        processors: Mapping[str, Processor],
        *,
        max_rows: int,
        vocab_size: int,
        size: int,
        one_width: bool,
    ) -> None:
        """With `one_width`, the same program serves a row whatever the lengths of the others."""
        self.size, self._one_width = size, one_width or bool(processors)  # which are promised a fixed size
        self.params: dict[int, SamplingParams] = {}  # of the rows that it samples, until they are reused
        self.seeds: dict[int, int] = {}  # of the same rows
        self._head, self._sampler, self._names, self._max_rows = head, sampler, list(processors), max_rows
        self._vocab_size = vocab_size
        self._entries, self._stages = np.zeros((max_rows, WIDTH), np.int32), np.full(max_rows, -1)
        self._words = jax.device_put(np.zeros((max_rows, 2, MAX_BAD_WORD_TOKENS), np.int32))
        self._mu = jax.device_put(np.zeros(max_rows, np.float32))
        self._no_mask = jax.device_put(np.full((size, -(-vocab_size // 32)), 2**32 - 1, np.uint32))
        self._remember = Program(_remember, store, donate=("history", "words"))
        # A stored program's name says nothing of the users' code.
        fixed: dict[str, Any] = {"processors": tuple(processors.values())}
        self._constrain = Program(_constrain, None if processors else store, donate=("history",), **fixed)
        self._narrow = Program(_narrow, store, donate=("logits",))
        self._tail_free = Program(_tail_free, store, donate=("logits",))
        self._reshape = Program(_reshape, store, donate=("logits",))
        self._offer = Program(_offer, store)
        self._choose = Program(_choose, store, donate=("last", "mu"))

    def admit(self, admissions: Iterable[Admission], forward: Forward) -> None:
        for admission in admissions:
            row, params = admission.row, admission.request.params
            if entries.needs_pipeline(params):
                self.params[row], self.seeds[row] = params, settings.seed_of(admission)
                self._entries[row], self._stages[row] = entries.row_entry(admission, self.seeds[row], self._names)
                self._upload(forward, row, admission.tokens, entries.row_words(params))
                continue
            if self.params.pop(row, None):
                self._stages[row] = -1
                del self.seeds[row]
            if forward.keeps_every_text and forward.fixed_table is not None:  # a prefix hit brings no text along
                self._upload(forward, row, admission.tokens, entries.row_words(params))

    def leaves(self, rows: Int[np.ndarray, " samples"]) -> Bool[np.ndarray, " samples"]:
        """Which of these rows are the plain sampler's."""
        return self._stages[rows] < 0

    def claim(self, sample_rows: Int32[np.ndarray, " max_rows"], places: Int[np.ndarray, " own"]) -> None:
        """Moves its rows out of range in a step's packed samples, so the plain sampler takes them for padding."""
        sample_rows[places] += self._max_rows + 1

    def run(self, step: Step, places: Int[np.ndarray, " own"], forward: Forward, samples: Samples) -> list[Chosen]:
        rows, slices = step.rows, []
        places = places[self._stages[rows[places]].argsort(kind="stable")]  # so that few slices run the dear stages
        alone = np.isin(places, list(step.guesses))
        parts = [*np.split(places[~alone], range(self.size, np.count_nonzero(~alone), self.size)), *places[alone, None]]
        for part in filter(len, parts):
            packed, stages = self.pack(rows[part], part)
            # A beam's token is chosen on the host. For any other row, the device knows best.
            packed[: len(part), PREVIOUS] = np.where(
                self._stages[rows[part]] & Stage.OFFER, step.previous[part], IN_FLIGHT
            )
            params = [self.params[row] for row in rows[part].tolist()]
            mask = None if step.masks is None else step.masks[np.resize(part, self.size)]
            # Drafts are samples, so this step and the one in flight each have fewer than max_rows.
            longest = step.positions[part].max() + 2 * self._max_rows
            *narrow, whole = self._widths(forward)
            width = next((pages for pages in narrow if pages * forward.history.shape[1] >= longest), whole)
            arguments = packed, stages, width, forward, samples, mask, step.guesses.get(part[0])
            slices.append(self._run_slice(part.tolist(), params, *arguments))
        return slices

    def pack(self, rows: Int[np.ndarray, " count"], places: Int[np.ndarray, " count"]) -> tuple[Packed, Stage]:
        """A slice of these rows, at these places among the samples."""
        packed = np.zeros((self.size, WIDTH), np.int32)
        packed[: len(rows)], packed[:, SAMPLE] = self._entries[rows], self._max_rows
        packed[: len(rows), SAMPLE] = places
        return packed, Stage(int(np.bitwise_or.reduce(self._stages[rows], initial=0)))

    def distribution(
        self,
        raw: Logits,
        packed: Packed,
        stages: Stage,
        width: int,
        forward: Forward,
        samples: Samples,
        mask: Mask | None,
    ) -> Distribution:
        """Also adds each row's last token to its history, so a row's positions must come in turn."""
        arguments = self._constrain_arguments(raw, packed, forward, samples, self._no_mask if mask is None else mask)
        forward.history, logits, context = self._constrain(width, *arguments)
        if Stage.NARROW in stages:
            logits = self._narrow(None, logits, packed, context)
        if Stage.TAIL_FREE in stages:
            logits = self._tail_free(None, logits, packed)
        logits, unsteered = (
            self._reshape(None, logits, packed, context) if Stage.RESHAPE in stages else (logits, logits)
        )
        return Distribution(raw, logits, unsteered, context)

    def choose(self, packed: Packed, distribution: Distribution, guess: Guesses | None) -> tuple[Array, Scores, Array]:
        """The tokens, which are -1 where there is none, their scores, and mirostat's state after them."""
        tokens, reported, mu, self._sampler.last, self._mu = self._choose(
            guess is not None, distribution, packed, self._sampler.last, self._mu, guess
        )
        return tokens, self._head.score(reported, tokens), mu

    def rehearse(self, forward: Forward, samples: Samples) -> None:
        nothing = np.zeros(0, np.int32)
        self._upload(forward, self._max_rows, nothing, entries.row_words(SamplingParams()))
        packed, _ = self.pack(nothing, nothing)
        for guess, width in itertools.product(self._guess_kinds(), self._widths(forward)):
            chosen = self._run_slice([], [], packed, ~Stage(0), width, forward, samples, None, guess)
            jax.block_until_ready(chosen.tokens)

    def calls(self, forward: Forward) -> Iterator[Call]:
        shape: Any = jax.ShapeDtypeStruct
        last = self._sampler.last
        packed, logits = shape((self.size, WIDTH), jnp.int32), shape((self.size, self._vocab_size), jnp.float32)
        each, column = shape((self.size,), jnp.int32), shape((self.size, 1), jnp.float32)
        context = Context(each, each, shape((self.size,), bool), column, column)
        distribution = Distribution(logits, logits, logits, context)
        arguments = self._constrain_arguments(logits, packed, forward, Samples(last, last), self._no_mask)
        for width in self._widths(forward):
            yield Call(self._constrain, width, arguments)
        yield Call(self._narrow, None, (logits, packed, context))
        yield Call(self._tail_free, None, (logits, packed))
        yield Call(self._reshape, None, (logits, packed, context))
        yield Call(self._offer, None, (distribution, packed))
        for guess in self._guess_kinds():
            yield Call(self._choose, guess is not None, (distribution, packed, last, self._mu, guess))
        words = entries.row_words(SamplingParams())
        yield Call(self._remember, None, self._upload_arguments(forward, 0, np.zeros(0, np.int32), words))

    def _widths(self, forward: Forward) -> list[int]:
        """In pages, from the narrowest to a whole row."""
        whole, size = forward.table.shape[1], forward.history.shape[1]
        narrow = () if self._one_width else (-(-tokens // size) for tokens in _WIDTHS)
        return [*(pages for pages in narrow if 2 * pages <= whole), whole]

    def _guess_kinds(self) -> tuple[None, Any]:
        return None, Guesses(*jax.device_put((np.zeros(1, np.int32), np.zeros((1, self._vocab_size), np.float32))))

    def _run_slice(
        self,
        places: list[int],
        params: list[SamplingParams],
        packed: Packed,
        stages: Stage,
        width: int,
        forward: Forward,
        samples: Samples,
        mask: Mask | None,
        guess: Guesses | None,
    ) -> Chosen:
        raw, packed = self._head.logits(forward.hidden, packed[:, SAMPLE].copy()), jax.device_put(packed)
        distribution = self.distribution(raw, packed, stages, width, forward, samples, mask)
        offers = self._offer(None, distribution, packed) if Stage.OFFER in stages else None
        tokens, scores, mu = self.choose(packed, distribution, guess)
        for array in (tokens, mu, *(offers or ())):
            array.copy_to_host_async()
        # Fetched at once, though it stalls the next step: left on the device, logits could fill it.
        logits = np.asarray(raw) if any(one.output_logits for one in params) else None
        return Chosen(places, params, tokens, scores, mu, offers, logits)

    def _constrain_arguments(
        self, raw: Logits, packed: Any, forward: Forward, samples: Samples, mask: Mask
    ) -> tuple[Any, ...]:
        state = _Rows(forward.text_table, self._words, self._mu, self._sampler.last, *self._sampler.by_token)
        return raw, forward.history, state, samples, packed, mask

    def _upload(self, forward: Forward, row: int, tokens: np.ndarray, words: np.ndarray) -> None:
        forward.history, self._words = self._remember(None, *self._upload_arguments(forward, row, tokens, words))

    def _upload_arguments(self, forward: Forward, row: int, tokens: np.ndarray, words: np.ndarray) -> tuple[Any, ...]:
        padded = np.full(forward.table.shape[1] * forward.history.shape[1], -1, np.int32)
        padded[: len(tokens)] = tokens
        return forward.history, self._words, forward.text_table, np.int32(row), padded, words


class _Rows(NamedTuple):
    """The device's state, by row."""

    table: Array
    words: Array
    mu: Array
    last: Array
    marks: Array
    biases: Array
    bans: Array  # for all rows


def _remember(
    _: None, history: Array, words: Array, table: Array, row: Array, tokens: Array, its_words: Array
) -> tuple[Array, Array]:
    places, offsets = jnp.divmod(jnp.arange(len(tokens)), history.shape[1])
    pages = jnp.where(tokens < 0, len(history), table[row][places])
    return history.at[pages, offsets].set(tokens, mode="drop"), words.at[row].set(its_words, mode="drop")


def _constrain(
    width: int,
    raw: Logits,
    history: Int32[Array, "pages page_size"],
    state: _Rows,
    samples: Samples,
    packed: Packed,
    mask: Mask,
    *,
    processors: tuple[Processor, ...],
) -> tuple[Array, Logits, Context]:
    """Every bias, penalty and ban, and the temperature. No text may have more than `width` pages."""
    entry, max_rows, (num_pages, page_size) = Entries(packed), len(state.table), history.shape
    sample = entry.sample[:, 0]
    rows = samples.rows.at[sample].get(mode="fill", fill_value=0) - (max_rows + 1)  # as `claim` left them
    real = rows >= 0
    rows, length = jnp.where(real, rows, max_rows), jnp.where(real, samples.positions[sample], 0)[:, None]

    pages, (place, offset) = state.table[rows], jnp.divmod(length - 1, page_size)
    page = jnp.where(length > entry.uploaded, jnp.take_along_axis(pages, place, axis=1, mode="clip"), num_pages)
    previous = jnp.where(entry.previous == IN_FLIGHT, state.last[rows, None], entry.previous)
    history = history.at[page, offset].set(previous, mode="drop")
    tokens = history[pages[:, :width]].reshape(len(rows), -1)
    text = Text(jnp.where(jnp.arange(tokens.shape[1]) < length, tokens, -1), length)

    marks = state.marks[rows]
    # As in transformers, a beam's penalties apply to its logprobs, which are not normalised again.
    logits = jnp.where(entry.use_beam_search > 0, jax.nn.log_softmax(raw / entry.temperature), raw)
    logits = rules.watermark(logits + state.biases[rows] + state.bans, entry, text)
    logits = rules.penalties(rules.repeats(logits, entry, text, marks & BREAKS_REPEATS != 0), entry, text)
    too_early = (length - entry.prompt_length < entry.min_tokens) & (marks & ENDS_REQUEST != 0)
    too_early |= (length == entry.prompt_length) & (marks & NEVER_FIRST != 0)
    logits = rules.bad_words(jnp.where(too_early, -jnp.inf, masked(logits, mask)), text, state.words[rows])
    logits = apply_processors(logits, entry, text, processors)

    sound = (raw < jnp.inf).all(axis=1) & (logits < jnp.inf).all(axis=1)
    mu = jnp.where(length > entry.uploaded, state.mu[rows, None], entry.first_mu)
    context = Context(rows, length[:, 0], sound, rules.decayed_top_p(entry, text), mu)
    return history, filters.temperature(logits, entry, last=False), context


def _narrow(_: None, logits: Logits, packed: Packed, context: Context) -> Logits:
    return filters.narrow(logits, Entries(packed), context.top_p)


def _tail_free(_: None, logits: Logits, packed: Packed) -> Logits:
    return filters.tail_free(logits, Entries(packed))


def _reshape(_: None, logits: Logits, packed: Packed, context: Context) -> tuple[Logits, Logits]:
    entry = Entries(packed)
    logits = filters.reshape(logits, entry, _keys(entry, context))
    return filters.mirostat(logits, entry, context.mu), logits


def _offer(_: None, distribution: Distribution, packed: Packed) -> Offers:
    reported = _reported(distribution, Entries(packed))
    scores, tokens = sampling.likeliest(distribution.logits, min(MAX_OFFERS, reported.shape[1]))
    values = jnp.take_along_axis(reported, tokens, axis=1, mode="clip")
    # A few at a time: XLA may hold all that it compares.
    ranks = 1 + lax.map(lambda value: (reported > value[:, None]).sum(axis=1), values.T, batch_size=4).T
    return Offers(tokens, scores, values - jax.nn.logsumexp(reported, axis=1, keepdims=True), ranks)


def _choose(
    _: bool, distribution: Distribution, packed: Packed, last: Array, mu: Array, guess: Guesses | None
) -> tuple[Array, Logits, Array, Array, Array]:
    entry, (_raw, logits, unsteered, context) = Entries(packed), distribution
    tokens = sampling.draw(logits, _keys(entry, context), 1.0 - entry.greedy[:, 0])
    if guess is not None:
        verified = sampling.draw_after(
            logits[:1], guess.logits / entry.temperature[:1], guess.tokens, _keys(entry, context)[:1]
        )
        tokens = jnp.where(entry.greedy[:, 0] > 0, tokens, verified)
    logprob = jnp.take_along_axis(jax.nn.log_softmax(unsteered), tokens[:, None], axis=1)
    next_mu = filters.next_mu(entry, context.mu, logprob)[:, 0]
    # A beam with no way on just ends. Its token is not used.
    usable = context.sound & ((logits > -jnp.inf).any(axis=1) | (entry.use_beam_search[:, 0] > 0))
    tokens, rows = jnp.where(usable, tokens, -1), context.rows
    last, mu = last.at[rows].set(tokens, mode="drop"), mu.at[rows].set(next_mu, mode="drop")
    return tokens, _reported(distribution, entry), next_mu, last, mu


def _reported(distribution: Distribution, entry: Entries) -> Logits:
    return jnp.where(entry.processed > 0, distribution.logits, distribution.raw)


def _keys(entry: Entries, context: Context) -> Array:
    return settings.noise_keys(entry.seed_high[:, 0], entry.seed_low[:, 0], context.positions)
