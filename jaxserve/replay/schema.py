"""What a recording holds, in version 1.

Every later release must read these records, so none may change its fields or their meaning. They are written out here,
apart from the scheduler's own types, which stay free to change. A new record or field needs a higher `VERSION`, and a
file of that version in `tests/replay/stored`. A new field also needs a default.

Requests and pins are numbered by their place in `Recording.names`. Full pages are numbered by their contents, as
`standins.py` says. Times are seconds of `time.monotonic`.
"""

from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import ArrayLike

VERSION = 1
MOST_STEPS = 1 << 20  # transitions
MOST_TOKENS = 1 << 26  # of one text
MOST_SAMPLES = 1 << 22  # of one plan

type Ints = bytes  # little-endian int32
type Longs = bytes  # int64
type Flags = bytes  # one byte each
type Marks = bytes  # pairs of float64: a retention priority, and its end
type Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
type Length = Annotated[int, Meta(ge=0, le=MOST_TOKENS)]
type Seconds = Annotated[float, Meta(ge=-1e12, le=1e12)]
type Word = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.+-]{1,64}\Z")]


def packed(values: ArrayLike, dtype: str = "<i4") -> bytes:
    return np.asarray(values, dtype).tobytes()


def unpacked(column: bytes, dtype: str = "<i4") -> np.ndarray:
    """Integers come as int64."""
    values = np.frombuffer(column, dtype)
    return values.astype(np.int64) if values.dtype.kind == "i" else values


