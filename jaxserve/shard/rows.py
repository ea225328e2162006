"""Runs the router's requests on the runner, in the pages that they came with. It stands in for the scheduler."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxserve.config import EngineInfo
from jaxserve.errors import InvalidInputError
from jaxserve.request import Request, Scored
from jaxserve.runner.launched import Launched
from jaxserve.runner.step import Runner
from jaxserve.scheduler import media, pages
from jaxserve.scheduler.plan import IN_FLIGHT, Admission, Plan
from jaxserve.scheduler.state import TOKEN
from jaxserve.scheduler.step import NO_TOKEN
from jaxserve.shard.holdings import Holdings

_KEY = np.dtype(f"V{pages.KEY_BYTES}")
_NO_KEY = np.zeros((), _KEY)


@dataclass(slots=True, eq=False)
class Run:
    """One request's progress. Its cache is in its pages, so it can leave its row and take another at no cost."""

    request: Request
    pages: pages.Pages
    keys: np.ndarray  # of the prompt's full pages
    tokens: list[int]  # the prompt, and the output that has come back
    computed: int  # tokens that steps have been launched for
    row: int | None = None
    owed: int = 0  # tokens that have been launched for and not taken
    ready: deque[tuple[int, Scored]] = field(default_factory=deque)  # those of them that have come back
    prompt_logprobs: list[float] = field(default_factory=list)
    error: str | None = None

    @property
    def prompt_left(self) -> int:
        return max(len(self.request.prompt_token_ids) - self.computed, 0)

    def take(self) -> tuple[int, Scored]:
        self.owed -= 1
        return self.ready.popleft()


type Work = list[tuple[Run, int]]  # each with a number of tokens to compute


