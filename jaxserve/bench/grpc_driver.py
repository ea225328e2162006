"""All that the benchmark knows of gRPC: how to ask a server what it is, and how to stream one request."""

import asyncio
import time
from collections.abc import AsyncGenerator, MutableSequence
from typing import Any, Self

import grpc
import msgspec

from jaxserve.bench.target import ANSWER_SECONDS, RETRY_SECONDS, Message, ServerState, Target
from jaxserve.bench.workload import Limits, Sample
from jaxserve.errors import GenerationError
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceStub

_CHANNEL_OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),  # a connection of its own: a server spreads those over its front ends
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),  # they can spin as a server begins to drain
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class Connection:
    """A call that fails raises `GenerationError`, with the server's reason."""

    def __init__(self, target: Target) -> None:
        self._channel = grpc.aio.insecure_channel(f"dns:///{target.address}", _CHANNEL_OPTIONS)
        self._stub = InferenceStub(self._channel)
        self._metadata = tuple(target.headers.items())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._channel.close()

    async def state(self, wait: float = 0) -> ServerState:
        """Tries for `wait` seconds to reach a server that is not ready yet."""
        info = await self._info(wait)
        engine = {name: getattr(info, name) for name in info.DESCRIPTOR.fields_by_name if name != "stats"}
        engine |= {name: list(value) for name, value in engine.items() if isinstance(value, MutableSequence)}
        limits = msgspec.convert(engine, Limits)
        return ServerState(engine, limits, (info.stats.compiles_since_ready, info.stats.preemptions))

    async def _info(self, wait: float) -> pb.InfoResponse:
        """gRPC itself waits for a connection. A server that is loading has one, and says that it is unavailable."""
        deadline = time.monotonic() + wait
        while True:
            timeout = deadline - time.monotonic() + RETRY_SECONDS if wait else ANSWER_SECONDS
            try:
                return await self._stub.Info(
                    pb.InfoRequest(), timeout=timeout, wait_for_ready=wait > 0, metadata=self._metadata
                )
            except grpc.aio.AioRpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE or time.monotonic() + RETRY_SECONDS >= deadline:
                    raise _failure(error) from None
            await asyncio.sleep(RETRY_SECONDS)

    async def stream(self, sample: Sample, salt: str) -> AsyncGenerator[Message]:
        prompt: dict[str, Any] = {"prompt" if isinstance(sample.prompt, str) else "prompt_token_ids": sample.prompt}
        params = pb.SamplingParams(max_tokens=sample.output_len, temperature=0, ignore_eos=True)
        request = pb.GenerateRequest(**prompt, sampling_params=params, cache_salt=salt)
        call = self._stub.GenerateStream(request, metadata=self._metadata)
        try:
            async for response in call:
                tokens = sum(len(output.token_ids) for output in response.outputs)
                yield Message(tokens, response.num_prompt_tokens, response.num_cached_tokens)
        except grpc.aio.AioRpcError as error:
            raise _failure(error) from None
        finally:
            call.cancel()


def _failure(error: grpc.aio.AioRpcError) -> GenerationError:
    return GenerationError(f"{error.code().name}: {error.details()}")
