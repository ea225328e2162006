"""Time per token of `jaxserve serve`, as gRPC clients see it, beside a PyTorch and FlashInfer decode step.

The peer runs first and has the card to itself. Then the server starts, and each number of streams is timed while all
of them decode, over a window centred on the given mean context. Nothing is downloaded. Flags that are not listed
here go to `jaxserve serve`.

    python benchmarks/served_decode.py
    python benchmarks/served_decode.py --streams 1 32 256 --no-peer --quantization int8
    python benchmarks/served_decode.py --streams 64 --no-peer --adapters 8
"""

import argparse
import asyncio
import contextlib
import json
import math
import multiprocessing
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import uvloop

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # measures this checkout, whether or not it is installed

from benchmarks.made_up_adapter import write_adapter  # noqa: E402
from benchmarks.made_up_tokenizer import write_tokenizer  # noqa: E402
from jaxserve.v1 import inference_pb2 as pb  # noqa: E402
from jaxserve.v1.inference_pb2_grpc import InferenceStub  # noqa: E402

SERVE = [sys.executable, "-m", "jaxserve", "serve"]
STREAMS_PER_CLIENT_PROCESS = 16  # a client that falls behind would be timed in place of the server
# A connection for each stream, as separate users have: the server spreads connections over its front ends.
CHANNEL_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]

type Arrivals = list[tuple[float, int]]  # of one stream: when each message came, and its number of tokens


class BenchmarkError(Exception):
    """No honest figure can be given."""


def peer_step_ms(model: Path, streams: list[int], context: int, timeout: float) -> dict[int, float]:
    """The peer's time for each batch size that it finished."""
    command = [sys.executable, str(ROOT / "benchmarks/peer_step.py"), str(model), *map(str, streams)]
    command.append(f"--context={context}")
    environment = {"FLASHINFER_CUDA_ARCH_LIST": "9.0a"} | os.environ
    with tempfile.TemporaryFile("w+") as output:  # not a pipe, which its compilers could hold open
        peer = subprocess.Popen(command, stdout=output, env=environment, process_group=0)
        try:
            peer.wait(timeout)
        except subprocess.TimeoutExpired:
            print(f"The peer did not finish in {timeout:g} s.", file=sys.stderr)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(peer.pid, signal.SIGKILL)
            peer.wait()
        output.seek(0)
        rows = [json.loads(line) for line in output if line.startswith('{"batch"')]
    return {row["batch"]: row["step_ms"] for row in rows}


@contextlib.contextmanager
def running_server(arguments: list[str], timeout: float) -> Iterator[str]:
    """Yields the address of a server that is ready. Its log goes to stderr."""
    server = subprocess.Popen([*SERVE, *arguments], stderr=subprocess.PIPE, text=True, errors="replace")
    addresses: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def follow_log() -> None:
        for line in server.stderr or ():
            sys.stderr.write(line)
            if ready := re.search(r"Ready .*gRPC on (\S+)", line):
                addresses.put(ready[1])
        addresses.put(None)

    threading.Thread(target=follow_log, daemon=True).start()
    try:
        address = None
        with contextlib.suppress(queue.Empty):
            address = addresses.get(timeout=timeout)
        if address is None:
            raise BenchmarkError(f"the server failed, or was not ready in {timeout:g} s")
        yield address
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(15)
        server.kill()
        server.wait()


def server_info(address: str) -> pb.InfoResponse:
    with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        return InferenceStub(channel).Info(pb.InfoRequest(), timeout=30)


def client_process(
    address: str,
    prompts: list[tuple[list[int], str | None]],
    max_tokens: int,
    connected: threading.Barrier,
    timeout: float,
) -> list[Arrivals]:
    params = pb.SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)

    async def stream(channel: grpc.aio.Channel, prompt: tuple[list[int], str | None]) -> Arrivals:
        request = pb.GenerateRequest(prompt_token_ids=prompt[0], adapter=prompt[1], sampling_params=params)
        call = InferenceStub(channel).GenerateStream(request, timeout=timeout)
        # The monotonic clock is the same in every process.
        return [(time.monotonic(), len(response.outputs[0].token_ids)) async for response in call]

    async def streams() -> list[Arrivals]:
        async with contextlib.AsyncExitStack() as stack:
            opening = (grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) for _ in prompts)
            channels = [await stack.enter_async_context(channel) for channel in opening]
            await asyncio.wait_for(asyncio.gather(*(channel.channel_ready() for channel in channels)), 30)
            connected.wait(60)
            return await asyncio.gather(*map(stream, channels, prompts))

    try:
        return uvloop.run(streams())
    except grpc.aio.AioRpcError as error:
        raise BenchmarkError(f"a stream ended with {error.code().name}: {error.details()}") from None


def window(streams: list[Arrivals], skipped: int, timed: int) -> tuple[float, float]:
    """From when the mean stream has `skipped` tokens until it has `timed` more."""
    times, counts = np.array(sorted(arrival for stream in streams for arrival in stream)).T
    start, end = times[np.searchsorted(np.cumsum(counts), np.array([skipped, skipped + timed]) * len(streams))]
    if start >= end or any(stream[0][0] > start or stream[-1][0] < end for stream in streams):
        raise BenchmarkError(f"not all {len(streams)} streams decoded throughout the timed window")
    return start, end


