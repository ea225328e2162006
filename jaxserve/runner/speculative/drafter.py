"""Drafts from a model with a cache of its own: a smaller one of the family, or EAGLE-3's layer.

It reads a row's text only when the row wants drafts, so it costs nothing while none are made. A stale entry in its
cache can spoil a draft, but no output.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxserve.models import make_cache, sampling
from jaxserve.runner import batch, settings
from jaxserve.runner.memory import on_gpu, size_of
from jaxserve.runner.programs import Call, Program
from jaxserve.runner.sampler import Guesses
from jaxserve.runner.speculative.feeding import Runs, feed, packed_calls
from jaxserve.runner.speculative.forward import DraftingForward, Drafts, Pools
from jaxserve.runner.speculative.nodes import NO_DRAFT, Forest, Nodes
from jaxserve.runner.speculative.proposer import Proposal, Proposer, Setup, best_guesses, with_children
from jaxserve.runner.speculative.tree import Tree, chain, likeliest_first, masks_of
from jaxserve.scheduler.plan import Plan

type Rows = Int[np.ndarray, " rows"]

_MOST_LAG = 32  # tokens of a row that are read in the step that drafts for it
_GPU_TOKENS, _CPU_TOKENS = (16, 64, 256, 1024, 4096), (2, 16, 64, 256)


class _Drafter(Proposer):
    _shift: int  # how many entries fewer than tokens a row has
    _guess: Program
    rereads = True

    def __init__(self, setup: Setup, tree: Tree) -> None:
        super().__init__(setup)
        assert setup.draft is not None
        self.tree, self._draft, draft = tree, setup.draft, setup.draft.outline
        unread = 0 if getattr(draft, "head", None) is None else size_of(draft.embedding)
        self.level_cost = (size_of(setup.draft.arrays) - unread) / size_of(setup.target.arrays)
        self._arrays = setup.target.arrays, setup.draft.arrays
        self._buckets = batch.Buckets.up_to(
            max(setup.max_tokens, 2 * _MOST_LAG), _GPU_TOKENS if on_gpu() else _CPU_TOKENS
        )
        self._states = jax.device_put(np.zeros((setup.max_rows, draft.config.hidden_size), draft.dtype))
        self._read = np.zeros(setup.max_rows, np.int64)  # entries of each row that are known to be right
        merges = setup.target.merge, setup.draft.merge
        self._feed = Program(feed, setup.store, donate=("cache", "states"), merges=merges, branches=tree.branches)

    def attach(self, cache: Any, pools: Pools, hidden: Array, drafts: Drafts, **sizes: Any) -> DraftingForward:
        forward = super().attach(cache, pools, hidden, drafts, **sizes)
        self._table = np.zeros(forward.table.shape, np.int32)
        # So that a prefix hit need not be read again.
        self._whole_pages = forward.notes = np.zeros(len(forward.history), bool)
        return forward

    def make_pools(self, num_pages: int) -> Pools:
        options = self._setup.options
        cache = make_cache(
            self._draft.outline,
            num_pages=num_pages,
            page_size=options.block_size,
            implementation=options.attention_backend,
        )
        return Pools(self._features(num_pages) if self._shift else None, cache)

    def follow(self, plan: Plan) -> None:
        for admission in plan.admitted:
            self._read[admission.row] = 0
        if len(plan.new_pages):
            rows, places, pages = plan.new_pages.T
            starts = np.zeros_like(self._read)
            starts[plan.rows], self._table[rows, places] = plan.starts, pages
            self._whole_pages[pages[places >= starts[rows] // self._setup.options.block_size]] = False

    def catch_up(self, rows: Rows, starts: Rows) -> Bool[np.ndarray, " rows"]:
        """Reads at most one largest bucket of text in a step."""
        size, ends = self._setup.options.block_size, starts - self._shift
        if (behind := ends - self._read[rows] > _MOST_LAG).any():
            for row, end in zip(rows[behind].tolist(), ends[behind].tolist(), strict=True):
                whole = self._whole_pages[self._table[row, : end // size]]
                self._read[row] = max(self._read[row], np.logical_and.accumulate(whole).sum() * size)
            reach = np.minimum(np.cumsum((ends - self._read[rows]) * behind), self._buckets.sizes[-1])
            counts = np.diff(reach, prepend=0)
            fed, counts = rows[counts > 0], counts[counts > 0]
            runs = Runs(fed, counts, self._read[fed] + counts, 2**30, 0, 0, self._setup.max_rows, -1, -1)
            self._run(runs, self.forward.drafts)
            self._note_read(fed, runs.ends)
        return ends - self._read[rows] <= _MOST_LAG

    def propose(self, forest: Forest, drafts: Drafts) -> Proposal:
        places, sizes, nowhere = forest.roots, forest.proposed_sizes, self._setup.max_rows
        rows, roots, in_flight = (
            column[places] for column in (forest.nodes.rows, forest.nodes.starts, forest.nodes.in_flight)
        )
        entries = roots + 1 - self._shift
        ends = entries + forest.slack
        self._run(Runs(rows, ends - self._read[rows], ends, roots, in_flight, 0, places, -1, -1), drafts)
        self._note_read(rows, entries)
        proposal = self._expand(places, drafts)
        for depth in range(1, self.tree.depth):
            numbers, masks, fed = (table[sizes] for table in _level(self.tree, depth))
            counts, parents = (numbers >= 0).sum(axis=1), (places[:, None] + numbers)[numbers >= 0]
            if not (on := counts > 0).any():
                break
            drafts = drafts._replace(proposed=proposal.tokens)
            by_run = (column[on] for column in (rows, counts, entries + fed, roots, in_flight))
            self._run(Runs._make([*by_run, 1, nowhere, parents, masks[numbers >= 0]]), drafts)
            proposal = self._expand(parents, drafts)
        return proposal

    def calls(self, drafts: Drafts) -> Iterator[Call]:
        for size in self._buckets.sizes[::-1]:
            yield Call(self._feed, size, self._feed_arguments(drafts, np.zeros((len(Runs._fields), size), np.int32)))
        for size in self._setup.sample_buckets.sizes:
            yield Call(self._guess, size, self._guess_arguments(self._padded(np.zeros(0, int), size), drafts))

    def rehearse(self, drafts: Drafts) -> None:
        for size in self._buckets.sizes:
            self._launch(np.zeros((len(Runs._fields), size), np.int32), drafts)
        for size in self._setup.sample_buckets.sizes:
            self._expand(np.full(size, self._setup.max_rows), drafts)

    def _expand(self, parents: Rows, drafts: Drafts) -> Proposal:
        """Gives these nodes their children."""
        size = self._setup.sample_buckets.fit(len(parents))
        return self._guess(size, *self._guess_arguments(self._padded(parents, size), drafts))

    def _guess_arguments(self, parents: np.ndarray, drafts: Drafts) -> tuple[Any, ...]:
        return self._draft.arrays, self._states, parents, drafts

    def _padded(self, places: Rows, size: int) -> np.ndarray:
        return np.pad(places.astype(np.int32), (0, size - len(places)), constant_values=self._setup.max_rows)

    def _run(self, runs: Runs, drafts: Drafts) -> None:
        for packed in packed_calls(runs, self._buckets):
            self._launch(packed, drafts)

    def _launch(self, packed: np.ndarray, drafts: Drafts) -> None:
        cache, self._states = self._feed(packed.shape[1], *self._feed_arguments(drafts, packed))
        self.forward.pools = self.forward.pools._replace(cache=cache)

    def _feed_arguments(self, drafts: Drafts, packed: np.ndarray) -> tuple[Any, ...]:
        trail = self.forward.trail(self._setup.sampler.last)
        return self._arrays, self.forward.pools.cache, self._states, trail, drafts, packed

    def _note_read(self, rows: Rows, ends: Rows) -> None:
        before, after = (entries // self._setup.options.block_size for entries in (self._read[rows], ends))
        for index in (after > before).nonzero()[0].tolist():
            self._whole_pages[self._table[rows[index], before[index] : after[index]]] = True
        self._read[rows] = ends


@functools.cache
def _level(tree: Tree, depth: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each size of the tree: the nodes at `depth` that have children, their masks, and all such nodes so far."""
    numbers, masks = np.full((2, len(tree) + 1, len(tree)), -1)
    fed = np.zeros(len(tree) + 1, np.int64)
    for size in range(2, len(tree) + 1):
        inner = sorted({int(node) for node in tree.parents[:size] if tree.depths[node] <= depth}, key=tree.depths.item)
        count = np.count_nonzero(tree.depths[inner] == depth)
        numbers[size, :count] = inner[len(inner) - count :]
        masks[size, :count] = masks_of([tree.paths[node] for node in inner])[len(inner) - count :]
        fed[size] = len(inner) - 1
    return numbers, masks, fed


