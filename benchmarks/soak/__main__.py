"""Overloads `jaxserve serve` by every protocol, under each policy, and checks that it is none the worse afterwards.

It starts the server itself, on loopback, with random weights and a made-up tokenizer. Nothing is downloaded. Flags
that are not listed here go to `jaxserve serve`. docs/operations.md describes the load and the checks.

    python -m benchmarks.soak
    python -m benchmarks.soak --model benchmarks/shapes/8b --rows 64 --tokens 24 --seconds 300 \\
        --api-server-count 2 --clients 2 --compile-cache-dir ~/.cache/jaxserve
"""

import argparse
import math
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import uvloop

from benchmarks.made_up_tokenizer import write_tokenizer
from benchmarks.served_decode import ROOT, BenchmarkError, server_info
from benchmarks.soak import client, verdict
from benchmarks.soak.asks import MODEL, Workload
from benchmarks.soak.server import Server
from jaxserve.config import POLICIES, flag
from jaxserve.frontends.options import usable_cores

WARM_UP = 0.25  # of each policy's requests or seconds
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}:"


async def fixed_answers(server: Server, workload: Workload, salt: str) -> list[str]:
    """One at a time, computed whole and then after a prefix hit, so that even 16 bits give the same each time."""
    caller = client.Caller(server.url, server.address)
    asks = [workload.fixed(prompt, "fixed", salt=salt) for prompt in workload.fixed_prompts]
    try:
        return [(await caller.answer(ask)).text for ask in asks for _ in range(2)]
    finally:
        await caller.close()


def sizes(rows: int, workload: Workload) -> list[str]:
    values = {
        "max_num_seqs": rows,
        "max_queued_requests": rows,
        "max_num_batched_tokens": 8 * rows,
        "max_model_len": workload.max_model_len,
        # Too few for all the rows, each of which has about `tokens` of its own, but enough for the largest request.
        "kv_cache_tokens": max(3 * rows * workload.tokens // 4, 3 * workload.max_model_len),
        "replay_steps": 512,  # so that the recorder is full within the warm-up of a large model too
    }
    return [f"{flag(name)}={value}" for name, value in values.items()]


def soak(args: argparse.Namespace, flags: list[str], policy: str) -> verdict.Run:
    workload = Workload(args.tokens)
    context = multiprocessing.get_context("spawn")
    shared = (context.RawArray("q", args.clients),)
    with (
        Server(
            [str(args.model), f"--batch-scheduler-policy={policy}", *sizes(args.rows, workload), *flags],
            args.start_timeout,
        ) as server,
        ProcessPoolExecutor(args.clients, context, client.share, shared) as pool,
    ):
        before = uvloop.run(fixed_answers(server, workload, "before"))
        exact = server_info(server.address).dtype == "float32"
        answers = dict(zip(workload.fixed_prompts, before[::2], strict=True)) if exact else {}

        def load(name: str, share: float, *, burst: bool = False) -> client.Tally:
            share /= len(args.policies)
            jobs = [
                client.Job(
                    url=server.url,
                    address=server.address,
                    workload=workload,
                    name=f"{name}{number}",
                    number=number,
                    room=math.ceil(2 * args.rows / args.clients),
                    requests=math.inf if args.seconds else math.ceil(share * args.requests / args.clients),
                    seconds=share * args.seconds if args.seconds else math.inf,
                    burst=burst,
                    patience=args.patience,
                    answers=answers,
                )
                for number in range(args.clients)
            ]
            tally = sum(pool.map(client.run, jobs), client.Tally())
            if not server.alive:
                raise BenchmarkError(f"the server exited under {policy}")
            return tally

        ready = server.at_rest(args.patience)
        warm_up = load("warm", WARM_UP, burst=True)
        warm, began = server.at_rest(args.patience), time.monotonic()
        rest = load("rest", 1 - WARM_UP)
        seconds, end = time.monotonic() - began, server.at_rest(args.patience)
        return verdict.Run(
            policy=policy,
            warm_up=warm_up,
            rest=rest,
            seconds=seconds,
            ready=ready,
            warm=warm,
            end=end,
            answers_before=before,
            answers_after=uvloop.run(fixed_answers(server, workload, "after")),
            exit_status=server.stop(),
            complaints=server.complaints,
        )


def main() -> int:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("python -m benchmarks.soak", None, __doc__, formatter_class=formatter)
    parser.allow_abbrev = False
    parser.add_argument("--model", type=Path, default=ROOT / "benchmarks/shapes/tiny", help="a folder with config.json")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--requests", type=int, default=200_000, help="of all the policies together")
    length.add_argument("--seconds", type=float, help="of load, for all the policies together")
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=POLICIES)
    parser.add_argument("--rows", type=int, default=8, help="the server's max_num_seqs, and its max_queued_requests")
    parser.add_argument("--tokens", type=int, default=16, help="most of an output; a prompt has up to three times that")
    parser.add_argument("--clients", type=int, default=max(usable_cores() * 3 // 8, 1), help="processes")
    parser.add_argument("--patience", type=float, default=120, help="seconds for a request to end")
    parser.add_argument("--start-timeout", type=float, default=900, help="seconds for the server to be ready")
    args, given = parser.parse_known_args()

    failed = False
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(folder, args.model)
        flags = ["--load-format=dummy", f"--tokenizer={folder}", f"--chat-template={CHAT_TEMPLATE}"]
        flags += [f"--served-model-name={MODEL}", *given]
        for policy in args.policies:
            run = soak(args, flags, policy)
            failures = [f"  FAILED {failure}" for failure in verdict.failures(run)]
            print(*verdict.report(run), *failures or ["  passed"], sep="\n", flush=True)
            failed |= bool(failures)
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
