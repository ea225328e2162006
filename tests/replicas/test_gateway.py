"""The gateway in front of a real server, with a stand-in for Ray."""

import asyncio
import contextlib
import json

import aiohttp
import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from jaxserve.config import EngineOptions
from jaxserve.frontends.options import ServerOptions
from jaxserve.net import ports
from jaxserve.replicas import gateway
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceStub
from tests.server.fake_engine import HOLD
from tests.server.harness import ask, tokens

KEY = (("authorization", "Bearer secret"),)
HELD = {"prompt": [50, 60], "max_tokens": 4, "seed": HOLD, "stream": True}


class Stream:
    def __init__(self, fleet, seat):
        self.seat, self.end = seat, asyncio.Future()
        fleet.streams.append(self)

    async def __anext__(self):
        seat, self.seat = self.seat, None
        return seat or await self.end

    def cancel(self):
        self.end.cancel()


class Fleet:
    key, wanted = "inner", 1

    def __init__(self, server, nowhere):
        self.server, self.streams, self.has_dead_one = server, [], False
        self.live = ports.Addresses(server.url.removeprefix("http://"), server.address, None)
        self.dead = ports.Addresses(nowhere, nowhere, None)

    def seat(self, call):
        return Stream(self, ("dead", self.dead) if self.has_dead_one and call.avoid != "dead" else ("live", self.live))

    def running(self):
        return 1

    async def metrics(self):
        return [(name, self.server.http("/metrics").read().decode()) for name in "ab"]


@pytest.fixture
def through_gateway(echo_server):
    """Runs `check(fleet, http, stub)`. Every seat must then be given back."""

    async def run(check):
        server = ServerOptions(port=0, grpc_port=0, metrics_port=0, api_key=["secret"], root_path="/llm")
        with ports.reserve_all(server) as addresses, ports.reserve("127.0.0.1", 0) as nowhere:
            fleet = Fleet(echo_server, nowhere)
            serving = asyncio.create_task(gateway.serve(fleet, EngineOptions(model="-"), server, addresses))
            async with aiohttp.ClientSession(f"http://{addresses.http}", headers=KEY) as http, asyncio.timeout(60):
                while not serving.done():
                    with contextlib.suppress(aiohttp.ClientError):
                        if (await http.get("/llm/health")).status == 200:
                            break
                    await asyncio.sleep(0.01)
                async with grpc.aio.insecure_channel(str(addresses.grpc), [("grpc.enable_http_proxy", 0)]) as channel:
                    await check(fleet, http, InferenceStub(channel))
                    while not all(stream.end.done() for stream in fleet.streams):
                        await asyncio.sleep(0.01)
                    await asyncio.to_thread(echo_server.wait_until_idle)
            serving.cancel()
            await asyncio.wait([serving])

    (echo_server.folder / "release").unlink(missing_ok=True)
    return lambda check: asyncio.run(run(check))


async def status_of(call):
    with pytest.raises(grpc.RpcError) as caught:
        await call
    return caught.value.code().name, caught.value.details()


@pytest.mark.parametrize("has_dead_one", [False, True])
def test_replies_and_errors_are_the_replicas(through_gateway, echo_server, has_dead_one):
    async def check(fleet, http, stub):
        fleet.has_dead_one = has_dead_one
        assert tokens([reply async for reply in stub.GenerateStream(ask(max_tokens=4), metadata=KEY)]) == [5, 6, 7, 5]
        assert (await stub.Info(pb.InfoRequest(), metadata=KEY)).vocab_size == 512
        code, details = await status_of(stub.Generate(ask(top_p=7), metadata=KEY))
        assert code == "INVALID_ARGUMENT" and "top_p" in details
        for body in ({"prompt": "hello", "max_tokens": 3}, {"prompt": "hello", "top_p": 7}, b"{"):
            direct = echo_server.http("/v1/completions", body)
            relayed = await http.post("/v1/completions", **{"data" if body == b"{" else "json": body})
            wanted, got = json.load(direct), await relayed.json()
            assert relayed.status == direct.status
            assert [got.get(name) for name in ("choices", "error")] == [wanted.get(n) for n in ("choices", "error")]
        events = await (await http.post("/v1/completions", json=HELD | {"seed": 0})).text()
        assert events.startswith("data: {") and events.endswith("}\n\ndata: [DONE]\n\n")

    through_gateway(check)


def test_a_call_that_meets_the_start_of_a_drain_goes_to_another_replica(through_gateway):
    """gRPC greets such a connection with SETTINGS and GOAWAY, after which its client would retry without end."""
    callers = []

    def greet(_, writer):
        callers.append(writer)
        writer.write(bytes.fromhex("000000 04 00 00000000  000008 07 00 00000000 00000000 00000002"))

    async def check(fleet, http, stub):
        draining = await asyncio.start_server(greet, "127.0.0.1", 0)
        address = ports.Address(*draining.sockets[0].getsockname())
        fleet.has_dead_one, fleet.dead = True, ports.Addresses(address, address, None)
        for _ in range(3):
            assert (await stub.Info(pb.InfoRequest(), metadata=KEY, timeout=10)).vocab_size == 512
        assert len(callers) == 3
        for each in (draining, *callers):
            each.close()

    through_gateway(check)


def test_the_gateway_itself_answers_for_keys_metrics_and_triton(through_gateway):
    async def check(fleet, http, stub):
        assert (await status_of(stub.Generate(ask())))[0] == "UNAUTHENTICATED"
        assert (await http.get("/v1/models", headers={"authorization": "Bearer inner"})).status == 401
        assert "Triton's API" in await (await http.post("/v2/models/ensemble/generate", json={})).text()
        assert (await http.get("/v2/health/live")).status == 200
        families = list(text_string_to_metric_families(await (await http.get("/metrics")).text()))
        (running,) = (family for family in families if family.name == "vllm:num_requests_running")
        assert [(one.labels["replica"], one.labels["model_name"]) for one in running.samples] == [
            ("a", "tiny"),
            ("b", "tiny"),
        ]
        assert not fleet.streams

    through_gateway(check)


@pytest.mark.parametrize("leaver", ["caller", "replica"])
def test_a_stream_ends_when_either_side_goes(through_gateway, echo_server, leaver):
    async def check(fleet, http, stub):
        call = stub.GenerateStream(ask(seed=HOLD, max_tokens=4), metadata=KEY)
        events = await http.post("/v1/completions", json=HELD)
        assert tokens([await call.read()]) == [5] and await events.content.readuntil(b"\n\n")
        assert echo_server.stats().running_requests == 2
        if leaver == "caller":
            call.cancel()
            events.close()
        else:  # as a lost machine does: Ray tells, and the connections stay open
            for stream in fleet.streams:
                stream.end.set_exception(RuntimeError("the node is dead"))
            assert await status_of(call.read()) == ("UNAVAILABLE", "the replica that had this request has stopped")
            assert json.loads((await events.content.read()).removeprefix(b"data: "))["error"]["code"] == 503
        assert len(fleet.streams) == 2

    through_gateway(check)