def _children(nodes: Nodes, parents: Array) -> tuple[Array, Array]:
    """For each node: its parent's index in `parents`, and whether it is there."""
    index = jnp.full_like(nodes.rows, -1).at[parents].set(jnp.arange(len(parents)), mode="drop")[nodes.parents]
    return index, (index >= 0) & (nodes.depths > 0)


class Eagle3(_Drafter):
    _shift = 1

    def __init__(self, setup: Setup) -> None:
        config = setup.config
        super().__init__(setup, likeliest_first(config.speculative_token_tree, config.num_speculative_tokens))
        self._guess = Program(_rank, setup.store, merge=self._draft.merge, tree=self.tree)

    @staticmethod
    def run_model(model: Any, draft: Any, batch: Any, cache: Any) -> tuple[Array, Array | None, Any]:
        states, tapped, cache = model.tapped(batch, cache, draft.taps)
        return states, draft.features(tapped), cache


def _rank(size: int, arrays: Any, states: Array, parents: Array, drafts: Drafts, *, merge: Any, tree: Tree) -> Proposal:
    eagle, nodes = merge(arrays), Nodes(*drafts.nodes)
    guesses = best_guesses(eagle.logits(states[parents]), tree)
    guesses = jnp.where(guesses < 0, NO_DRAFT, eagle.token_ids(guesses))
    return Proposal(with_children(drafts.proposed, nodes, guesses, *_children(nodes, parents)))