class Rows:
    def __init__(self, runner: Runner, info: EngineInfo) -> None:
        self._runner, self._info = runner, info
        self._seated: list[Run | None] = [None] * info.max_num_seqs
        self._live: set[Run] = set()
        self._holdings = Holdings(info)
        self._numbers = itertools.count(1)
        self._in_flight: deque[tuple[Launched, list[Run]]] = deque()
        # The hash of the prefix that each page ends. The router also offers the pages of prompts that failed part way.
        self._keys = np.zeros(info.kv_cache_tokens // info.block_size, _KEY)

    def begin(self, request: Request, blocks: Sequence[int], cached: int) -> Run:
        """Of the `cached` tokens, it takes those that the blocks do hold."""
        prompt, table, size = list(request.prompt_token_ids), np.array(blocks, pages.PAGE), self._info.block_size
        across = next((one.digest for one in request.media if one.start is None), None)
        root, marks = pages.root_key(None, request.adapter, across), media.marks(request.media, size)
        keys = np.frombuffer(pages.chain(root, np.array(prompt, TOKEN).tobytes(), size * TOKEN.itemsize, marks), _KEY)
        held = np.zeros(len(table) + 1, bool)
        held[: len(keys)] = self._keys[table[: len(keys)]] == keys
        held[-(-cached // size) :] = False  # they will be written, perhaps with NaN
        if cached and (self._info.max_loras or self._info.encoder):
            self._check_unshared(table[held.argmin() : -(-cached // size)])
        self._keys[table[~held[:-1]]] = _NO_KEY
        run = Run(request, table, keys, prompt, computed=min(cached, int(held.argmin()) * size, len(prompt) - 1))
        self._live.add(run)
        return run

    def runnable(self, runs: Iterable[Run]) -> list[Run]:
        """The first that can run together. None passes one that waits for a slot or for pages to take either."""
        chosen: list[Run] = []
        waits = False
        for run in runs:
            if len(chosen) == self._info.max_num_seqs:
                break
            if self._holdings.has(run.request) or (not waits and self._holdings.take(run.request, run.computed)):
                chosen.append(run)
            else:
                waits = True
        return chosen

    def release(self, runs: Iterable[Run]) -> None:
        """Steps run in order, so one in flight is done before its rows and pages are used again."""
        for run in runs:
            self._unseat(run)
            self._holdings.release(run.request)
            self._live.discard(run)

    def step(self, runs: Sequence[Run], work: Work) -> None:
        """Does the work, and waits until every token that `runs` are owed is ready. They may be as many as the rows.

        If all of them then decode, their next step is launched first, to run while the router is answered.
        """
        if work:
            self._collect(leave=0)  # a run that changes rows must know all its tokens
            self._launch_all(work, keep=runs)
        # A request's last token is never computed, and one that was put out of its row waits for its next turn.
        ahead = [(run, 1) for run in runs if run.row is not None and run.computed + 1 < _limit(run.request)]
        launched = 0 if any(run.prompt_left for run in runs) else self._launch_all(ahead, keep=runs)
        self._collect(leave=launched)

    def _check_unshared(self, rewritten: pages.Pages) -> None:
        """The router's prefix cache goes by tokens alone, so the same ones may stand for something else."""
        if len(rewritten) and any(np.isin(run.pages, rewritten).any() for run in self._live):
            raise InvalidInputError(
                "its cached blocks are in use with another adapter, image or encoder prompt: the router must keep to "
                "the shard's use_prefix_caching, which is false"
            )

    def _unseat(self, run: Run) -> None:
        if run.row is not None:
            self._seated[run.row], run.row = None, None

    def _launch_all(self, work: Work, keep: Sequence[Run]) -> int:
        """Gives the number of steps that it took."""
        count = 0
        for part in _parts(work, self._info.max_num_batched_tokens):
            self._collect(leave=2)
            plan = self._plan(part, keep)
            self._in_flight.append((self._runner.launch(plan), [run for run, _ in part]))
            count += 1
        return count

    def _plan(self, part: Work, keep: Sequence[Run]) -> Plan:
        admitted, changes = [], [np.zeros((0, 3), np.int64)]
        tokens: list[int] = []
        columns, encodes, holdings = [], [], self._holdings
        for run, count in part:
            if run.row is None:
                row = self._seat(run, keep)
                slot, reads = holdings.slot(run.request), holdings.media(run.request)
                admitted.append(Admission(row, run.request, np.array(run.tokens, TOKEN), slot=slot, media=reads))
                changes.append(np.stack([np.full_like(run.pages, row), np.arange(len(run.pages)), run.pages], axis=1))
            start, run.computed = run.computed, run.computed + count
            tokens += run.tokens[start : run.computed] or [IN_FLIGHT]
            encodes += holdings.reach(run.request, run.computed)
            samples = not run.prompt_left
            run.owed += samples
            columns.append((run.row, start, count, samples))
        rows, starts, counts, sampled = np.array(columns, np.int64).T
        return Plan(
            number=next(self._numbers),
            rows=rows,
            starts=starts,
            counts=counts,
            samples=sampled > 0,
            tokens=np.array(tokens, np.int64),
            admitted=tuple(admitted),
            new_pages=np.concatenate(changes),
            encodes=tuple(encodes),
        )

    def _seat(self, run: Run, keep: Sequence[Run]) -> int:
        if None not in self._seated:  # as when a health check comes between the steps of a full batch
            kept = set(keep)
            self._unseat(next(other for other in self._seated if other and other not in kept))
        row = run.row = self._seated.index(None)
        self._seated[row] = run
        return row

    def _collect(self, *, leave: int) -> None:
        """Waits for all but the last steps."""
        while len(self._in_flight) > leave:
            launched, runs = self._in_flight.popleft()
            plan, results = launched.plan, launched.wait()
            if results.prompts:
                by_row = dict(zip(plan.rows.tolist(), runs, strict=True))
                for row, detail in results.prompts:
                    by_row[row].prompt_logprobs += [scored[0][1] for scored in detail.prompt_logprobs or ()]
            sampled = itertools.compress(runs, plan.samples.tolist())
            for place, (run, token) in enumerate(zip(sampled, results.tokens.tolist(), strict=True)):
                if token < 0 or run.error:
                    run.error = run.error or self._runner.guides.failure(run.request.request_id) or NO_TOKEN
                    continue
                if len(run.tokens) == len(run.request.prompt_token_ids):
                    self._keys[run.pages[: len(run.keys)]] = run.keys  # only now: a NaN spreads back in its chunk
                run.tokens.append(token)
                run.ready.append((token, results.extras[place].logprobs or []))


def _limit(request: Request) -> int:
    return len(request.prompt_token_ids) + (request.params.max_tokens or 0)


def _parts(work: Work, most: int) -> Iterator[Work]:
    """Cuts work into steps: the router rounds its budget up, and its flags may allow more than ours."""
    part: Work = []
    room = most
    for run, left in sorted(work, key=lambda entry: entry[1] > 1):
        while left:
            part.append((run, count := min(left, room)))
            left, room = left - count, room - count
            if not room:
                yield sorted(part, key=lambda entry: entry[1] > 1)
                part, room = [], most
    if part:
        yield part
