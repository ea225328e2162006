"""How fast a prompt's pages move between two processes on one card, and whether that changes a token.

One process has the role both, and so also stands for a single server. The other is its generation server. They talk
over loopback, with no TLS. The weights are random. Times are medians.

    python benchmarks/split_serving.py benchmarks/shapes/8b --lengths 1024 8192
"""

import argparse
import asyncio
import gc
import itertools
import json
import multiprocessing
import os
import socket
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve import SamplingParams
from jaxserve.config import EngineOptions
from jaxserve.engine.client import EngineClient
from jaxserve.engine.loop import StepLoop
from jaxserve.frontends.options import ServerOptions
from jaxserve.metrics.table import Table
from jaxserve.metrics.transfers import Transfers
from jaxserve.net import ports
from jaxserve.request import Handover
from jaxserve.split import tickets
from jaxserve.split.role import Split

ROWS, BESIDE, CHUNK, QUEUE = 16, 8, 2048, 64
GREEDY = SamplingParams(max_tokens=16, temperature=0, ignore_eos=True)


def serve(options: EngineOptions, server: ServerOptions, table: Path, link: socket.socket, parent: Connection) -> None:
    os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.45"
    from jaxserve.engine.core import Engine
    from jaxserve.runner import batch, memory

    batch._GPU_TOKENS, batch._GPU_SAMPLES = (ROWS, CHUNK), (ROWS,)  # the sizes that are timed
    with table.open("rb+") as file:
        split = Split(server, options, Transfers(Table(file.fileno(), server.kv_role == "generation")))
    engine = Engine(split.engine_options, None, warm=True)
    if server.context_peers:
        parent.recv()  # its peer is up
    split.join(engine)
    gc.freeze()
    parent.send((engine.info, memory.size_of(engine.runner.forward.cache) // engine.info.kv_cache_tokens))
    StepLoop(engine, [link], QUEUE, split=split).run()
    split.close()


async def run(client: EngineClient, prompt: list[int], handover: Handover | None = None) -> tuple[float, list[int]]:
    """The seconds to the first token, and the tokens."""
    params = replace(GREEDY, max_tokens=1) if handover and handover.keep else GREEDY
    with await client.open(prompt, params, handover=handover) as stream:
        result = await stream.whole()
    return stream.progress.first_token - stream.progress.arrived, result.outputs[0].token_ids


async def gaps_beside(client: EngineClient, work: Callable[[], Awaitable[object]]) -> str:
    """Of the tokens of rows that decode meanwhile."""
    params = replace(GREEDY, max_tokens=None)
    streams, times = [await client.open([5 + row], params) for row in range(BESIDE)], []
    for _ in range(4):
        await anext(streams[0])

    async def follow() -> None:
        async for _ in streams[0]:
            times.append(time.monotonic())

    following = asyncio.create_task(follow())
    await asyncio.sleep(0.05)
    await work()
    following.cancel()
    for stream in streams:
        stream.close()
    gaps = 1000 * np.diff(times)
    return f"{len(gaps)} steps, median {np.median(gaps):.1f} ms, longest {gaps.max():.1f} ms"


async def measure(clients: list[EngineClient], counts: Transfers, token_bytes: int, args: argparse.Namespace) -> bool:
    (single, generation), seeds, all_same = clients, itertools.count(), True

    def prompt(length: int) -> list[int]:
        return np.random.default_rng(next(seeds)).integers(single.info.vocab_size, size=length).tolist()

    async def kept(tokens: list[int]) -> tuple[float, Handover]:
        handover = tickets.issue(single.info.kv_instance)
        return (await run(single, tokens, handover))[0], handover._replace(keep=False)

    await run(generation, prompt(max(args.lengths)))  # the first blocks pin their host memory
    for length in args.lengths:
        rounds, same_as_cached, same_as_cold = [], 0, 0
        for _ in range(args.rounds):
            alone, cold = await run(single, tokens := prompt(length))
            _, cached = await run(single, tokens)
            _, claim = await kept(tokens)
            seconds, pages = counts.seconds.read(), counts.received_pages.read()
            claimed, moved = await run(generation, tokens, claim)
            seconds, pages = counts.seconds.read() - seconds, counts.received_pages.read() - pages
            whole, _ = await run(generation, prompt(length))
            rounds.append((alone, seconds, claimed, whole))
            same_as_cached, same_as_cold = same_as_cached + (moved == cached), same_as_cold + (moved == cold)
        alone, seconds, claimed, whole = 1000 * np.median(rounds, axis=0)
        size, all_same = pages * single.info.block_size * token_bytes, all_same and same_as_cached == args.rounds
        print(
            f"{length} tokens: {size / 2**20:.0f} MiB in {seconds:.0f} ms, {size / seconds / 1e6:.2f} GB/s\n"
            f"  first token: one server {alone:.0f} ms, split {whole:.0f} ms, generation_only {claimed:.0f} ms\n"
            f"  of {args.rounds} outputs, one server gave {same_as_cached} after a prefix hit, {same_as_cold} cold",
            flush=True,
        )
    tokens = prompt(length := max(args.lengths))
    _, claim = await kept(tokens)
    for name, client, work in (
        ("nothing", generation, lambda: asyncio.sleep(0.3)),
        (f"{length} tokens that arrive", generation, lambda: run(generation, tokens, claim)),
        (f"{length} tokens that one server computes", single, lambda: run(single, prompt(length))),
    ):
        print(f"{BESIDE} rows decoding beside {name}: {await gaps_beside(client, work)}", flush=True)
    stats = [await client.stats() for client in clients]
    held, compiles = sum(s.total_pages - s.free_pages for s in stats), sum(s.compiles_since_ready for s in stats)
    print(f"{counts.recomputed.read():.0f} prompts recomputed, {held} pages still held, {compiles} late compiles")
    return all_same and not (held or counts.recomputed.read())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 8192])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--options", type=json.loads, default={}, help="engine options, as JSON")
    args = parser.parse_args()
    longest = max(args.lengths) + 4 * GREEDY.max_tokens
    given: dict[str, Any] = {"load_format": "dummy", "skip_tokenizer_init": True, "max_num_seqs": ROWS}
    given |= {"max_model_len": longest, "kv_cache_tokens": 4 * longest, "max_num_batched_tokens": CHUNK}
    options, spawn = EngineOptions(model=args.model, **given | args.options), multiprocessing.get_context("spawn")
    with ports.reserve("127.0.0.1", 0) as address:
        pass
    with tempfile.TemporaryDirectory() as folder, (table := Path(folder, "counts")).open("wb+") as file:
        Table.make_room(file.fileno(), 2)
        (secret := Path(folder, "secret")).write_text(os.urandom(16).hex())
        started = []
        for role in (
            {"kv_role": "both", "kv_port": address.port},
            {"kv_role": "generation", "context_peers": [str(address)]},
        ):
            (ours, theirs), (pipe, childs) = socket.socketpair(), spawn.Pipe()
            server = ServerOptions(**role, kv_secret_file=str(secret))
            spawn.Process(target=serve, args=(options, server, table, theirs, childs), daemon=True).start()
            theirs.close()
            childs.close()
            started.append((ours, pipe))
        clients = []
        for link, pipe in started:
            pipe.send(None)
            info, token_bytes = pipe.recv()
            clients.append(EngineClient(link, info, None, max_queued_requests=QUEUE))
        print(f"{info.device}, {info.dtype}, {token_bytes // 1024} KiB a token", flush=True)
        sound = asyncio.run(measure(clients, Transfers(Table(file.fileno(), 0)), token_bytes, args))
    raise SystemExit(not sound)


if __name__ == "__main__":
    main()