class DraftModel(_Drafter):
    """Draws a line of drafts as the request would, and keeps each one's distribution for the verifier."""

    _shift = 0

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, chain(setup.config.num_speculative_tokens))
        self._logits = jnp.zeros((setup.max_rows, self._draft.outline.config.vocab_size), jnp.float32)
        self._guess = Program(_draw, setup.store, donate=("logits",), merge=self._draft.merge)

    def idle_guesses(self, drafts: Drafts) -> Guesses:
        return Guesses(drafts.proposed, self._logits)

    def _expand(self, parents: Rows, drafts: Drafts) -> Proposal:
        proposal = super()._expand(parents, drafts)
        assert proposal.guesses is not None
        self._logits = proposal.guesses.logits
        return proposal

    def _guess_arguments(self, parents: np.ndarray, drafts: Drafts) -> tuple[Any, ...]:
        return *super()._guess_arguments(parents, drafts), self._setup.sampler.settings, self._logits


def _draw(
    size: int, arrays: Any, states: Array, parents: Array, drafts: Drafts, table: Array, logits: Array, *, merge: Any
) -> Proposal:
    nodes = Nodes(*drafts.nodes)
    row, own = settings.columns(table, nodes.rows[parents]), merge(arrays).logits(states[parents])
    sound = jnp.isfinite(own).all(axis=1)
    # Any distribution is right. One near the request's own has more of its drafts accepted.
    top_k = jnp.where((row.top_k > 0) | (row.top_p >= 1), row.top_k, sampling.SHORTLIST).clip(0, sampling.SHORTLIST)
    own = sampling.truncate_short(own, row.temperature, top_k, row.top_p, row.min_p)
    # With the noise that the model would use, a draft also tends to match where the verifier only compares tokens.
    positions = (nodes.root_positions(drafts.ahead) + nodes.depths + 1)[parents]
    drawn = sampling.draw(own, settings.noise_keys(row.seed_high, row.seed_low, positions), row.temperature)
    proposed = with_children(
        drafts.proposed, nodes, jnp.where(sound, drawn, NO_DRAFT)[:, None], *_children(nodes, parents)
    )
    following = jnp.roll(jnp.where((nodes.slots >= 0) & (nodes.depths > 0), proposed, NO_DRAFT), -1)
    return Proposal(proposed, Guesses(following, logits.at[parents].set(own, mode="drop")))