class Record(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    pass


class Name(Record, frozen=True):
    id: str  # the engine's
    label: str | None = None  # the client's
    prompt: Ints | None = None  # this and the next hold real token ids, and only with `replay_tokens`
    outputs: dict[int, Ints] | None = None  # by choice

    def __post_init__(self) -> None:
        if any(len(tokens) % 4 for tokens in (self.prompt or b"", *(self.outputs or {}).values())):
            raise ValueError("token ids take 4 bytes each")


class Limits(Record, frozen=True):
    num_pages: Count
    max_model_len: Count
    block_size: Count
    max_num_seqs: Count
    max_num_batched_tokens: Count
    enable_prefix_caching: bool
    batch_scheduler_policy: Word
    window: Count | None
    sinks: Count
    max_loras: Count
    num_encoder_pages: Count
    max_num_encoder_tokens: Count
    num_host_blocks: Count
    host_block_pages: Count


class Medium(Record, frozen=True):
    start: Length | None
    length: Length


class Request(Record, frozen=True):
    name: int
    length: Length  # of the prompt
    pages: Ints  # the numbers of its full pages; none without prefix caching
    max_tokens: Count | None
    min_tokens: Count = 0
    priority: int = 0
    choices: Annotated[int, Meta(ge=1, le=1024)] = 1
    beams: bool = False
    scored: bool = False  # its prompt is
    adapter: int | None = None
    media: tuple[Medium, ...] = ()
    retention: tuple[tuple[Count | None, Count | None, int, float | None], ...] = ()  # start, end, priority, seconds


class Plan(Record, frozen=True):
    number: Count
    names: Ints  # for each sequence, as the next four are
    rows: Ints
    starts: Ints
    counts: Ints
    samples: Flags
    admitted: tuple[tuple[int, int, int], ...] = ()  # row, name, and tokens from the prefix cache
    new_pages: Ints = b""  # row, place and page
    copies: tuple[tuple[int, int], ...] = ()
    heirs: tuple[tuple[int, int], ...] = ()
    encodes: tuple[Ints, ...] = ()  # the encoder's pages for each medium
    lookahead: tuple[Longs, Longs, Longs] | None = None  # drafts, reach and slack

    def __post_init__(self) -> None:
        if {len(self.names), len(self.rows), len(self.starts), len(self.counts)} != {4 * len(self.samples)}:
            raise ValueError("a plan's columns differ in length")


# The snapshot.


class Job(Record, frozen=True):
    """One choice of a request."""

    name: int
    arrival: Count
    choice: Count = 0
    output_length: Length = 0
    output_pages: Ints = b""  # the numbers of the pages that its output has filled
    keyed: Count = 0  # pages whose keys it has
    first_cached: Count | None = None  # tokens from the prefix cache in its first run; None if it has had none
    borrows: bool = True
    guess: Ints = b""
    fetches: Count = 0


class Row(Record, frozen=True):
    row: Count
    job: Job
    table: Ints
    since: Count
    promised: Length
    computed: Length
    ahead: Count
    cached: Length
    borrowed: Length
    dropped: Length
    span: Count
    filled: Length
    sealed: Length
    leads: Length
    beam: Count
    slot: Annotated[int, Meta(ge=0, le=1 << 16)]


class Pool(Record, frozen=True):
    refs: Ints
    free: Ints  # in the order of eviction
    cached: Ints  # each page's number, or 0
    followers: Ints
    marks: Marks | None = None


class Host(Record, frozen=True):
    cached: Ints
    used: Longs
    offered: Flags
    marks: Marks | None
    loads: tuple[tuple[int, Ints], ...]  # a block, and its pages' numbers
    evicted: tuple[Ints, Ints, Marks]  # pages of the device that it has not been offered, and their numbers
    num_stored: Count
    num_loaded: Count


class Encoding(Record, frozen=True):
    name: int
    row: Count
    media: tuple[tuple[Medium, Ints], ...]  # each with its pages
    encoded: Count


class Inbound(Record, frozen=True):
    name: int
    pages: Ints
    awaited: Ints  # numbers
    places: Ints  # of those
    blocks: tuple[int, ...]


class Fork(Record, frozen=True):
    row: int
    places: tuple[int, ...] | None
    copy: tuple[int, int] | None
    parent: int


class Snapshot(Record, frozen=True):
    requests: tuple[Request, ...]
    waiting: tuple[tuple[Job, ...], ...]  # the choices of each, leader first
    rows: tuple[Row, ...]
    pool: Pool
    num_arrivals: Count
    num_plans: Count
    last_committed: Count
    num_preemptions: Count
    in_flight: tuple[Plan, ...] = ()
    held: tuple[tuple[int, Word], ...] = ()  # outside the scheduler, and why
    groups: tuple[tuple[int, tuple[int, ...]], ...] = ()
    forks: tuple[Fork, ...] = ()
    slots: tuple[tuple[int, int | None], ...] = ()  # each with its adapter, the least recently used first
    encoder_free: Ints = b""
    encodings: tuple[Encoding, ...] = ()
    host: Host | None = None
    inbound: tuple[Inbound, ...] = ()
    pins: tuple[tuple[int, Ints], ...] = ()


# The inputs: one for each transition.


class Submit(Record, frozen=True, tag="submit"):
    requests: tuple[Request, ...]


class Hold(Record, frozen=True, tag="hold"):
    held: tuple[tuple[int, Word], ...]


class Abort(Record, frozen=True, tag="abort"):
    names: tuple[int, ...]


class AbortChoice(Record, frozen=True, tag="abort_choice"):
    name: int
    choice: int


class Schedule(Record, frozen=True, tag="schedule"):
    pass


class Extend(Record, frozen=True, tag="extend"):
    drafts: Longs
    depths: Longs
    waits: Flags


class Commit(Record, frozen=True, tag="commit"):
    plan: Count
    count: Annotated[int, Meta(ge=0, le=MOST_SAMPLES)]  # of tokens
    places: Ints = b""  # of those whose stand-ins are not 0
    tokens: Ints = b""
    verified: tuple[Ints, Ints] | None = None  # drafted and accepted


class ForkBeams(Record, frozen=True, tag="fork_beams"):
    name: int
    parents: Ints
    tokens: Ints


class Tick(Record, frozen=True, tag="tick"):
    now: Seconds


class Moves(Record, frozen=True, tag="moves"):
    room: int


class Arrive(Record, frozen=True, tag="arrive"):
    pages: Ints  # numbers, here and in the next two


class Expect(Record, frozen=True, tag="expect"):
    name: int
    pages: Ints


class Pin(Record, frozen=True, tag="pin"):
    name: int
    pages: Ints


class Release(Record, frozen=True, tag="release"):
    names: tuple[int, ...]


class DropCache(Record, frozen=True, tag="drop_cache"):
    pass


type Input = (
    Submit | Hold | Abort | AbortChoice | Schedule | Extend | Commit | ForkBeams | Tick
    | Moves | Arrive | Expect | Pin | Release | DropCache
)  # fmt: skip


class Outcome(Record, frozen=True):
    """What the scheduler decided. A replay must give the same."""

    waiting: Count
    running: Count  # rows
    free_pages: Count
    plan: Plan | None = None
    ended: tuple[tuple[int, int, Word], ...] = ()  # name, choice and finish reason
    gone: tuple[int, ...] = ()  # the requests that have left it
    requeued: tuple[int, ...] = ()
    pages: tuple[Ints, ...] = ()  # of the device, that a transfer reads or writes
    stores: tuple[int, ...] = ()  # blocks of the host, as the next is
    loads: tuple[int, ...] = ()
    error: Word | None = None  # the type of what it raised


class Why(Record, frozen=True):
    """The policy's reasons for a plan."""

    waits: tuple[tuple[int, Word, int | None], ...] = ()  # name, reason, and whom it waits for
    rest: Word | None = None  # for the others in the queue
    blocker: int | None = None
    free_pages: Count = 0  # this and the next are from before the plan if it preempts, and else from after it
    # For each of pages, rows, adapter_slot and encoder_pages that was short: the largest holders, and their shares.
    holders: dict[Word, tuple[tuple[int, int], ...]] = {}


class Step(Record, frozen=True):
    at: Seconds
    input: Input
    outcome: Outcome
    why: Why | None = None


class Recording(Record, frozen=True):
    release: Word  # of jaxserve
    cause: Word
    epoch: Annotated[float, Meta(ge=-1e10, le=1e10)]  # the Unix time when `time.monotonic` was 0
    limits: Limits
    names: tuple[Name, ...]
    snapshot: Snapshot
    steps: Annotated[tuple[Step, ...], Meta(max_length=MOST_STEPS)]
