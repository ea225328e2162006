"""Gets a call its seat on a replica.

A seat is a request to Ray Serve that stays open as long as the call does, so Ray routes it, counts it for autoscaling
and waits for it before it removes the replica. The call's own bytes go straight to the replica's ports.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp

from jaxserve.errors import EngineStoppedError
from jaxserve.net.ports import Addresses
from jaxserve.replicas.policy import Mark

LOST = "the replica that had this request has stopped"


@dataclass(eq=False)
class Call:
    """What the router sees. It is in this process, and keeps the object to read `over`."""

    marks: Sequence[Mark]
    avoid: str | None = None  # a replica that has just failed it
    over: bool = False


class Seat(NamedTuple):
    name: str
    addresses: Addresses
    lost: asyncio.Future[Any]

    @contextlib.asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """Raises `EngineStoppedError` if the replica goes. A machine that dies closes no connection, but Ray knows."""
        try:
            async with asyncio.timeout(None) as deadline:

                def interrupt(_: object) -> None:
                    with contextlib.suppress(RuntimeError):  # the block has just ended
                        deadline.reschedule(0)

                self.lost.add_done_callback(interrupt)
                yield
        except (TimeoutError, aiohttp.ClientError):
            raise EngineStoppedError(LOST) from None


class Seats:
    def __init__(self, ask: Callable[[Call], Any]) -> None:
        """`ask` gives Ray's stream from `Replica.seat`."""
        self._ask = ask
        self._keepers: set[asyncio.Task[None]] = set()

    async def run[T](self, marks: Sequence[Mark], relay: Callable[[Seat], Awaitable[T]]) -> T:
        """`relay` raises `EngineStoppedError` only if the caller has had no reply yet, and then runs once more.

        Only once: a request that brings replicas down must not go round them all.
        """
        failed = None
        with contextlib.suppress(EngineStoppedError):
            async with self._seat(Call(marks)) as seat:
                failed = seat.name
                return await relay(seat)
        async with self._seat(Call(marks, failed)) as seat:
            return await relay(seat)

    @contextlib.asynccontextmanager
    async def _seat(self, call: Call) -> AsyncIterator[Seat]:
        found: asyncio.Future[Seat | None] = asyncio.Future()
        over: asyncio.Future[None] = asyncio.Future()
        self._keepers.add(keeper := asyncio.create_task(self._keep(call, found, over)))
        keeper.add_done_callback(self._keepers.discard)
        try:
            if (seat := await asyncio.shield(found)) is None:
                raise EngineStoppedError(LOST)
            yield seat
        finally:
            call.over = True
            over.set_result(None)

    async def _keep(self, call: Call, found: asyncio.Future[Seat | None], over: asyncio.Future[None]) -> None:
        """A task of its own, which no caller cancels: a seat that was given up on its way could stay taken for good."""
        try:
            stream = self._ask(call)
            name, addresses = await anext(stream)
        except Exception:  # Ray has many kinds for a replica that is gone, and logs the cause
            return found.set_result(None)
        lost = asyncio.ensure_future(anext(stream))  # nothing more comes but an error
        lost.add_done_callback(lambda _: lost.cancelled() or lost.exception())
        found.set_result(Seat(name, addresses, lost))
        await over
        stream.cancel()
        lost.cancel()
