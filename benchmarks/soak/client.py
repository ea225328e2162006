"""A client process: it sends its share of the load, and gives each request a fate or reports a breach."""

import asyncio
import contextlib
import math
import random
import time
from collections import Counter
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import uvloop

from benchmarks.soak.asks import MANNERS, PATIENT, Answer, Ask, BreachError, Fate, RefusedError, Workload
from benchmarks.soak.by_grpc import Grpc
from benchmarks.soak.by_http import Http

OVERLOAD = 2  # requests that are offered for each one that is served
_SMOOTHING_SECONDS = 0.5  # over which the served rate is measured
_MOST_OPEN = 3  # times the server's room. So a client that was held up catches up at a pace
_TICK_SECONDS = 0.005
_MOST_BREACHES = 100  # of a server that has died, say

_served: MutableSequence[int]  # by each client, in memory that they share


@dataclass(frozen=True, kw_only=True)
class Job:
    url: str
    address: str
    workload: Workload
    name: str
    number: int  # among the clients
    room: int  # its share of the requests that the server can hold
    requests: float
    seconds: float
    burst: bool  # it begins with as many requests at once as it will ever have open
    patience: float  # seconds for a request to end
    answers: dict[str, str]  # to the fixed prompts, if they must be the same in any batch


@dataclass
class Tally:
    sent: int = 0
    fates: Counter[tuple[str, str, Fate]] = field(default_factory=Counter)  # by protocol and manner
    breaches: Counter[str] = field(default_factory=Counter)
    cpu_seconds: list[float] = field(default_factory=list)  # of each client

    def __add__(self, other: Self) -> "Tally":
        return Tally(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def count(self, fate: Fate, *, protocol: str | None = None, patient: bool = False) -> int:
        return sum(
            count
            for (by, manner, met), count in self.fates.items()
            if met == fate and protocol in (None, by) and (manner in PATIENT or not patient)
        )


class Caller:
    """Make it in the running event loop."""

    def __init__(self, url: str, address: str) -> None:
        self._http, self._grpc = Http(url), Grpc(address)

    async def close(self) -> None:
        await self._http.close()
        await self._grpc.close()

    async def answer(self, ask: Ask) -> Answer:
        answer = Answer(ask)
        async with contextlib.aclosing(self._transport(ask).call(ask)) as pieces:
            async for piece in pieces:
                answer.add(piece)
                if ask.manner == "slow":
                    await asyncio.sleep(ask.wait)
        answer.check_whole()
        return answer

    async def fate(self, ask: Ask, answers: dict[str, str]) -> Fate:
        if ask.manner == "drop":
            await self._transport(ask).drop(ask)
            return "cancelled"
        try:
            async with asyncio.timeout(ask.wait if ask.manner == "cancel" else None):
                answer = await self.answer(ask)
        except TimeoutError:
            if ask.manner != "cancel":
                raise
            return "cancelled"
        except RefusedError as error:
            if error.fate == "refused" or (error.fate == "bad" and ask.flaw):
                return error.fate
            raise BreachError(f"it failed with {error}") from None
        if ask.flaw:
            raise BreachError(f"bad input was served ({ask.flaw})")
        if answer.text != answers.get(ask.prompt, answer.text):
            raise BreachError("a fixed prompt got another answer under load")
        return "served"

    def _transport(self, ask: Ask) -> Grpc | Http:
        return self._grpc if ask.protocol.endswith("grpc") else self._http


def share(served: MutableSequence[int]) -> None:
    global _served
    _served = served


def run(job: Job) -> Tally:
    began = time.process_time()
    tally = uvloop.run(_run(job))
    tally.cpu_seconds.append(time.process_time() - began)
    return tally


async def _run(job: Job) -> Tally:
    """Arrivals are random, and wait for no reply. Their rate follows the rate at which the server serves."""
    caller, tally, tasks = Caller(job.url, job.address), Tally(), set()
    draw, chance = random.Random(job.name), np.random.default_rng(job.number)

    async def follow(ask: Ask) -> None:
        try:
            async with asyncio.timeout(job.patience):
                fate = await caller.fate(ask, job.answers)
        except TimeoutError:
            tally.breaches[f"{ask.protocol}: it never ended"] += 1
        except Exception as error:
            tally.breaches[f"{ask.protocol}: {_describe(error)}"] += 1
        else:
            tally.fates[ask.protocol, ask.manner, fate] += 1
            _served[job.number] += fate == "served" and ask.manner in PATIENT

    for_each_served = OVERLOAD / sum(MANNERS[manner] for manner in PATIENT) / len(_served)
    owed, seen, then = float(OVERLOAD * job.room), sum(_served), time.monotonic()
    deadline = then + job.seconds
    while tally.sent < job.requests and then < deadline and tally.breaches.total() < _MOST_BREACHES:
        await asyncio.sleep(_TICK_SECONDS)
        now, served = time.monotonic(), sum(_served)
        owed += (served - seen) * for_each_served
        due = chance.poisson(max(owed, 1) * -math.expm1((then - now) / _SMOOTHING_SECONDS))
        due = math.inf if job.burst and not tally.sent else due
        for _ in range(int(min(due, job.requests - tally.sent, _MOST_OPEN * job.room - len(tasks)))):
            tasks.add(task := asyncio.create_task(follow(job.workload.draw(draw, f"{job.name}-{tally.sent}"))))
            task.add_done_callback(tasks.discard)
            tally.sent, owed = tally.sent + 1, owed - 1
        seen, then = served, now
    await asyncio.gather(*tasks)
    try:
        await asyncio.wait_for(caller.close(), job.patience)
    except Exception as error:
        tally.breaches[f"triton_grpc: {_describe(error)}"] += 1
    return tally


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, BreachError) else " ".join(f"{type(error).__name__}: {error}".split())[:300]