def measure(address: str, count: int, context: int, timed: int, timeout: float, adapters: int) -> tuple[float, ...]:
    """The mean time per token and the 99th percentile of the gaps between a stream's messages, in ms.

    Then the tokens a second from the first token to the last, while the other prompts are read too.
    """
    info = server_info(address)
    # The first stream decodes while the later prompts are read, so it is ahead of the mean by half of those steps,
    # and the last is as far behind. The margin covers that on both sides of the window.
    prefill_steps = count * context / max(info.max_num_batched_tokens - count, 1)
    margin = math.ceil(0.75 * prefill_steps) + 16
    prompt_length, max_tokens = context - timed // 2 - margin, timed + 2 * margin
    total = prompt_length + max_tokens
    for fits, flag in (
        (prompt_length > 0, "--context or --max-num-batched-tokens"),
        (count <= info.max_num_seqs, "--max-num-seqs"),
        (total <= info.max_model_len, "--max-model-len"),
        (count * math.ceil(total / info.block_size) <= info.stats.total_pages, "--kv-cache-tokens"),
    ):
        if not fits:
            raise BenchmarkError(f"{count} streams of {total} tokens need a larger {flag}")

    ids = np.random.default_rng(count).integers(info.vocab_size, size=(count, prompt_length)).tolist()
    prompts = [(its, f"adapter{i % adapters}" if adapters else None) for i, its in enumerate(ids)]
    clients = min(math.ceil(count / STREAMS_PER_CLIENT_PROCESS), max((os.cpu_count() or 1) // 2, 1))
    spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
    with spawn.Manager() as manager, ProcessPoolExecutor(clients, spawn) as pool:
        connected = manager.Barrier(clients)
        shares = [
            pool.submit(client_process, address, prompts[client::clients], max_tokens, connected, timeout)
            for client in range(clients)
        ]
        streams = [stream for share in shares for stream in share.result()]
    if any(sum(tokens for _, tokens in stream) != max_tokens for stream in streams):
        raise BenchmarkError(f"a stream did not get its {max_tokens} tokens")

    start, end = window(streams, margin, timed)
    gaps = np.concatenate([np.diff([at for at, _ in stream if start <= at <= end]) for stream in streams])
    overall = count * max_tokens / (max(stream[-1][0] for stream in streams) - min(stream[0][0] for stream in streams))
    return (end - start) / timed * 1e3, float(np.percentile(gaps, 99)) * 1e3, overall


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "--model",
        type=Path,
        default=ROOT / "benchmarks/shapes/8b",
        help="a checkpoint's folder; with no weights in it, they are random (default: Llama-3.1-8B's shape)",
    )
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32], help="concurrent streams (default: 1 32)")
    parser.add_argument("--context", type=int, default=1024, help="mean context while timed (default: 1024)")
    parser.add_argument("--tokens", type=int, default=256, help="timed tokens of each stream (default: 256)")
    parser.add_argument("--adapters", type=int, default=0, help="random adapters of rank 16, which the streams share")
    parser.add_argument("--no-peer", action="store_true", help="time the server alone")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each stage (default: 300)")
    args, serve_flags = parser.parse_known_args()
    if min(*args.streams, args.context, args.tokens) < 1:
        parser.error("--streams, --context and --tokens must be positive")
    if not (args.model / "config.json").is_file():
        parser.error(f"{args.model} has no config.json")
    return args, serve_flags


def run(args: argparse.Namespace, serve_arguments: list[str]) -> None:
    # A mistyped flag should not wait for the peer to be found out.
    if subprocess.run([*SERVE, *serve_arguments, "--help"], stdout=subprocess.DEVNULL).returncode:
        raise BenchmarkError("jaxserve serve refuses these flags")
    peer = {} if args.no_peer else peer_step_ms(args.model, args.streams, args.context, args.timeout)
    for count, step_ms in peer.items():
        print(f"peer step, batch {count}: {step_ms:.2f} ms", flush=True)

    faults = [] if args.no_peer or set(peer) == set(args.streams) else ["the peer failed"]
    started = time.monotonic()
    with running_server(serve_arguments, args.timeout) as address:
        start_up, info = time.monotonic() - started, server_info(address)
        text = "token ids alone" if "--skip-tokenizer-init" in serve_arguments else "text"
        print(f"card: {info.device}\nkernel path: {info.attention}\nstart-up: {start_up:.1f} s")
        print(f"{info.dtype}, {text}, {args.tokens} tokens a stream at a mean context of {args.context}")
        print("streams  ms/token  p99 gap ms  tokens/s  with prompts  peer ms  speed", flush=True)
        for count in args.streams:
            try:
                ms, gap, overall = measure(address, count, args.context, args.tokens, args.timeout, args.adapters)
            except BenchmarkError as error:  # the other rows are still worth having
                faults.append(str(error))
                continue
            against = f"{peer[count]:8.3f} {peer[count] / ms:6.3f}" if count in peer else f"{'-':>8} {'-':>6}"
            print(f"{count:7} {ms:9.3f} {gap:11.2f} {count / ms * 1e3:9.0f} {overall:13.0f} {against}", flush=True)
        with contextlib.suppress(*[grpc.RpcError] if faults else []):  # a server that died has said why
            stats = server_info(address).stats
            print(f"compiles since ready: {stats.compiles_since_ready}\npreemptions: {stats.preemptions}", flush=True)
    if faults:
        raise BenchmarkError("; ".join(faults))


def main() -> None:
    args, serve_flags = parse_arguments()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the children are ended
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    flags = ["--port=0", "--grpc-port=0", "--metrics-port=0", "--drain-timeout=0"]
    if [path.name for path in args.model.iterdir()] == ["config.json"]:
        flags.append("--load-format=dummy")
    with tempfile.TemporaryDirectory() as folder:
        if not any(args.model.glob("tokenizer*")) and not any("tokenizer" in flag for flag in serve_flags):
            write_tokenizer(folder, args.model)
            flags.append(f"--tokenizer={folder}")
        for i in range(args.adapters):
            flags.append(f"--lora-modules=adapter{i}={write_adapter(Path(folder, str(i)), args.model, 16, i)}")
        try:
            run(args, [str(args.model), *flags, *serve_flags])
        except BenchmarkError as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
