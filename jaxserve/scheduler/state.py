"""The scheduler's state, and the scratch copy of it that a transition writes to."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, Int32, Int64, Shaped

from jaxserve import checks
from jaxserve.config import MOST_LORAS, MOST_ROWS, POLICIES, EncoderInfo, EngineInfo
from jaxserve.errors import InvalidInputError
from jaxserve.request import Request
from jaxserve.scheduler import host, media, pages, retention, slots
from jaxserve.scheduler.host import HostPool
from jaxserve.scheduler.media import MediaPool
from jaxserve.scheduler.pages import KEY_BYTES, PAGE, PagePool, Pages, frozen
from jaxserve.scheduler.queue import Queue
from jaxserve.scheduler.slots import Slots

TOKEN = np.dtype("<i4")  # runs of tokens are kept as bytes: immutable, and quick to extend and to hash
RECENT = 32  # output tokens that a row gathers in an array, where all rows can be written at once
VACANT = np.iinfo(np.int64).max
SEARCHING, OFFERED = 1, 2  # a beam before and after its step is committed
_TOKENS_FOR_AN_ITEM = 256  # a step encodes a tile or a clip for each that many of max_num_batched_tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """What a scheduler may use. Most of these are the engine's options."""

    num_pages: int
    max_model_len: int
    block_size: int = 16
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 2048
    enable_prefix_caching: bool = True
    batch_scheduler_policy: str = "max_utilization"
    eos_token_ids: Collection[int] = ()
    window: int | None = None  # the most keys that a token sees in any layer. Pages behind it are freed
    sinks: int = 0  # leading tokens that it sees beside those. Their pages are kept
    max_loras: int = 0
    num_encoder_pages: int = 0
    max_num_encoder_tokens: int = 2048  # that a step encodes, unless one medium has more
    num_host_blocks: int = 0  # of the host's tier
    host_block_pages: int = 1

    def __post_init__(self) -> None:
        for name in ("num_pages", "max_model_len", "block_size", "max_num_batched_tokens", "max_num_encoder_tokens"):
            checks.integer(name, getattr(self, name), 1)
        checks.integer("max_num_seqs", self.max_num_seqs, 1, MOST_ROWS)
        checks.integer("max_loras", self.max_loras, 0, MOST_LORAS)
        checks.integer("num_encoder_pages", self.num_encoder_pages, 0)
        checks.integer("host_block_pages", self.host_block_pages, 1)
        if checks.integer("num_host_blocks", self.num_host_blocks, 0) and not self.enable_prefix_caching:
            raise InvalidInputError("num_host_blocks needs enable_prefix_caching")
        checks.one_of("batch_scheduler_policy", self.batch_scheduler_policy, POLICIES)
        object.__setattr__(self, "eos_token_ids", tuple(self.eos_token_ids))
        if self.window is not None:
            checks.integer("window", self.window, 1)
        if checks.integer("sinks", self.sinks, 0) and self.window is None:
            raise InvalidInputError("sinks needs a window")
        if self.max_model_len > (held := self.num_pages * self.block_size) and not self.holds_windows(1):
            raise InvalidInputError(f"max_model_len is {self.max_model_len}, but the pages hold only {held} tokens")

    def pages_for[T: (int, np.ndarray)](self, tokens: T) -> T:
        return (tokens + self.block_size - 1) // self.block_size

    def chain(self, key: bytes, tokens: bytes, marks: Mapping[int, bytes] | None) -> bytes:
        """The keys of the full pages of `tokens`. A replay, which has no real tokens, makes them its own way."""
        return pages.chain(key, tokens, self.block_size * TOKEN.itemsize, marks)

    @property
    def sink_pages(self) -> int:
        return self.pages_for(self.sinks)

    def kept(self, table: Pages, dropped: int) -> Pages:
        """The pages of a table that has dropped that many."""
        return np.concatenate([table[: self.sink_pages], table[self.sink_pages + dropped :]]) if dropped else table

    def pages_behind[T: (int, np.ndarray)](self, position: T) -> T:
        """How many pages after the sinks' are of no more use to a row whose next token has this position.

        It keeps one token more than the window needs, since a draft head reads the state of the token before.
        """
        if self.window is None:
            return position * 0
        behind = (position - self.window) // self.block_size - self.sink_pages
        return behind * (behind > 0)

    def holds_windows(self, rows: int) -> bool:
        """Whether that many rows can run side by side to any length."""
        return (
            self.window is not None and rows * window_pages(self.window, self.sinks, self.block_size) <= self.num_pages
        )

    def span(self, rows: int) -> int:
        """The most pages that each row of a group of that many holds: sinks, a window and a chunk, if they fit."""
        if self.window is None or not self.holds_windows(rows):
            return self.num_pages
        wanted = window_pages(self.window + self.max_num_batched_tokens - 1, self.sinks, self.block_size)
        return min(wanted, self.num_pages // rows)


def limits_of(info: EngineInfo, **policy: Any) -> Limits:
    """Those of a started engine. `policy` has the options that do not bound a request."""
    return Limits(
        num_pages=info.kv_cache_tokens // info.block_size,
        max_model_len=info.max_model_len,
        block_size=info.block_size,
        max_num_seqs=info.max_num_seqs,
        max_num_batched_tokens=info.max_num_batched_tokens,
        eos_token_ids=info.eos_token_ids,
        window=info.window,
        sinks=info.sink_token_length if info.window else 0,
        max_loras=info.max_loras,
        num_encoder_pages=info.encoder_pages,
        max_num_encoder_tokens=encoder_budget(info.encoder, info.max_num_batched_tokens),
        **policy,
    )


def encoder_budget(encoder: EncoderInfo | None, max_num_batched_tokens: int) -> int:
    """In tokens of output. Inputs of a fixed shape go by their number, as that output says little of their cost."""
    if encoder is None or encoder.ragged:
        return max_num_batched_tokens
    return encoder.length * max(max_num_batched_tokens // _TOKENS_FOR_AN_ITEM, 1)


def window_pages(window: int, sinks: int, block_size: int) -> int:
    """The fewest with which a row can go on for ever."""
    return -(-sinks // block_size) + -(-window // block_size) + 1


class Job(NamedTuple):
    """A request as it waits. Jobs are served in the order of their ranks."""

    rank: tuple[int, int]  # priority, then arrival
    request: Request
    prompt: bytes
    ends: frozenset[int]
    limit: int  # of the prompt and output together
    keys: bytes  # the root key, then one for each full page; empty without prefix caching
    output: bytes = b""  # from before it was last preempted
    num_cached_tokens: int | None = None  # of its first run, if it has had one
    borrows: bool = True  # whether it may take pages from the prefix cache
    guess: bytes = b""  # the pages that its prefix was last seen in
    choice: int = 0
    followers: tuple["Job", ...] = ()  # the other choices of its group, while it waits
    carried: int = 0
    fetches: int = 0  # from the host's tier, since it last ran

    @property
    def known(self) -> int:
        return (len(self.prompt) + len(self.output)) // TOKEN.itemsize

    @property
    def fork_at(self) -> int:
        """The first position that each choice of a group computes for itself."""
        return len(self.prompt) // TOKEN.itemsize - 1

    def resumes_at(self, cached: int) -> int:
        """The first position that any choice computes: a preempted leader's hit may reach into its output."""
        return min(cached, self.fork_at) if self.followers else cached


class Fork(NamedTuple):
    """A row has taken up another's pages, and no plan has said so yet."""

    row: int
    places: tuple[int, ...] | None  # those of its table that changed; None if the row is new to the runner
    copy: tuple[int, int] | None
    parent: int


class Inbound(NamedTuple):
    """A prefix that is held for a request while some of it is on its way to the device, and until it is admitted."""

    pages: Pages
    awaited: Mapping[bytes, int]  # from a key to its place in `pages`
    blocks: tuple[int, ...] = ()  # of the host's tier, if they come from there


class Columns(NamedTuple):
    """A value for each row. There are no phases: a row's work is `promised - computed`, be it a prompt or a token."""

    since: Int64[np.ndarray, " rows"]  # the plan that admitted it, so results of older plans are not its own; or VACANT
    known: Int64[np.ndarray, " rows"]  # tokens that have been committed, the prompt included
    promised: Int64[np.ndarray, " rows"]  # and those that plans in flight will sample
    computed: Int64[np.ndarray, " rows"]  # tokens that plans have been made for
    ahead: Int64[np.ndarray, " rows"]  # the most drafts that plans in flight may add to those three
    limit: Int64[np.ndarray, " rows"]
    last: Int64[np.ndarray, " rows"]  # the last known token
    recent: Int64[np.ndarray, " rows"]  # known tokens that are not yet in `outputs`
    cached: Int64[np.ndarray, " rows"]  # tokens that the prefix cache supplied when the request first ran
    borrowed: Int64[np.ndarray, " rows"]  # pages that it supplied this time
    own_ends: Int64[np.ndarray, " rows"]  # 1 if it has stop tokens beside the model's
    held: Int64[np.ndarray, " rows"]  # pages in its table
    dropped: Int64[np.ndarray, " rows"]  # those of them that it has freed: the ones between its sinks and its window
    span: Int64[np.ndarray, " rows"]  # the most that it may have beside those
    filled: Int64[np.ndarray, " rows"]  # pages that committed plans have filled
    sealed: Int64[np.ndarray, " rows"]  # those of them that have been offered to the prefix cache
    leads: Int64[np.ndarray, " rows"]  # the prompt's length, while the rest of its group waits for it; else 0
    beam: Int64[np.ndarray, " rows"]  # SEARCHING, OFFERED, or 0 if it is no beam
    carried: Int64[np.ndarray, " rows"]
    slot: Int64[np.ndarray, " rows"]  # its adapter's, counted from 1; 0 if it has none


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class State:
    """Opaque, but for the counts below. Transitions return a new state and leave this one as it is."""

    limits: Limits
    pool: PagePool
    waiting: Queue
    jobs: tuple[Job | None, ...]  # by row, as the next five are
    names: Shaped[np.ndarray, " rows"]  # request ids
    outputs: tuple[bytes, ...]
    tables: tuple[bytes, ...]
    recent: Int32[np.ndarray, "rows RECENT"]
    table: Int64[np.ndarray, "columns rows"]
    num_arrivals: int
    num_plans: int
    last_committed: int
    num_preemptions: int
    groups: Mapping[str, tuple[int, ...]]  # the rows of each running request with choices or beams, leader first
    forks: tuple[Fork, ...]
    slots: Slots
    media: MediaPool
    host: HostPool | None
    inbound: Mapping[str, Inbound]  # by request id, the oldest first
    pins: Mapping[str, Pages]  # the same, for pages on their way to another server

    @property
    def columns(self) -> Columns:
        return Columns(*self.table)

    @property
    def num_waiting(self) -> int:
        return len(self.waiting)

    @property
    def num_running(self) -> int:
        return int(np.count_nonzero(self.columns.since != VACANT))

    @property
    def num_free_pages(self) -> int:
        return len(self.pool.free)


def initial_state(limits: Limits) -> State:
    rows = limits.max_num_seqs
    table = np.zeros((len(Columns._fields), rows), np.int64)
    Columns(*table).since[:] = VACANT
    by_row = (
        (None,) * rows,
        frozen(np.full(rows, "", object)),
        (b"",) * rows,
        (b"",) * rows,
        frozen(np.zeros((rows, RECENT), TOKEN)),
    )
    pool, tier = pages.empty_pool(limits.num_pages), None
    if limits.num_host_blocks:
        pool = pool._replace(evicted=())
        tier = host.empty_pool(limits.num_host_blocks, limits.host_block_pages, limits.num_pages)
    rare = slots.empty(limits.max_loras), media.empty_pool(limits.num_encoder_pages), tier
    return State(limits, pool, Queue(), *by_row, frozen(table), 0, 0, 0, 0, {}, (), *rare, {}, {})


class Draft:
    """A writable copy of a state. It lives inside one transition, so each column is copied once."""

    def __init__(self, state: State) -> None:
        self.limits, self.pool, self.waiting = state.limits, state.pool, state.waiting
        self.jobs, self.names, self.outputs, self.tables = state.jobs, state.names, state.outputs, list(state.tables)
        self._recent, self._table = state.recent, state.table.copy()
        self.columns = Columns(*self._table)
        self.num_arrivals, self.num_plans = state.num_arrivals, state.num_plans
        self.last_committed, self.num_preemptions = state.last_committed, state.num_preemptions
        self.groups, self.forks, self.slots, self.media = state.groups, state.forks, state.slots, state.media
        self.host, self.inbound, self.pins = state.host, state.inbound, state.pins

    def freeze(self) -> State:
        rows = self.jobs, self.names, self.outputs, tuple(self.tables), self._recent, frozen(self._table)
        counts = self.num_arrivals, self.num_plans, self.last_committed, self.num_preemptions
        rare: Any = self.groups, self.forks, self.slots, self.media, self.host, self.inbound, self.pins
        return State(self.limits, self.pool, self.waiting, *rows, *counts, *rare)

    def job(self, row: int) -> Job:
        job = self.jobs[row]
        assert job is not None, f"row {row} is vacant"
        return job

    def group(self, row: int) -> tuple[int, ...]:
        return self.groups.get(self.names[row], (row,))

    def output(self, row: int) -> bytes:
        return self.outputs[row] + self._recent[row, : self.columns.recent.item(row)].tobytes()

    def tokens(self, row: int, start: int, stop: int) -> bytes:
        prompt, start, stop = self.job(row).prompt, start * TOKEN.itemsize, stop * TOKEN.itemsize
        if stop <= len(prompt):
            return prompt[start:stop]
        return prompt[start:] + self.output(row)[max(start - len(prompt), 0) : stop - len(prompt)]

    def append(self, rows: Int[np.ndarray, " rows"], tokens: Int[np.ndarray, " rows"]) -> None:
        columns, outputs, recent = self.columns, list(self.outputs), self._recent.copy()
        recent[rows, columns.recent[rows]] = columns.last[rows] = tokens
        columns.known[rows] += 1
        columns.recent[rows] += 1
        full = (columns.recent == RECENT).nonzero()[0]
        for row in full.tolist():
            outputs[row] += recent[row].tobytes()
        columns.recent[full] = 0
        self.outputs, self._recent = tuple(outputs), frozen(recent)

    def seal(self, rows: Iterable[int]) -> None:
        """Offers these rows' filled pages to the prefix cache. Nothing writes to them again."""
        if not self.limits.enable_prefix_caching:
            return
        size, width, new_keys, new_pages, predecessors = self.limits.block_size, PAGE.itemsize, b"", b"", b""
        for row in rows:
            job, start, stop = self.job(row), self.columns.sealed.item(row), self.columns.filled.item(row)
            keys, table = job.keys, self.tables[row]
            if (have := len(keys) // KEY_BYTES - 1) < stop:
                tokens = self.tokens(row, have * size, stop * size)
                marks = media.marks(job.request.media, size, have) if job.request.media else None
                keys += self.limits.chain(keys[-KEY_BYTES:], tokens, marks)
                self.jobs = _with(self.jobs, row, job._replace(keys=keys))
            runs = [(start, stop)]
            if dropped := self.columns.dropped.item(row):  # one that was dropped in flight may be another's by now
                sinks = self.limits.sink_pages
                runs = [(start, min(stop, sinks)), (max(start, sinks + dropped), stop)]
            for first, end in runs:
                new_keys += keys[(first + 1) * KEY_BYTES : (end + 1) * KEY_BYTES]
                new_pages += (run := table[first * width : end * width])
                before = max(first - 1, 0) * width  # a first page is its own predecessor
                predecessors += (table[before : before + width] + run)[: len(run)]
            self.columns.sealed[row] = stop
        self.pool = pages.remember(self.pool, pages.unpack(new_pages), new_keys, pages.unpack(predecessors))

    def retain(self, row: int, places: Pages) -> None:
        """Applies its request's retention priorities to pages that a row is about to free."""
        table = pages.unpack(self.tables[row])
        self.pool = retention.mark(self.pool, self.job(row).request, table, places, self.limits.block_size)

    def let_go(self, names: Iterable[str]) -> None:
        """Ends the inbound transfers of these requests, if they have any."""
        for name in [name for name in names if name in self.inbound]:
            self.inbound = dict(self.inbound)
            self.pool = pages.release(self.pool, self.inbound.pop(name).pages)

    def requeue(self, row: int, *, borrows: bool) -> None:
        """Sends a row's request back to the queue with its committed output. A token in flight is sampled again."""
        jobs = []
        for member in self.group(row):
            self.seal([member])
            jobs.append(
                self.job(member)._replace(
                    output=self.output(member),
                    num_cached_tokens=self.columns.cached.item(member),
                    borrows=borrows,
                    guess=self.tables[member],
                    carried=self.columns.carried.item(member),
                    fetches=0,
                )
            )
            self.vacate(member)
        self.waiting = self.waiting.changed(add=[jobs[0]._replace(followers=tuple(jobs[1:]))])

    def inherit(self, row: int, parent: int) -> None:
        """Gives a row the output of another of the same length."""
        self.jobs = _with(self.jobs, row, self.job(row)._replace(keys=self.job(parent).keys))
        self.outputs = _with(self.outputs, row, self.output(parent))
        self.columns.recent[row], self.columns.sealed[row] = 0, self.columns.sealed[parent]

    def occupy(self, row: int, job: Job, table: bytes) -> None:
        self.jobs, self.names = _with(self.jobs, row, job), pages.updated(self.names, row, job.request.request_id)
        self.outputs, self.tables[row] = _with(self.outputs, row, job.output), table

    def vacate(self, row: int) -> None:
        """Frees the row and its pages at once: plans run in order, so one in flight is done before they are reused."""
        if self.columns.sealed[row] < self.columns.filled[row]:
            self.seal([row])
        request, table, dropped = self.job(row).request, pages.unpack(self.tables[row]), self.columns.dropped.item(row)
        if request.retention:
            self.retain(row, self.limits.kept(np.arange(len(table)), dropped))
        self.pool = pages.release(self.pool, self.limits.kept(table, dropped))
        if self.groups and (name := self.names[row]) in self.groups:
            groups = {**self.groups, name: tuple(other for other in self.groups[name] if other != row)}
            self.groups = {name: rows for name, rows in groups.items() if rows}
            self.forks = tuple(fork for fork in self.forks if fork.row != row)
        if request.adapter is not None:
            self.slots = slots.used(self.slots, self.columns.slot.item(row) - 1, request.adapter)
        if request.request_id in self.media.held and request.request_id not in self.groups:
            self.media = media.release(self.media, request.request_id)
        self.jobs, self.tables[row] = _with(self.jobs, row, None), b""
        self._table[:, row] = 0
        self.columns.since[row] = VACANT


def _with[T](values: tuple[T, ...], row: int, value: T) -> tuple[T, ...]:
    changed = list(values)
    changed[row] = value
    return tuple(changed)
